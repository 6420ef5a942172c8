"""The requests of torch 2.2 and later: one opcode byte, and then fields with no overall length."""

import enum
import struct
from collections.abc import Generator
from typing import Any, NamedTuple, TypeVar

from pgproto.errors import ProtocolError
from pgserver.core.limits import Limits

T = TypeVar("T")
Reading = Generator[int, bytes, T]  # yields how many bytes it needs next, and is sent them

MAGIC = 0x3C85F7CE
MAX_KEYS = 131_072  # in one request, as in torch's own server
INT64 = struct.Struct("<q")
_FIELDS_AT_ONCE = 1000
_ITEM_COST = 64  # the memory that holds a parsed string, beyond its bytes


class Op(enum.IntEnum):
    VALIDATE = 0
    SET = 1
    COMPARE_SET = 2
    GET = 3
    ADD = 4
    CHECK = 5
    WAIT = 6
    GET_NUM_KEYS = 7
    DELETE_KEY = 8
    APPEND = 9
    MULTI_GET = 10
    MULTI_SET = 11
    CANCEL_WAIT = 12
    PING = 13
    QUEUE_PUSH = 14
    QUEUE_POP = 15
    QUEUE_LEN = 16
    LIST_KEYS = 17
    BARRIER = 18


_FIELDS: dict[int, tuple[str, ...]] = {
    Op.SET: ("key", "value"),
    Op.COMPARE_SET: ("key", "value", "value"),
    Op.GET: ("key",),
    Op.ADD: ("key", "integer"),
    Op.CHECK: ("keys",),
    Op.WAIT: ("keys",),
    Op.GET_NUM_KEYS: (),
    Op.DELETE_KEY: ("key",),
    Op.APPEND: ("key", "value"),
    Op.MULTI_GET: ("keys",),
    Op.MULTI_SET: ("items",),
    Op.CANCEL_WAIT: (),
    Op.PING: ("word",),
    Op.QUEUE_PUSH: ("key", "value"),
    Op.QUEUE_POP: ("key",),
    Op.QUEUE_LEN: ("key",),
    Op.LIST_KEYS: (),
    Op.BARRIER: ("key", "integer"),
}


class Request(NamedTuple):
    op: Op
    fields: list[Any]


class Parser:
    """Takes input split at any byte, and checks each length before it waits for that many."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._buffer = bytearray()
        self._parsed = 0  # of the request that is being read
        self._reading = self._opening()
        self._needed = next(self._reading)

    @property
    def buffered(self) -> int:
        return len(self._buffer) + self._parsed

    @property
    def ready(self) -> bool:
        """Whether `next_request` can get further."""
        return len(self._buffer) >= self._needed

    def feed(self, data: bytes) -> None:
        self._buffer += data

    def next_request(self) -> Request | None:
        """None if it needs more bytes or, for a long request, another call.

        Raises ProtocolError, after which the parser is of no more use.
        """
        for _ in range(_FIELDS_AT_ONCE):
            if len(self._buffer) < self._needed:
                break
            with memoryview(self._buffer) as view:
                piece = bytes(view[: self._needed])
            del self._buffer[: self._needed]
            try:
                self._needed = self._reading.send(piece)
            except StopIteration as stop:
                self._parsed, self._reading = 0, self._request()
                self._needed = next(self._reading)
                return stop.value  # type: ignore[no-any-return]
        return None

    def _opening(self) -> Reading[Request]:
        if (yield 5) != struct.pack("<BI", Op.VALIDATE, MAGIC):
            raise ProtocolError("it is no TCPStore client of torch 2.2 or later")
        return Request(Op.VALIDATE, [])

    def _request(self) -> Reading[Request]:
        (code,) = yield 1
        if code not in _FIELDS:
            raise ProtocolError(f"TCPStore operation {code} is unknown, or out of place")
        fields = []
        for kind in _FIELDS[code]:
            fields.append((yield from getattr(self, f"_{kind}")()))
        return Request(Op(code), fields)

    def _word(self) -> Reading[bytes]:
        return (yield 4)

    def _integer(self) -> Reading[int]:
        return int.from_bytes((yield 8), "little", signed=True)

    def _length(self, what: str, limit: int) -> Reading[int]:
        length = int.from_bytes((yield 8), "little")
        if length > limit:
            raise ProtocolError(f"a TCPStore request has {length} {what}; the limit is {limit}")
        return length

    def _string(self, what: str, limit: int) -> Reading[bytes]:
        length = yield from self._length(what, limit)
        if self._parsed + length > self._limits.max_frame + MAX_KEYS * _ITEM_COST:
            raise ProtocolError(f"a TCPStore request has over {self._limits.max_frame} bytes")
        data = yield length
        self._parsed += length + _ITEM_COST
        return data

    def _value(self) -> Reading[bytes]:
        return self._string("bytes in a value", self._limits.max_value)

    def _key(self) -> Reading[str]:
        """torch's keys are any bytes, and the core's are text."""
        return (yield from self._string("bytes in a key", self._limits.max_key)).decode("latin-1")

    def _keys(self) -> Reading[list[str]]:
        keys = []
        for _ in range((yield from self._length("keys", MAX_KEYS))):
            keys.append((yield from self._key()))
        return keys

    def _items(self) -> Reading[dict[str, bytes]]:
        items = {}
        for _ in range((yield from self._length("keys", MAX_KEYS))):
            key = yield from self._key()
            items[key] = yield from self._value()
        return items


def string(data: bytes) -> tuple[bytes, bytes]:
    return INT64.pack(len(data)), data


def key_string(key: str) -> tuple[bytes, bytes]:
    return string(key.encode("latin-1", "replace"))  # a pgcomm client may have written any text
