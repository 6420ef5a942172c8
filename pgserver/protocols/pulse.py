"""Pulses: proof of life from clients whose Python cannot run, as when a C call holds the GIL.

The key is all the proof that is needed, and allows nothing else. So a pulse needs neither TLS nor a token,
and counts even if it came in over the limit on connections.
"""

from pgproto.errors import ProtocolError
from pgproto.pulse import KEY_SIZE, MAGIC
from pgserver.net.connection import Connection
from pgserver.net.conversation import Conversation
from pgserver.protocols.local import Core
from pgserver.protocols.service import Service


class PulseService(Service):
    first_bytes = MAGIC[:1]

    def accept(self, connection: Connection) -> Conversation:
        return PulseConversation(self.server)


class PulseConversation(Conversation):
    __slots__ = ("_buffer", "_core", "_opened")

    def __init__(self, core: Core) -> None:
        self._core = core
        self._buffer = bytearray()
        self._opened = False

    @property
    def buffered(self) -> int:
        return len(self._buffer)

    def received(self, data: bytes) -> int:
        buffer = self._buffer
        buffer += data
        if not self._opened:
            if len(buffer) < len(MAGIC):
                return len(buffer)
            if not buffer.startswith(MAGIC):
                raise ProtocolError(
                    f"it speaks no protocol of this daemon (it began with {bytes(buffer[:8])!r})"
                )
            del buffer[: len(MAGIC)]
            self._opened = True
        now, sessions = self._core.now(), self._core.daemon.roster.by_pulse_key
        while len(buffer) >= KEY_SIZE:  # out of turn: it may be all that keeps a session alive
            session = sessions.get(bytes(buffer[:KEY_SIZE]))
            del buffer[:KEY_SIZE]
            if session is not None and not session.lapsed:
                session.heard = session.pulsed = now
        return len(buffer)

    def closed(self) -> None:
        pass
