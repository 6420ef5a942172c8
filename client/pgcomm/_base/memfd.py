"""`memfd_create`, also where `os` lacks it: conda's Pythons are built for a C library from before it."""

import ctypes
import errno
import os

_CLOEXEC = 1
_from_libc = getattr(ctypes.CDLL(None, use_errno=True), "memfd_create", None)

AVAILABLE = _from_libc is not None


def create(name: str) -> int:
    """The descriptor of an empty file that has no path. Raises OSError."""
    if _from_libc is None:
        raise OSError(errno.ENOSYS, "this C library has no memfd_create")
    descriptor: int = _from_libc(name.encode(), _CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor
