"""Events, and callers' streams. A stream is a plain handle here, whichever library made it."""

import collections
from typing import Any

from cupy.cuda import runtime

from pgcomm._backends.gpu import driver

LEGACY_STREAM, _PER_THREAD_STREAM = 1, 2
_INVALID_HANDLE = 400

# Events are recycled, never destroyed: the last reference may go on any thread, and a CUDA call there could
# stall it or create a context.
_spare_events: dict[int, list[int]] = collections.defaultdict(list)


class Event:
    """The end of what is queued on `stream` now. Make it while `device` is current."""

    _handle = 0

    def __init__(self, device: int, stream: int) -> None:
        self._spares = _spare_events[device]
        try:
            self._handle = self._spares.pop()
        except IndexError:
            self._handle = runtime.eventCreateWithFlags(runtime.eventDisableTiming)
        runtime.eventRecord(self._handle, stream)

    def __del__(self) -> None:
        if self._handle:
            self._spares.append(self._handle)

    def done(self) -> bool:
        """Raises DriverError after a fault on the device."""
        return driver.event_done(self._handle)

    def precede(self, stream: int) -> None:
        """Make what is queued on `stream` from now on wait for this event. The host does not wait."""
        runtime.streamWaitEvent(stream, self._handle)


def stream_handle(stream: Any) -> int:
    """A handle that means the same on every thread."""
    if hasattr(stream, "__cuda_stream__"):
        handle = int(stream.__cuda_stream__()[1])
    elif hasattr(stream, "cuda_stream"):  # torch, before it had the protocol above
        handle = int(stream.cuda_stream)
    elif type(stream) is int and stream >= 0:
        handle = stream
    else:
        raise TypeError(f"stream must be a CuPy or torch stream, or a stream's handle, not {stream!r}")
    # The legacy default stream and each thread's default stream wait for one another.
    return LEGACY_STREAM if handle == _PER_THREAD_STREAM else handle


def mark_caller_stream(device: int, stream: int) -> Event:
    """An event after all that the caller has queued on `stream` so far."""
    with driver.on_device(device):
        try:
            if runtime.streamIsCapturing(stream):
                raise ValueError(
                    "pgcomm's operations cannot be captured in a CUDA graph: call them outside it"
                )
            return Event(device, stream)
        except runtime.CUDARuntimeError as error:
            if error.status != _INVALID_HANDLE:
                raise
            raise ValueError(f"the stream is not a stream of GPU {device}, where the array is") from error
