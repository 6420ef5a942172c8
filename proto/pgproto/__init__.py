"""The pgcomm wire protocol: messages, framing, limits and error codes. It does no I/O."""

__version__ = "0.1.0"
