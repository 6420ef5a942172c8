"""Pulses: proof of life from clients whose Python cannot run, as when a C call holds the GIL.

The key is all the proof that is needed, and allows nothing else. So a pulse needs neither TLS nor a token,
and counts even if it came in over the limit on connections.
"""

from pgproto.errors import ProtocolError
from pgproto.pulse import KEY_SIZE, MAGIC
from pgserver.net.connection import Connection
from pgserver.net.conversation import Conversation
from pgserver.protocols.service import Service
from pgserver.server import Server


class PulseService(Service):
    first_bytes = MAGIC[:1]

    def accept(self, connection: Connection) -> Conversation:
        return PulseConversation(self.server, connection)


class PulseConversation(Conversation):
    __slots__ = ("_buffer", "_connection", "_opened", "_server")

    def __init__(self, server: Server, connection: Connection) -> None:
        self._server = server
        self._connection = connection
        self._buffer = bytearray()
        self._opened = False

    @property
    def buffered(self) -> int:
        return len(self._buffer)

    def received(self, data: bytes) -> None:
        buffer = self._buffer
        buffer += data
        if not self._opened:
            if len(buffer) < len(MAGIC):
                return
            if not buffer.startswith(MAGIC):
                raise ProtocolError(
                    f"it speaks no protocol of this daemon (it began with {bytes(buffer[:8])!r})"
                )
            del buffer[: len(MAGIC)]
            self._opened = True
        now, sessions = self._server.now(), self._server.daemon.roster.by_pulse_key
        while len(buffer) >= KEY_SIZE and not self._connection.busy:
            session = sessions.get(bytes(buffer[:KEY_SIZE]))
            del buffer[:KEY_SIZE]
            if session is not None and not session.lapsed:
                session.heard = session.pulsed = now

    def closed(self) -> None:
        pass
