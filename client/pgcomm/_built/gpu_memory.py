"""The GPU's side of `memory`. It is imported only once there is a GPU array."""

from typing import Any

import cupy
import numpy as np

from pgcomm._arrays import Shape
from pgcomm._gpu import driver, kernels


def empty(shape: Shape, dtype: np.dtype[Any], gpu: int) -> Any:
    with driver.on_device(gpu):
        return cupy.empty(shape, dtype)


def copy(target: Any, source: Any, stream: Any) -> None:
    with driver.on_device(target.device.id), stream:
        if isinstance(source, np.ndarray):
            source = cupy.asarray(source)
        if target.flags.c_contiguous and source.flags.c_contiguous:
            target.data.copy_from_device_async(source.data, source.nbytes, stream)
        else:
            kernels.copy_strided(target, source)


def clear(target: Any, stream: Any) -> None:
    with driver.on_device(target.device.id):
        target.data.memset_async(0, target.nbytes, stream)
