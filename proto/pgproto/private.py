"""How a user's commands find the daemons that were started for that user's single jobs.

Each listens on an abstract Unix socket, which the kernel lists and which cannot outlive it. It writes its
address and, if it needs one, a token, on a line each. Both ends check that the other is of the same user.
"""

import socket
import struct

_CREDENTIALS = struct.Struct("iII")


def name_prefix(user: int) -> str:
    return f"pgserver-private-{user}-"


def user_at(sock: socket.socket) -> int:
    """Of the other end."""
    credentials = sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return int(_CREDENTIALS.unpack(credentials)[1])
