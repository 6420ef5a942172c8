"""An array whose elements do not lie as they travel goes by way of a packed copy, which the core makes."""

import functools
from typing import Any, NamedTuple

import numpy as np

from pgcomm._base.arrays import Array, HostArray

Copies = tuple[tuple[HostArray, HostArray, bool], ...]  # source, target, and whether to swap the bytes


class Staged(NamedTuple):
    memory: HostArray | None  # contiguous
    packing: Copies = ()
    unpacking: Copies = ()


def stage(array: Array | None) -> Staged:
    if array is None:
        return Staged(None)
    data: HostArray = array.data
    runs = data.dtype.names and _fields_beside_gaps(data.dtype)
    if data.flags.c_contiguous and array.in_native_order and not runs:
        return Staged(data)
    swap = not array.in_native_order
    packed = (np.zeros if runs else np.empty)(data.shape, data.dtype)
    if runs:  # a gap may be a field that this view leaves out
        pairs = [(data.getfield(*run), packed.getfield(*run)) for run in runs]
    elif swap and array.element.kind == "c":
        pairs = [(data.real, packed.real), (data.imag, packed.imag)]
    else:
        pairs = [(data, packed)]
    return Staged(packed, tuple((a, b, swap) for a, b in pairs), tuple((b, a, swap) for a, b in pairs))


@functools.lru_cache(256)
def _fields_beside_gaps(dtype: np.dtype[Any]) -> list[tuple[np.dtype[Any], int]]:
    """The runs of bytes that belong to fields, with their offsets. Empty if that is all of them."""
    used = _used_bytes(dtype)
    edges = np.flatnonzero(np.diff(used, prepend=False, append=False)).reshape(-1, 2).tolist()
    return [] if used.all() else [(np.dtype((np.void, end - start)), start) for start, end in edges]


def _used_bytes(dtype: np.dtype[Any]) -> HostArray:
    if dtype.subdtype is not None:
        return np.resize(_used_bytes(dtype.base), dtype.itemsize)
    used = np.full(dtype.itemsize, dtype.fields is None)
    for field, offset, *_ in (dtype.fields or {}).values():
        used[offset : offset + field.itemsize] |= _used_bytes(field)
    return used
