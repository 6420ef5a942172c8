"""The back end: a `ProcessGroup` whose methods have the names and forms that torch calls."""

import sys
import weakref
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from pgcomm._api.channel import scope_of
from pgcomm._api.group import Group
from pgcomm._base import settings
from pgcomm._base.errors import Error
from pgcomm._base.log import log
from pgcomm.torch._bootstrap import join_through
from pgcomm.torch._collectives import Collectives
from pgcomm.torch._errors import translated
from pgcomm.torch._work import Started, TorchWork

Tensors = Sequence[Tensor]

# A thread is added only when all are in futures' callbacks, which may be waiting for each other.
_MOST_CALLBACK_THREADS = 256


@dataclass(frozen=True, kw_only=True)
class Options:
    """For `init_process_group("pgcomm", pg_options=...)`."""

    liveness: float = settings.LIVENESS
    """A rank that is silent for this many seconds is dead."""


def create(options: Any, pg_options: Any) -> "ProcessGroup":
    """torch calls this on each member, for `init_process_group` and for `new_group`."""
    timeout, world = options.timeout.total_seconds(), dist.group.WORLD
    # Libraries pass NCCL's options to whichever back end is in use.
    liveness = (pg_options if isinstance(pg_options, Options) else Options()).liveness
    with translated():
        if isinstance(world, ProcessGroup):
            group = world._group.subgroup(options.global_ranks_in_group, options.group_id).wait()
        else:
            group = join_through(options.store, options.group_rank, options.group_size, timeout, liveness)
    return ProcessGroup(group, options.store, timeout)


class ProcessGroup(dist.ProcessGroup):
    def __init__(self, group: Group, store: dist.Store, timeout: float) -> None:
        super().__init__(group.rank, group.size)
        self._group = group
        self._store = store
        self._timeout = timeout
        self._name = ""
        self._description = "undefined"
        self._run = Collectives(group)
        self._callbacks = ThreadPoolExecutor(_MOST_CALLBACK_THREADS, "pgcomm futures")
        self._coalesced: list[TorchWork] | None = None
        self._copying: weakref.WeakValueDictionary[int, TorchWork] = weakref.WeakValueDictionary()

    # Collectives

    def allreduce(self, tensors: Tensors | Tensor, opts: Any = None, op: Any = None) -> TorchWork:
        tensor = _only(tensors)
        return self._work(self._run.all_reduce(tensor, _op(opts or op), self._timeout_of(opts)), [tensor])

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> TorchWork:
        each = (self._run.all_reduce(tensor, _op(opts), self._timeout_of(opts)) for tensor in tensors)
        return self._work(_joined(each), tensors)

    def reduce(self, tensors: Tensors, opts: Any) -> TorchWork:
        parts = self._run.reduce(_only(tensors), opts.rootRank, _op(opts), self._timeout_of(opts))
        return self._work(parts, tensors)

    def broadcast(self, tensors: Tensors | Tensor, opts: Any = None, root: int = 0) -> TorchWork:
        tensor = _only(tensors)
        origin = root if opts is None else getattr(opts, "rootRank", opts)
        return self._work(self._run.broadcast(tensor, origin, self._timeout_of(opts)), [tensor])

    def allgather(self, outputs: Any, tensors: Tensors | Tensor, opts: Any = None) -> TorchWork:
        rows = outputs if isinstance(tensors, Tensor) else _only(outputs)
        return self._work(self._run.all_gather(rows, _only(tensors), self._timeout_of(opts)), rows)

    def allgather_coalesced(
        self, outputs: Sequence[Tensors], tensors: Tensors, opts: Any = None
    ) -> TorchWork:
        """`outputs[rank][index]` gets that rank's `tensors[index]`."""
        if any(len(row) != len(tensors) for row in outputs):
            raise ValueError(f"each output list needs {len(tensors)} tensors, one for each input")
        each = (
            self._run.all_gather([row[index] for row in outputs], tensor, self._timeout_of(opts))
            for index, tensor in enumerate(tensors)
        )
        return self._work(_joined(each), [output for row in outputs for output in row])

    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> TorchWork:
        return self.all_gather_single_coalesced([output], [tensor], opts)

    def all_gather_single_coalesced(self, outputs: Tensors, tensors: Tensors, opts: Any = None) -> TorchWork:
        pairs = zip(outputs, tensors, strict=True)
        return self._work(
            _joined(self._run.all_gather_single(*pair, self._timeout_of(opts)) for pair in pairs), outputs
        )

    def gather(self, outputs: Sequence[Tensors], tensors: Tensors, opts: Any) -> TorchWork:
        rows = _only(outputs) if outputs else []
        return self._work(self._run.gather(rows, _only(tensors), opts.rootRank, self._timeout_of(opts)), rows)

    def scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any) -> TorchWork:
        rows = _only(inputs) if inputs else []
        return self._work(
            self._run.scatter(_only(outputs), rows, opts.rootRank, self._timeout_of(opts)), outputs
        )

    def reduce_scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any = None) -> TorchWork:
        parts = self._run.reduce_scatter(_only(outputs), _only(inputs), _op(opts), self._timeout_of(opts))
        return self._work(parts, outputs)

    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> TorchWork:
        return self.reduce_scatter_single_coalesced([output], [tensor], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, tensors: Tensors, opts: Any = None
    ) -> TorchWork:
        pairs = zip(outputs, tensors, strict=True)
        each = (self._run.reduce_scatter_single(*pair, _op(opts), self._timeout_of(opts)) for pair in pairs)
        return self._work(_joined(each), outputs)

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> TorchWork:
        return self._work(self._run.all_to_all(outputs, inputs, self._timeout_of(opts)), outputs)

    def all_to_all_single(
        self, output: Tensor, tensor: Tensor, output_splits: list[int], splits: list[int], opts: Any = None
    ) -> TorchWork:
        parts = self._run.all_to_all_single(output, tensor, output_splits, splits, self._timeout_of(opts))
        return self._work(parts, [output])

    def barrier(self, opts: Any = None) -> TorchWork:
        """As on gloo, the results of earlier collectives are in place after it."""
        earlier = self._copying.valuerefs()
        work = self._group.barrier(timeout=self._timeout_of(opts))
        return self._work([Started(work, (lambda _: _finish_all(earlier)) if earlier else None)], [])

    # Earlier releases of torch call these.
    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
    alltoall_base = all_to_all_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced

    # Messages

    def send(self, tensors: Tensors, dst: int, tag: int = 0) -> TorchWork:
        return self._work(
            [Started(self._group.send(_only(tensors), dst, tag, timeout=self._timeout))], tensors
        )

    def recv(self, tensors: Tensors, src: int, tag: int = 0) -> TorchWork:
        work = self._group.recv(_only(tensors), src, tag, timeout=self._timeout)
        return self._work([Started(work)], tensors, src)

    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> TorchWork:
        return self._work(
            [Started(scope_of(self._group).dispatcher.recv_from_any(_only(tensors), tag, self._timeout))],
            tensors,
        )

    def _start_coalescing(self, device: torch.device) -> None:
        self._coalesced = []

    def _end_coalescing(self, device: torch.device) -> TorchWork:
        works, self._coalesced = self._coalesced or [], None
        return TorchWork.of_all(works, self._callbacks)

    # The group's life

    def shutdown(self) -> None:
        """Finish pending work and leave. If an exception is on its way out, the peers are told of it."""
        cause, busy, scope = sys.exception(), False, scope_of(self._group)
        for operation in scope.generation.engine.pending():
            if operation.lane is not scope.lane:
                continue
            if operation.signature.fields["operation"] == "recv":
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
        self._close(Error("the process group was aborted"))

    def set_timeout(self, timeout: timedelta) -> None:
        self._timeout = timeout.total_seconds()

    def get_group_store(self) -> dist.Store:
        return self._store

    def getBackendName(self) -> str:
        return "pgcomm"

    _get_backend_name = getBackendName

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def _close(self, cause: BaseException | None) -> None:
        try:
            self._group.__aexit__(None, cause, None).wait()
        except Error as error:  # raising would leave torch's list of groups half cleared
            log.error("work that nobody waited for failed: %s", error)
        _finish_all(self._copying.valuerefs())
        self._callbacks.shutdown(wait=False)

    def _timeout_of(self, opts: Any) -> float:
        given = getattr(opts, "timeout", None)  # negative when unset
        return given.total_seconds() if given is not None and given > timedelta(0) else self._timeout

    def _work(self, parts: list[Started], tensors: Tensors, source: int | None = None) -> TorchWork:
        work = TorchWork(parts, tensors, self._callbacks, source)
        if any(part.finish for part in parts) and not work.settled:
            self._copying[id(work)] = work
        if self._coalesced is not None:
            # torch never ends a block that raised, so this list may stay for good. It must not pin tensors.
            pending = [each for each in self._coalesced if not each.settled or each.failure is not None]
            self._coalesced = [*pending, work]
        return work


def _finish_all(works: Iterable["weakref.ref[TorchWork]"]) -> None:
    """Put their results in place now: the thread that would do it may be late."""
    for reference in works:
        if (work := reference()) is not None:
            work.settle()


def _only(tensors: Any) -> Any:
    if isinstance(tensors, Tensor):
        return tensors
    if len(tensors) != 1:
        raise ValueError(f"the pgcomm back end takes one tensor for each rank, not {len(tensors)}")
    return tensors[0]


def _op(opts: Any) -> dist.ReduceOp:
    """From options, or from a reduction that was passed in their place."""
    op = getattr(opts, "reduceOp", dist.ReduceOp.SUM if opts is None else opts)
    return dist.ReduceOp(op) if type(op) is dist.ReduceOp.RedOpType else op


def _joined(lists: Iterable[list[Started]]) -> list[Started]:
    return [part for parts in lists for part in parts]
