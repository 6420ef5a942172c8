"""Gives NCCL the dense row-major memory that it needs: the array's own, or else a packed copy."""

import math
from typing import Any

import cupy

from pgcomm._backends.gpu import kernels
from pgcomm._backends.gpu.arrays import GpuArray
from pgcomm._backends.gpu.streams import Event, stream_handle


class Staging:
    """For one launch, on the owner's thread. It keeps its arrays alive."""

    def __init__(self, stream: int) -> None:
        self.stream = stream
        self._dense: dict[GpuArray, Any] = {}
        self._to_unpack: list[GpuArray] = []

    def read(self, array: GpuArray) -> int:
        """The address of its elements."""
        address = self._address(array)
        if self._dense[array] is not array.data:
            kernels.copy_strided(self._dense[array], _as_words(array.data))
        return address

    def write(self, array: GpuArray) -> int:
        """Where to put its elements. For an array that was read, that is the same place."""
        address = self._address(array)
        if self._dense[array] is not array.data:
            self._to_unpack.append(array)
        return address

    def allocate(self, like: GpuArray, rows: list[int]) -> list[GpuArray]:
        """Results whose first dimensions were not known at the call."""
        arrays = [like.new((count, *like.data.shape[1:])) for count in rows]
        Event(like.gpu, stream_handle(like.stream)).precede(self.stream)
        return arrays

    def unpack(self) -> None:
        # Loading a kernel for the first time may wait for the NCCL kernel before it. That cannot deadlock:
        # the peers launch theirs without waiting for this thread.
        for array in self._to_unpack:
            kernels.copy_strided(_as_words(array.data), self._dense[array])

    def _address(self, array: GpuArray) -> int:
        if array not in self._dense:
            data = array.data
            if data.flags.c_contiguous or not data.size:
                self._dense[array] = data
            else:
                words = _as_words(data)
                self._dense[array] = cupy.empty(words.shape, words.dtype)
        return int(self._dense[array].data.ptr)


def _as_words(data: Any) -> Any:
    """The same bytes as aligned unsigned integers, which CuPy can copy whatever the dtype is."""
    width = math.gcd(8, data.itemsize, data.data.ptr, *data.strides)
    shape, strides = data.shape, data.strides
    if width != data.itemsize:
        shape, strides = (*shape, data.itemsize // width), (*strides, width)
    return cupy.ndarray(shape, f"u{width}", data.data, strides)
