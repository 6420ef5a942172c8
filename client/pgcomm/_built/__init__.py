"""What is built on the public API of groups and stores: gradient sync and weight sync."""
