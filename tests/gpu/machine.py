"""What the tests do inside a rank process, on a real GPU or a stand-in."""

import contextlib
import ctypes
import os
import threading
import time

import numpy as np

from tests.gpu import standin

MOST_RANKS = 4

device = None
real = None


def prepare(own_device):
    global device, real
    device, real = own_device, "STANDIN_DIR" not in os.environ
    if not real:
        standin.install()
    import cupy

    cupy.cuda.Device(device).use()


def up(values, dtype=np.float32):
    """A CuPy array on the current device. Needs no kernel, and leaves nothing queued."""
    import cupy

    values = np.array(values, dtype, order="C")
    array = cupy.ndarray(values.shape, values.dtype, cupy.cuda.alloc(values.nbytes))
    if values.nbytes:
        array.data.copy_from_host_async(values.ctypes.data, values.nbytes)
        cupy.cuda.get_current_stream().synchronize()
    return array


def down(array):
    """The values of a CuPy array with any strides, as the current stream sees them. Needs no kernel."""
    import cupy

    if not array.size:
        return np.empty(array.shape, array.dtype)
    reaches = [stride * (count - 1) for stride, count in zip(array.strides, array.shape, strict=True)]
    below, above = -sum(min(each, 0) for each in reaches), sum(max(each, 0) for each in reaches)
    raw, stream = np.empty(below + above + array.itemsize, np.uint8), cupy.cuda.get_current_stream()
    runtime = cupy.cuda.runtime
    runtime.memcpyAsync(raw.ctypes.data, array.data.ptr - below, raw.size, runtime.memcpyDefault, stream.ptr)
    stream.synchronize()
    return np.ndarray(array.shape, array.dtype, raw, below, array.strides).copy()


def copy_on(stream, target, source):
    target.data.copy_from_device_async(source.data, source.nbytes, stream)


_SPIN = """
extern "C" __global__ void spin(volatile int *stop) { while (!*stop) {} }
"""


@contextlib.contextmanager
def busy(stream):
    """Queue a kernel on `stream` that runs until the block ends."""
    if not real:
        with standin.busy(stream):
            yield
        return
    import cupy

    pinned = cupy.cuda.alloc_pinned_memory(4)
    stop = np.frombuffer(pinned, np.int32, 1)
    stop[0] = 0
    cupy.RawKernel(_SPIN, "spin")((1,), (1,), (np.uint64(pinned.ptr),), stream=stream)
    try:
        yield
    finally:
        stop[0] = 1
        _lent.append(pinned)


_lent = []  # the kernel may look at its flag after the block


def contexts():
    """The devices on which this process has a context."""
    cuda, found = ctypes.CDLL("libcuda.so.1"), set()
    count, handle, flags, active = (ctypes.c_int() for _ in range(4))
    assert cuda.cuDeviceGetCount(ctypes.byref(count)) == 0
    for each in range(count.value):
        assert cuda.cuDeviceGet(ctypes.byref(handle), each) == 0
        assert cuda.cuDevicePrimaryCtxGetState(handle, ctypes.byref(flags), ctypes.byref(active)) == 0
        if active.value:
            found.add(each)
    return found


def gpu_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("pgcomm-gpu")]


def has_abandoned_threads():
    for thread in gpu_threads():
        thread.join(0.5)
    return bool(gpu_threads())


def until(condition):
    """Wait for what another thread is about to do."""
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.001)


class DLPackOnly:
    """Like a library with a current stream of its own."""

    def __init__(self, array, stream):
        self.array, self.stream = array, stream

    def __dlpack_device__(self):
        return 2, self.array.device.id

    def __dlpack__(self, **options):
        with self.stream:
            return self.array.__dlpack__(**options)


class OldDLPack(DLPackOnly):
    def __dlpack__(self, stream):
        return super().__dlpack__(stream=stream)


class InterfaceOnly:
    def __init__(self, array, stream, **changes):
        self.array = array
        interface = array.__cuda_array_interface__
        self.__cuda_array_interface__ = interface | {"stream": stream and stream.ptr} | changes
