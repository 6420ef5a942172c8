"""Where received arrays go: into the caller's own, or into new ones."""

import os
from collections import Counter
from typing import Any

import numpy as np

from pgcomm._base.arrays import Array, address_of
from pgcomm._base.overlap import any_overlap
from pgcomm._sync import memory
from pgcomm._sync.memory import View
from pgcomm._sync.procedure import Turns
from pgcomm._sync.weights.blocks import Blocks
from pgcomm._sync.weights.manifest import Manifest, decode
from pgcomm._sync.weights.packing import Packing, lay_out
from pgcomm._sync.weights.plan import Bucket, Mismatch, Plan, index_of, plan_for

Named = tuple[str, Any]


class Footprint:
    """The addresses that some arrays span. It does not keep them alive."""

    def __init__(self, bounds: list[int]) -> None:
        spans = np.array(bounds, np.int64).reshape(-1, 2)
        self._positions = np.argsort(spans[:, 0])
        self._positions = self._positions[(spans[:, 0] < spans[:, 1])[self._positions]]
        self._starts, self._ends = spans[self._positions].T
        self._reaches = np.maximum.accumulate(self._ends)

    def touches(self, other: "Footprint") -> bool:
        before = np.searchsorted(self._starts, other._ends)  # how many of ours start before each ends
        return bool((self._reaches[before[before > 0] - 1] > other._starts[before > 0]).any())

    def clusters(self) -> list[list[int]]:
        """The positions of the arrays whose spans overlap, directly or not."""
        joined = np.concatenate(([False], self._starts[1:] < self._reaches[:-1], [False]))
        edges = np.flatnonzero(joined[1:] != joined[:-1]).reshape(-1, 2)
        return [self._positions[first : last + 1].tolist() for first, last in edges]


class Destination:
    """`into` is None for new arrays like `like`. Unless it is `strict`, unmatched names are left out."""

    def __init__(self, into: Blocks | None, like: Array | None, strict: bool = True) -> None:
        self.in_place = into is not None
        self.touched = False
        self._into = into
        self._like = like
        self._strict = strict
        self._new: dict[str, View] = {}
        self._bounds = [] if into is None else into.bounds
        self._footprint: Footprint | None = None
        self._wanted: Manifest | None = None
        self._plans: list[Plan] = []
        self._shared: set[str] = set()  # the arrays whose memory may be written under another name too
        self._written: list[tuple[str, View, int]] = []  # parts of those, with the checksums they should have
        self._seed = int.from_bytes(os.urandom(8))

    @property
    def footprint(self) -> Footprint:
        """Of new arrays, ask only when all have come."""
        self._footprint = self._footprint or Footprint(self._bounds)
        return self._footprint

    async def admit(
        self, manifest: Manifest, ties_known: bool = True, last: bool = True, small: bool = False
    ) -> Plan:
        """Check a batch before any of it is written, and go on to it. Raises Mismatch."""
        if self._into is None:
            self._check_new(manifest)
        elif self._wanted is None:
            self._wanted = await decode(self._into.encoded())
            await self._find_shared(self._into, ties_known)
        plan = await plan_for(manifest, self._wanted, ties_known, small)
        self._plans.append(plan)
        if self._wanted is not None and self._strict:
            if len(plan.arrivals) < len(manifest.entries):
                extra = next(name for name in manifest.entries if name not in plan.arrivals)
                raise Mismatch(extra, "presence", "present", "absent")
            if last and sum(len(each.arrivals) for each in self._plans) < len(self._wanted.entries):
                sent = {name for each in self._plans for name in each.arrivals}
                raise Mismatch(
                    next(name for name in self._wanted.entries if name not in sent),
                    "presence",
                    "absent",
                    "present",
                )
        self._manifest, self._plan, self._duplicates_to_come = (
            manifest,
            plan,
            Counter(plan.duplicates.values()),
        )
        self._to_hand_over = iter(plan.arrivals.items())
        self._next = next(self._to_hand_over, None)
        return plan

    def views_for(self, bucket: Bucket) -> list[View]:
        self.touched = True
        return [
            self._view(name).transposed(order).part(index_of(ranges))
            for name, order, ranges in bucket.targets
        ]

    def can_patch(self, bucket: Bucket, views: list[View]) -> bool:
        return not self._shared_in(bucket) and all(
            view.owner.device == "cpu" and view.is_plain() and view.lies_in_rows() for view in views
        )

    def packing_for(self, bucket: Bucket, views: list[View]) -> Packing:
        return lay_out(bucket.device, views, self._shared_in(bucket))

    async def unpack(self, bucket: Bucket, packing: Packing) -> None:
        for at in self._shared_in(bucket):
            await self._note(bucket.targets[at][0], packing.views[at], packing.places[at])
        await packing.unpack()

    async def hand_over(self, arrived_count: int, into: dict[str, Any]) -> None:
        """Add the arrays that are whole after so many buckets. New ones are then forgotten."""
        turns = Turns()
        while self._next is not None and self._next[1] <= arrived_count:
            name = self._next[0]
            first = self._plan.duplicates.get(name, name)
            if self._into is None:
                into[name] = self._hand_over_new(first, first != name)
            else:
                if first != name and self._into.tied.get(name, name) != self._into.tied.get(first, first):
                    await self._copy_duplicate(name, first)
                into[name] = self._into.given[name]
            self._next = next(self._to_hand_over, None)
            if turns.over():
                await turns.next()

    async def verify(self) -> None:
        """Arrays that share memory here must have been sent with the same bits there. Raises Mismatch."""
        for name, view, checksum in self._written:
            if await memory.checksum(view, self._seed) != checksum:
                raise Mismatch(name, "memory", "its own", "shared with another array, whose values differ")

    def _view(self, name: str) -> View:
        if self._into is not None:
            return self._into.view(name)
        if name not in self._new:
            spec = self._manifest.entries[name].spec
            with memory.following(self._like):
                array = memory.new(self._like, spec.dtype, spec.shape, spec.order)
            address = address_of(array.extent())
            self._new[name] = View.of(array)
            self._bounds += address, address + array.data.nbytes
        return self._new[name]

    def _hand_over_new(self, first: str, as_duplicate: bool) -> Any:
        array = self._view(first).owner
        self._duplicates_to_come[first] -= as_duplicate
        if not self._duplicates_to_come[first]:
            del self._new[first], self._duplicates_to_come[first]
        return array.original if self._like is None else self._like.convert(array.original)

    async def _copy_duplicate(self, name: str, first: str) -> None:
        if name in self._shared:
            await self._note(name, self._view(name), self._view(first))
        await memory.copy_in_turns([(self._view(name), self._view(first))])

    async def _note(self, name: str, view: View, source: View) -> None:
        self._written.append((name, view, await memory.checksum(source, self._seed)))

    def _shared_in(self, bucket: Bucket) -> set[int]:
        targets = bucket.targets if self._shared else []
        return {at for at, (name, _, _) in enumerate(targets) if name in self._shared}

    async def _find_shared(self, into: Blocks, ties_known: bool) -> None:
        """Such as a flat buffer and views of it, or tied arrays that a stream sends one by one."""
        names, turns = list(into.given), Turns()
        for positions in self.footprint.clusters():
            cluster = [names[at] for at in positions]
            apart = [name for name in cluster if not ties_known or name not in into.tied]
            if any_overlap([into.array(name).extent() for name in apart]):
                self._shared.update(cluster)
            if turns.over():
                await turns.next()

    def _check_new(self, manifest: Manifest) -> None:
        on_host = self._like is None or self._like.device == "cpu"
        for (dtype, device), name in manifest.kinds.items():
            if device != "cpu" and on_host:
                raise Mismatch(name, "device", device, "cpu (pass a GPU array as like=)")
            try:
                memory.new(self._like, dtype, (0,), (0,))
            except (TypeError, ValueError) as error:
                raise Mismatch(name, "dtype", dtype, f"impossible ({error})") from None
