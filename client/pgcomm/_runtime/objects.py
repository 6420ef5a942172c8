"""Plain data as bytes. Decoding runs no code, unlike pickle.

It is msgpack. What that lacks is a list whose first item tells its kind. Large arrays and bytes are not
encoded: they are listed as `bulk`, in the order in which the decoder makes room for them.
"""

import enum
import importlib
from collections.abc import Generator, Iterable, Sequence
from typing import Any

import msgpack
import numpy as np

from pgcomm._base import arrays
from pgcomm._base.arrays import Array, HostArray
from pgcomm._native import core

DEEPEST = 256
BULKY = 32 * 1024
_AT_ONCE = 16 * 1024  # bytes to decode between turns of the loop
_SMALL = 256
_UNPACKING = {"strict_map_key": False, "unicode_errors": "surrogatepass"}
_TYPES = "None, bool, int, float, complex, str, bytes, list, tuple, set, dict, NumPy arrays and CPU tensors"

_idle_packers: list[Any] = []


class _Kind(enum.Enum):
    TUPLE, SET, FROZENSET, DICT, BIG_INT, COMPLEX, BYTES, ARRAY, SCALAR, TENSOR = range(10)


_MARKS = {kind: msgpack.ExtType(kind.value, b"") for kind in _Kind}
_KINDS = list(_Kind)
_COLLECTIONS = {tuple: _Kind.TUPLE, set: _Kind.SET, frozenset: _Kind.FROZENSET}


class _Refused(Exception):
    def __init__(self, what: str, advice: str) -> None:
        self.what, self.advice = what, advice
        self.path: list[object] = []  # from the inside out


def encode(value: object, bulk: list[Array] | None = None) -> bytes:
    """Without a list for the `bulk`, everything is encoded."""
    try:
        plain = _plain(value, DEEPEST, bulk)
    except _Refused as refused:
        where = f" at {indexing(refused.path[::-1])}" if refused.path else ""
        raise TypeError(f"{refused.what}{where} cannot travel: {refused.advice}") from None
    # Making a packer takes longer than a small object does.
    try:
        packer = _idle_packers.pop()
    except IndexError:
        packer = msgpack.Packer(unicode_errors="surrogatepass", buf_size=_SMALL)
    try:
        packed: bytes = packer.pack(plain)
    except ValueError:
        raise ValueError("one str in an object may take at most 4 GiB: send it as bytes") from None
    if len(packed) <= _SMALL:  # or it has grown its buffer
        _idle_packers.append(packer)
    return packed


def decode(data: Any) -> Any:
    """At once, for something small that has no bulk."""
    return msgpack.unpackb(data, ext_hook=_kind, list_hook=_restore, **_UNPACKING)


def decode_each(encoded: list[bytes]) -> list[Any]:
    return decode(b"\xdd" + len(encoded).to_bytes(4) + b"".join(encoded))  # type: ignore[no-any-return]


def decode_in_turns(data: Any, bulk: list[Array]) -> Generator[None, None, Any]:
    """The object is whole once the caller has filled what this adds to `bulk`."""
    whole = memoryview(data)
    unpacker = msgpack.Unpacker(
        ext_hook=_kind,
        list_hook=lambda items: _restore(items, bulk),
        max_buffer_size=len(whole),
        **_UNPACKING,
    )
    for start in range(0, len(whole), _AT_ONCE):
        unpacker.feed(whole[start : start + _AT_ONCE])
        for value in unpacker:
            return value
        yield
    raise ValueError("the object is cut short")


def indexing(path: Sequence[object]) -> str:
    shown = [f"[{key!r}]" for key in path]
    return "".join(shown if len(shown) <= 16 else [*shown[:8], "...", *shown[-8:]])


def _plain(value: Any, depth: int, bulk: list[Array] | None) -> Any:
    """`value` in the types that msgpack carries unchanged."""
    if core.is_plain(value, depth, BULKY):
        return value
    if not isinstance(value, dict | list | tuple | set | frozenset):
        return _leaf(value, bulk)
    if not depth:
        raise _Refused(f"what is nested over {DEEPEST} deep, or in itself,", "flatten it")
    # What is hashed must be whole when it is made, so it has no bulk.
    bulk = None if isinstance(value, set | frozenset) else bulk
    items: list[Any] = []
    key: object = None
    pairs: Iterable[tuple[Any, Any]] = value.items() if isinstance(value, dict) else enumerate(value)
    try:
        for key, item in pairs:
            if isinstance(value, dict):
                items.append(_plain(key, depth - 1, None))
            items.append(_plain(item, depth - 1, bulk))
    except _Refused as refused:
        refused.path.append(key)
        raise
    if isinstance(value, list):
        return items
    kind = next((kind for base, kind in _COLLECTIONS.items() if isinstance(value, base)), _Kind.DICT)
    return [_MARKS[kind], *items]


def _leaf(value: Any, bulk: list[Array] | None) -> Any:
    if isinstance(value, np.generic) or type(value) is np.ndarray or arrays.is_tensor(value):
        return _array(value, bulk)
    if type(value) is int:
        return [_MARKS[_Kind.BIG_INT], hex(value)]
    if type(value) is complex:
        return [_MARKS[_Kind.COMPLEX], value.real, value.imag]
    if type(value) is bytes and bulk is not None:
        bulk.append(arrays.of_numpy(np.frombuffer(value, np.uint8)))
        return [_MARKS[_Kind.BYTES], len(value)]
    if type(value) in (bytes, bytearray, memoryview):
        return bytes(value)
    advice = (
        "convert it with dataclasses.asdict" if hasattr(value, "__dataclass_fields__") else f"use {_TYPES}"
    )
    raise _Refused(f"an object of type {type(value).__name__}", advice)


def _array(value: Any, bulk: list[Array] | None) -> Any:
    if arrays.is_tensor(value):
        try:
            array = arrays.on_host(value.resolve_conj().resolve_neg())
        except TypeError as error:
            raise _Refused("the tensor", str(error)) from None
        if array is None:
            raise _Refused(f"the tensor on {value.device}", "call cpu() on it, or use broadcast_state")
        kind, data, dtype = _Kind.TENSOR, array.data, array.element.name
    elif value.dtype.hasobject:
        raise _Refused(f"the NumPy array of dtype {value.dtype}", "convert it with tolist()")
    else:
        kind = _Kind.SCALAR if isinstance(value, np.generic) else _Kind.ARRAY
        data = np.asarray(value)
        dtype = _describe(data.dtype)
    if bulk is None or data.nbytes < BULKY or kind is _Kind.SCALAR:
        return [_MARKS[kind], dtype, data.shape, _bytes_of(data)]
    bulk.append(arrays.of_numpy(data))
    return [_MARKS[kind], dtype, data.shape, None]


def _bytes_of(data: HostArray) -> bytes:
    if data.dtype.names and (runs := arrays.fields_beside_gaps(data.dtype)):
        data, view = np.zeros(data.shape, data.dtype), data  # a gap may be a field that the view leaves out
        for run in runs:
            data.getfield(*run)[...] = view.getfield(*run)
    return data.tobytes()


def _describe(dtype: np.dtype[Any]) -> Any:
    if dtype.subdtype is not None:
        return [_describe(dtype.base), list(dtype.shape)]
    if dtype.fields is None or dtype.names is None:
        return dtype.name if dtype.isbuiltin == 2 else dtype.str  # 2: of another package, as bfloat16 is
    fields = [dtype.fields[name] for name in dtype.names]
    formats, offsets = [_describe(field[0]) for field in fields], [field[1] for field in fields]
    return {"names": list(dtype.names), "formats": formats, "offsets": offsets, "itemsize": dtype.itemsize}


def _dtype_of(description: Any) -> np.dtype[Any]:
    if isinstance(description, str):
        return arrays.dtype_named(description)
    if isinstance(description, list):
        return np.dtype((_dtype_of(description[0]), tuple(description[1])))
    return np.dtype(description | {"formats": [_dtype_of(each) for each in description["formats"]]})  # type: ignore[no-any-return]


def _kind(code: int, _: bytes) -> _Kind:
    return _KINDS[code]


def _restore(items: list[Any], bulk: list[Array] | None = None) -> Any:
    if not items or type(kind := items[0]) is not _Kind:
        return items
    del items[0]
    match kind:
        case _Kind.TUPLE:
            return tuple(items)
        case _Kind.SET:
            return set(items)
        case _Kind.FROZENSET:
            return frozenset(items)
        case _Kind.DICT:
            return dict(zip(items[::2], items[1::2], strict=True))
        case _Kind.BIG_INT:
            return int(items[0], 16)
        case _Kind.COMPLEX:
            return complex(*items)
        case _Kind.BYTES:
            (made, data), raw = _new_bytes(*items), None
        case _:
            (made, data), raw = _new_array(kind, *items[:2]), items[2]
    if raw is None:
        assert bulk is not None
        bulk.append(arrays.of_numpy(data))
    elif raw:
        data.reshape(-1).view(np.uint8)[:] = np.frombuffer(raw, np.uint8)
    return made[()] if kind is _Kind.SCALAR else made


def _new_bytes(length: int) -> tuple[Any, HostArray]:
    """Nobody else has seen them yet, so they may be written."""
    made = bytes(length)
    address = arrays.address_of(np.frombuffer(made, np.uint8))
    return made, arrays.view_at(address, (length,), None, np.dtype(np.uint8), made)


def _new_array(kind: _Kind, dtype: Any, shape: list[int]) -> tuple[Any, HostArray]:
    if kind is _Kind.TENSOR:
        torch = importlib.import_module("torch")
        tensor = torch.empty(shape, dtype=getattr(torch, dtype), device="cpu")
        return tensor, arrays.of_tensor(tensor).data
    array = np.zeros(shape, _dtype_of(dtype))
    return array, array
