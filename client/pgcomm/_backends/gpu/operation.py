"""An operation on GPU arrays, and `queued`."""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from cupy.cuda import runtime

from pgcomm._backends.gpu import driver
from pgcomm._backends.gpu.launch import Launch
from pgcomm._backends.gpu.owner import Owner
from pgcomm._backends.gpu.streams import Event, for_any_thread, stream_handle
from pgcomm._runtime.operation import Operation
from pgcomm._runtime.steps import ELSEWHERE, Steps
from pgcomm._runtime.work import Promise, Work, advance, finished, hand_over, interrupt, succeeded, when_done

T = TypeVar("T")


class GpuOperation(Operation[T]):
    """After a failure the steward ends it, once the GPU has let go of its buffers."""

    __slots__ = ("launches", "number", "owner", "result")
    guarded = True
    result: T
    launches: Sequence[Launch]
    host_parts: Sequence[Work[None]] = ()  # of an exchange that has host arrays too
    followed = False  # a stream of the caller's waits for it, and would go on with garbage after an abort
    number: int  # of a collective, among this rank's GPU collectives in all groups
    owner: Owner | None  # None unless it was ordered at the call

    @property
    def launched(self) -> bool:
        """Whether `queued` need not wait."""
        return all(launch.end for launch in self.launches) and all(part.done() for part in self.host_parts)

    def queued(self, stream: Any = None) -> Work[T]:
        launches = self.launches
        self.followed = True  # first, since the steward goes the other way round
        if not launches or self._done or self.lane.driver.failure is not None:
            return self
        if launches[0].queued is not None:
            return _Queued(self, launches, stream)
        (launch,), result = launches, self.result
        assert launch.end is not None
        _order(launch.end, launch.gpu, [stream_handle(each) for each in _followers(launch, stream)])
        return finished(result)

    def succeed(self) -> None:
        self.launches = ()
        self.finish(self.result)

    def await_steward(self) -> Steps[None]:
        """The last step of a collective's body: its ranks agree, and it has its place in the launch order."""
        self.leave_lane()
        self.forget_body()
        self.lane.driver.core.announce()
        yield ELSEWHERE

    def resume_to_compare_tasks(self) -> None:
        def body() -> Steps[Any]:
            yield from self.lane.compare_tasks(self)
            yield from self.await_steward()

        self.body = body()

    def _advance(self, until: float) -> bool:
        self._hurry()
        return super()._advance(until)

    def _when_done(self, callback: Callable[[], object]) -> None:
        self._hurry()
        super()._when_done(callback)

    def _hurry(self) -> None:
        if self.owner is not None:
            for launch in self.launches:
                self.owner.hurry(launch)


class Captured(Operation[T]):
    """A collective that has gone into a CUDA graph. It ends when the ranks have met."""

    # Its GPU, the capturing stream, its end there, and what gives its arrays' current streams.
    place: tuple[int, Any, Event, Sequence[Callable[[], Any]]] | None = None

    def queued(self, stream: Any = None) -> Work[T]:
        if self.place is not None:
            gpu, capturing, end, current = self.place
            followers = [each() for each in current] if stream is None else [stream]
            others = list({stream_handle(each) for each in followers} - {stream_handle(capturing)})
            with driver.on_device(gpu):
                if others and runtime.streamIsCapturing(stream_handle(capturing)):
                    _order(end, gpu, others)
        return self


class _Queued(Promise[T]):
    """Ends when the operation is launched and the caller's stream waits for it, or when it fails."""

    def __init__(self, operation: GpuOperation[T], launches: Sequence[Launch], stream: Any) -> None:
        self._operation = operation
        self._lock = threading.Lock()
        # The streams themselves are kept, so that their handles stay good.
        actions = {
            launch.queued: functools.partial(_order_later, launch, _followers(launch, stream))
            for launch in launches
            if launch.queued is not None
        }
        self._parts_left = len(actions) + len(operation.host_parts)
        when_done(operation, self._end_with_operation)
        for queued, action in actions.items():
            when_done(queued, functools.partial(self._count, action))
        for part in operation.host_parts:
            when_done(part, lambda part=part: succeeded(part) and self._count())  # type: ignore[misc,func-returns-value]

    def _count(self, action: Callable[[], None] = lambda: None) -> None:
        try:
            action()
            error = None
        except Exception as raised:  # the caller's stream is at fault, not the operation
            error = raised
        with self._lock:
            self._parts_left -= 1
            if self._done:
                return
            if error is not None:
                self._fail(error)
            elif not self._parts_left and self._operation.lane.driver.failure is None:
                # A launch that comes after a failure is about to be aborted, unknown to the steward.
                self._succeed(self._operation.result)

    def _end_with_operation(self) -> None:
        with self._lock:
            if not self._done:
                self.follow(self._operation)

    def _advance(self, until: float) -> bool:
        return advance(self._operation, until)

    def _hand_over(self) -> None:
        hand_over(self._operation)

    def _interrupt(self, reason: str) -> None:
        interrupt(self._operation, reason)


def _followers(launch: Launch, stream: Any) -> list[Any]:
    if stream is not None:
        stream_handle(stream)  # refuses what is none
        return [stream]
    return [current() for current in launch.streams]


def _order_later(launch: Launch, streams: list[Any]) -> None:
    assert launch.queued is not None
    _order(launch.queued.wait(), launch.gpu, [for_any_thread(stream_handle(each)) for each in streams])


def _order(end: Event, gpu: int, streams: list[int]) -> None:
    if runtime.getDevice() != gpu:
        with driver.on_device(gpu):
            return _order(end, gpu, streams)
    for stream in set(streams):
        end.precede(stream)
