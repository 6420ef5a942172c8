"""The pgcomm protocol on a connection."""

from pgproto import messages as m
from pgproto.errors import Code
from pgproto.framing import LARGE, MAGIC, PREAMBLE, Decoder, Frame, encode, encode_in_pieces
from pgproto.limits import MAX_HELLO
from pgproto.shape import Bounds
from pgserver.core.access import OWNER_ONLY
from pgserver.core.daemon import ALIVE
from pgserver.net.connection import Connection
from pgserver.net.conversation import Conversation
from pgserver.protocols.service import Service
from pgserver.server import Server


class NativeService(Service):
    first_bytes = MAGIC[:1]

    def accept(self, connection: Connection) -> Conversation:
        connection.write(PREAMBLE, durable=False)
        return NativeConversation(self.server, connection)


class NativeConversation(Conversation):
    __slots__ = ("_connection", "_decoder", "_greeted", "_server")

    def __init__(self, server: Server, connection: Connection) -> None:
        self._server = server
        self._connection = connection
        self._decoder = Decoder(MAX_HELLO, Bounds(server.limits.max_nesting, server.limits.max_items))
        self._greeted = False

    @property
    def buffered(self) -> int:
        return self._decoder.buffered

    def received(self, data: bytes) -> None:
        server, decoder, connection = self._server, self._decoder, self._connection
        daemon, now = server.daemon, server.now()
        decoder.feed(data)
        while not connection.busy and (frame := decoder.next_frame()):
            if self._greeted:
                daemon.receive(self, frame, now)
            else:
                self._greet(frame, now)
            if not decoder.buffered:
                return
            server.flush()  # so that `busy` knows of the replies
        daemon.heard(self, now)

    def closed(self) -> None:
        self._server.daemon.disconnected(self, self._server.now())

    def deliver(self, request_id: int, message: m.Message | None) -> None:
        if message is None:
            self._connection.close()
        elif _has_large_value(message):
            self._connection.write(*encode_in_pieces(request_id, message))
        else:
            self._connection.write(encode(request_id, message), durable=message is not ALIVE)

    def _greet(self, frame: Frame, now: float) -> None:
        server = self._server
        if server.tls is not None and not self._connection.secure:
            self._turn_away(frame, Code.AUTH, "it takes only TLS: write its address with pgcomms://")
        elif self._connection.from_stranger():
            self._turn_away(frame, Code.AUTH, OWNER_ONLY)
        elif self._connection.surplus:
            self._turn_away(frame, Code.LIMIT, server.connections.refusal())
        else:
            server.daemon.receive(self, frame, now)
            if server.daemon.greeted(self):
                self._greeted = True
                self._decoder.max_frame = server.limits.max_frame
                self._connection.established()

    def _turn_away(self, hello: Frame, code: Code, why: str) -> None:
        self._server.counters.refusals[code.value] += 1
        self._connection.write(encode(hello.id, m.Refused(code.value, why)), durable=False)
        self._connection.close()


def _has_large_value(message: m.Message) -> bool:
    """Many clients may be sent one value at once, and must not get a copy each."""
    if type(message) is m.Changes:
        return any(len(change.value or b"") >= LARGE for change in message.changes)
    if (value := getattr(message, "value", None)) is None:
        return False
    if type(value) is list:
        return any(type(each) is bytes and len(each) >= LARGE for each in value)
    return type(value) is bytes and len(value) >= LARGE
