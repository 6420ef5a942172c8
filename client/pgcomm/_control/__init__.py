"""The connection to the daemon, and the store."""
