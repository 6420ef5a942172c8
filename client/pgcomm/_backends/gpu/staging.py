"""Gives NCCL the dense row-major memory that it needs on its GPU: the array's own, or else a copy."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import cupy
from cupy.cuda import runtime

from pgcomm._backends.gpu import driver, kernels
from pgcomm._backends.gpu.arrays import GpuArray
from pgcomm._backends.gpu.streams import Event, borrowed_stream, for_any_thread, stream_handle


def needs_staging(array: GpuArray, device: int) -> bool:
    return bool(array.data.size) and not (array.gpu == device and array.data.flags.c_contiguous)


class Staging:
    """For one launch, on a thread where `device` and `stream` are current. It keeps its memory."""

    def __init__(self, device: int, stream: Any) -> None:
        self._device, self._stream = device, stream
        self._dense: dict[GpuArray, Any] = {}  # pointers, on the array's GPU
        self._here: dict[GpuArray, Any] = {}  # and on this one
        self._written: list[GpuArray] = []

    def read(self, array: GpuArray) -> int:
        """The address of its elements."""
        address = self._address(array)
        if needs_staging(array, self._device):
            if not array.data.flags.c_contiguous:
                with self._beside(array):
                    kernels.copy_strided(*self._packed_and_strided(array))
            if array.gpu != self._device:
                self.copy(address, self._dense[array].ptr, array.data.nbytes)
        return address

    def write(self, array: GpuArray) -> int:
        """Where to put its elements. For an array that was read, that is the same place."""
        if needs_staging(array, self._device):
            self._written.append(array)
        return self._address(array)

    def allocate(self, like: GpuArray, rows: list[int]) -> list[GpuArray]:
        """Results whose first dimensions were not known at the call."""
        arrays = [like.new((count, *like.data.shape[1:])) for count in rows]
        Event(like.gpu, for_any_thread(stream_handle(like.stream))).precede(self._stream.ptr)
        return arrays

    def room_for(self, array: GpuArray) -> Any:
        """A pointer to new memory on this GPU."""
        return array.scratch(self._device, self._stream)

    def copy(self, target: int, source: int, nbytes: int) -> None:
        if nbytes:
            runtime.memcpyAsync(target, source, nbytes, runtime.memcpyDefault, self._stream.ptr)

    def unpack(self) -> None:
        # Loading a kernel for the first time may wait for the NCCL kernel before it. That cannot deadlock:
        # the peers launch theirs without waiting for this thread.
        for array in self._written:
            if array.gpu != self._device:
                self.copy(self._dense[array].ptr, self._here[array].ptr, array.data.nbytes)
            if not array.data.flags.c_contiguous:
                with self._beside(array):
                    kernels.copy_strided(*self._packed_and_strided(array)[::-1])

    def _address(self, array: GpuArray) -> int:
        data = array.data
        if not needs_staging(array, self._device):
            return int(data.data.ptr)
        if array not in self._here:
            self._dense[array] = data.data
            if not data.flags.c_contiguous:
                with self._beside(array) as stream:
                    self._dense[array] = array.scratch(array.gpu, stream)
            elsewhere = array.gpu != self._device
            self._here[array] = self.room_for(array) if elsewhere else self._dense[array]
        return int(self._here[array].ptr)

    def _packed_and_strided(self, array: GpuArray) -> tuple[Any, Any]:
        words = _as_words(array.data)
        return cupy.ndarray(words.shape, words.dtype, self._dense[array]), words

    @contextlib.contextmanager
    def _beside(self, array: GpuArray) -> Iterator[Any]:
        """Makes a stream of the array's GPU current, whose work takes its place in this launch."""
        if array.gpu == self._device:
            yield self._stream
            return
        before = Event(self._device, self._stream.ptr)
        with driver.on_device(array.gpu), borrowed_stream(array.gpu) as stream, stream:
            before.precede(stream.ptr)
            yield stream
            after = Event(array.gpu, stream.ptr)
        after.precede(self._stream.ptr)


def _as_words(data: Any) -> Any:
    """The same bytes as aligned unsigned integers, which CuPy can copy whatever the dtype is."""
    width = math.gcd(8, data.itemsize, data.data.ptr, *data.strides)
    shape, strides = data.shape, data.strides
    if width != data.itemsize:
        shape, strides = (*shape, data.itemsize // width), (*strides, width)
    return cupy.ndarray(shape, f"u{width}", data.data, strides)
