"""Copies within one process, in pieces, so that the loop gets its turns."""

from typing import Any

import numpy as np

from pgcomm._base.arrays import Array, HostArray
from pgcomm._runtime.steps import Steps
from pgcomm._transport.link import BYTE, CHUNK


def copy(source: HostArray, target: HostArray) -> Steps[None]:
    """Between arrays of one shape, with any strides."""
    if source.nbytes <= CHUNK or source.size == 1:
        target[...] = source
        return
    if source.strides == target.strides == (1,):
        step = 4 * CHUNK
        for start in range(0, source.size, step):
            target[start : start + step] = source[start : start + step]
            yield
        return
    axis = int(np.argmax(source.shape))  # halving the longest axis makes tiles, which suits a transpose
    middle = source.shape[axis] // 2
    for half in (slice(middle), slice(middle, None)):
        index = (slice(None),) * axis + (half,)
        yield from copy(source[index], target[index])
        yield


def flat(data: HostArray, dtype: np.dtype[Any]) -> HostArray:
    """A contiguous array as one dimension of `dtype`."""
    if data.ndim != 1:
        data = data.ravel()
    return data if data.dtype is dtype else data.view(dtype)


def flat_view(array: Array, dtype: np.dtype[Any]) -> HostArray | None:
    """The array's own memory as one dimension of `dtype`, if its elements lie in row-major order."""
    data: HostArray = array.data
    return flat(data, dtype) if data.flags.c_contiguous and array.in_native_order else None


def blank(array: Array, dtype: np.dtype[Any]) -> HostArray:
    """Room for the array's elements in row-major order."""
    return np.empty(array.data.nbytes // dtype.itemsize, dtype)


def pack(array: Array, dtype: np.dtype[Any]) -> Steps[HostArray]:
    packed = flat_view(array, dtype)
    if packed is None:
        packed = blank(array, dtype)
        yield from copy(array.data, _shaped(packed, array))
    return packed


def pack_now(array: Array) -> HostArray:
    """The bytes of an array that is small enough to copy in one go."""
    packed = blank(array, BYTE)
    _shaped(packed, array)[...] = array.data
    return packed


def unpack(packed: HostArray, array: Array) -> Steps[None]:
    yield from copy(_shaped(packed, array), array.data)


def _shaped(packed: HostArray, array: Array) -> HostArray:
    dtype = array.data.dtype
    native = dtype if array.in_native_order else dtype.newbyteorder("=")
    return np.ndarray(array.data.shape, native, packed)
