"""torch's `Work` over pgcomm's."""

import asyncio
import contextlib
import inspect
import math
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from datetime import timedelta
from time import monotonic
from types import FrameType
from typing import Any, NamedTuple, cast

import torch
import torch.distributed as dist
from torch.autograd import profiler

from pgcomm._runtime.operation import Operation
from pgcomm._runtime.work import Work, advance, when_done
from pgcomm.errors import Error, GroupTimeout
from pgcomm.torch._dynamo import untraced
from pgcomm.torch._errors import for_torch
from pgproto.text import duration

_TORCH = os.path.dirname(torch.__file__) + os.sep
_DEFAULT_HOOKS = _TORCH + "distributed/algorithms/ddp_comm_hooks/default_hooks.py"
_NO_OPERATION = int(torch._C._distributed_c10d.OpType.UNKNOWN)


class Started(NamedTuple):
    """An operation, and what moves its result to where torch's caller expects it."""

    work: Work[Any]
    finish: Callable[[Any], object] | None = None


def complete(parts: Sequence[Started]) -> None:
    """What a synchronous call does, with no `TorchWork` that other threads could share."""
    try:
        for work, finish in parts:
            value = work.wait()
            if finish is not None:
                _put_in_place(finish, value)
    except (asyncio.CancelledError, Error) as error:
        raise for_torch(_failure_from(error)) from None


def drive(parts: Sequence[Started], patience: float) -> None:
    """Use this thread for as long as data moves. Peers that have not called yet get `patience` seconds."""
    until = monotonic() + patience
    for work, _ in parts:
        while not work.done() and (advance(work, math.inf) or monotonic() < until):
            pass


def in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def _in_custom_ddp_hook(frame: FrameType | None) -> bool:
    """Such a hook may start collectives from a future's callbacks, as PowerSGD does.

    They keep one order on all ranks only if the future is done when the hook gets it, as NCCL's always is.
    """
    while frame is not None:
        code = frame.f_code
        if (
            "bucket" in code.co_varnames[: code.co_argcount]  # DDP insists on that name
            and code.co_filename != _DEFAULT_HOOKS
            and isinstance(frame.f_locals.get("bucket"), dist.GradBucket)
        ):
            return True
        frame = frame.f_back
    return False


def _put_in_place(finish: Callable[[Any], object], value: Any) -> None:
    with torch.inference_mode():  # the outputs may require grad, or be inference tensors
        finish(value)


def _failure_from(error: Exception | asyncio.CancelledError) -> Exception:
    """pgcomm's are kept without their frames, which would keep a failed DDP and its hooks alive."""
    if isinstance(error, asyncio.CancelledError):
        return Error("the operation was cancelled, by Ctrl-C or because its group was destroyed")
    return error.with_traceback(None) if isinstance(error, Error) else error


class _Search(threading.local):
    found: "list[TorchWork] | None" = None


_search = _Search()


@untraced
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
        self.parts = parts
        self.tensors = list(tensors)
        self.failure: Exception | None = None
        self._source = source
        self._callbacks = callbacks
        self._lock = threading.RLock()
        self._awaited = self._attended = self.settled = False
        self._future: torch.futures.Future[Any] | None = None
        self._unresolved: list[torch.futures.Future[Any]] = []  # whoever takes it from here resolves it
        self._span: torch.futures.Future[None] | None = None
        if any(part.finish for part in parts) and not self.is_completed():
            self._when_done(self._finish_unasked)

    @staticmethod
    def inside(wrapper: dist.Work) -> "TorchWork | None":
        """The one that torch has wrapped, if any. `get_future` reaches it, and does no harm to others."""
        if type(wrapper) is not dist.Work or wrapper._get_op_type() != _NO_OPERATION:
            return None
        found: list[TorchWork] = []
        _search.found = found
        try:
            with contextlib.suppress(RuntimeError):
                wrapper.get_future()
        finally:
            _search.found = None
        return found[0] if found else None

    def wait(self, timeout: timedelta | None = None) -> bool:
        if timeout is not None and timeout > timedelta(0):
            ended = threading.Event()
            self._when_done(ended.set)
            if not ended.wait(timeout.total_seconds()):
                waited = duration(timeout.total_seconds())
                raise for_torch(GroupTimeout(f"after {waited}, it goes on: {self.parts[-1].work!r}"))
        self.settle()
        if self.failure is not None:
            raise for_torch(self.failure)
        return True

    def is_completed(self) -> bool:
        if not self._ended():
            return False
        self.settle()
        return True

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> BaseException | None:
        return for_torch(self.failure) if self.is_completed() and self.failure is not None else None

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self.tensors

    def _source_rank(self) -> int:
        if self._source is not None:
            return self._source
        self.wait()
        return cast(Operation[Any], self.parts[0].work).sender

    source_rank = _source_rank

    def get_future(self) -> "torch.futures.Future[Any]":
        if _search.found is not None:
            _search.found.append(self)
            return torch.futures.Future()
        future = self.future()
        if self.settled and self.failure is None and future.done():
            return future
        caller = cast(Any, inspect.currentframe()).f_back
        if for_hook := _in_custom_ddp_hook(caller):
            resolved = threading.Event()
            future.add_done_callback(lambda _: resolved.set())
            resolved.wait()
        if in_backward():
            for_ddp = for_hook or caller is None or caller.f_code.co_filename.startswith(_TORCH)
            if for_ddp and torch._C._current_autograd_node() is None:
                self.wait()  # a static graph's first step reduces in a final callback, ahead of ours
            torch.autograd.Variable._execution_engine.queue_callback(lambda: self._after_backward(for_ddp))
        return future

    def future(self) -> "torch.futures.Future[Any]":
        with self._lock:
            if self._future is None:
                inner = self._new_future()
                # C++ takes an exception that was set from Python for the result, and crashes.
                self._future = inner.then(lambda done: done.value())
                self._unresolved.append(inner)
                if self._ended():
                    self._resolve()
                else:
                    self._when_done(lambda: None if self._attended else self._hand_over(self._resolve))
            return self._future

    def show_in_profile(self, name: str) -> None:
        """The span has ended when `wait` returns: torch frees its record as soon as the profiler stops."""
        with self._lock, profiler.record_function(name) as span:
            if not self.settled:
                self._span = torch.futures.Future()
                span._call_end_callbacks_on_future(self._span)
                self._when_done(self._finish_unasked)

    def settle(self) -> None:
        self._awaited = True
        try:
            values = self._values()
            with self._lock:
                if not self.settled:
                    self._finish(values)
                    self.settled = True
        except (asyncio.CancelledError, Exception) as error:
            failure = _failure_from(error)
            self.failure, self.settled = self.failure or failure, True
        if self._span is not None:
            with self._lock:
                if not self._span.done():
                    self._span.set_result(None)

    # What differs on a GPU

    def _values(self) -> list[Any]:
        return [part.work.wait() for part in self.parts]

    def _finish(self, values: list[Any]) -> None:
        for (_, finish), value in zip(self.parts, values, strict=True):
            if finish is not None:
                _put_in_place(finish, value)

    def _new_future(self) -> "torch.futures.Future[Any]":
        return torch.futures.Future()

    # Ending without a caller

    def _finish_unasked(self) -> None:
        """The results arrive even if the caller never waits, as they do on gloo."""
        if not self._awaited:
            self._hand_over(self.settle)

    def _resolve(self) -> None:
        try:
            future = self._unresolved.pop()
        except IndexError:
            return
        try:
            self.wait()
        except BaseException as error:
            future.set_exception(
                error.with_traceback(None) if isinstance(error, Exception) else RuntimeError(repr(error))
            )
        else:
            future.set_result(self.tensors)

    def _after_backward(self, for_ddp: bool) -> None:
        """DDP is about to sleep on the future, and would make a plain RuntimeError of a failure.

        Its thread saves three hops by driving. It must not wait for a program's own future, since the peers
        may call only after this backward pass.
        """
        self._attended = True
        try:
            if for_ddp:
                self.settle()
            drive(self.parts, 0.0)
        finally:
            self._attended = False
            if self._ended():
                self._resolve()
        if for_ddp:
            self.wait()

    def _ended(self) -> bool:
        return all(part.work.done() for part in self.parts)

    def _hand_over(self, action: Callable[[], object]) -> None:
        """The engine's thread must not block, and a future's callbacks may wait for other collectives."""
        try:
            self._callbacks.submit(action)
        except RuntimeError:  # Python closes pools when the main thread ends, though others may train on
            with contextlib.suppress(RuntimeError):  # the interpreter is exiting
                threading.Thread(target=action, name="pgcomm futures", daemon=True).start()

    def _when_done(self, callback: Callable[[], object], index: int = 0) -> None:
        while index < len(self.parts) and self.parts[index].work.done():
            index += 1
        if index == len(self.parts):
            callback()
        else:
            when_done(self.parts[index].work, lambda: self._when_done(callback, index))


class _Finished(TorchWork):
    def wait(self, timeout: timedelta | None = None) -> bool:
        return True


FINISHED = _Finished([], [], Executor())
