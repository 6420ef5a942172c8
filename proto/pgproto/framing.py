"""The preamble and the frames that follow it."""

import dataclasses
import itertools
import struct
import threading
from typing import NamedTuple

import msgpack

from pgproto.errors import ProtocolError
from pgproto.messages import KINDS, Message, Unknown
from pgproto.schema import from_fields, to_fields
from pgproto.shape import Bounds, excess

MAGIC = b"\xc1PGC"
OLDEST_VERSION = 1
NEWEST_VERSION = 1

_PREAMBLE = struct.Struct(">4sHH")
_LENGTH = struct.Struct(">I")
_BIN32 = struct.Struct(">BI")

PREAMBLE = _PREAMBLE.pack(MAGIC, OLDEST_VERSION, NEWEST_VERSION)
NO_LIMIT = 2**32 - 1
LARGE = 2**16  # a value of this size is worth not copying


class Frame(NamedTuple):
    id: int  # 0 for a notice or an event, which has no reply
    message: Message | Unknown
    size: int = 0


class _Packers(threading.local):
    def __init__(self) -> None:
        self.pack = msgpack.Packer(default=to_fields).pack


_packers = _Packers()


def encode(request_id: int, message: Message) -> bytes:
    body: bytes = _packers.pack((message.kind, request_id, to_fields(message)))
    if len(body) > LARGE:
        _packers.pack = msgpack.Packer(default=to_fields).pack  # the old one would keep its grown buffer
    return _LENGTH.pack(len(body)) + body


def encode_in_pieces(request_id: int, message: Message) -> list[bytes]:
    """The bytes of `encode`, with each large value as a piece of its own: the very object, not a copy."""
    pieces: list[bytes] = []
    small = bytearray()
    packer = msgpack.Packer()

    def add(part: object) -> None:
        if isinstance(part, bytes) and len(part) >= LARGE:
            pieces.extend((bytes(small) + _BIN32.pack(0xC6, len(part)), part))
            small.clear()
        elif isinstance(part, list | tuple):
            small.extend(packer.pack_array_header(len(part)))
            for item in part:
                add(item)
        elif dataclasses.is_dataclass(part):
            fields = to_fields(part)
            small.extend(packer.pack_map_header(len(fields)))
            for item in itertools.chain(*fields.items()):
                add(item)
        else:
            small.extend(packer.pack(part))

    add((message.kind, request_id, message))
    pieces.append(bytes(small))
    return [_LENGTH.pack(sum(map(len, pieces))), *pieces]


class Decoder:
    """Reads the other side's preamble and then its frames, from bytes split anywhere."""

    __slots__ = ("_bounds", "_buffer", "max_frame", "version")

    def __init__(self, max_frame: int, bounds: Bounds | None = None) -> None:
        self._bounds = bounds
        self.max_frame = max_frame
        self.version: int | None = None
        self._buffer = bytearray()

    @property
    def buffered(self) -> int:
        return len(self._buffer)

    def feed(self, data: bytes) -> None:
        self._buffer += data

    def next_frame(self) -> Frame | None:
        """The next whole frame, or None if more bytes are needed. Raises ProtocolError."""
        buffer = self._buffer
        if (self.version is None and not self._read_preamble()) or len(buffer) < _LENGTH.size:
            return None
        (length,) = _LENGTH.unpack_from(buffer)
        if length > self.max_frame:
            raise ProtocolError(f"a frame of {length} bytes is over the limit of {self.max_frame}")
        end = _LENGTH.size + length
        if len(buffer) < end:
            return None
        body: bytearray | memoryview
        if length < LARGE:
            body = buffer[_LENGTH.size : end]
            del buffer[:end]
        else:
            body, self._buffer = memoryview(buffer)[_LENGTH.size : end], buffer[end:]
        too_much = self._bounds and excess(body, self._bounds)
        kind, request_id, fields = _unpack(body, too_much is not None)
        if too_much or (known := KINDS.get(kind)) is None:
            return Frame(request_id, Unknown(kind, too_much), length)
        return Frame(request_id, from_fields(known, fields), length)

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
        del self._buffer[: _PREAMBLE.size]
        return True


def _unpack(body: bytearray | memoryview, head_only: bool) -> tuple[str, int, object]:
    try:
        parts = _head(body) if head_only else msgpack.unpackb(body)
    except (ValueError, TypeError, OverflowError, msgpack.UnpackException) as error:
        raise ProtocolError(f"a frame is not valid msgpack: {type(error).__name__}") from None
    if type(parts) is not list or len(parts) != 3:
        raise ProtocolError("a frame must be [kind, id, fields]")
    kind, request_id, fields = parts
    if type(kind) is not str or type(request_id) is not int or request_id < 0:
        raise ProtocolError("a frame's kind must be a string and its id an unsigned integer")
    return kind, request_id, fields


def _head(body: bytearray | memoryview) -> list[object] | None:
    """The kind and the id, without reading the fields."""
    unpacker = msgpack.Unpacker(max_buffer_size=128)
    unpacker.feed(bytes(body[:128]))
    return [unpacker.unpack(), unpacker.unpack(), None] if unpacker.read_array_header() == 3 else None
