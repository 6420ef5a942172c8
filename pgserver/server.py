"""Connects the core to sockets and to real time."""

import asyncio
import os
import socket
import ssl
import time

from pgproto.address import Address
from pgproto.errors import ProtocolError
from pgserver.core.access import Access
from pgserver.core.agenda import Agenda, Agendas
from pgserver.core.counters import Counters
from pgserver.core.daemon import Daemon
from pgserver.core.limits import Limits
from pgserver.core.writer import Ticket
from pgserver.net.connection import Accept, Connection
from pgserver.net.connection_limits import ConnectionLimits
from pgserver.net.turns import Turns
from pgserver.persistence.committer import Committer
from pgserver.persistence.storage import Storage

LONGEST_NAP = 0.1
PAUSE = 0.3  # a tick this late means that the daemon itself was stopped or starved


class Server:
    """Feeds the core and carries out its output."""

    def __init__(
        self, address: Address, public: bool, limits: Limits, access: Access, storage: Storage | None = None
    ) -> None:
        self.address = address
        self.public = public
        self.limits = limits
        self.access = access
        self.tls: ssl.SSLContext | None = None
        self.counters = Counters()
        self.protocols: dict[int, Accept] = {}  # by the first byte of a connection to the main port
        self.connections = ConnectionLimits(limits, self.counters)
        self.turns = Turns(self.flush)
        self.committer = None if storage is None else Committer(self, storage)
        self._listeners: list[asyncio.Server] = []
        self._loop = asyncio.get_running_loop()
        self._epoch = time.time() - time.monotonic()
        self._due = self._delays_noted = self._epoch + time.monotonic()
        self._timer = self._loop.call_later(0, self._tick)
        self.daemon = self.new_core()
        self.lobby = Agenda(Agendas(self.daemon.clock, durable=False))  # for connections without a job
        if storage is not None:
            self.daemon.unavailable = "it is standing by"

    @property
    def serving(self) -> bool:
        """False while it loads its state, or stands by."""
        return self.daemon.unavailable is None

    @property
    def trouble(self) -> str | None:
        """Why writes are refused."""
        return self.daemon.read_only

    def now(self) -> float:
        """The time to give the core. A pause is noticed here, before anything acts on the time after it."""
        now = self._epoch + time.monotonic()
        if now - self._due > PAUSE:
            self.daemon.excuse(now - self._due)
            self.connections.postpone(now - self._due)
            self.counters.paused_seconds += now - self._due
            self._due = now
        return now

    def new_core(self, batch_size: int = 0) -> Daemon:
        now = self._epoch + time.monotonic()
        return Daemon(now, os.urandom(32), self.public, self.limits, self.access, self.counters, batch_size)

    def withdraw_core(self, why: str) -> None:
        """Throw away the core and all unsent output, and admit nobody."""
        old, self.daemon = self.daemon, self.new_core()
        self.daemon.unavailable = why
        for connection in self.connections:
            connection.abort()
        self.turns.clear()
        for peer, session in list(old.roster.connections.items()):
            old.roster.detach(session)
            peer.deliver(0, None)

    async def listen(self, listener: socket.socket, accept: Accept | None = None) -> None:
        """Serve a socket from `bind`. Without `accept`, each connection's first byte picks its service."""
        listening = await self._loop.create_server(
            lambda: Connection(self, accept), sock=listener, backlog=socket.SOMAXCONN
        )
        self._listeners.append(listening)

    def service_for(self, opening: bytes) -> Accept:
        if accept := self.protocols.get(opening[0]):
            return accept
        raise ProtocolError(f"it speaks no protocol of this daemon (it began with {opening[:8]!r})")

    def ticket(self, agenda: Agenda) -> Ticket | None:
        return None if self.committer is None else self.committer.ticket(agenda)

    def flush(self) -> None:
        active, clock = self.daemon.agendas.active, self.daemon.clock
        while active:
            self.turns.carry_out(active.popitem()[0])
        if clock.next_deadline < self._due and clock.now < self._due:
            self._timer.cancel()
            self._nap()

    def close(self) -> None:
        """Clients see only their connections close: the core does not learn of it, and decides nothing."""
        for listener in self._listeners:
            listener.close()
        self.withdraw_core("it is shutting down")
        self._timer.cancel()

    def _nap(self) -> None:
        now = self.now()
        self._due = max(now, min(self.daemon.clock.next_deadline, now + LONGEST_NAP))
        self._timer = self._loop.call_later(self._due - now, self._tick)

    def _tick(self) -> None:
        now = self.now()
        try:
            if now - self._delays_noted >= LONGEST_NAP / 2:
                self._delays_noted = now
                self.connections.note_delays()
            self.daemon.tick(now)
            self.connections.drop_overdue()
        finally:
            self._nap()
            self.flush()
