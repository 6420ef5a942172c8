"""The pgcomm wire protocol: messages, framing, limits and error codes. It does no I/O.

Its interface is the bytes on the wire; its modules are internal.
"""

__version__ = "0.2.0"
