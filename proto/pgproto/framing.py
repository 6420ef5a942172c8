"""The preamble and the frames that follow it."""

import struct
from typing import NamedTuple

import msgpack

from pgproto.errors import ProtocolError
from pgproto.messages import KINDS, Message, Unknown
from pgproto.schema import from_fields, to_fields

MAGIC = b"\xc1PGC"
OLDEST_VERSION = 1
NEWEST_VERSION = 1

_PREAMBLE = struct.Struct(">4sHH")
_LENGTH = struct.Struct(">I")

PREAMBLE = _PREAMBLE.pack(MAGIC, OLDEST_VERSION, NEWEST_VERSION)
NO_LIMIT = 2**32 - 1


class Frame(NamedTuple):
    id: int  # 0 for a notice or an event, which has no reply
    message: Message | Unknown


def encode(request_id: int, message: Message) -> bytes:
    body: bytes = msgpack.packb((message.kind, request_id, message), default=to_fields)
    return _LENGTH.pack(len(body)) + body


class Decoder:
    """Reads the other side's preamble and then its frames, from bytes split anywhere."""

    __slots__ = ("_buffer", "max_frame", "version")

    def __init__(self, max_frame: int) -> None:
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
        with memoryview(buffer)[_LENGTH.size : end] as body:
            frame = _decode(body)
        del buffer[:end]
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
        del self._buffer[: _PREAMBLE.size]
        return True


def _decode(body: memoryview) -> Frame:
    try:
        parts = msgpack.unpackb(body)
    except (ValueError, TypeError, OverflowError, msgpack.UnpackException) as error:
        raise ProtocolError(f"a frame is not valid msgpack: {type(error).__name__}") from None
    if type(parts) is not list or len(parts) != 3:
        raise ProtocolError("a frame must be [kind, id, fields]")
    kind, request_id, fields = parts
    if type(kind) is not str or type(request_id) is not int or request_id < 0:
        raise ProtocolError("a frame's kind must be a string and its id an unsigned integer")
    known = KINDS.get(kind)
    return Frame(request_id, Unknown(kind) if known is None else from_fields(known, fields))
