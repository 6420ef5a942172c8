"""The pgcomm protocol on a connection."""

from pgproto import messages as m
from pgproto.errors import Code
from pgproto.framing import LARGE, MAGIC, PREAMBLE, Decoder, Frame, encode, header, pack_in_pieces
from pgproto.limits import MAX_HELLO
from pgproto.shape import Bounds
from pgserver.core.access import OWNER_ONLY
from pgserver.core.agenda import Steps
from pgserver.core.daemon import ALIVE
from pgserver.core.limits import Limits
from pgserver.net.connection import Connection
from pgserver.net.conversation import Conversation
from pgserver.protocols.local import Core
from pgserver.protocols.service import Service

_TLS_ONLY = m.Refused(Code.AUTH.value, "it takes only TLS: write its address with pgcomms://")
_STILL_HERE = encode(0, m.Heartbeat())
_WITH_VALUES = frozenset({m.Ok, m.Item, m.Changes})


class NativeService(Service):
    first_bytes = MAGIC[:1]

    def accept(self, connection: Connection) -> Conversation:
        if objection := self._objection(connection):
            self.server.daemon.counters.refusals[objection.code] += 1
        # In one piece, so that a client learns of it before it sends its token in the clear.
        connection.write(PREAMBLE + (encode(0, _TLS_ONLY) if objection is _TLS_ONLY else b""), durable=False)
        return NativeConversation(self.server, self.server.limits, connection, objection)

    def _objection(self, connection: Connection) -> m.Refused | None:
        if self.server.tls is not None and not connection.secure:
            return _TLS_ONLY
        if connection.from_stranger():
            return m.Refused(Code.AUTH.value, OWNER_ONLY)
        if connection.surplus:
            return m.Refused(Code.LIMIT.value, self.server.connections.refusal())
        return None


class NativeConversation(Conversation):
    __slots__ = (
        "_connection",
        "_core",
        "_decoder",
        "_greeted",
        "_hello",
        "_objection",
        "_reassured",
        "_silence",
    )

    def __init__(
        self, core: Core, limits: Limits, connection: Connection, objection: m.Refused | None
    ) -> None:
        """With an `objection`, that is the answer to its hello."""
        self._core = core
        self._connection = connection
        self._objection = objection
        self._decoder = Decoder(MAX_HELLO, Bounds(limits.max_nesting, limits.max_items))
        self._hello: Frame | None = None  # while it waits for its job's turn
        self._greeted = False
        self._silence = self._reassured = 0.0

    @property
    def buffered(self) -> int:
        return self._decoder.buffered

    def received(self, data: bytes) -> int:
        core, decoder, connection = self._core, self._decoder, self._connection
        daemon, now = core.daemon, core.now()
        decoder.feed(data)
        if not self._greeted:
            self._greet(now)
        while self._greeted and decoder.buffered and not connection.busy():
            if frame := decoder.next_frame():
                daemon.receive(self, frame, now)
                core.flush()  # so that `busy` knows of the replies
            elif not decoder.working:
                break
        if decoder.buffered and data:
            daemon.heard(self, now)
        return decoder.buffered

    def delayed(self, seconds: float) -> None:
        """Its heartbeats may be among what is not being read, and neither side may take that for silence."""
        now = self._core.now()
        self._core.daemon.heard(self, now)
        if self._greeted and min(seconds, now - self._reassured) > self._silence:
            self._reassured = now
            self._connection.write(_STILL_HERE, durable=False)

    def closed(self) -> None:
        self._core.daemon.disconnected(self, self._core.now())

    def deliver(self, request_id: int, message: m.Message | None) -> None:
        if message is None:
            self._connection.close()
        elif type(message) in _WITH_VALUES and _is_large(message):
            self._connection.agenda.run(self._deliver_large(request_id, message))
        else:
            reveals_state = message is not ALIVE and type(message) is not m.Inquire
            self._connection.write(encode(request_id, message), durable=reveals_state)

    def _deliver_large(self, request_id: int, message: m.Message) -> Steps[None]:
        pieces = []
        for piece in pack_in_pieces((message.kind, request_id, message)):
            pieces.append(piece)
            yield 1 if len(piece) >= LARGE else len(piece) // 64
        self._connection.write(header(sum(map(len, pieces))), *pieces)

    def _greet(self, now: float) -> None:
        daemon, connection, decoder = self._core.daemon, self._connection, self._decoder
        while self._hello is None:
            if connection.busy():
                return
            self._hello = decoder.next_frame()
            if self._hello is None and not decoder.working:
                return
        request_id, hello, _ = self._hello
        if self._objection is not None:
            connection.write(encode(request_id, self._objection), durable=False)
            return connection.close()
        if isinstance(hello, m.Hello):
            connection.agenda = daemon.agendas.of(hello.job)
            self._silence = min(hello.liveness / 6, 10.0)
            if connection.busy():
                return
        frame, self._hello = self._hello, None
        daemon.receive(self, frame, now)
        if daemon.greeted(self):
            self._greeted = True
            decoder.max_frame = daemon.limits.max_frame
            connection.established()
        self._core.flush()


def _is_large(message: m.Message) -> bool:
    """Such a reply is packed in steps, and many that carry one value must not get a copy each."""
    if type(message) is m.Changes:
        return any(len(change.value or b"") >= LARGE for change in message.changes)
    if (value := getattr(message, "value", None)) is None:
        return False
    if type(value) is list:
        return len(value) > 1000 or sum(map(len, value)) >= LARGE
    return type(value) is bytes and len(value) >= LARGE
