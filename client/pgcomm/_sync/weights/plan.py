"""The pieces that a receiver needs, from whom, and the parcels in which they travel. Pure arithmetic."""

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
from pgcomm._sync.weights.manifest import Block, Entry, Form, Manifest, Memo

LARGEST_PARCEL = 2**26
SMALL_PARCEL = 2**24  # on the host, where a parcel must have arrived whole before its next step can begin
MOST_PIECES = 256  # so that handling one parcel does not stall the loop

Ranges = tuple[tuple[int, int], ...]  # the start and the end along each axis; empty for all of a block


class Misfit(Exception):
    """Why an array cannot be received."""

    def __init__(self, name: str, field: str, sent: object, here: object) -> None:
        super().__init__(name, field, str(sent), str(here))


class Parcel(NamedTuple):
    holder: int
    device: str
    nbytes: int
    pieces: bytes  # what the holder is told; see `pieces_in`
    targets: list[tuple[str, Order | None, Ranges]]  # where each piece belongs, in the receiver's blocks


class Plan(NamedTuple):
    parcels: list[Parcel]
    arrivals: dict[str, int]  # for each array that is received, how many parcels must have come
    twins: dict[str, str]  # those that equal an earlier one, and so do not travel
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
    """For the arrays that both have, or else for all. Raises Misfit.

    Each parcel costs time in Python, so they grow with the model, unless they are to be `small`.
    """
    on_host = SMALL_PARCEL if small else min(max(manifest.nbytes // 8, SMALL_PARCEL), LARGEST_PARCEL)
    key = manifest.encoded, wanted and wanted.encoded, ties_known, on_host
    if known := _plans.get(key):
        return known
    turns, bundler = Turns(), _Bundler()
    arrivals, twins = dict[str, int](), dict[str, str]()
    firsts, origins = dict[object, str](), dict[str, str]()
    for number, (name, (form, tied_to)) in enumerate(manifest.entries.items()):
        if turns.over():
            await turns.next()
        origin, block = name if tied_to is None else tied_to, None
        if wanted is not None:
            if (ours := wanted.entries.get(name)) is None:
                continue
            _check(name, form, ours)
            # Two arrays that may differ cannot both be received into one.
            shared = name if ours.tied_to is None else ours.tied_to
            if origins.setdefault(shared, origin) != origin and ties_known:
                raise Misfit(name, "memory", "its own", f"tied to {shared!r}")
            block = ours.form.blocks[0]
        if (first := firsts.setdefault((origin, block), name)) != name:
            if wanted and wanted.entries[name].form.device == "cpu" != wanted.entries[first].form.device:
                raise Misfit(name, "device", "cuda", f"cpu (it is a copy of {first!r}, which is on a GPU)")
            twins[name], arrivals[name] = first, arrivals[first]
            continue
        arrivals[name] = 0
        limit = on_host if form.device == "cpu" else LARGEST_PARCEL
        for cut in _cuts(form, block, limit):
            bundle = bundler.bundle_for(
                cut.holders[number % len(cut.holders)], form.device, cut.nbytes, limit
            )
            bundle.add(origin, name, cut)
            arrivals[name] = max(arrivals[name], bundle.number + 1)
    parcels = []
    for bundle in bundler.bundles:
        parcels.append(bundle.parcel())
        if turns.over():
            await turns.next()
    plan = Plan(parcels, arrivals, twins, sum(parcel.nbytes for parcel in parcels))
    return _plans.put(key, plan, sum(len(parcel.pieces) for parcel in parcels) + len(manifest.encoded))


def pieces_in(encoded: bytes) -> list[tuple[str, Order | None, Index]]:
    """The name, the order of the axes, and the index in the holder's block."""
    return [
        (name, order, index_of(ranges)) for name, order, ranges in msgpack.unpackb(encoded, use_list=False)
    ]


def index_of(ranges: Ranges) -> Index:
    return tuple(itertools.starmap(slice, ranges))


def _check(name: str, form: Form, ours: Entry) -> None:
    if form.shape != ours.form.shape:
        raise Misfit(name, "shape", form.shape, ours.form.shape)
    if (form.dtype, form.itemsize) != (ours.form.dtype, ours.form.itemsize):
        raise Misfit(name, "dtype", form.dtype, ours.form.dtype)
    if form.device != "cpu" and ours.form.device == "cpu":
        raise Misfit(name, "device", form.device, "cpu (GPU arrays are received into GPU arrays)")


class _Bundle:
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

    def parcel(self) -> Parcel:
        return Parcel(self.holder, self.device, self.nbytes, msgpack.packb(self.pieces), self.targets)


class _Bundler:
    """A bundle goes at the place of its first piece, so that arrays can be handed over in their order."""

    def __init__(self) -> None:
        self.bundles: list[_Bundle] = []
        self._filling: dict[tuple[int, str], _Bundle] = {}

    def bundle_for(self, holder: int, device: str, nbytes: int, limit: int) -> _Bundle:
        alone, bundle = layout.goes_alone(nbytes, limit), self._filling.get((holder, device))
        if alone or not bundle or bundle.nbytes + nbytes > limit or len(bundle.pieces) == bundle.room:
            self.bundles.append(bundle := _Bundle(holder, device, len(self.bundles)))
            if not alone:
                self._filling[holder, device] = bundle
        return bundle


@functools.lru_cache(1024)
def _cuts(form: Form, wanted: Block | None, limit: int) -> list[_Cut]:
    """They follow the order in which the array lies at its holders."""
    order = None if form.order == tuple(range(len(form.order))) else form.order
    ours = _ranges(wanted or Block((0,) * len(form.shape), form.shape, ()), form.order)
    cuts = []
    for block in form.blocks:
        theirs = _ranges(block, form.order)
        common = tuple((max(a, c), min(b, d)) for (a, b), (c, d) in zip(ours, theirs, strict=True))
        if all(start < end for start, end in common):
            for run in _runs(common, limit // form.itemsize):
                there, here, nbytes = _within(run, theirs), _within(run, ours), _size(run) * form.itemsize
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
