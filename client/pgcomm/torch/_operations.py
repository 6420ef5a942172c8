"""The operations of one of torch's groups, in the names and forms that torch calls.

Two shells inherit them: `_backend.Backend` from torch 2.14 on, and `_process_group.ProcessGroup` before.
"""

import os
import sys
import weakref
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from typing import Any, TypeAlias, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd import profiler

from pgcomm._api.channel import scope_of
from pgcomm._api.group import Group
from pgcomm._base.log import log
from pgcomm.errors import Error
from pgcomm.torch._batches import Batch, Message, calling_batch
from pgcomm.torch._collectives import Collectives, with_a_dimension
from pgcomm.torch._cuda import Cuda
from pgcomm.torch._dynamo import untraced
from pgcomm.torch._work import Started, TorchWork, complete, drive, in_backward

T = TypeVar("T")
Tensors = Sequence[Tensor]
MaybeWork: TypeAlias = dist.Work | None

# A thread is added only when all are in futures' callbacks, which may be waiting for each other.
_MOST_CALLBACK_THREADS = 256
_NO_TIME = timedelta(0)
_SUM = dist.ReduceOp(dist.ReduceOp.SUM)
_SKEW = 0.02  # seconds by which ranks that compute in step may be apart


@untraced
class Operations:
    _finished: MaybeWork  # what a shell's synchronous calls return

    def __init__(self, group: Group, timeout: float, borrowed: bool) -> None:
        """A `borrowed` group is closed by whoever lent it."""
        self._group = group
        self._timeout = timeout
        self._borrowed = borrowed
        self._run = Collectives(group)
        self._callbacks = ThreadPoolExecutor(_MOST_CALLBACK_THREADS, "pgcomm futures")
        self._cuda = Cuda(group, self._callbacks, borrowed)
        self._collectives = 0
        self._batch: Batch | None = None
        self._copying: weakref.WeakValueDictionary[int, TorchWork] = weakref.WeakValueDictionary()

    # Collectives

    def allreduce(self, tensors: Tensors, opts: Any) -> MaybeWork:
        parts = self._run.all_reduce(_only(tensors), opts.reduceOp, self._timeout_of(opts))
        return self._work("all_reduce", parts, tensors, opts)

    def allreduce_coalesced(self, tensors: Tensors, opts: Any) -> MaybeWork:
        parts = self._run.coalesced("all_reduce", tensors, tensors, opts.reduceOp, self._timeout_of(opts))
        return self._work("all_reduce", parts, tensors, opts)

    def reduce(self, tensors: Tensors, opts: Any) -> MaybeWork:
        parts = self._run.reduce(_only(tensors), opts.rootRank, opts.reduceOp, self._timeout_of(opts))
        return self._work("reduce", parts, tensors, opts)

    def broadcast(self, tensors: Tensors, opts: Any) -> MaybeWork:
        parts = self._run.broadcast(_only(tensors), opts.rootRank, self._timeout_of(opts))
        return self._work("broadcast", parts, tensors, opts)

    def allgather(self, outputs: Sequence[Tensors], tensors: Tensors, opts: Any) -> MaybeWork:
        rows = _only(outputs)
        parts = self._run.all_gather(rows, _only(tensors), self._timeout_of(opts))
        return self._work("all_gather", parts, rows, opts)

    def allgather_coalesced(self, outputs: Sequence[Tensors], tensors: Tensors, opts: Any) -> MaybeWork:
        """`outputs[rank][index]` gets that rank's `tensors[index]`."""
        if any(len(row) != len(tensors) for row in outputs):
            raise ValueError(f"each output list needs {len(tensors)} tensors, one for each input")
        each = (
            self._run.all_gather([row[index] for row in outputs], tensor, self._timeout_of(opts))
            for index, tensor in enumerate(tensors)
        )
        return self._work("all_gather", _joined(each), [output for row in outputs for output in row], opts)

    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Any) -> MaybeWork:
        parts = self._run.all_gather_single(output, tensor, self._timeout_of(opts))
        return self._work("all_gather", parts, [output], opts)

    def all_gather_single_coalesced(self, outputs: Tensors, tensors: Tensors, opts: Any) -> MaybeWork:
        parts = self._run.coalesced("all_gather", outputs, tensors, _SUM, self._timeout_of(opts))
        return self._work("all_gather", parts, outputs, opts)

    def gather(self, outputs: Sequence[Tensors], tensors: Tensors, opts: Any) -> MaybeWork:
        rows = _only(outputs) if outputs else []
        parts = self._run.gather(rows, _only(tensors), opts.rootRank, self._timeout_of(opts))
        return self._work("gather", parts, rows, opts, like=_only(tensors))

    def gather_single(self, output: Tensor, tensor: Tensor, opts: Any) -> MaybeWork:
        parts = self._run.gather_single(output, tensor, opts.rootRank, self._timeout_of(opts))
        return self._work("gather", parts, [output], opts)

    def scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any) -> MaybeWork:
        rows = _only(inputs) if inputs else []
        parts = self._run.scatter(_only(outputs), rows, opts.rootRank, self._timeout_of(opts))
        return self._work("scatter", parts, outputs, opts)

    def reduce_scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any) -> MaybeWork:
        parts = self._run.reduce_scatter(_only(outputs), _only(inputs), opts.reduceOp, self._timeout_of(opts))
        return self._work("reduce_scatter", parts, outputs, opts)

    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, opts: Any) -> MaybeWork:
        parts = self._run.reduce_scatter_single(output, tensor, opts.reduceOp, self._timeout_of(opts))
        return self._work("reduce_scatter", parts, [output], opts)

    def reduce_scatter_single_coalesced(self, outputs: Tensors, tensors: Tensors, opts: Any) -> MaybeWork:
        parts = self._run.coalesced("reduce_scatter", outputs, tensors, opts.reduceOp, self._timeout_of(opts))
        return self._work("reduce_scatter", parts, outputs, opts)

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any) -> MaybeWork:
        parts = self._run.all_to_all(outputs, inputs, self._timeout_of(opts))
        return self._work("all_to_all", parts, outputs, opts)

    def all_to_all_single(
        self, output: Tensor, tensor: Tensor, output_splits: list[int], splits: list[int], opts: Any
    ) -> MaybeWork:
        parts = self._run.all_to_all_single(output, tensor, output_splits, splits, self._timeout_of(opts))
        return self._work("all_to_all", parts, [output], opts)

    def barrier(self, opts: Any) -> MaybeWork:
        """As on gloo, the results of earlier collectives are in place after it."""
        earlier = self._copying.valuerefs()
        parts, work = self._cuda.unfinished(), self._group.barrier(timeout=self._timeout_of(opts))
        parts.append(Started(work, (lambda _: _finish_all(earlier)) if earlier else None))
        return self._work("barrier", parts, [], opts)

    # Messages and batches

    def send(self, tensors: Tensors, dst: int, tag: int) -> MaybeWork:
        return self._message(Message(True, with_a_dimension(_only(tensors)), dst, tag))

    def recv(self, tensors: Tensors, src: int, tag: int) -> MaybeWork:
        return self._message(Message(False, with_a_dimension(_only(tensors)), src, tag))

    def recv_anysource(self, tensors: Tensors, tag: int) -> MaybeWork:
        work = scope_of(self._group).dispatcher.recv_from_any(
            with_a_dimension(_only(tensors)), tag, self._timeout
        )
        return self._work("recvAnySource", [Started(work)], tensors)

    def start_coalescing(self) -> None:
        self._batch = Batch()

    def end_coalescing(self) -> MaybeWork:
        batch, self._batch = self._batch or Batch(), None
        parts = self._cuda.start_messages(batch.messages, self._timeout)
        tensors = [message.tensor for message in batch.messages]
        tensors += [tensor for work in batch.works for tensor in work.tensors]
        return self._work("coalesced", parts + batch.parts(), tensors)

    def _message(self, message: Message) -> MaybeWork:
        """A message on the host starts at once. Those of a batch on a GPU start together, at its end."""
        if message.tensor.is_cuda:
            batch = self._batch if self._batch and self._batch.takes_messages() else None
            if batch is None and (call := calling_batch()):
                batch = self._batch = Batch(call)
            if batch is not None:
                batch.messages.append(message)
                return self.end_coalescing() if len(batch.messages) == batch.size else None
        kind, source = ("send", None) if message.sending else ("recv", message.peer)
        return self._work(kind, [message.start(self._group, self._timeout)], [message.tensor], source=source)

    # The group's life

    def subgroup(self, ranks: Sequence[int], name: str) -> Group:
        return self._group.subgroup(ranks, name).wait()

    def shutdown(self) -> None:
        """Finish pending work and leave. If an exception is on its way out, the peers are told of it."""
        if self._borrowed:
            return
        cause, busy, scope = sys.exception(), False, scope_of(self._group)
        for operation in scope.generation.engine.pending():
            if operation.lane is not scope.lane:
                continue
            receives = operation.signature.fields["operation"] == "recv" or (
                operation.guarded and operation.undo
            )
            if receives and not getattr(operation, "launched", False):
                operation.cancel()  # its message may never come
            else:
                busy = True
        if cause is not None and scope.parent is not None and not busy:
            # The program may yet handle it, and telling the peers would end the default group. So an idle
            # subgroup stays open, and goes with the default group, which tells them if need be.
            _finish_all(self._copying.valuerefs())
            return
        self._close(cause)

    def abort(self) -> None:
        if self._borrowed:
            self._group.abort("its process group was aborted")
        else:
            self._close(Error("the process group was aborted"))

    def set_timeout(self, timeout: timedelta) -> None:
        self._timeout = timeout.total_seconds()

    def _get_sequence_number_for_group(self) -> int:
        return self._collectives

    def getBackendName(self) -> str:
        return "pgcomm"

    def _close(self, cause: BaseException | None) -> None:
        try:
            self._group.__aexit__(None, cause, None).wait()
        except Error as error:  # raising would leave torch's list of groups half cleared
            log.error("work that nobody waited for failed: %s", error)
        _finish_all(self._copying.valuerefs())
        self._callbacks.shutdown(wait=False)

    def _timeout_of(self, opts: Any) -> float:
        given: timedelta = opts.timeout  # negative when unset
        return given.total_seconds() if given > _NO_TIME else self._timeout

    def _has_no_spare_core(self) -> bool:
        """Then a collective over shared memory cannot overlap with computing, and the two slow each other."""
        one_machine = scope_of(self._group).dispatcher.host.topology.one_machine
        return one_machine and bool(
            self._group.size * torch.get_num_threads() >= len(os.sched_getaffinity(0))
        )

    def _work(
        self,
        kind: str,
        parts: list[Started],
        tensors: Tensors,
        opts: Any = None,
        like: Tensor | None = None,
        source: int | None = None,
    ) -> MaybeWork:
        """`tensors` are its result. It runs on their device, or on that of `like`."""
        self._collectives += opts is not None
        like = tensors[0] if tensors else like
        gpu = like.device if like is not None and like.is_cuda else None
        if not (getattr(opts, "asyncOp", True) or profiler._is_profiler_enabled):
            (complete if gpu is None else self._cuda.complete)(parts)
            return self._finished
        if gpu is None:
            work = TorchWork(parts, tensors, self._callbacks, source)
        else:
            work = self._cuda.work(parts, tensors, source, gpu)
        if profiler._is_profiler_enabled:
            work.show_in_profile(f"pgcomm:{kind}")
        if opts is not None:  # a collective
            if type(work) is TorchWork and in_backward() and self._has_no_spare_core():
                drive(parts, _SKEW)
            if any(part.finish for part in parts) and not work.settled:
                self._copying[id(work)] = work
        if self._batch is not None:
            self._batch.add(work)
        return work


def _finish_all(works: Iterable["weakref.ref[TorchWork]"]) -> None:
    """Put their results in place now: the thread that would do it may be late."""
    for reference in works:
        if (work := reference()) is not None:
            work.settle()


def _only(tensors: Sequence[T]) -> T:
    if len(tensors) != 1:
        raise ValueError(f"the pgcomm back end takes one tensor for each rank, not {len(tensors)}")
    return tensors[0]


def _joined(lists: Iterable[list[Started]]) -> list[Started]:
    return [part for parts in lists for part in parts]
