"""One TCPStore client: its requests in, and their replies out."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from pgproto import messages as m
from pgproto.errors import ProtocolError
from pgproto.framing import LARGE
from pgproto.text import printable
from pgserver.core.agenda import Steps
from pgserver.core.limits import Limits
from pgserver.core.refusal import Refusal
from pgserver.net.connection import Connection
from pgserver.net.conversation import Conversation
from pgserver.protocols.local import Core
from pgserver.protocols.torchstore.keyspace import Client, Keyspace
from pgserver.protocols.torchstore.wire import INT64, Op, Parser, Request, key_string, string

READY, MISSING = b"\x00", b"\x01"  # for CHECK
RELEASED, CANCELLED = b"\x00", b"\x01"  # for WAIT and BARRIER


class TorchConversation(Conversation):
    def __init__(
        self, core: Core, limits: Limits, connection: Connection, job: str, keyspace: Callable[[], Keyspace]
    ) -> None:
        self._core = core
        self._connection = connection
        self._job = job
        self._limits = limits
        self._parser = Parser(limits)
        self._find_keyspace = keyspace
        self._keyspace: Keyspace | None = None
        self._client = Client(release=lambda: connection.write(RELEASED), hang_up=connection.close)

    @property
    def buffered(self) -> int:
        return self._parser.buffered

    def received(self, data: bytes) -> int:
        connection, parser = self._connection, self._parser
        parser.feed(data)
        if self._keyspace is None:
            connection.agenda = self._core.daemon.agendas.of(self._job)
        while parser.ready and not connection.busy():
            if request := parser.next_request():
                connection.agenda.run(self._answer(request))
                self._core.flush()
        return parser.buffered

    def closed(self) -> None:
        self._connection.agenda.run(self._leave())

    def _leave(self) -> Steps[None]:
        if self._keyspace is not None:
            yield from self._keyspace.leave(self._client)

    def _answer(self, request: Request) -> Steps[None]:
        """Closing is this protocol's only way to refuse."""
        try:
            if self._keyspace is None:  # the parser has seen to it that this is VALIDATE
                self._keyspace = self._find_keyspace()
                self._keyspace.enter(self._client)
                self._connection.established()
            else:
                for piece in _joined((yield from self._act(self._keyspace, request))):
                    self._connection.write(piece)
                    yield 10 + min(len(piece) // 32, 500)
        except Refusal as refusal:
            assert isinstance(refusal.reply, m.Refused)
            reason = printable(refusal.reply.message)
            self._connection.drop(ProtocolError(f"a TCPStore request was refused: {reason}"))
        except ProtocolError as error:
            self._connection.drop(error)

    def _act(self, space: Keyspace, request: Request) -> Steps[Iterable[bytes]]:
        client = self._client
        whole: list[Any] = [request.op, *request.fields]
        match whole:
            case Op.SET, key, value:
                yield from space.set(client, {key: value})
            case Op.MULTI_SET, items:
                yield from space.set(client, items)
            case Op.APPEND, key, value:
                yield from space.append(client, key, value)
            case Op.COMPARE_SET, key, expected, desired:
                return string((yield from space.compare_set(client, key, expected, desired)))
            case Op.ADD, key, amount:
                return [INT64.pack((yield from space.add(client, key, amount)))]
            case Op.DELETE_KEY, key:
                return [INT64.pack((yield from space.delete(key)))]
            case Op.GET, key:
                return string(space.get(client, key) or b"")
            case Op.MULTI_GET, keys:
                return (yield from self._values(space, keys))
            case Op.CHECK, keys:
                return [MISSING if (yield from space.missing(client, keys)) else READY]
            case (Op.GET_NUM_KEYS,):
                return [INT64.pack(space.key_count())]
            case (Op.LIST_KEYS,):
                names = (piece for key in space.keys() for piece in key_string(key))  # noqa: SIM118
                return itertools.chain([INT64.pack(space.key_count())], names)
            case Op.WAIT | Op.BARRIER, *_ if client.waits:
                raise ProtocolError("a TCPStore client began a second wait before its first had ended")
            case Op.WAIT, keys:
                yield from space.wait(client, keys)
            case Op.BARRIER, key, size:
                yield from space.barrier(client, key, size)
            case (Op.CANCEL_WAIT,):
                yield from space.cancel_wait(client)
                return [CANCELLED]
            case Op.QUEUE_PUSH, key, value:
                space.push(key, value)
            case Op.QUEUE_POP, key:
                length = space.queue_length(key)
                return [INT64.pack(length), *(string(space.pop(key)) if length else ())]
            case Op.QUEUE_LEN, key:
                return [INT64.pack(space.queue_length(key))]
            case Op.PING, nonce:
                return [nonce]
        return ()

    def _values(self, space: Keyspace, keys: list[str]) -> Steps[Iterable[bytes]]:
        values = []
        for key in keys:
            values.append(space.get(self._client, key) or b"")
            yield 1
        # One large value can be asked for any number of times.
        if (size := sum(map(len, values))) > (limit := self._limits.max_frame):
            raise ProtocolError(f"the reply to a TCPStore multi_get has {size} bytes; the limit is {limit}")
        return (piece for value in values for piece in string(value))


def _joined(pieces: Iterable[bytes]) -> Iterator[bytes]:
    """Small pieces together, and large ones as they are."""
    small = bytearray()
    for piece in pieces:
        if len(piece) < LARGE:
            small += piece
        if small and max(len(small), len(piece)) >= LARGE // 8:
            yield bytes(small)
            small.clear()
        if len(piece) >= LARGE:
            yield piece
    if small:
        yield bytes(small)
