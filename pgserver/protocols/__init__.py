"""What is spoken on a connection. Each protocol turns bytes into requests to the core."""
