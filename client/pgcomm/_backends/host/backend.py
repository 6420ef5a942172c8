"""The host back end: from the caller's arrays to a schedule for the core."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from pgcomm._backends.host import tasks
from pgcomm._backends.host.collectives import Collectives
from pgcomm._backends.host.messages import part_for
from pgcomm._backends.host.objects import ObjectCollectives, pack
from pgcomm._backends.host.reductions import Reduction, reduction_of
from pgcomm._backends.host.schedule import BYTE, Schedule, Span
from pgcomm._backends.host.staging import BULKY, stage, stage_all
from pgcomm._backends.host.topology import Topology
from pgcomm._backends.interface import Call, Options, Transfer
from pgcomm._base.arrays import Array
from pgcomm._base.signature import signature_of, signature_of_many
from pgcomm._native import core
from pgcomm._runtime.engine import AnyOperation
from pgcomm._runtime.operation import Lane, Operation
from pgcomm._runtime.steps import Steps

MOST_PLANS = 1024


class HostBackend:
    def __init__(self, lane: Lane, machines: Sequence[int]) -> None:
        self.lane = lane
        self.topology = Topology(machines, lane.rank)
        self._collectives = Collectives(self.topology)
        self._schedule = functools.lru_cache(MOST_PLANS)(functools.partial(_schedule, self._collectives))
        self.objects = ObjectCollectives(lane, self._schedule)
        lane.compare_tasks = lambda operation: tasks.compare_tasks(
            operation, lambda value: self.objects.all_gather(operation, pack(value))
        )

    def collective(self, kind: str, call: Call, options: Options, key: object) -> AnyOperation:
        signature = call.signature(kind, options.label)
        operation: AnyOperation = Operation(self.lane, signature, signature.digest)
        by_task = options.label is None
        if kind in ("all_gather_v", "all_to_all_v"):
            body = (
                self._all_gather_v(operation, call.lead)
                if kind == "all_gather_v"
                else self._all_to_all_v(operation, call.sources)
            )
            return operation.start_body(body, options.timeout, by_task=by_task)
        how = (
            None
            if call.reduction is None
            else reduction_of(call.lead.element, call.reduction, self.lane.size)
        )
        schedule = self._schedule(kind, call.nbytes, call.root, how)
        source = stage(call.source)
        target = source if call.target is call.source else stage(call.target)
        run = (schedule, (source.memory, target.memory), source.packing, target.unpacking)
        if call.target is not None and call.target.converts:
            return operation.start_body(
                _converting(operation.run(*run), call.target), options.timeout, by_task=by_task
            )
        if key is not None and not source.packing and not target.packing:
            self._keep_plan(key, (signature, signature.digest, schedule, *_roles(call, *call.given)))
        operation.load(*run)
        return operation.start(options.timeout, call.result, ordered=True, by_task=by_task)

    def messages(
        self, kind: str, transfers: Sequence[Transfer], tag: int, result: Any, options: Options, key: object
    ) -> AnyOperation:
        signature = signature_of(kind, options.label)
        operation: AnyOperation = Operation(self.lane, signature, 0)
        site, operation.tag = operation.site, tag
        parts = tuple([part_for(each, tag, options.label, site) for each in transfers])
        if key is not None and not parts[0][-1]:
            self._keep_plan(key, (signature, *parts[0][3:5], transfers[0].array.data.dtype, site))
        operation.load_messages(parts)
        return operation.start(options.timeout, result, ordered=False)

    def broadcast_many(self, arrays: list[Array], root: int, options: Options) -> AnyOperation:
        kinds = tuple([(array.element, array.data.shape) for array in arrays])
        signature = signature_of_many("broadcast_many", options.label, kinds, root)
        operation: AnyOperation = Operation(self.lane, signature, signature.digest)
        sizes = tuple([array.data.nbytes for array in arrays])
        schedule = self._schedule("broadcast_many", sizes, root)
        memories, packing, unpacking = stage_all(arrays)
        operation.load(schedule, memories, *((packing, ()) if root == self.lane.rank else ((), unpacking)))
        operation.bulky = sum(sizes) > BULKY
        result = [array.original for array in arrays]
        return operation.start(options.timeout, result, ordered=True, by_task=options.label is None)

    def _keep_plan(self, key: object, plan: tuple[Any, ...]) -> None:
        if len(self.lane.plans) >= MOST_PLANS:
            self.lane.plans.clear()
        self.lane.plans[key] = plan

    # For the bodies of operations

    def all_gather_counts(self, operation: AnyOperation, count: int) -> Steps[list[int]]:
        counts = np.empty(self.lane.size, np.int64)
        yield from operation.run(
            self._schedule("all_gather", counts.itemsize), (np.array(count, np.int64), counts)
        )
        return counts.tolist()

    def all_to_all_counts(self, operation: AnyOperation, counts: Sequence[int]) -> Steps[list[int]]:
        theirs = np.empty(self.lane.size, np.int64)
        yield from operation.run(
            self._schedule("all_to_all", theirs.nbytes), (np.array(counts, np.int64), theirs)
        )
        return theirs.tolist()

    def _all_gather_v(self, operation: AnyOperation, source: Array) -> Steps[list[Any]]:
        counts = yield from self.all_gather_counts(operation, len(source.data))
        return (yield from self._fill(operation, "all_gather_v", [source], counts))

    def _all_to_all_v(self, operation: AnyOperation, sources: list[Array]) -> Steps[list[Any]]:
        counts = yield from self.all_to_all_counts(operation, [len(source.data) for source in sources])
        return (yield from self._fill(operation, "all_to_all_v", sources, counts))

    def _fill(
        self, operation: AnyOperation, kind: str, sources: list[Array], counts: list[int]
    ) -> Steps[list[Any]]:
        results = [sources[0].new((count, *sources[0].data.shape[1:])) for count in counts]
        sized = results if kind == "all_gather_v" else sources + results
        schedule = self._schedule(kind, tuple([array.data.nbytes for array in sized]))
        memories, packing, _ = stage_all(sources)
        yield from operation.run(schedule, (*memories, *(result.data for result in results)), packing)
        return [result.convert(result.original) for result in results]


def write(
    collectives: Collectives, kind: str, nbytes: Any, root: Any = None, how: Any = None
) -> tuple[Schedule, int]:
    """A collective's schedule, and how many buffers it takes. Most take a source and a target.

    `nbytes` is that of the shape which the ranks agree on, or of each array where there is a list of them.
    """
    s, size, here = Schedule(), collectives.size, collectives.rank == root
    if isinstance(nbytes, tuple):
        spans = [
            Span(buffer, length) for buffer, length in enumerate(nbytes, 2 if kind == "all_gather_v" else 1)
        ]
        if kind == "broadcast_many":
            collectives.broadcast(s, spans, root)
        elif kind == "all_gather_v":
            collectives.all_gather(s, Span(1, nbytes[collectives.rank]), spans)
        else:
            collectives.all_to_all(s, spans[:size], spans[size:])
        return s, spans[-1].buffer if spans else 0
    number = BYTE if how is None else how.number
    source, target = (Span(buffer, nbytes // number.size, number) for buffer in (1, 2))
    match kind:
        case "all_reduce":
            collectives.all_reduce(s, source, target, how)
        case "reduce":
            collectives.reduce(s, source, target, how, root)
        case "reduce_scatter":
            collectives.reduce_scatter(s, source, target.cut(0, target.length // size), how)
        case "broadcast":
            collectives.broadcast(s, [source if here else target], root)
        case "all_gather":
            collectives.all_gather(s, source, target.cut(0, size * nbytes))
        case "gather":
            collectives.gather(s, source, target.cut(0, size * nbytes), root)
        case "scatter":
            collectives.scatter(s, source.cut(0, size * nbytes), target, root)
        case "all_to_all":
            collectives.all_to_all(s, source, target)
    return s, 2


def _schedule(
    collectives: Collectives, kind: str, nbytes: Any, root: int | None = None, how: Reduction | None = None
) -> core.Schedule:
    schedule, buffers = write(collectives, kind, nbytes, root, how)
    return schedule.compile(buffers)


def _converting(run: Steps[None], target: Array) -> Steps[Any]:
    yield from run
    return target.convert(target.original)


def _roles(call: Call, x: Any, out: Any, op: Any) -> tuple[Any, ...]:
    """The rest of a plan. The source, the target and the result are each x (0), out (1) or nothing (2)."""
    source, target = (array and array.original for array in (call.source, call.target))
    roles = [2 if each is None else int(each is not x) for each in (source, target, call.result)]
    allocate = (
        call.lead.allocator(call.target.data.shape) if roles[1] == 1 and out is None and call.target else None
    )
    # The key has their addresses, which no other object may then take.
    return (*roles, allocate, op, getattr(x, "dtype", None), getattr(out, "dtype", None))
