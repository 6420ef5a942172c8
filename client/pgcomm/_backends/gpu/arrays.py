"""GPU arrays of any library, seen as CuPy arrays over the same memory."""

import contextlib
import ctypes
import functools
import sys
from collections.abc import Callable
from typing import Any

import cupy
import numpy as np

from pgcomm._backends.gpu import driver
from pgcomm._backends.gpu.streams import LEGACY_STREAM, for_any_thread, stream_handle
from pgcomm._base import arrays
from pgcomm._base.arrays import Array, Element, HostArray, Shape, element_of

_DLPACK_CUDA = (2, 13)  # device memory, and managed memory
_DLPACK_READ_ONLY = 1
_DLPACK_FLAGS_OFFSET = 24  # in DLManagedTensorVersioned, after the version, the context and the deleter
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class GpuArray(Array):
    """Make it on the caller's thread: current streams belong to threads."""

    __slots__ = ("gpu", "is_new", "stream", "writable")
    device = "cuda"

    def __init__(self, data: Any, element: Element, original: Any, writable: bool = True) -> None:
        super().__init__(data, element, original)
        self.gpu: int = data.data.device_id
        self.writable = writable
        self.is_new = False
        self.stream = self.current_stream()

    def current_stream(self) -> Any:
        """Where this array's library queues work for it."""
        return cupy.cuda.get_current_stream(self.gpu)

    def library_stream(self) -> Callable[[], Any]:
        """Gives `current_stream` or its handle, for CuPy's and torch's arrays, and does not keep this one."""
        return functools.partial(cupy.cuda.get_current_stream, self.gpu)

    def allocator(self, shape: Shape) -> Callable[[], Any]:
        """Its arrays come from the memory of the current stream. Call it while their device is current."""
        return functools.partial(cupy.empty, shape, self.data.dtype)

    def scratch(self, gpu: int, stream: Any) -> Any:
        """CuPy's pointer to as much memory, from its library. `gpu` and pgcomm's `stream` are current."""
        return cupy.cuda.alloc(self.data.nbytes)

    def new(self, shape: Shape) -> "GpuArray":
        """It comes from the memory of `self.stream`, on which its last user may still have work queued."""
        with driver.on_device(self.gpu):
            array = self._allocate(shape)
        array.is_new = True
        return array

    def _allocate(self, shape: Shape) -> "GpuArray":
        with self.stream:
            raw = cupy.cuda.alloc(int(np.prod(shape, dtype=np.int64)) * self.data.itemsize)
            data = cupy.ndarray(shape, self.data.dtype, raw)
            return GpuArray(data, self.element, data)

    def extent(self) -> HostArray:
        data = self.data
        extent = arrays.view_at(data.data.ptr, data.shape, data.strides, self.element.storage, None)
        if not self.writable:
            extent.flags.writeable = False
        return extent


class _Tensor(GpuArray):
    __slots__ = ()

    def current_stream(self) -> Any:
        return sys.modules["torch"].cuda.current_stream(self.gpu)

    def library_stream(self) -> Callable[[], Any]:
        # As torch's compiled kernels ask: making a Stream would take a quarter of a call's time.
        return functools.partial(sys.modules["torch"]._C._cuda_getCurrentRawStream, self.gpu)

    def allocator(self, shape: Shape) -> Callable[[], Any]:
        like = self.original
        return functools.partial(sys.modules["torch"].empty, shape, dtype=like.dtype, device=like.device)

    def scratch(self, gpu: int, stream: Any) -> Any:
        # torch's allocator may hold all of the GPU's memory, and leave none for CuPy's pool.
        torch, device = sys.modules["torch"], self.original.device if gpu == self.gpu else gpu
        with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr, device)):
            return _from_tensor(torch.empty((self.data.nbytes,), dtype=torch.uint8, device=device)).data.data

    def _allocate(self, shape: Shape) -> GpuArray:
        with sys.modules["torch"].cuda.stream(self.stream):
            return _from_tensor(self.allocator(shape)())


class _OnNamedStream(GpuArray):
    """An array whose CUDA array interface says which stream writes it."""

    __slots__ = ()

    def current_stream(self) -> Any:
        handle = self.original.__cuda_array_interface__["stream"]
        return cupy.cuda.Stream.from_external(_StreamHandle(handle))


class _StreamHandle(int):
    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, int(self)


def on_gpu(value: Any) -> GpuArray:
    """`value`, which is not in host memory, without a copy and without waiting for the GPU."""
    if isinstance(value, cupy.ndarray):
        return GpuArray(value, _element(value.dtype), value)
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        if not value.is_cuda:
            raise TypeError(f"this tensor is on {value.device}: move it to the host or to a CUDA device")
        return _from_tensor(value)
    # DLPack first: unlike the array interface, it knows bfloat16 and always orders streams.
    if hasattr(value, "__dlpack_device__"):
        return _from_dlpack(value)
    return _from_interface(value)


def _element(dtype: np.dtype[Any]) -> Element:
    if not dtype.isnative:
        raise TypeError(f"a GPU cannot compute with the byte order of {dtype}: convert the array")
    return element_of(dtype)


def _view(gpu: int, address: int, shape: Shape, strides: Shape | None, dtype: Any, owner: object) -> Any:
    memory = cupy.cuda.UnownedMemory(address, 0, owner, gpu)
    return cupy.ndarray(shape, dtype, cupy.cuda.MemoryPointer(memory, 0), strides)


def _from_tensor(tensor: Any) -> GpuArray:
    # Not by DLPack, which torch refuses for another device than the current one, and CuPy for fp8.
    element, address, strides = arrays.tensor_layout(tensor)
    dtype = f"u{element.storage.itemsize}" if element.kind == "V" else element.storage
    data = _view(tensor.get_device(), address, tuple(tensor.shape), strides, dtype, tensor.detach())
    return _Tensor(data, element, tensor)


def _from_dlpack(value: Any) -> GpuArray:
    kind, gpu = value.__dlpack_device__()
    if kind not in _DLPACK_CUDA:
        raise TypeError(f"this {type(value).__name__} is neither in host memory nor on a CUDA device")
    # The producer makes CuPy's current stream wait for its own, so from here on it is like a CuPy array.
    stream = for_any_thread(stream_handle(cupy.cuda.get_current_stream(gpu))) or LEGACY_STREAM
    with driver.on_device(gpu):
        try:
            capsule = value.__dlpack__(stream=stream, max_version=(1, 0))
        except TypeError:  # a producer from before DLPack 1.0
            capsule = value.__dlpack__(stream=stream)
        writable = not _is_read_only(capsule)
        data = cupy.from_dlpack(capsule)
    return GpuArray(data, _element(data.dtype), value, writable)


def _is_read_only(capsule: object) -> bool:
    """CuPy ignores this flag."""
    with contextlib.suppress(ValueError):  # the capsules of before DLPack 1.0 have another name, and no flags
        flags = _capsule_pointer(capsule, b"dltensor_versioned") + _DLPACK_FLAGS_OFFSET
        return bool(ctypes.c_uint64.from_address(flags).value & _DLPACK_READ_ONLY)
    return False


def _from_interface(value: Any) -> GpuArray:
    # Not by cupy.asarray, which makes the host wait for the array's stream.
    interface = value.__cuda_array_interface__
    if interface.get("mask") is not None:
        raise TypeError("a masked array would lose its mask: pass its data")
    dtype, shape = np.dtype(interface["typestr"]), tuple(interface["shape"])
    element = _element(dtype)
    address, read_only = interface["data"]
    # An empty array has no address.
    gpu = driver.device_of(address) if address else cupy.cuda.runtime.getDevice()
    data = _view(gpu, address, shape, interface.get("strides"), dtype, value)
    kind = GpuArray if interface.get("stream") is None else _OnNamedStream
    return kind(data, element, value, not read_only)
