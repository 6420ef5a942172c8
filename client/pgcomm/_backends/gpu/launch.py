"""What one operation, or one message of it, does on one device."""

from collections.abc import Callable, Sequence
from typing import Any

from pgcomm._backends.gpu.arrays import GpuArray
from pgcomm._backends.gpu.communicators import Route
from pgcomm._backends.gpu.plans import NcclCall, Plan
from pgcomm._backends.gpu.streams import Event, mark_caller_stream, stream_handle
from pgcomm._runtime.work import Promise


class Launch:
    __slots__ = ("after", "buffers", "busy", "end", "gpu", "plan", "queued", "route", "sound", "streams")
    route: Route | None  # once it is launched; None if it only copies

    def __init__(
        self,
        gpu: int,
        after: list[Event],
        streams: Sequence[Callable[[], Any]],
        plan: Plan | list[NcclCall],
        buffers: object,
    ) -> None:
        self.gpu = gpu  # of its arrays
        self.after = after
        self.streams = streams  # each gives the current stream of one array's library
        self.plan = plan  # or the calls themselves, if nothing needs staging
        self.buffers = buffers
        self.busy = False  # the GPU may touch its buffers
        self.sound = False  # it has run to its end, with no fault and no abort
        self.end: Event | None = None  # follows its last kernel
        self.queued: Promise[Event] | None = None  # gives `end`, unless that is there when the call returns

    def announce(self, end: Event) -> None:
        self.end = end
        if self.queued is not None:
            self.queued.succeed(end)


def launch_of(arrays: Sequence[GpuArray], stream: Any, plan: Plan | list[NcclCall]) -> Launch:
    """One that will follow what is queued for `arrays` now. On the caller's thread."""
    after = [mark_caller_stream(arrays[0].gpu, each) for each in streams_before(arrays, stream)]
    return Launch(arrays[0].gpu, after, [array.current_stream for array in arrays], plan, arrays)


def streams_before(arrays: Sequence[GpuArray], stream: Any) -> set[int]:
    """The streams that an operation on `arrays` follows, if its caller named `stream` or None."""
    for array in arrays:
        if array.gpu != arrays[0].gpu:
            raise ValueError(
                f"one array is on GPU {arrays[0].gpu} and another on GPU {array.gpu}: move one of them"
            )
    handles = {stream_handle(array.stream) for array in arrays if stream is None or array.is_new}
    return handles if stream is None else handles | {stream_handle(stream)}
