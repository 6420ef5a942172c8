"""One module for each subcommand, and their helpers."""
