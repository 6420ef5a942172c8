"""The `pgserver` command: its flags and files, and how it starts and stops."""

from pgserver.cli.command import main

__all__ = ["main"]
