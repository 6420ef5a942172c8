"""The few CUDA driver calls that CuPy lacks, or makes without releasing the GIL."""

import contextlib
import ctypes
import functools
import uuid
from collections.abc import Iterator
from ctypes import POINTER, byref, c_char_p, c_int, c_uint, c_uint64, c_void_p
from typing import Any

_NOT_READY = 600
# After one of these a device runs nothing more: ECC, NVLink, and the ways in which a kernel can crash.
_FATAL = {214, 220, 700, 702, 710, 714, 715, 716, 717, 718, 719}
_THREAD_LOCAL_CAPTURE, _RELAXED_CAPTURE = 1, 2
_DEVICE_ORDINAL = 9  # CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
_LAZY_PEER_ACCESS = 1  # the only flag with which memory can be opened


class _IpcHandle(ctypes.Structure):
    _fields_ = (("reserved", ctypes.c_ubyte * 64),)


_PARAMETERS: dict[str, list[Any]] = {
    "cuInit": [c_uint],
    "cuDriverGetVersion": [POINTER(c_int)],
    "cuGetErrorName": [c_int, POINTER(c_char_p)],
    "cuDeviceGetCount": [POINTER(c_int)],
    "cuDeviceGet": [POINTER(c_int), c_int],
    "cuDeviceGetName": [c_char_p, c_int, c_int],
    "cuDeviceGetUuid_v2": [c_char_p, c_int],
    "cuDeviceGetPCIBusId": [c_char_p, c_int, c_int],
    "cuThreadExchangeStreamCaptureMode": [POINTER(c_int)],
    "cuDevicePrimaryCtxRetain": [POINTER(c_void_p), c_int],
    "cuCtxGetCurrent": [POINTER(c_void_p)],
    "cuCtxSetCurrent": [c_void_p],
    "cuEventQuery": [c_void_p],
    "cuIpcGetMemHandle": [POINTER(_IpcHandle), c_uint64],
    "cuIpcOpenMemHandle_v2": [POINTER(c_uint64), _IpcHandle, c_uint],
    "cuIpcCloseMemHandle": [c_uint64],
    "cuPointerGetAttribute": [c_void_p, c_int, c_uint64],
}


class DriverError(RuntimeError):
    """The driver is missing, or one of its calls failed."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


@functools.cache
def _library() -> ctypes.CDLL:
    try:
        library = ctypes.CDLL("libcuda.so.1")
        for name, parameters in _PARAMETERS.items():
            getattr(library, name).argtypes = parameters
    except (OSError, AttributeError) as error:
        raise DriverError(f"no usable NVIDIA driver: {error}") from None
    return library


def _check(name: str, status: int) -> None:
    if status:
        text = c_char_p()
        _library().cuGetErrorName(status, byref(text))
        raise DriverError(f"{name} failed with {(text.value or b'error').decode()} ({status})", status)


def _call(name: str, *arguments: Any) -> None:
    _check(name, getattr(_library(), name)(*arguments))


def version() -> int:
    """The newest CUDA that the driver supports, such as 12090 for 12.9."""
    number = c_int()
    _call("cuDriverGetVersion", byref(number))
    return number.value


def device_count() -> int:
    count = c_int()
    _call("cuInit", 0)
    _call("cuDeviceGetCount", byref(count))
    return count.value


def _device_handle(device: int) -> c_int:
    handle = c_int()
    _call("cuInit", 0)
    _call("cuDeviceGet", byref(handle), device)
    return handle


def device_name(device: int) -> str:
    name = ctypes.create_string_buffer(256)
    _call("cuDeviceGetName", name, len(name), _device_handle(device))
    return name.value.decode(errors="replace")


def device_uuid(device: int) -> str:
    """Names a GPU in every process, which its number does not."""
    raw = ctypes.create_string_buffer(16)
    _call("cuDeviceGetUuid_v2", raw, _device_handle(device))
    return str(uuid.UUID(bytes=raw.raw))


def device_bus(device: int) -> str:
    """Where its card sits. The MIG slices of one card have this in common, and not their UUID."""
    bus = ctypes.create_string_buffer(32)
    _call("cuDeviceGetPCIBusId", bus, len(bus), _device_handle(device))
    return bus.value.decode(errors="replace")


def device_of(pointer: int) -> int:
    device = c_int()
    _call("cuPointerGetAttribute", byref(device), _DEVICE_ORDINAL, pointer)
    return device.value


def export_memory(pointer: int) -> bytes:
    """A handle with which another process can open this allocation."""
    handle = _IpcHandle()
    _call("cuIpcGetMemHandle", byref(handle), pointer)
    return bytes(handle)


def open_memory(handle: bytes) -> int:
    """CuPy's own call refuses a handle that has a byte over 127."""
    pointer = c_uint64()
    _call("cuIpcOpenMemHandle_v2", byref(pointer), _IpcHandle.from_buffer_copy(handle), _LAZY_PEER_ACCESS)
    return pointer.value


def close_memory(pointer: int) -> None:
    _call("cuIpcCloseMemHandle", pointer)


@functools.cache
def _primary_context(device: int) -> int | None:
    context = c_void_p()
    _call("cuDevicePrimaryCtxRetain", byref(context), _device_handle(device))
    return context.value


@contextlib.contextmanager
def on_device(device: int) -> Iterator[None]:
    """Make `device` current on this thread, and afterwards what was current before.

    CuPy's `with Device(n)` restores a device number. On a thread that never chose one that number is 0, and
    restoring it creates a context, of hundreds of MB, on somebody else's GPU.
    """
    wanted, previous = _primary_context(device), c_void_p()
    _call("cuCtxGetCurrent", byref(previous))
    if previous.value == wanted:
        yield
        return
    _call("cuCtxSetCurrent", wanted)
    try:
        yield
    finally:
        _call("cuCtxSetCurrent", previous)


def ignore_captures(mode: int = _THREAD_LOCAL_CAPTURE) -> int:
    """For pgcomm's threads. Otherwise an event query there breaks a graph that another is capturing."""
    previous = c_int(mode)
    _call("cuThreadExchangeStreamCaptureMode", byref(previous))
    return previous.value


@contextlib.contextmanager
def ignoring_captures() -> Iterator[None]:
    """The same for a moment on a caller's thread, which may be capturing on another stream itself."""
    previous = ignore_captures(_RELAXED_CAPTURE)
    try:
        yield
    finally:
        ignore_captures(previous)


def is_fatal(error: Exception) -> bool:
    """For an error of the driver or of CuPy's runtime, which number these alike."""
    return getattr(error, "status", None) in _FATAL


def event_done(event: int) -> bool:
    """CuPy's own query hides faults, and holds the GIL while another thread may hold the driver's lock."""
    status = _library().cuEventQuery(event)
    if status == _NOT_READY:
        return False
    _check("cuEventQuery", status)
    return True
