"""An operation on GPU arrays: how it waits for the GPU when it fails, and `queued`."""

import functools
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

from pgcomm._backends.gpu import driver
from pgcomm._backends.gpu.arrays import GpuArray
from pgcomm._backends.gpu.devices import Devices
from pgcomm._backends.gpu.owner import Launch
from pgcomm._backends.gpu.streams import mark_caller_stream, stream_handle
from pgcomm._base.errors import Error
from pgcomm._base.signature import Signature, Site
from pgcomm._membership.generation import Generation
from pgcomm._runtime.operation import Lane, Operation
from pgcomm._runtime.steps import ELSEWHERE, Disagreement, LinkFailure, Signal, Steps
from pgcomm._runtime.work import Work

T = TypeVar("T")

ABORT_PATIENCE = 10.0


class GpuOperation(Operation[T]):
    """Made on the caller's thread, which gives it its launches, its body and its result."""

    __slots__ = ("_devices", "_generation", "_stream", "body", "host_parts", "launches", "result")

    body: Steps[None]
    result: T

    def __init__(
        self,
        generation: Generation,
        devices: Devices,
        lane: Lane,
        signature: Signature,
        site: Site,
        timeout: float,
        stream: Any,
    ) -> None:
        super().__init__(lane, signature, self._steps(), site, timeout)
        self._generation, self._devices = generation, devices
        self._stream = stream
        self.launches: dict[Launch, Sequence[GpuArray]] = {}
        self.host_parts: list[Work[None]] = []  # of an exchange that has host arrays too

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
        launch.released._when_done(self._generation.engine.wake)
        self.launches[launch] = arrays
        return launch

    def queued(self, stream: Any = None) -> Work[T]:
        return self if self._done else _Queued(self, stream)

    def _steps(self) -> Steps[T]:
        """Runs the body. If that fails, the error waits until the GPU has let go of the buffers."""
        engine = self._generation.engine
        yield Signal.SHIELD
        try:
            while not engine.failed:
                fault = self._devices.fault
                if fault is not None and (fault.launch is None or fault.launch in self.launches):
                    raise LinkFailure(None, fault.text)
                yield next(self.body)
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
            self.body.close()
        while not engine.failed:
            yield ELSEWHERE
        failure = cast(Error, engine.failure)
        if (yield from self._abort()):
            raise failure
        note = f"The GPU has not stopped after {ABORT_PATIENCE:.0f} s, and may still write to the arrays"
        raise type(failure)(f"{failure}. {note}", **vars(failure))

    def _abort(self) -> Steps[bool]:
        """Whether the buffers were released in time. If not, their owner keeps them alive."""
        self._devices.abort()
        launches, self.launches = self.launches, {}
        deadline = time.monotonic() + ABORT_PATIENCE
        while any(launch.submitted and not launch.released.done() for launch in launches):
            if time.monotonic() >= deadline:
                return False
            yield ELSEWHERE
        return True


class _Queued(Work[T]):
    """Ends when the operation is launched and the caller's stream waits for it, or when it fails."""

    __slots__ = ("_lock", "_operation", "_parts_left")

    def __init__(self, operation: GpuOperation[T], stream: Any) -> None:
        super().__init__()
        self._operation = operation
        self._lock = threading.Lock()
        followers = {
            launch: [array.current_stream() for array in arrays] if stream is None else [stream]
            for launch, arrays in operation.launches.items()
        }
        actions = [(launch.queued, _follow(launch, streams)) for launch, streams in followers.items()]
        self._parts_left = len(actions) + len(operation.host_parts)
        operation._when_done(self._end_with_operation)
        for queued, action in actions:
            queued._when_done(functools.partial(self._count, action))
        for part in operation.host_parts:
            part._when_done(self._count)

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
        operation = self._operation
        with self._lock:
            if self._done:
                return
            if operation._error is None:
                self._succeed(operation.result)
            else:
                self._fail(operation._error, operation._unseen)

    def _advance(self, until: float) -> bool:
        return self._operation._advance(until)

    def _hand_over(self) -> None:
        self._operation._hand_over()

    def _interrupt(self, deed: str) -> None:
        self._operation._interrupt(deed)


def _follow(launch: Launch, streams: list[Any]) -> Callable[[], None]:
    """An action that orders `streams` after `launch`, once that is queued. It keeps them alive until then."""
    handles = {stream_handle(stream): stream for stream in streams}

    def action() -> None:
        with driver.on_device(launch.device):
            for handle in handles:
                launch.queued._value.precede(handle)

    return action
