"""Connects the core to sockets and to real time."""

import asyncio
import os
import socket
import ssl
import time

from pgproto.address import Address
from pgproto.errors import ProtocolError
from pgserver.connection import Accept, Connection
from pgserver.core.access import Access
from pgserver.core.counters import Counters
from pgserver.core.daemon import Daemon
from pgserver.core.limits import Limits
from pgserver.service import Service, StartError

LONGEST_NAP = 0.1
PAUSE = 0.3  # a tick this late means that the daemon itself was stopped or starved


class Shell:
    """Feeds the core and carries out its output."""

    def __init__(self, address: Address, public: bool, limits: Limits, access: Access) -> None:
        self.address = address
        self.public = public
        self.limits = limits
        self.access = access
        self.tls: ssl.SSLContext | None = None
        self.counters = Counters()
        self.services: list[Service] = []
        self.connections: set[Connection] = set()
        self.serving = True
        self.trouble: str | None = None
        self._servers: list[asyncio.Server] = []
        self._loop = asyncio.get_running_loop()
        self._epoch = time.time() - time.monotonic()
        self.daemon = Daemon(self.now(), os.urandom(32), public, limits, access, self.counters)
        self._due = self.now()
        self._timer = self._loop.call_later(0, self._tick)

    def now(self) -> float:
        return self._epoch + time.monotonic()

    async def listen(self, listener: socket.socket, accept: Accept | None = None) -> asyncio.Server:
        """Serve a socket from `bind`. Without `accept`, each connection's first byte picks its service."""
        server = await self._loop.create_server(
            lambda: Connection(self, accept), sock=listener, backlog=socket.SOMAXCONN
        )
        self._servers = [*filter(lambda each: each.is_serving(), self._servers), server]
        return server

    def service_for(self, opening: bytes) -> Accept:
        for service in self.services:
            if opening[0] in service.first_bytes:
                return service.accept
        raise ProtocolError(f"it speaks no protocol of this daemon (it began with {opening[:8]!r})")

    def flush(self) -> None:
        outbox = self.daemon.outbox
        while outbox:
            peer, request_id, message = outbox.popleft()
            peer.deliver(request_id, message)
        if self.daemon.clock.next_deadline < self._due:
            self._timer.cancel()
            self._nap()

    def flush_soon(self) -> None:
        self._loop.call_soon(self.flush)

    def close(self) -> None:
        self._timer.cancel()
        for server in self._servers:
            server.close()
        for connection in list(self.connections):
            connection.abort()

    def _nap(self) -> None:
        now = self.now()
        self._due = min(self.daemon.clock.next_deadline, now + LONGEST_NAP)
        self._timer = self._loop.call_later(max(0.0, self._due - now), self._tick)

    def _tick(self) -> None:
        now = self.now()
        if now - self._due > PAUSE:
            self.daemon.excuse_silence(now)
        try:
            self.daemon.tick(now)
        finally:
            self._nap()
            self.flush()


def bind(address: Address) -> socket.socket:
    """Raises StartError."""
    try:
        family, _, _, _, where = socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(where, family=family, dualstack_ipv6=where[0] == "::")
    except OSError as error:
        cause = error.strerror if isinstance(error, socket.gaierror) else os.strerror(error.errno or 0)
        raise StartError(f"cannot listen on {address}: {cause}") from None
