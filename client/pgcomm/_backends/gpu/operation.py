"""An operation on GPU arrays: how it waits for the GPU when it fails, and `queued`."""

import functools
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, Self, TypeVar, cast

from pgcomm._backends.gpu import driver
from pgcomm._backends.gpu.arrays import GpuArray
from pgcomm._backends.gpu.devices import Devices
from pgcomm._backends.gpu.owner import Launch
from pgcomm._backends.gpu.streams import mark_caller_stream, stream_handle
from pgcomm._base.errors import Error
from pgcomm._base.signature import Signature
from pgcomm._membership.generation import Generation
from pgcomm._runtime.operation import Lane, Operation
from pgcomm._runtime.steps import ELSEWHERE, Disagreement, LinkFailure, Steps
from pgcomm._runtime.work import Promise, Work, advance, hand_over, interrupt, succeeded, when_done

T = TypeVar("T")

ABORT_TIMEOUT = 10.0


class GpuOperation(Operation[T]):
    """Made on the caller's thread, which gives it its launches, its body and its result."""

    result: T
    _generation: Generation
    _devices: Devices
    _stream: Any
    launches: dict[Launch, Sequence[GpuArray]]
    host_parts: list[Work[None]]  # of an exchange that has host arrays too

    def __new__(
        cls, generation: Generation, devices: Devices, lane: Lane, signature: Signature, stream: Any
    ) -> Self:
        self = super().__new__(cls, lane, signature, signature.digest)
        self._generation, self._devices, self._stream = generation, devices, stream
        self.launches, self.host_parts = {}, []
        return self

    def add_launch(self, arrays: Sequence[GpuArray]) -> Launch:
        """One that will follow what is queued for `arrays` now."""
        device, stream = arrays[0].gpu, self._stream
        for array in arrays:
            if array.gpu != device:
                raise ValueError(
                    f"one array is on GPU {device} and another on GPU {array.gpu}: move one of them"
                )
        streams = {stream_handle(array.stream) for array in arrays if stream is None or array.is_new}
        if stream is not None:
            streams.add(stream_handle(stream))
        launch = Launch(device, [mark_caller_stream(device, each) for each in streams])
        when_done(launch.released, self._generation.engine.wake)
        self.launches[launch] = arrays
        return launch

    def queued(self, stream: Any = None) -> Work[T]:
        return self if self._done else _Queued(self, stream)

    def guarded(self, body: Steps[None]) -> Steps[T]:
        """Runs the body. If that fails, the error waits until the GPU has let go of the buffers."""
        engine = self._generation.engine
        self.shielded = True
        try:
            while not engine.failed:
                fault = self._devices.fault
                if fault is not None and (fault.launch is None or fault.launch in self.launches):
                    raise LinkFailure(None, fault.text)
                yield next(body)
        except StopIteration:
            self.launches = {}
            return self.result
        except (Disagreement, LinkFailure) as cause:
            self._generation.trouble(self, cause)
        except GeneratorExit:
            raise
        except BaseException:  # Ctrl-C, say. It cannot be put off, so this once the thread is held up.
            for _ in self._abort():
                time.sleep(0.001)
            raise
        finally:
            body.close()
        while not engine.failed:
            yield ELSEWHERE
        failure = cast(Error, engine.failure)
        if (yield from self._abort()):
            raise failure
        note = f"The GPU has not stopped after {ABORT_TIMEOUT:.0f} s, and may still write to the arrays"
        raise type(failure)(f"{failure}. {note}", **vars(failure))

    def _abort(self) -> Steps[bool]:
        """Whether the buffers were released in time. If not, their owner keeps them alive."""
        self._devices.abort()
        launches, self.launches = self.launches, {}
        deadline = time.monotonic() + ABORT_TIMEOUT
        while any(launch.submitted and not launch.released.done() for launch in launches):
            if time.monotonic() >= deadline:
                return False
            yield ELSEWHERE
        return True


class _Queued(Promise[T]):
    """Ends when the operation is launched and the caller's stream waits for it, or when it fails."""

    def __init__(self, operation: GpuOperation[T], stream: Any) -> None:
        self._operation = operation
        self._lock = threading.Lock()
        followers = {
            launch: [array.current_stream() for array in arrays] if stream is None else [stream]
            for launch, arrays in operation.launches.items()
        }
        actions = [(launch.queued, _follow(launch, streams)) for launch, streams in followers.items()]
        self._parts_left = len(actions) + len(operation.host_parts)
        when_done(operation, self._end_with_operation)
        for queued, action in actions:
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
            elif not self._parts_left:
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


def _follow(launch: Launch, streams: list[Any]) -> Callable[[], None]:
    """An action that orders `streams` after `launch`, once that is queued. It keeps them alive until then."""
    handles = {stream_handle(stream): stream for stream in streams}

    def action() -> None:
        with driver.on_device(launch.device):
            for handle in handles:
                launch.queued.wait().precede(handle)

    return action
