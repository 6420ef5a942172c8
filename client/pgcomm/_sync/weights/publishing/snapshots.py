"""The versions that one rank of the publisher holds."""

from collections import Counter
from collections.abc import Awaitable, Callable, Collection
from typing import NamedTuple

import numpy as np

from pgcomm._native import core
from pgcomm._sync.memory import View
from pgcomm._sync.procedure import Turns
from pgcomm._sync.weights.blocks import Arena, Blocks
from pgcomm._sync.weights.feed import Feed
from pgcomm._sync.weights.manifest import Manifest
from pgcomm._sync.weights.messages import Request
from pgcomm._sync.weights.plan import pieces_in
from pgcomm._sync.weights.transfer import Delta, Payload, Source
from pgcomm.errors import Error

MOST_FOR_STRAGGLERS = 2  # older versions that stay for subscribers that are still receiving them
# The part of a bucket that a delta may take. Finding more changes takes longer than sending everything does.
LARGEST_DELTA_NEAR, LARGEST_DELTA = 1 / 24, 1 / 7


class BatchInfo(NamedTuple):
    """A batch. A stream that is not kept has many, and all else one."""

    manifest: Manifest
    last: bool


class Snapshot(Source):
    """What one push has made public."""

    def __init__(
        self, cache: "SnapshotCache", push: int, version: bytes, timeout: float, arena: Arena
    ) -> None:
        super().__init__()
        self.push = push
        self.version = version
        self.timeout = timeout
        self.arena = arena
        self.is_stream = False
        self.ties_known = True
        self.batches: list[BatchInfo] = []
        self.blocks: dict[int, Blocks] = {}  # this rank's, of the batches that are still needed
        self.report: Callable[[int], Awaitable[None]] | None = None  # of the most that a subscriber has had
        self._cache = cache
        self._sent = Counter[Feed]()
        self._deltas: dict[tuple[int, bytes, bool], Delta | None] = {}
        self._delta_bytes = 0

    async def payload(self, request: Request, near: bool) -> Payload:
        blocks, views, turns = self.blocks[request.batch], [], Turns()
        pieces = pieces_in(request.pieces)
        for piece in pieces:
            views.append(blocks.view(*piece))
            if turns.over():
                await turns.next()
        if (
            request.base is None
            or (base := self._cache.snapshots.get(request.base)) is None
            or not base.batches
        ):
            return Payload(views)
        key = request.base, request.pieces, near
        if key in self._deltas:
            return Payload(views, self._deltas[key])
        old, delta = base.blocks[0], None
        if all(old.spec_of(name) == blocks.spec_of(name) for name, _, _ in pieces):
            delta = self._compare(request.base, [old.view(*piece) for piece in pieces], views, near)
        nbytes = 0 if delta is None else len(delta.changes)
        if self._delta_bytes + nbytes <= blocks.nbytes * LARGEST_DELTA:
            self._deltas[key], self._delta_bytes = delta, self._delta_bytes + nbytes
        return Payload(views, delta)

    async def served(self, request: Request, feed: Feed, nbytes: int) -> None:
        if self.paced and self.report is not None:
            self._sent[feed] += nbytes
            await self.report(self._sent[feed])

    def _compare(self, base: int, old: list[View], new: list[View], near: bool) -> Delta | None:
        nbytes = sum([view.data.nbytes for view in new])
        room = np.empty(int(nbytes * (LARGEST_DELTA_NEAR if near else LARGEST_DELTA)), np.uint8)
        olds, report = (tuple([view.data for view in views]) for views in (old, new))
        found = core.find_changes(olds, report, self.push, room)
        return found and Delta(base, room[: found[0]].copy(), found[1])


class SnapshotCache:
    """It has the last `keep` versions, and one more until the next push needs its memory."""

    def __init__(self, keep: int) -> None:
        self.keep = keep
        self.snapshots: dict[int, Snapshot] = {}  # the oldest first

    @property
    def newest(self) -> Snapshot | None:
        return next((snapshot for snapshot in reversed(self.snapshots.values()) if snapshot.batches), None)

    async def find(self, request: Request) -> Snapshot:
        if (snapshot := self.snapshots.get(request.push)) is None or request.batch not in snapshot.blocks:
            raise Error("the publisher no longer has this version")
        return snapshot

    def staying(self, wanted: Collection[int]) -> list[int]:
        """The pushes that outlast the next one, if subscribers are still receiving those in `wanted`."""
        pushes = list(self.snapshots)
        older = max(len(pushes) - self.keep, 0)
        return [push for push in pushes[:older] if push in wanted][:MOST_FOR_STRAGGLERS] + pushes[older:]

    def clear(self, staying: Collection[int]) -> Arena:
        """Gives memory for the next version."""
        going = [self.snapshots.pop(push) for push in list(self.snapshots) if push not in staying]
        return Arena(next((snapshot.arena for snapshot in reversed(going) if not snapshot.sends), None))
