"""The only kernel of CuPy's that pgcomm launches. CuPy compiles it at first use, which takes NVRTC."""

import cupy


def copy_strided(target: cupy.ndarray, source: cupy.ndarray) -> None:
    """Queue a copy between arrays of one shape and dtype, on the current device and stream."""
    cupy.copyto(target, source)
