"""All that is particular to CUDA tensors: streams, futures, batches of messages, and failures."""

import contextlib
import functools
import os
import sys
from collections.abc import Sequence
from concurrent.futures import Executor
from datetime import timedelta
from time import monotonic
from typing import Any

import torch

from pgcomm._api.channel import scope_of
from pgcomm._api.group import Group
from pgcomm._backends.gpu import driver
from pgcomm._base.log import log
from pgcomm._runtime.operation import Lane
from pgcomm._runtime.steps import ELSEWHERE, Steps
from pgcomm.errors import Error, PeerError
from pgcomm.torch._batches import Message
from pgcomm.torch._dynamo import untraced
from pgcomm.torch._work import Started, TorchWork, complete

HEAD_START = 0.2  # for the news of a failure, over the garbage that an abort gives to the peers' kernels


@untraced
class CudaWork(TorchWork):
    """As with NCCL, waiting orders the current stream after it. If it is `blocking`, the host waits too."""

    def __init__(
        self,
        parts: Sequence[Started],
        tensors: Sequence[torch.Tensor],
        callbacks: Executor,
        source: int | None,
        device: torch.device,
        blocking: bool,
    ) -> None:
        self._device, self._blocking = device, blocking
        self._stream = torch.cuda.current_stream(device)
        self._copies = any(part.finish for part in parts)
        self._copied: torch.cuda.Event | None = None
        super().__init__(parts, tensors, callbacks, source)

    def wait(self, timeout: timedelta | None = None) -> bool:
        super().wait(timeout)
        if self._copied is not None:
            self._copied.wait(torch.cuda.current_stream(self._device))
        return True

    def future(self) -> "torch.futures.Future[Any]":
        """It resolves at the launch. torch makes those who use it wait for the stream that resolved it."""
        if self._blocking:
            return super().future()
        with self._lock:
            if self._future is None:
                inner = self._new_future()
                self._future = inner.then(lambda done: done.value())  # see the base class
                self._unresolved.append(inner)
                if torch.cuda.is_current_stream_capturing():
                    super()._resolve()
                elif all(part.work.done() or getattr(part.work, "launched", False) for part in self.parts):
                    self._resolve()
                else:
                    self._hand_over(self._resolve)
            return self._future

    def _resolve(self) -> None:
        with self._on_device(), torch.cuda.stream(torch.cuda.Stream(self._device)):
            super()._resolve()

    def _values(self) -> list[Any]:
        if self._blocking:
            return super()._values()
        return [part.work.queued(self._stream if self._copies else None).wait() for part in self.parts]

    def _finish(self, values: list[Any]) -> None:
        if self._copies:  # on the stream of the call, whose memory the temporary tensors are
            with self._on_device(), torch.cuda.stream(self._stream):
                super()._finish(values)
                self._copied = self._stream.record_event()

    def _new_future(self) -> "torch.futures.Future[Any]":
        return torch.futures.Future(devices=[self._device])

    def _on_device(self) -> contextlib.AbstractContextManager[None]:
        """On a pool's thread, leaving `torch.cuda.stream` would otherwise make a context on GPU 0."""
        return driver.on_device(self._stream.device_index)


class Cuda:
    """The CUDA side of one of torch's groups."""

    def __init__(self, group: Group, callbacks: Executor, borrowed: bool) -> None:
        self._group, self._callbacks = group, callbacks
        # The owner of a borrowed group means to survive failures, so it must get them as exceptions.
        self._blocking = borrowed or os.environ.get("TORCH_NCCL_BLOCKING_WAIT") == "1"
        self._guards_streams = self._blocking

    def work(
        self,
        parts: Sequence[Started],
        tensors: Sequence[torch.Tensor],
        source: int | None,
        device: torch.device,
    ) -> CudaWork:
        self._guard_streams()
        return CudaWork(parts, tensors, self._callbacks, source, device, self._blocking)

    def complete(self, parts: Sequence[Started]) -> None:
        """What `wait` does, for a synchronous call."""
        self._guard_streams()
        complete(parts if self._blocking else [Started(work.queued(), finish) for work, finish in parts])

    def _guard_streams(self) -> None:
        if not self._guards_streams:
            root = scope_of(self._group)
            while root.parent is not None:
                root = root.parent
            root.gpus().steward.before_abort = functools.partial(_before_abort, root.lane)
            self._guards_streams = True

    def start_messages(self, messages: Sequence[Message], timeout: float) -> list[Started]:
        """All those of one batch: an exchange for each tag."""
        return [
            Started(
                self._group.exchange(
                    [(each.tensor, each.peer) for each in messages if each.tag == tag and each.sending],
                    [(each.tensor, each.peer) for each in messages if each.tag == tag and not each.sending],
                    tag,
                    timeout=timeout,
                )
            )
            for tag in dict.fromkeys(each.tag for each in messages)
        ]

    def unfinished(self) -> list[Started]:
        """What a barrier waits for, as with NCCL: the group's collectives on CUDA tensors, and whatever
        `wait` has put a stream behind."""
        scope = scope_of(self._group)
        return [
            Started(each)
            for each in scope.generation.engine.pending()
            if each.guarded
            and (getattr(each, "followed", False) or (each.lane is scope.lane and each.seq >= 0))
        ]


def _before_abort(root: Lane, failure: Error, followed: bool) -> Steps[None]:
    """Once `wait` has returned, no exception can come between an abort and what reads its garbage."""
    # A program that leaves with an exception of its own, or aborts the group, knows that its work is lost.
    gave_up = root.closed and isinstance(failure, PeerError) and failure.ranks == [root.rank]
    if followed and not gave_up:
        log.critical(
            "%s: %s\nEnding this process, since its CUDA streams would go on with garbage. "
            "With TORCH_NCCL_BLOCKING_WAIT=1, wait() blocks until the work has finished, and raises instead.",
            type(failure).__name__,
            failure,
        )
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        os._exit(1)
    until = monotonic() + HEAD_START
    while monotonic() < until:
        yield ELSEWHERE
