"""Loading CuPy and NCCL, with a remedy when they are missing or unfit."""

import contextlib
import ctypes
import functools
import os
import re
import warnings
from importlib import metadata
from typing import Any

from pgcomm._backends.gpu import driver
from pgcomm.errors import Error

OLDEST_CUPY = 14
OLDEST_NCCL = 22807  # the first with ncclCommRevoke
_OVERLAPPING_CUDA = 12030


class Unusable(Error):
    """GPU arrays cannot work in this process."""

    trouble: str
    remedy: str


def install_advice() -> str:
    """The wheels of NCCL for CUDA 12 and 13 install the same file, so the other would replace torch's."""
    with contextlib.suppress(metadata.PackageNotFoundError):
        if torchs := re.search(r"nvidia-nccl-cu(\d+)", " ".join(metadata.requires("torch") or ())):
            return f"install pgcomm with its extra [cuda{torchs[1]}], which fits this torch"
    return "install pgcomm with its extra [cuda12] or [cuda13], whichever fits the driver"


def _unusable(trouble: str, remedy: str = "") -> Unusable:
    remedy = remedy or install_advice()
    return Unusable(f"{trouble}: {remedy}", trouble=trouble, remedy=remedy)


def load_cupy() -> Any:
    try:
        import cupy
    except ImportError as error:
        raise _unusable(f"GPU arrays need CuPy, which cannot be imported ({str(error).strip()})") from error
    if int(cupy.__version__.partition(".")[0]) < OLDEST_CUPY:
        raise _unusable(f"CuPy {cupy.__version__} is older than {OLDEST_CUPY}")
    return cupy


def use_gpu(local_rank: int) -> None:
    """For pgcomm's own commands. A scheduler may show each rank all of the host's GPUs, or only its own."""
    cuda = load_cupy().cuda
    cuda.Device(local_rank % cuda.runtime.getDeviceCount()).use()


@functools.cache
def load_nccl() -> Any:
    """CuPy's binding of NCCL."""
    load_cupy()
    with warnings.catch_warnings(action="ignore"):  # its advice on a missing NCCL is not ours
        from cupy.cuda import nccl
    if not nccl.available:
        raise _unusable("CuPy finds no NCCL library")
    if nccl.get_version() < OLDEST_NCCL:
        found, oldest = nccl_version_text(nccl.get_version()), nccl_version_text(OLDEST_NCCL)
        raise _unusable(f"NCCL {found} is older than {oldest}", "upgrade nvidia-nccl-cu12 or -cu13")
    if os.environ.get("NCCL_COMM_BLOCKING") == "0":
        raise _unusable("CuPy cannot drive non-blocking communicators", "unset NCCL_COMM_BLOCKING")
    if "NCCL_COMM_ID" in os.environ:
        raise _unusable("NCCL_COMM_ID would give every communicator the same address", "unset it")
    return nccl


def nccl_version_text(code: int) -> str:
    return f"{code // 10000}.{code // 100 % 100}.{code % 100}"


def kernels_may_overlap() -> bool:
    """Whether NCCL orders the launches of all communicators itself, which its guide asks for before their
    kernels run side by side. NCCL reads the variable once, so only the program's user can set it."""
    asked = os.environ.get("NCCL_LAUNCH_ORDER_IMPLICIT") == "1"
    return asked and driver.version() >= _OVERLAPPING_CUDA


def last_nccl_message() -> str:
    """NCCL's latest warning in this process, which says more than its error codes do."""
    return (_unbound().ncclGetLastError(None) or b"").decode(errors="replace").strip()


def revoke(communicator: Any) -> None:
    """Tell its kernels, and a call that waits inside it, to quit. Unlike an abort, this frees nothing."""
    _unbound().ncclCommRevoke(communicator.comm, 0)


@functools.cache
def _unbound() -> ctypes.CDLL:
    """The NCCL that CuPy has loaded, for the functions that it does not bind."""
    load_nccl()
    nccl = ctypes.CDLL("libnccl.so.2", mode=os.RTLD_NOLOAD)
    nccl.ncclGetLastError.argtypes, nccl.ncclGetLastError.restype = [ctypes.c_void_p], ctypes.c_char_p
    nccl.ncclCommRevoke.argtypes = [ctypes.c_void_p, ctypes.c_int]
    return nccl
