"""Connects the core to sockets and to real time."""

import asyncio
import logging
import os
import time
from typing import cast

from pgproto.errors import ProtocolError
from pgproto.framing import MAGIC, PREAMBLE, Decoder, encode
from pgproto.limits import MAX_HELLO
from pgserver.core.daemon import Daemon

log = logging.getLogger("pgserver")

HANDSHAKE_TIMEOUT = 10.0
LONGEST_NAP = 0.1
PAUSE = 0.3  # a tick this late means that the daemon itself was stopped or starved


class Shell:
    """Feeds the core and carries out its output."""

    def __init__(self, public: bool) -> None:
        self._loop = asyncio.get_running_loop()
        self._epoch = time.time() - time.monotonic()
        self.daemon = Daemon(self.now(), os.urandom(32), public)
        self.connections: set[Connection] = set()
        self._due = self.now()
        self._timer = self._loop.call_later(0, self._tick)

    def now(self) -> float:
        return self._epoch + time.monotonic()

    def flush(self) -> None:
        for connection, request_id, message in self.daemon.outbox:
            target = cast(Connection, connection)
            if message is None:
                target.close()
            else:
                target.write(encode(request_id, message))
        self.daemon.outbox.clear()
        if self.daemon.clock.next_deadline < self._due:
            self._timer.cancel()
            self._nap()

    def close(self) -> None:
        self._timer.cancel()
        for connection in list(self.connections):
            connection.transport.abort()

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


class Connection(asyncio.Protocol):
    """One client's connection, speaking the pgcomm protocol."""

    transport: asyncio.Transport

    def __init__(self, shell: Shell) -> None:
        self._shell = shell
        self._decoder = Decoder(MAX_HELLO)
        self._fresh = True

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._shell.connections.add(self)
        self._handshake = asyncio.get_running_loop().call_later(HANDSHAKE_TIMEOUT, self.transport.abort)

    def data_received(self, data: bytes) -> None:
        daemon, now = self._shell.daemon, self._shell.now()
        if self._fresh and data[0] == MAGIC[0]:
            self.write(PREAMBLE)
        self._fresh = False
        self._decoder.feed(data)
        try:
            while not self.transport.is_closing() and (frame := self._decoder.next_frame()):
                daemon.receive(self, frame, now)
                if self._decoder.max_frame == MAX_HELLO and daemon.greeted(self):
                    self._decoder.max_frame = daemon.max_frame
                    self._handshake.cancel()
                self._shell.flush()
        except ProtocolError as error:
            log.warning(
                "dropped the connection from %s: %s", self.transport.get_extra_info("peername"), error
            )
            self.close()

    def connection_lost(self, exc: Exception | None) -> None:
        self._handshake.cancel()
        self._shell.connections.discard(self)
        self._shell.daemon.disconnected(self, self._shell.now())
        self._shell.flush()

    def write(self, data: bytes) -> None:
        if not self.transport.is_closing():
            self.transport.write(data)

    def close(self) -> None:
        """Send what is queued and hang up. A client that does not read is cut off in the end."""
        self.transport.close()
        self._handshake.cancel()
        self._handshake = asyncio.get_running_loop().call_later(HANDSHAKE_TIMEOUT, self.transport.abort)
