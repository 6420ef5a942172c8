"""What carries out an operation, on host arrays or on GPUs."""
