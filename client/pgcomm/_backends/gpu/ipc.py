"""CUDA IPC, for two processes on one GPU, which NCCL refuses.

The sender copies into a buffer that it has exported, and the receiver copies out of it. A memory pool's
blocks cannot be exported, so the buffers are pgcomm's own. They are reused and never freed, because freeing
one that another process still has open is undefined.
"""

import collections
import contextlib
from collections.abc import Iterator

from cupy.cuda import runtime

from pgcomm._backends.gpu import driver
from pgcomm._backends.gpu.streams import Event

BUFFER_SIZE = 66 * 2**20

_exported: dict[bytes, int] = {}  # this process's addresses, by handle. CUDA does not let it open those
_spare: dict[int, list["Buffer"]] = collections.defaultdict(list)
_closing: list["Buffer"] = []


class Buffer:
    """GPU memory that two processes see."""

    def __init__(self, device: int, handle: bytes, address: int) -> None:
        self.device, self.handle = device, handle
        self._address = address
        self._last_copy: Event | None = None

    @classmethod
    def open(cls, device: int, handle: bytes) -> "Buffer":
        with driver.on_device(device):
            return cls(device, handle, _exported.get(handle) or driver.open_memory(handle))

    def write(self, source: int, nbytes: int, stream: int) -> None:
        self._copy(self._address, source, nbytes, stream)

    def read(self, target: int, nbytes: int, stream: int) -> None:
        self._copy(target, self._address, nbytes, stream)

    def is_idle(self) -> bool:
        """Whether this process's copies have finished."""
        return self._last_copy is None or self._last_copy.done()

    def close(self) -> None:
        """For one that was opened. If a copy is still queued, a later call closes it."""
        if self.handle not in _exported:
            _closing.append(self)
        for buffer in [each for each in _closing if each.is_idle()]:
            _closing.remove(buffer)
            with driver.on_device(buffer.device):
                driver.close_memory(buffer._address)

    def _copy(self, target: int, source: int, nbytes: int, stream: int) -> None:
        if nbytes > BUFFER_SIZE:
            raise ValueError(f"{nbytes} bytes do not fit into a buffer for CUDA IPC")
        with driver.on_device(self.device):
            if self._last_copy is not None:  # of a transfer that failed, it may still be queued
                self._last_copy.precede(stream)
            runtime.memcpyAsync(target, source, nbytes, runtime.memcpyDeviceToDevice, stream)
            self._last_copy = Event(self.device, stream)


@contextlib.contextmanager
def exported_buffer(device: int) -> Iterator[Buffer]:
    if _spare[device]:
        buffer = _spare[device].pop()
    else:
        with driver.on_device(device):
            address = runtime.malloc(BUFFER_SIZE)
            buffer = Buffer(device, driver.export_memory(address), address)
        _exported[buffer.handle] = address
    try:
        yield buffer
    finally:
        _spare[device].append(buffer)
