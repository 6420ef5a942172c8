"""Plain data as bytes. Decoding runs no code, unlike pickle."""

import enum
from typing import Any

import msgpack
import numpy as np
from numpy.lib import format as npy

_SMALL = 256
_idle_packers: list[Any] = []


class _Kind(enum.IntEnum):
    TUPLE = 1
    BIG_INT = 2
    COMPLEX = 3
    ARRAY = 4
    SCALAR = 5


def encode(value: object) -> bytes:
    try:
        return _pack(value)
    except (RecursionError, ValueError) as error:
        raise TypeError(f"this object cannot travel (is it nested in itself?): {error}") from None


def decode(data: Any) -> Any:
    return msgpack.unpackb(data, ext_hook=_restore, strict_map_key=False, unicode_errors="surrogatepass")


def decode_each(encoded: list[bytes]) -> list[Any]:
    return decode(b"\xdd" + len(encoded).to_bytes(4) + b"".join(encoded))  # type: ignore[no-any-return]


def _pack(value: object) -> bytes:
    # Making a packer takes longer than a small object does. A nested tuple needs one of its own.
    try:
        packer = _idle_packers.pop()
    except IndexError:
        packer = msgpack.Packer(
            default=_substitute, strict_types=True, unicode_errors="surrogatepass", buf_size=_SMALL
        )
    packed: bytes = packer.pack(value)
    if len(packed) <= _SMALL:  # or it has grown its buffer
        _idle_packers.append(packer)
    return packed


def _substitute(value: object) -> object:
    if isinstance(value, np.generic) or type(value) is np.ndarray:
        array = np.asarray(value)
        if array.dtype.hasobject:
            raise TypeError("a NumPy array of objects cannot travel: convert it with tolist()")
        ours = array.dtype.isbuiltin == 2  # registered by another package, as bfloat16 is
        parts = [array.dtype.name if ours else npy.dtype_to_descr(array.dtype), array.shape, array.tobytes()]
        return _extension(_Kind.SCALAR if isinstance(value, np.generic) else _Kind.ARRAY, parts)
    if isinstance(value, tuple):
        return _extension(_Kind.TUPLE, list(value))
    if type(value) is int:
        return _extension(_Kind.BIG_INT, hex(value))
    if type(value) is complex:
        return _extension(_Kind.COMPLEX, [value.real, value.imag])
    if isinstance(value, dict):
        return dict(value)
    raise TypeError(
        f"an object of type {type(value).__name__} cannot travel: use None, bool, int, float, complex, str, "
        "bytes, list, tuple, dict, and NumPy scalars and arrays"
    )


def _extension(kind: _Kind, content: object) -> object:
    return msgpack.ExtType(int(kind), _pack(content))


def _restore(kind: int, data: bytes) -> object:
    content = decode(data)
    match _Kind(kind):
        case _Kind.TUPLE:
            return tuple(content)
        case _Kind.BIG_INT:
            return int(content, 16)
        case _Kind.COMPLEX:
            return complex(*content)
    description, shape, raw = content
    dtype = npy.descr_to_dtype(description)
    array = (np.frombuffer(raw, dtype).copy() if raw else np.zeros(shape, dtype)).reshape(shape)
    return array if kind == _Kind.ARRAY else array[()]
