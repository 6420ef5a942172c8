"""Opening a port."""

import os
import socket

from pgproto.address import Address
from pgserver.errors import StartError


def bind(address: Address) -> socket.socket:
    """Raises StartError."""
    try:
        family, _, _, _, where = socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(where, family=family, dualstack_ipv6=where[0] == "::")
    except OSError as error:
        cause = error.strerror if isinstance(error, socket.gaierror) else os.strerror(error.errno or 0)
        raise StartError(f"cannot listen on {address}: {cause}") from None
