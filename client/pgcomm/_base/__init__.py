"""What every layer uses: errors, arrays, objects and settings."""
