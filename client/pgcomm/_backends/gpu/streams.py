"""Events, and callers' streams. A stream is a plain handle here, whichever library made it."""

import collections
import contextlib
from collections.abc import Iterator
from typing import Any

import cupy
from cupy.cuda import runtime

from pgcomm._backends.gpu import driver

LEGACY_STREAM, _PER_THREAD_STREAM = 1, 2
_INVALID_HANDLE = 400

# Events are recycled, never destroyed: the last reference may go on any thread, and a CUDA call there could
# stall it or create a context.
_spare_events: dict[int, list[int]] = collections.defaultdict(list)
# So are streams, because memory pools keep freed blocks by stream, for ever.
_spare_streams: dict[int, list[Any]] = collections.defaultdict(list)


class Capturing(ValueError):
    """The caller's stream is capturing a graph."""


class Event:
    """The end of what is queued on `stream` now. Make it while `device` is current."""

    __slots__ = ("_handle", "_spares")

    def __init__(self, device: int, stream: int) -> None:
        self._handle, self._spares = 0, _spare_events[device]
        try:
            self._handle = self._spares.pop()
        except IndexError:
            self._handle = runtime.eventCreateWithFlags(runtime.eventDisableTiming)
        runtime.eventRecord(self._handle, stream)

    def __del__(self) -> None:
        if self._handle:  # making it may have failed
            self._spares.append(self._handle)

    def move_to(self, stream: int) -> "Event":
        """The end of another stream of its device. What it precedes still waits for its earlier place."""
        runtime.eventRecord(self._handle, stream)
        return self

    def done(self) -> bool:
        """Raises DriverError, for example after a fault on the device."""
        return driver.event_done(self._handle)

    def precede(self, stream: int) -> None:
        """Make what is queued on `stream` from now on wait for this event. The host does not wait."""
        runtime.streamWaitEvent(stream, self._handle)


def stream_handle(stream: Any) -> int:
    if type(stream) is cupy.cuda.Stream:
        return stream.ptr  # type: ignore[no-any-return]
    if type(stream) is int and stream >= 0:
        return stream
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    if hasattr(stream, "cuda_stream"):  # torch, before it had the protocol above
        return int(stream.cuda_stream)
    raise TypeError(f"stream must be a CuPy or torch stream, or a stream's handle, not {stream!r}")


def for_any_thread(stream: int) -> int:
    """The legacy default stream and each thread's default stream wait for one another."""
    return LEGACY_STREAM if stream == _PER_THREAD_STREAM else stream


def mark_caller_stream(device: int, stream: int) -> Event:
    """An event after all that the caller has queued on `stream` so far."""
    if runtime.getDevice() != device:
        with driver.on_device(device):
            return mark_caller_stream(device, stream)
    if runtime.streamIsCapturing(stream):
        raise Capturing("this operation cannot be captured in a CUDA graph: call it outside")
    try:
        return Event(device, stream)
    except runtime.CUDARuntimeError as error:
        if error.status != _INVALID_HANDLE:
            raise
        raise ValueError(f"the stream is not a stream of GPU {device}, where the array is") from error


def mark_captured_stream(device: int, stream: int) -> Event:
    with driver.on_device(device):
        return Event(device, stream)


@contextlib.contextmanager
def borrowed_stream(device: int) -> Iterator[Any]:
    """One of pgcomm's own, which waits for no other. `device` is current."""
    try:
        stream = _spare_streams[device].pop()
    except IndexError:
        stream = cupy.cuda.Stream(non_blocking=True)
    try:
        yield stream
    finally:
        _spare_streams[device].append(stream)
