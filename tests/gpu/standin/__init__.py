"""Stand-ins for CUDA and NCCL, under the real CuPy.

The test process calls `build` once and gives its rank processes `environment(...)`. Each of those calls
`install` before it imports CuPy, and may then use the rest of this module to steer and inspect the libraries.
"""

import contextlib
import ctypes
import os
import subprocess
import sys
from pathlib import Path

from tests.gpu.standin import torch_build

DEVICES = 8
_SOURCES = Path(__file__).parent
_PASS, _STALL, _FAIL = range(3)

_cuda = None
_nccl = None
_stubs = []


def build(directory):
    """Compile the libraries into `directory`."""
    for library, sources, links in [
        ("libcuda.so.1", ["cuda.c", "faults.c"], []),
        ("libnccl.so.2", ["nccl.c", "reduce.c", "wire.c"], [directory / "libcuda.so.1", "-lm"]),
        ("for_torch.so", ["for_torch.c"], [directory / "libcuda.so.1", directory / "libnccl.so.2"]),
    ]:
        flags = ["-O1", "-g", "-Wall", "-shared", "-fPIC", "-pthread", f"-Wl,-soname,{library}"]
        subprocess.run(["gcc", *flags, "-o", directory / library, *sources, *links], cwd=_SOURCES, check=True)


def environment(directory):
    """For processes that load the libraries from `directory`, and meet and note violations there."""
    return {"STANDIN_DIR": str(directory)}


def command_environment(environment):
    """For a command, and all Python processes that it starts, which then install the stand-ins by
    themselves."""
    paths = [_SOURCES / "startup", _SOURCES.parents[2], *filter(None, [os.environ.get("PYTHONPATH")])]
    return environment | {"PYTHONPATH": os.pathsep.join(map(str, paths))}


def take_violations(directory=None):
    """The rules broken since the last call, by any process that shares `directory`."""
    path = Path(directory or os.environ["STANDIN_DIR"], "violations")
    if not path.exists():
        return []
    lines = path.read_text().splitlines()
    path.unlink()
    return lines


def install():
    """Make CuPy and pgcomm use the stand-ins in this process."""
    global _cuda, _nccl
    if _cuda is not None:
        return
    assert "cupy" not in sys.modules, "CuPy copies CUDA's function table when it is imported"
    libraries = Path(os.environ["STANDIN_DIR"])
    # A library that is already loaded wins every later search for its soname.
    _cuda = ctypes.CDLL(str(libraries / "libcuda.so.1"))
    _nccl = ctypes.CDLL(str(libraries / "libnccl.so.2"))
    _cuda.standinVisits.restype = ctypes.c_long
    _redirect_runtime()
    if torch_build.is_installed():
        torch_build.preload(libraries)

    from pgcomm._backends.gpu import kernels

    kernels.copy_strided = copy_strided


def _redirect_runtime():
    """CuPy reaches CUDA and NVRTC through tables that cuda-bindings exports: repoint their entries."""
    from cuda.bindings import cynvrtc, cyruntime

    set_pointer = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p)(
        ("PyCapsule_SetPointer", ctypes.pythonapi)
    )
    for name, capsule in (cyruntime.__pyx_capi__ | cynvrtc.__pyx_capi__).items():
        set_pointer(capsule, ctypes.cast(getattr(_cuda, name, None) or _stub(name), ctypes.c_void_p))


def _stub(name):
    @ctypes.CFUNCTYPE(ctypes.c_int)
    def unsupported():
        _cuda.violation(b"the stand-in has no %s", name.encode())
        return 801

    _stubs.append(unsupported)
    return unsupported


class _StridedCopy(ctypes.Structure):
    _fields_ = (
        ("target", ctypes.c_void_p),
        ("source", ctypes.c_void_p),
        ("item_bytes", ctypes.c_long),
        ("dimensions", ctypes.c_long),
        ("shape", ctypes.c_long * 64),
        ("target_strides", ctypes.c_long * 64),
        ("source_strides", ctypes.c_long * 64),
    )


def copy_strided(target, source):
    """A host copy, queued on the current stream, in the place of CuPy's copy kernel."""
    import cupy

    assert (target.shape, target.dtype) == (source.shape, source.dtype)
    layout = target.itemsize, target.ndim, target.shape, target.strides, source.strides
    copy = _StridedCopy(target.data.ptr, source.data.ptr, *layout)
    stream = ctypes.c_void_p(cupy.cuda.get_current_stream().ptr)
    assert _cuda.standinCopyStrided(ctypes.byref(copy), stream) == 0


# Fault points. In CUDA: malloc, event_query, copy_launch, ipc_open, ipc_close. In NCCL: unique_id, init,
# launch, connect, kernel_start, kernel, async_error, revoke, abort, destroy.


@contextlib.contextmanager
def _armed(point, action, code=0):
    _cuda.standinArm(point.encode(), action, code)
    try:
        yield
    finally:
        _cuda.standinArm(point.encode(), _PASS, 0)


def stalling(point):
    """Whatever reaches `point` stays there until the block ends."""
    return _armed(point, _STALL)


def failing(point, code):
    """Calls that reach `point` inside the block return the error `code`."""
    return _armed(point, _FAIL, code)


def spinning_kernels():
    """NCCL kernels make no progress until the block ends or they are aborted."""
    return _armed("kernel", _FAIL, 1)


def stick_at(point):
    """The same as `stalling` or, for "kernel", `spinning_kernels`, to the end of the process."""
    _cuda.standinArm(point.encode(), _FAIL if point == "kernel" else _STALL, 1)


@contextlib.contextmanager
def busy(stream):
    """Queue a kernel on `stream` that runs until the block ends."""
    point = f"busy-{stream.ptr}"
    with stalling(point):
        assert _cuda.standinLaunchPoint(point.encode(), ctypes.c_void_p(stream.ptr)) == 0
        yield


def visits(point):
    """How often `point` has been reached."""
    return _cuda.standinVisits(point.encode())


def launches_here():
    """How many NCCL groups, or calls outside one, this thread has launched."""
    return _nccl.standinLaunchesHere()


def make_launches_do_nothing():
    """To the end of the process, for timing all that surrounds them."""
    _nccl.standinLaunchesDoNothing()


@contextlib.contextmanager
def host_memory_on(device):
    """Kernels take any host memory for that device's."""
    _cuda.standinHostIsDevice(device)
    try:
        yield
    finally:
        _cuda.standinHostIsDevice(-1)


def handles():
    """How many streams and events are alive."""
    return _cuda.standinHandles()


def communicators():
    """How many communicators are alive."""
    return _nccl.standinCommunicators()
