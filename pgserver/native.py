"""The pgcomm protocol on a connection."""

from pgproto import messages as m
from pgproto.framing import MAGIC, PREAMBLE, Decoder, encode
from pgproto.limits import MAX_HELLO
from pgserver.connection import Connection
from pgserver.service import Conversation, Service
from pgserver.shell import Shell


class NativeService(Service):
    first_bytes = MAGIC[:1]

    def accept(self, connection: Connection) -> Conversation:
        connection.write(PREAMBLE)
        return NativeConversation(self.shell, connection)


class NativeConversation(Conversation):
    __slots__ = ("_connection", "_decoder", "_greeted", "_shell")

    def __init__(self, shell: Shell, connection: Connection) -> None:
        self._shell = shell
        self._connection = connection
        self._decoder = Decoder(MAX_HELLO)
        self._greeted = False

    @property
    def buffered(self) -> int:
        return self._decoder.buffered

    def received(self, data: bytes) -> None:
        shell = self._shell
        daemon, now = shell.daemon, shell.now()
        self._decoder.feed(data)
        while not self._connection.busy and (frame := self._decoder.next_frame()):
            daemon.receive(self, frame, now)
            if not self._greeted and daemon.greeted(self):
                self._greeted = True
                self._decoder.max_frame = shell.limits.max_frame
                self._connection.established()
            shell.flush()

    def closed(self) -> None:
        self._shell.daemon.disconnected(self, self._shell.now())

    def deliver(self, request_id: int, message: m.Message | None) -> None:
        if message is None:
            self._connection.close()
        else:
            self._connection.write(encode(request_id, message))
