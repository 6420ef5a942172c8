"""The GPU's side of `memory`. It is imported only once there is a GPU array."""

from typing import Any

import cupy
import numpy as np

from pgcomm._arrays import Shape


def empty(shape: Shape, dtype: np.dtype[Any], gpu: int) -> Any:
    with cupy.cuda.Device(gpu):
        return cupy.empty(shape, dtype)


def copy(target: Any, source: Any, stream: Any) -> None:
    with target.device, stream:
        cupy.copyto(target, cupy.asarray(source) if isinstance(source, np.ndarray) else source)


def clear(target: Any, stream: Any) -> None:
    with target.device:
        target.data.memset_async(0, target.nbytes, stream)
