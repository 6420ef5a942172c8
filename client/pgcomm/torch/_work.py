"""torch's `Work` over pgcomm's."""

import asyncio
import contextlib
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from datetime import timedelta
from typing import Any, NamedTuple, cast

import torch
import torch.distributed as dist

from pgcomm._base.errors import Error, GroupTimeout
from pgcomm._runtime.operation import Operation
from pgcomm._runtime.work import Work, advance, when_done
from pgcomm.torch._errors import for_torch
from pgproto.text import duration


class Started(NamedTuple):
    """An operation, and what moves its result to where torch's caller expects it."""

    work: Work[Any]
    finish: Callable[[Any], object] | None = None


class TorchWork(dist.Work):
    """Ends when all its parts have. The first thread to see that finishes them."""

    def __init__(
        self,
        parts: Sequence[Started],
        tensors: Sequence[torch.Tensor],
        callbacks: Executor,
        source: int | None = None,
    ) -> None:
        super().__init__()
        self._parts = parts
        self._source = source
        self._tensors = list(tensors)
        self._callbacks = callbacks
        self._lock = threading.RLock()
        self._awaited = self.settled = False
        self.failure: BaseException | None = None
        self._future: torch.futures.Future[Any] | None = None
        self._stream = (
            torch.cuda.current_stream(tensors[0].device) if tensors and tensors[0].is_cuda else None
        )
        self._ready: torch.cuda.Event | None = None
        if any(part.finish for part in parts) and not self.is_completed():
            self._when_done(self._finish_unasked)

    @classmethod
    def of_all(cls, works: Sequence["TorchWork"], callbacks: Executor) -> "TorchWork":
        parts = [Started(part.work) for work in works for part in work._parts]
        if parts:
            parts.append(Started(parts[-1].work, lambda _: [work.wait() for work in works]))
        return cls(parts, [tensor for work in works for tensor in work._tensors], callbacks)

    def wait(self, timeout: timedelta | None = None) -> bool:
        """For CUDA tensors, as with NCCL, it orders the current stream after the operation."""
        if timeout is not None and timeout > timedelta(0):
            ended = threading.Event()
            self._when_done(ended.set)
            if not ended.wait(timeout.total_seconds()):
                waited = duration(timeout.total_seconds())
                raise for_torch(GroupTimeout(f"after {waited}, it goes on: {self._parts[-1].work!r}"))
        self.settle()
        if self.failure is not None:
            raise self.failure
        if self._ready is not None:
            self._ready.wait(torch.cuda.current_stream(self._tensors[0].device))
        return True

    def is_completed(self) -> bool:
        if not self._ended():
            return False
        self.settle()
        return True

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> BaseException | None:
        return self.failure if self.is_completed() else None

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self._tensors

    def _source_rank(self) -> int:
        if self._source is not None:
            return self._source
        self.wait()
        return cast(Operation[Any], self._parts[0].work).sender

    source_rank = _source_rank

    def get_future(self) -> "torch.futures.Future[Any]":
        with self._lock:
            if self._future is None:
                devices = None if self._stream is None else [self._tensors[0].device]
                inner = torch.futures.Future(devices=devices)
                # C++ takes an exception that was set from Python for the result, and crashes.
                self._future = inner.then(lambda done: done.value())
                self._resolve_later(inner)
            return self._future

    def _finish_unasked(self) -> None:
        """The results arrive even if the caller never waits, as they do on gloo."""
        if not self._awaited:
            self._hand_over(self.settle)

    def _resolve_later(self, future: "torch.futures.Future[Any]") -> None:
        claim = threading.Lock()
        helping = False

        def resolve() -> None:
            if not claim.acquire(blocking=False):
                return
            try:
                self.wait()
            except BaseException as error:
                future.set_exception(error if isinstance(error, Exception) else RuntimeError(repr(error)))
            else:
                future.set_result(self._tensors)

        def lend_a_hand() -> None:
            """Drives for as long as data moves. It must not wait: the peers may not have called yet."""
            nonlocal helping
            helping = True
            try:
                for work, _ in self._parts:
                    while not work.done() and advance(work, math.inf):
                        pass
            finally:
                helping = False
                if self._ended():
                    resolve()

        if self._ended():
            resolve()
            return
        self._when_done(lambda: None if helping else self._hand_over(resolve))
        if torch._C._current_graph_task_id() != -1:
            # DDP sleeps on its futures at the end of backward. Its thread can save three hops by driving.
            torch.autograd.Variable._execution_engine.queue_callback(lend_a_hand)

    def _ended(self) -> bool:
        return all(part.work.done() for part in self._parts)

    def _hand_over(self, action: Callable[[], object]) -> None:
        """The engine's thread must not block, and a future's callbacks may wait for other collectives."""
        try:
            self._callbacks.submit(action)
        except RuntimeError:  # Python closes pools when the main thread ends, though others may train on
            with contextlib.suppress(RuntimeError):  # the interpreter is exiting
                threading.Thread(target=action, name="pgcomm futures", daemon=True).start()

    def _when_done(self, callback: Callable[[], object], index: int = 0) -> None:
        while index < len(self._parts) and self._parts[index].work.done():
            index += 1
        if index == len(self._parts):
            callback()
        else:
            when_done(self._parts[index].work, lambda: self._when_done(callback, index))

    def settle(self) -> None:
        self._awaited = True
        try:
            values = [work.queued(self._stream).wait() for work, _ in self._parts]
            with self._lock:
                if not self.settled:
                    # The outputs may require grad, or be inference tensors.
                    with torch.inference_mode(), self._on_stream():
                        for (_, finish), value in zip(self._parts, values, strict=True):
                            if finish is not None:
                                finish(value)
                    self.settled = True
        except asyncio.CancelledError:
            self._fail(Error("the operation was cancelled, by Ctrl-C or because its group was destroyed"))
        except Exception as error:
            self._fail(error)

    def _fail(self, error: Exception) -> None:
        self.failure, self.settled = self.failure or for_torch(error), True

    @contextlib.contextmanager
    def _on_stream(self) -> Iterator[None]:
        """The caller's stream, whichever thread this is."""
        if self._stream is None:
            yield
            return
        with torch.cuda.stream(self._stream):
            yield
            self._ready = self._stream.record_event()
