"""The host back end: from the caller's arrays to a schedule for the core."""

import functools
from collections.abc import Callable, Sequence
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
from pgcomm._backends.interface import Call, Options, Transfer, roles_in
from pgcomm._base.arrays import Array
from pgcomm._base.signature import describe_site, signature_of, signature_of_many
from pgcomm._native import core
from pgcomm._runtime.engine import AnyOperation
from pgcomm._runtime.operation import Lane, Operation
from pgcomm._runtime.steps import Disagreement, Steps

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
                else self._all_to_all_v(operation, call)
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
            x, out, op = call.given
            # The key has the addresses of these, which no other object may then take.
            kept = op, getattr(x, "dtype", None), getattr(out, "dtype", None)
            self.keep_plan(key, (signature, signature.digest, schedule, *roles_in(call), *kept))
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
            self.keep_plan(key, (signature, *parts[0][3:5], transfers[0].array.data.dtype, site))
        operation.load_messages(parts)
        return operation.start(options.timeout, result, ordered=False)

    def broadcast_many(self, arrays: list[Array], root: int, options: Options) -> AnyOperation:
        kinds = tuple([(array.element, array.data.shape) for array in arrays])
        signature = signature_of_many("broadcast_many", options.label, "cpu", kinds, root)
        operation: AnyOperation = Operation(self.lane, signature, signature.digest)
        sizes = tuple([array.data.nbytes for array in arrays])
        schedule = self._schedule("broadcast_many", sizes, root)
        memories, packing, unpacking = stage_all(arrays)
        operation.load(schedule, memories, *((packing, ()) if root == self.lane.rank else ((), unpacking)))
        operation.bulky = sum(sizes) > BULKY
        result = [array.original for array in arrays]
        return operation.start(options.timeout, result, ordered=True, by_task=options.label is None)

    def keep_plan(self, key: object, plan: tuple[Any, ...] | Callable[..., AnyOperation]) -> None:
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

    def agree_on_rows(self, operation: AnyOperation, call: Call) -> Steps[list[int]]:
        """How many each rank sends to this one in an `all_to_all_v`. They must fit any `out`."""
        ours = np.array([len(source.data) for source in call.sources], np.int64)
        theirs = np.empty_like(ours)
        yield from operation.run(self._schedule("all_to_all", theirs.nbytes), (ours, theirs))
        rows: list[int] = theirs.tolist()
        for peer, (count, target) in enumerate(zip(rows, call.targets, strict=False)):
            if count != len(target.data):
                field, site = f"rows from rank {self.lane.ranks[peer]}", describe_site(*operation.site)
                sides = (operation.signature.fields | {field: str(n)} for n in (len(target.data), count))
                raise Disagreement(self.lane.ranks[peer], (next(sides), site), (next(sides), "its call"))
        return rows

    def _all_gather_v(self, operation: AnyOperation, source: Array) -> Steps[list[Any]]:
        counts = yield from self.all_gather_counts(operation, len(source.data))
        return (yield from self._fill(operation, "all_gather_v", [source], counts, []))

    def _all_to_all_v(self, operation: AnyOperation, call: Call) -> Steps[list[Any]]:
        counts = yield from self.agree_on_rows(operation, call)
        return (yield from self._fill(operation, "all_to_all_v", call.sources, counts, call.targets))

    def _fill(
        self, operation: AnyOperation, kind: str, sources: list[Array], counts: list[int], outs: list[Array]
    ) -> Steps[list[Any]]:
        results = outs or [sources[0].new((count, *sources[0].data.shape[1:])) for count in counts]
        sized = results if kind == "all_gather_v" else sources + results
        schedule = self._schedule(kind, tuple([array.data.nbytes for array in sized]))
        (memories, packing, _), (rooms, _, unpacking) = stage_all(sources), stage_all(results)
        yield from operation.run(schedule, (*memories, *rooms), packing, unpacking)
        return [result.convert(result.original) if result.converts else result.original for result in results]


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
