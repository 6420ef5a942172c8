"""One TCPStore client: its requests in, and their replies out."""

from collections.abc import Callable, Sequence
from typing import Any

from pgproto.errors import ProtocolError
from pgserver.core.limits import Limits
from pgserver.net.connection import Connection
from pgserver.net.conversation import Conversation
from pgserver.protocols.torchstore.keyspace import Client, Keyspace
from pgserver.protocols.torchstore.wire import INT64, Op, Parser, Request, key_string, string

READY, MISSING = b"\x00", b"\x01"  # for CHECK
RELEASED, CANCELLED = b"\x00", b"\x01"  # for WAIT and BARRIER


class TorchConversation(Conversation):
    def __init__(self, connection: Connection, limits: Limits, keyspace: Callable[[], Keyspace]) -> None:
        self._connection = connection
        self._limits = limits
        self._parser = Parser(limits)
        self._find_keyspace = keyspace
        self._keyspace: Keyspace | None = None
        self._client = Client(release=lambda: connection.write(RELEASED), hang_up=connection.close)

    @property
    def buffered(self) -> int:
        return self._parser.buffered

    def received(self, data: bytes) -> None:
        self._parser.feed(data)
        while not self._connection.busy and (request := self._parser.next_request()):
            if self._keyspace is None:  # the parser has seen to it that this is VALIDATE
                self._keyspace = self._find_keyspace()
                self._keyspace.enter(self._client)
                self._connection.established()
            elif reply := self._act(self._keyspace, request):
                self._connection.write(*reply)

    def closed(self) -> None:
        if self._keyspace is not None:
            self._keyspace.leave(self._client)

    def _act(self, space: Keyspace, request: Request) -> Sequence[bytes]:
        client = self._client
        whole: list[Any] = [request.op, *request.fields]
        match whole:
            case Op.SET, key, value:
                space.set(client, {key: value})
            case Op.MULTI_SET, items:
                space.set(client, items)
            case Op.APPEND, key, value:
                space.append(client, key, value)
            case Op.COMPARE_SET, key, expected, desired:
                return string(space.compare_set(client, key, expected, desired))
            case Op.ADD, key, amount:
                return [INT64.pack(space.add(client, key, amount))]
            case Op.DELETE_KEY, key:
                return [INT64.pack(space.delete(key))]
            case Op.GET, key:
                return string(space.get(client, key) or b"")
            case Op.MULTI_GET, keys:
                return self._strings([space.get(client, key) or b"" for key in keys])
            case Op.CHECK, keys:
                return [MISSING if space.missing(client, keys) else READY]
            case (Op.GET_NUM_KEYS,):
                return [INT64.pack(space.key_count())]
            case (Op.LIST_KEYS,):
                names = (piece for key in space.keys() for piece in key_string(key))  # noqa: SIM118
                return [INT64.pack(space.key_count()), b"".join(names)]
            case Op.WAIT | Op.BARRIER, *_ if client.waits:
                raise ProtocolError("a TCPStore client began a second wait before its first had ended")
            case Op.WAIT, keys:
                space.wait(client, keys)
            case Op.BARRIER, key, size:
                space.barrier(client, key, size)
            case (Op.CANCEL_WAIT,):
                space.cancel_wait(client)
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

    def _strings(self, values: list[bytes]) -> list[bytes]:
        # One large value can be asked for any number of times.
        if (size := sum(map(len, values))) > (limit := self._limits.max_frame):
            raise ProtocolError(f"the reply to a TCPStore multi_get has {size} bytes; the limit is {limit}")
        return [piece for value in values for piece in string(value)]
