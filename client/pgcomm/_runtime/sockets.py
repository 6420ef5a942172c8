"""Opening sockets on the background loop, and describing routes and errors."""

import asyncio
import contextlib
import os
import socket

from pgcomm._runtime import fork


def new_socket(family: int) -> socket.socket:
    sock = fork.close_in_child(socket.socket(family, socket.SOCK_STREAM))
    sock.setblocking(False)
    return sock


async def dial(host: str, port: int, timeout: float) -> socket.socket:
    """Connect to the first of the host's addresses that answers. Raises OSError."""
    loop = asyncio.get_running_loop()
    async with asyncio.timeout(max(timeout, 10.0)):
        candidates = await loop.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    failure = OSError(f"{host} has no address")
    for family, _, _, _, where in candidates:
        try:
            sock = await dial_at(family, where, timeout)
        except OSError as error:
            failure = error
        else:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            return sock
    raise failure


async def dial_at(family: int, where: str | tuple[object, ...], timeout: float) -> socket.socket:
    sock = new_socket(family)
    try:
        async with asyncio.timeout(timeout):
            await asyncio.get_running_loop().sock_connect(sock, where)
        # A port in the ephemeral range that nobody listens on can connect to itself.
        if sock.getsockname() == sock.getpeername():
            raise ConnectionRefusedError("nothing listens there")
    except BaseException:
        sock.close()
        raise
    return sock


def keep_alive(sock: socket.socket, timeout: float) -> socket.socket:
    """Make a connection fail once the other kernel has not answered for about `timeout` seconds.

    Otherwise an end that only listens never learns that the other end has dropped it. A busy or frozen
    process is not affected, because its kernel answers.
    """
    if sock.family != socket.AF_UNIX:
        pause = max(1, int(min(timeout, 3600) / 4))
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in [
            (socket.TCP_KEEPIDLE, pause),
            (socket.TCP_KEEPINTVL, pause),
            (socket.TCP_KEEPCNT, 4),
        ]:
            sock.setsockopt(socket.IPPROTO_TCP, option, value)
    return sock


def own_ends(host: str, port: int) -> list[str]:
    """This host's address on the route to each of `host`'s. It sends nothing, but may ask a name server."""
    ends = []
    for family, kind, _, _, where in socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM):
        with contextlib.suppress(OSError), socket.socket(family, kind) as probe:
            probe.connect(where)
            ends.append(str(probe.getsockname()[0]))
    return ends


def describe(error: BaseException) -> str:
    """The cause of a network error, in a few words."""
    if isinstance(error, socket.gaierror):
        return f"cannot resolve the host name ({error.strerror})"
    if isinstance(error, OSError) and error.errno:
        return os.strerror(error.errno).lower()
    return str(error) or ("no answer" if isinstance(error, TimeoutError) else type(error).__name__)
