"""What is built on groups and stores: gradient sync and weight sync."""
