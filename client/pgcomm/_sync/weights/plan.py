"""The pieces that a receiver needs, from whom, and the buckets in which they travel. Pure arithmetic."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import msgpack

from pgcomm._base.arrays import Shape
from pgcomm._sync import layout
from pgcomm._sync.layout import Index, Order
from pgcomm._sync.procedure import Turns
from pgcomm._sync.weights.manifest import Block, Entry, Manifest, Memo, Spec

LARGEST_BUCKET = 2**26
SMALL_BUCKET = 2**24  # on the host, where a bucket must have arrived whole before its next step can begin
MOST_PIECES = 256  # so that handling one bucket does not stall the loop

Ranges = tuple[tuple[int, int], ...]  # the start and the end along each axis; empty for all of a block


class Mismatch(Exception):
    """Why an array cannot be received."""

    def __init__(self, name: str, field: str, sent: object, here: object) -> None:
        super().__init__(name, field, str(sent), str(here))


class Bucket(NamedTuple):
    holder: int
    device: str
    nbytes: int
    pieces: bytes  # what the holder is told; see `pieces_in`
    targets: list[tuple[str, Order | None, Ranges]]  # where each piece belongs, in the receiver's blocks


class Plan(NamedTuple):
    buckets: list[Bucket]
    arrivals: dict[str, int]  # for each array that is received, how many buckets must have come
    duplicates: dict[str, str]  # those that equal an earlier one, and so do not travel
    nbytes: int


class _Cut(NamedTuple):
    holders: tuple[int, ...]
    order: Order | None  # of the axes of both ranges; None means as they are
    there: Ranges
    here: Ranges
    nbytes: int


_plans = Memo[Plan]()


async def plan_for(
    manifest: Manifest, wanted: Manifest | None, ties_known: bool = True, small: bool = False
) -> Plan:
    """For the arrays that both have, or else for all. Raises Mismatch.

    Each bucket costs time in Python, so they grow with the model, unless they are to be `small`.
    """
    on_host = SMALL_BUCKET if small else min(max(manifest.nbytes // 8, SMALL_BUCKET), LARGEST_BUCKET)
    key = manifest.encoded, wanted and wanted.encoded, ties_known, on_host
    if known := _plans.get(key):
        return known
    turns, packer = Turns(), _Packer()
    arrivals, duplicates = dict[str, int](), dict[str, str]()
    firsts, origins = dict[object, str](), dict[str, str]()
    for number, (name, (spec, tied_to)) in enumerate(manifest.entries.items()):
        if turns.over():
            await turns.next()
        origin, block = name if tied_to is None else tied_to, None
        if wanted is not None:
            if (ours := wanted.entries.get(name)) is None:
                continue
            _check(name, spec, ours)
            # Two arrays that may differ cannot both be received into one.
            shared = name if ours.tied_to is None else ours.tied_to
            if origins.setdefault(shared, origin) != origin and ties_known:
                raise Mismatch(name, "memory", "its own", f"tied to {shared!r}")
            block = ours.spec.blocks[0]
        if (first := firsts.setdefault((origin, block), name)) != name:
            if wanted and wanted.entries[name].spec.device == "cpu" != wanted.entries[first].spec.device:
                raise Mismatch(name, "device", "cuda", f"cpu (it is a copy of {first!r}, which is on a GPU)")
            duplicates[name], arrivals[name] = first, arrivals[first]
            continue
        arrivals[name] = 0
        limit = on_host if spec.device == "cpu" else LARGEST_BUCKET
        for cut in _cuts(spec, block, limit):
            filling = packer.bucket_for(
                cut.holders[number % len(cut.holders)], spec.device, cut.nbytes, limit
            )
            filling.add(origin, name, cut)
            arrivals[name] = max(arrivals[name], filling.number + 1)
    buckets = []
    for filling in packer.opened:
        buckets.append(filling.bucket())
        if turns.over():
            await turns.next()
    plan = Plan(buckets, arrivals, duplicates, sum(bucket.nbytes for bucket in buckets))
    return _plans.put(key, plan, sum(len(bucket.pieces) for bucket in buckets) + len(manifest.encoded))


def pieces_in(encoded: bytes) -> list[tuple[str, Order | None, Index]]:
    """The name, the order of the axes, and the index in the holder's block."""
    return [
        (name, order, index_of(ranges)) for name, order, ranges in msgpack.unpackb(encoded, use_list=False)
    ]


def index_of(ranges: Ranges) -> Index:
    return tuple(itertools.starmap(slice, ranges))


def _check(name: str, spec: Spec, ours: Entry) -> None:
    if spec.shape != ours.spec.shape:
        raise Mismatch(name, "shape", spec.shape, ours.spec.shape)
    if (spec.dtype, spec.itemsize) != (ours.spec.dtype, ours.spec.itemsize):
        raise Mismatch(name, "dtype", spec.dtype, ours.spec.dtype)
    if spec.device != "cpu" and ours.spec.device == "cpu":
        raise Mismatch(name, "device", spec.device, "cpu (GPU arrays are received into GPU arrays)")


class _OpenBucket:
    def __init__(self, holder: int, device: str, number: int) -> None:
        self.holder, self.device, self.number = holder, device, number
        self.room = min(4 << min(2 * number, 8), MOST_PIECES)  # few at first, so that data moves at once
        self.nbytes = 0
        self.pieces: list[tuple[str, Order | None, Ranges]] = []
        self.targets: list[tuple[str, Order | None, Ranges]] = []

    def add(self, origin: str, name: str, cut: _Cut) -> None:
        self.nbytes += cut.nbytes
        self.pieces.append((origin, cut.order, cut.there))
        self.targets.append((name, cut.order, cut.here))

    def bucket(self) -> Bucket:
        return Bucket(self.holder, self.device, self.nbytes, msgpack.packb(self.pieces), self.targets)


class _Packer:
    """A bundle goes at the place of its first piece, so that arrays can be handed over in their order."""

    def __init__(self) -> None:
        self.opened: list[_OpenBucket] = []
        self._filling: dict[tuple[int, str], _OpenBucket] = {}

    def bucket_for(self, holder: int, device: str, nbytes: int, limit: int) -> _OpenBucket:
        alone, filling = layout.goes_alone(nbytes, limit), self._filling.get((holder, device))
        if alone or not filling or filling.nbytes + nbytes > limit or len(filling.pieces) == filling.room:
            self.opened.append(filling := _OpenBucket(holder, device, len(self.opened)))
            if not alone:
                self._filling[holder, device] = filling
        return filling


@functools.lru_cache(1024)
def _cuts(spec: Spec, wanted: Block | None, limit: int) -> list[_Cut]:
    """They follow the order in which the array lies at its holders."""
    order = None if spec.order == tuple(range(len(spec.order))) else spec.order
    ours = _ranges(wanted or Block((0,) * len(spec.shape), spec.shape, ()), spec.order)
    cuts = []
    for block in spec.blocks:
        theirs = _ranges(block, spec.order)
        common = tuple((max(a, c), min(b, d)) for (a, b), (c, d) in zip(ours, theirs, strict=True))
        if all(start < end for start, end in common):
            for run in _runs(common, limit // spec.itemsize):
                there, here, nbytes = _within(run, theirs), _within(run, ours), _size(run) * spec.itemsize
                cuts.append(_Cut(block.holders, order, there, here, nbytes))
    return cuts


def _ranges(block: Block, order: Order) -> Ranges:
    return tuple((block.offset[axis], block.offset[axis] + block.shape[axis]) for axis in order)


def _within(inner: Ranges, outer: Ranges) -> Ranges:
    shifted = ((a - start, b - start) for (a, b), (start, _) in zip(inner, outer, strict=True))
    return () if inner == outer else tuple(shifted)


def _shape(ranges: Ranges) -> Shape:
    return tuple(end - start for start, end in ranges)


def _size(ranges: Ranges) -> int:
    return math.prod(_shape(ranges))


def _runs(ranges: Ranges, most: int) -> Iterator[Ranges]:
    """Of at most `most` elements, or one."""
    for index, _ in layout.pieces(_shape(ranges), 1, max(most, 1)):
        cut = [(each, each + 1) if isinstance(each, int) else (each.start, each.stop) for each in index]
        moved = [(start + a, min(start + b, end)) for (a, b), (start, end) in zip(cut, ranges, strict=False)]
        yield (*moved, *ranges[len(moved) :])
