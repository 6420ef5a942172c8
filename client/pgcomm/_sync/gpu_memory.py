"""The GPU's side of `memory`. It is imported only once there is a GPU array."""

import contextlib
import sys
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import cupy
import numpy as np

from pgcomm._backends.gpu import driver, kernels
from pgcomm._backends.gpu.streams import for_any_thread, mark_caller_stream, stream_handle
from pgcomm._base.arrays import Shape, is_tensor


def empty(shape: Shape, dtype: np.dtype[Any], gpu: int) -> Any:
    with driver.on_device(gpu):
        return cupy.empty(shape, dtype)


def copy(target: Any, source: Any, stream: Any) -> None:
    with _queueing(target, stream) as queue:
        if isinstance(source, np.ndarray):
            source = cupy.asarray(source.ravel()).reshape(source.shape)  # a 0-d upload would compile a kernel
        if target.flags.c_contiguous and source.flags.c_contiguous:
            target.data.copy_from_device_async(source.data, source.nbytes, queue)
        else:
            kernels.copy_strided(target, source)


def follow(later: Any, earlier: Any) -> None:
    """Order the stream of one `GpuArray` after what is queued on another's."""
    event = mark_caller_stream(earlier.gpu, stream_handle(earlier.stream))
    with driver.on_device(later.gpu):
        event.precede(stream_handle(later.stream))


def clear(target: Any, stream: Any) -> None:
    with _queueing(target, stream) as queue:
        target.data.memset_async(0, target.nbytes, queue)


def place_of(array: Any) -> tuple[int, int]:
    return array.gpu, stream_handle(array.stream)


def download(source: Any, stream: Any) -> Any:
    with _queueing(source, stream) as queue:
        return source.get(queue)


@contextlib.contextmanager
def following(array: Any) -> Iterator[None]:
    if is_tensor(array.original):
        with driver.on_device(array.gpu), sys.modules["torch"].cuda.stream(array.stream):
            yield
    else:
        with _queueing(array.data, array.stream):
            yield


@contextlib.contextmanager
def _queueing(target: Any, stream: Any) -> Iterator[Any]:
    """Make the target's device current, and `stream`, which may be torch's."""
    with driver.on_device(target.device.id):
        handle = for_any_thread(stream_handle(stream))
        if not type(stream).__module__.startswith("cupy") or handle != stream.ptr:
            stream = cupy.cuda.Stream.from_external(SimpleNamespace(__cuda_stream__=lambda: (0, handle)))
        with stream:
            yield stream
