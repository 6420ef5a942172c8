"""The preamble and the frames that follow it."""

import dataclasses
import functools
import itertools
import re
import struct
import threading
from collections.abc import Iterator
from typing import NamedTuple, get_args

import msgpack

from pgproto.errors import ProtocolError
from pgproto.limits import FRAME_OVERHEAD
from pgproto.messages import KINDS, Arrive, Excess, Message, StoreRequest, Unknown
from pgproto.schema import from_fields, to_fields
from pgproto.shape import Body, Bounds, excess, plainly_within

MAGIC = b"\xc1PGC"
OLDEST_VERSION = 1
NEWEST_VERSION = 1

_PREAMBLE = struct.Struct(">4sHH")
_LENGTH = struct.Struct(">I")
_unpack_length = _LENGTH.unpack_from
_BIN32 = struct.Struct(">BI")
_MAY_BE_LARGE = frozenset(request.kind for request in get_args(StoreRequest))
_NOT_MSGPACK = (ValueError, TypeError, OverflowError, msgpack.UnpackException)
_ARRIVE: bytes = msgpack.packb((Arrive.kind, None, None))[:-2]  # what such a frame has before its id
_ID = re.compile(rb"([\0-\x7f])|\xcc(.)|\xcd(..)|\xce(....)", re.DOTALL)
_last_arrival: tuple[bytes, Message | Unknown] = (b"\xc1", Unknown(""))

PREAMBLE = _PREAMBLE.pack(MAGIC, OLDEST_VERSION, NEWEST_VERSION)
NO_LIMIT = 2**32 - 1
LARGE = 2**16  # a value of this size is worth not copying


class Frame(NamedTuple):
    id: int  # 0 for a notice or an event, which has no reply
    message: Message | Unknown
    size: int = 0


_new_frame = functools.partial(tuple.__new__, Frame)  # a third of the time of `Frame()`


class _Packers(threading.local):
    def __init__(self) -> None:
        self.pack = msgpack.Packer(default=to_fields).pack


_packers = _Packers()


def encode(request_id: int, message: Message) -> bytes:
    body: bytes = _packers.pack((message.kind, request_id, to_fields(message)))
    if len(body) > LARGE:
        _packers.pack = msgpack.Packer(default=to_fields).pack  # the old one would keep its grown buffer
    return _LENGTH.pack(len(body)) + body


def pack_in_pieces(document: object) -> Iterator[bytes]:
    """Its msgpack, bit by bit. Each large value is a piece of its own: the very object, not a copy."""
    small, packer = bytearray(), msgpack.Packer()

    def add(part: object) -> Iterator[bytes]:
        if isinstance(part, bytes) and len(part) >= LARGE:
            yield bytes(small) + _BIN32.pack(0xC6, len(part))
            yield part
            small.clear()
        elif isinstance(part, list | tuple):
            small.extend(packer.pack_array_header(len(part)))
            for item in part:
                if type(item) is str or (type(item) is bytes and len(item) < LARGE):  # there may be very many
                    small.extend(packer.pack(item))
                else:
                    yield from add(item)
                if len(small) >= LARGE // 4:
                    yield bytes(small)
                    small.clear()
        elif dataclasses.is_dataclass(part):
            fields = to_fields(part)
            small.extend(packer.pack_map_header(len(fields)))
            for item in itertools.chain(*fields.items()):
                yield from add(item)
        else:
            small.extend(packer.pack(part))

    yield from add(document)
    yield bytes(small)


def header(length: int) -> bytes:
    """What goes before the msgpack of a frame."""
    return _LENGTH.pack(length)


class Decoder:
    """Reads the other side's preamble and then its frames, from bytes split anywhere.

    With `bounds`, a frame that is beyond them comes as `Unknown`, and a large one takes several calls.
    """

    __slots__ = ("_bounds", "_buffer", "_start", "buffered", "max_frame", "version", "working")

    def __init__(self, max_frame: int, bounds: Bounds | None = None) -> None:
        self._bounds = bounds
        self.max_frame = max_frame
        self.version: int | None = None
        self.buffered = 0
        self.working: Iterator[Frame | None] | None = None  # set while a frame needs more calls, not bytes
        self._buffer: bytes | bytearray = b""  # as it was fed, until more is fed before it is used up
        self._start = 0

    def feed(self, data: bytes) -> None:
        if not self.buffered:
            self._buffer, self._start = bytes(data), 0
        elif isinstance(self._buffer, bytearray):
            del self._buffer[: self._start]
            self._buffer += data
            self._start = 0
        elif data:
            self._buffer, self._start = bytearray(self._buffer[self._start :]) + data, 0
        self.buffered += len(data)

    def next_frame(self) -> Frame | None:
        """The next whole frame, if there is one yet. Raises ProtocolError."""
        if self.working is None:
            if (self.version is None and not self._read_preamble()) or self.buffered < 4:
                return None
            buffer, start = self._buffer, self._start + 4
            (length,) = _unpack_length(buffer, start - 4)
            if length > self.max_frame:
                raise ProtocolError(f"a frame of {length} bytes is over the limit of {self.max_frame}")
            if self.buffered < 4 + length:
                return None
            end = self._start = start + length
            body: Body = buffer[start:end] if length < LARGE else memoryview(buffer)[start:end]
            if length >= LARGE or end == len(buffer):
                self._buffer, self._start = buffer[end:], 0
            if self._bounds is None:
                self.buffered -= 4 + length
                return _frame(_unpack(body), length)
            if frame := _read_small(body, self._bounds):
                self.buffered -= 4 + length
                return frame
            self.working = _read_in_steps(body, self._bounds)
        if frame := next(self.working):
            self.working, self.buffered = None, len(self._buffer) - self._start
        return frame

    def _read_preamble(self) -> bool:
        start = bytes(self._buffer[: len(MAGIC)])
        if not MAGIC.startswith(start):
            raise ProtocolError(f"it does not speak the pgcomm protocol (it began with {start!r})")
        if len(self._buffer) < _PREAMBLE.size:
            return False
        _, oldest, newest = _PREAMBLE.unpack_from(self._buffer)
        version = min(newest, NEWEST_VERSION)
        if version < max(oldest, OLDEST_VERSION):
            raise ProtocolError(
                f"it speaks protocol versions {oldest} to {newest} and this side "
                f"{OLDEST_VERSION} to {NEWEST_VERSION}: upgrade the older one"
            )
        self.version = version
        self._start = _PREAMBLE.size
        self.buffered -= _PREAMBLE.size
        return True


def _read_small(body: Body, bounds: Bounds) -> Frame | None:
    """None if it has to be measured first.

    All ranks send a barrier in the same bytes but for the id, so they share the message that was read last.
    """
    global _last_arrival
    if type(body) is bytes and body.startswith(_ARRIVE):
        fields, message = _last_arrival
        if body.endswith(fields) and (
            request_id := _ID.fullmatch(body, len(_ARRIVE), len(body) - len(fields))
        ):
            return _new_frame((int.from_bytes(request_id[request_id.lastindex or 0]), message, len(body)))
    if not plainly_within(body, bounds):
        return None
    frame = _frame(_unpack(body), len(body))
    if type(body) is bytes and body.startswith(_ARRIVE) and (request_id := _ID.match(body, len(_ARRIVE))):
        _last_arrival = body[request_id.end() :], frame.message
    return frame


def _read_in_steps(body: Body, bounds: Bounds) -> Iterator[Frame | None]:
    length = len(body)
    if length > FRAME_OVERHEAD and _head(body)[0] not in _MAY_BE_LARGE:
        too_much: Excess | None = "size"
    else:
        too_much = yield from excess(body, bounds)
    if too_much:
        kind, request_id = _head(body)
        yield Frame(request_id, Unknown(kind, too_much), length)
    parts = _unpack(body)
    if length >= LARGE:
        yield None
    yield _frame(parts, length)


def _unpack(body: Body) -> object:
    try:
        return msgpack.unpackb(body)
    except _NOT_MSGPACK as error:
        raise ProtocolError(f"a frame is not valid msgpack: {type(error).__name__}") from None


def _frame(parts: object, length: int) -> Frame:
    if type(parts) is not list or len(parts) != 3:
        raise ProtocolError("a frame must be [kind, id, fields]")
    kind, request_id, fields = parts
    if type(kind) is not str or type(request_id) is not int or request_id < 0:
        raise ProtocolError("a frame's kind must be a string and its id an unsigned integer")
    known = KINDS.get(kind)
    return _new_frame((request_id, Unknown(kind) if known is None else from_fields(known, fields), length))


def _head(body: Body) -> tuple[str, int]:
    """The kind and the id, without reading the fields."""
    unpacker = msgpack.Unpacker(max_buffer_size=128)
    unpacker.feed(bytes(body[:128]))
    try:
        match unpacker.read_array_header(), unpacker.unpack(), unpacker.unpack():
            case 3, str(kind), int(request_id) if request_id >= 0:
                return kind, int(request_id)
    except _NOT_MSGPACK:
        pass
    raise ProtocolError("a frame must be [kind, id, fields]")
