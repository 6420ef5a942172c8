"""The host back end: from the caller's arrays to flat ones, through a collective, and back."""

from collections.abc import Callable
from typing import Any

import numpy as np

from pgcomm._backends.host import staging
from pgcomm._backends.host.algorithms import spans
from pgcomm._backends.host.collectives import Collectives
from pgcomm._backends.host.halves import narrow, widen
from pgcomm._backends.host.reductions import FLOAT32, Reduction, reduction_of
from pgcomm._backends.interface import Call
from pgcomm._base import objects as _objects
from pgcomm._base.arrays import Array, HostArray
from pgcomm._runtime.steps import Steps
from pgcomm._transport.link import BYTE, CHUNK

# Takes the flat source and target, the reduction and the root. Those that it has no use for are None.
Body = Callable[[Any, Any, Any, Any], Steps[None]]
# Takes a collective's x and out, and gives its body and its result.
Repeat = Callable[[HostArray, Any], tuple[Steps[Any], Any]]


class HostBackend:
    def __init__(self, collectives: Collectives) -> None:
        self.collectives = run = collectives
        size = self._size = collectives.wire.size

        def rows(flat: Any) -> Any:
            return None if flat is None else flat.reshape(size, flat.size // size)

        self._bodies: dict[str, Body] = {
            "all_reduce": lambda source, target, how, _: run.all_reduce(source, target, how),
            "reduce": run.reduce,
            "reduce_scatter": lambda source, target, how, _: run.reduce_scatter(rows(source), target, how),
            "broadcast": lambda source, target, _, root: run.broadcast(
                source if target is None else target, root
            ),
            "all_gather": lambda source, target, *_: run.all_gather(source, rows(target)),
            "gather": lambda source, target, _, root: run.gather(source, rows(target), root),
            "scatter": lambda source, target, _, root: run.scatter(rows(source), target, root),
            "all_to_all": lambda source, target, *_: run.all_to_all(rows(source), rows(target)),
        }

    def collective(self, kind: str, call: Call) -> Steps[Any]:
        if kind == "all_gather_v":
            return self._all_gather_v(call.lead)
        if kind == "all_to_all_v":
            return self._all_to_all_v(call.sources)
        return self._staged(kind, call)

    def repeat(self, kind: str, call: Call, x: HostArray, out: HostArray | None) -> Repeat | None:
        """The same call for other contiguous NumPy arrays like `x` and `out`. None if it needs staging."""
        reduction, dtype = _arithmetic(call)
        arrays = [array for array in (call.source, call.target) if array is not None]
        if kind not in self._bodies or (reduction is not None and reduction.widens):
            return None
        if any(staging.flat_view(array, dtype) is None for array in arrays):
            return None
        body, root = self._bodies[kind], call.root
        source, target, result = (
            2 if given is None else int(given is not x)  # an index into (x, out, None)
            for given in (
                call.source and call.source.original,
                call.target and call.target.original,
                call.result,
            )
        )
        if 0 not in (source, target):
            return None
        is_flat = staging.flat(x, dtype) is x
        new_shape = call.result.shape if result == 1 and out is None else None

        def in_place(x: HostArray, _: None) -> tuple[Steps[Any], Any]:
            flat = x if is_flat else staging.flat(x, dtype)
            return body(flat, flat, reduction, root), x

        def again(x: HostArray, out: Any) -> tuple[Steps[Any], Any]:
            if new_shape is not None:
                out = np.empty(new_shape, x.dtype)
            flats = (staging.flat(x, dtype), staging.flat(out, dtype) if result == 1 else None, None)
            return body(flats[source], flats[target], reduction, root), (x, out, None)[result]

        return in_place if source == target == 0 else again

    def broadcast_many(self, arrays: list[Array], root: int) -> Steps[list[Any]]:
        receiving = self.collectives.wire.rank != root
        flats, staged = [], []
        for array in arrays:
            flat = staging.flat_view(array, BYTE)
            if flat is None and receiving:
                flat = staging.blank(array, BYTE)
                staged.append((flat, array))
            elif flat is None:
                flat = yield from staging.pack(array, BYTE)
                yield
            flats.append(flat)
        yield from self.collectives.broadcast_many(flats, root)
        for flat, array in staged:
            yield from staging.unpack(flat, array)
            yield
        return [array.original for array in arrays]

    def all_gather_object(self, encoded: bytes) -> Steps[list[Any]]:
        counts = yield from self.collectives.all_gather_counts(len(encoded))
        targets = [np.empty(count, BYTE) for count in counts]
        yield from self.collectives.all_gather_uneven(np.frombuffer(encoded, BYTE), targets)
        objects = []
        for target in targets:
            objects.append(_objects.decode(target))
            yield
        return objects

    def broadcast_object(self, encoded: bytes | None, root: int) -> Steps[Any]:
        count = np.array([len(encoded or b"")], np.int64)
        yield from self.collectives.broadcast(count.view(BYTE), root)
        data = np.empty(count[0], BYTE) if encoded is None else np.frombuffer(encoded, BYTE)
        yield from self.collectives.broadcast(data, root)
        return _objects.decode(data)

    def _staged(self, kind: str, call: Call) -> Steps[Any]:
        reduction, dtype = _arithmetic(call)
        source = target = None
        staged = False
        if call.source is not None:
            source = staging.flat_view(call.source, dtype)
            if source is None:
                source = yield from staging.pack(call.source, dtype)
                staged = call.target is call.source
        if call.target is call.source:
            target = source
        elif call.target is not None:
            target = staging.flat_view(call.target, dtype)
            if target is None:
                target, staged = staging.blank(call.target, dtype), True

        if reduction is not None and reduction.widens:
            yield from self._in_float32(kind, source, target, call.root)
        else:
            yield from self._bodies[kind](source, target, reduction, call.root)

        if staged:
            assert target is not None and call.target is not None
            yield from staging.unpack(target, call.target)
        return call.result

    def _in_float32(self, kind: str, source: Any, target: HostArray | None, root: int | None) -> Steps[None]:
        blocks = self._size if kind == "reduce_scatter" else 1
        rows = source.reshape(blocks, source.size // blocks)
        average: Reduction = reduction_of(FLOAT32, "avg")
        for span in spans(rows.shape[1], max(CHUNK // blocks, 1024)):
            wide = widen(rows[:, span]).ravel()
            result = (
                None if target is None else wide if blocks == 1 else np.empty(wide.size // blocks, wide.dtype)
            )
            yield from self._bodies[kind](wide, result, average, root)
            if target is not None and result is not None:
                narrow(result, target[span])
            yield

    def _all_gather_v(self, source: Array) -> Steps[list[Any]]:
        counts = yield from self.collectives.all_gather_counts(len(source.data))
        flat = yield from staging.pack(source, BYTE)
        return (
            yield from self._fill(
                source, counts, lambda targets: self.collectives.all_gather_uneven(flat, targets)
            )
        )

    def _all_to_all_v(self, sources: list[Array]) -> Steps[list[Any]]:
        counts = yield from self.collectives.all_to_all_counts([len(source.data) for source in sources])
        flats = []
        for source in sources:
            flats.append((yield from staging.pack(source, BYTE)))
        return (
            yield from self._fill(
                sources[0], counts, lambda targets: self.collectives.all_to_all_uneven(flats, targets)
            )
        )

    @staticmethod
    def _fill(
        like: Array, counts: list[int], body: Callable[[list[HostArray]], Steps[None]]
    ) -> Steps[list[Any]]:
        results = [like.new((count, *like.data.shape[1:])) for count in counts]
        yield from body([result.data.ravel().view(BYTE) for result in results])
        return [result.original for result in results]


def _arithmetic(call: Call) -> tuple[Reduction | None, np.dtype[Any]]:
    """Its reduction, and what its arrays are viewed as."""
    if call.reduction is None:
        return None, BYTE
    reduction = reduction_of(call.lead.element, call.reduction)
    return reduction, reduction.dtype
