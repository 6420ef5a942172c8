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
from pgcomm._sync.weights.messages import Ask
from pgcomm._sync.weights.plan import pieces_in
from pgcomm._sync.weights.transfer import Cargo, Delta, Stock
from pgcomm.errors import Error

MOST_STRAGGLING = 2  # older versions that stay for subscribers that are still receiving them
# The part of a parcel that a delta may take. Finding more changes takes longer than sending everything does.
LARGEST_DELTA_NEAR, LARGEST_DELTA = 1 / 24, 1 / 7


class Instalment(NamedTuple):
    """A batch. A stream that is not kept has many, and all else one."""

    manifest: Manifest
    last: bool


class Release(Stock):
    """What one push has made public."""

    def __init__(self, shelf: "Shelf", push: int, version: bytes, timeout: float, arena: Arena) -> None:
        super().__init__()
        self.push = push
        self.version = version
        self.timeout = timeout
        self.arena = arena
        self.is_stream = False
        self.ties_known = True
        self.instalments: list[Instalment] = []
        self.blocks: dict[int, Blocks] = {}  # this rank's, of the batches that are still needed
        self.report: Callable[[int], Awaitable[None]] | None = None  # of the most that a subscriber has had
        self._shelf = shelf
        self._sent = Counter[Feed]()
        self._deltas: dict[tuple[int, bytes, bool], Delta | None] = {}
        self._delta_bytes = 0

    async def cargo(self, ask: Ask, near: bool) -> Cargo:
        blocks, views, turns = self.blocks[ask.batch], [], Turns()
        pieces = pieces_in(ask.pieces)
        for piece in pieces:
            views.append(blocks.view(*piece))
            if turns.over():
                await turns.next()
        if ask.base is None or (base := self._shelf.releases.get(ask.base)) is None or not base.instalments:
            return Cargo(views)
        key = ask.base, ask.pieces, near
        if key in self._deltas:
            return Cargo(views, self._deltas[key])
        old, delta = base.blocks[0], None
        if all(old.form_of(name) == blocks.form_of(name) for name, _, _ in pieces):
            delta = self._compare(ask.base, [old.view(*piece) for piece in pieces], views, near)
        nbytes = 0 if delta is None else len(delta.changes)
        if self._delta_bytes + nbytes <= blocks.nbytes * LARGEST_DELTA:
            self._deltas[key], self._delta_bytes = delta, self._delta_bytes + nbytes
        return Cargo(views, delta)

    async def served(self, ask: Ask, feed: Feed, nbytes: int) -> None:
        if self.paced and self.report is not None:
            self._sent[feed] += nbytes
            await self.report(self._sent[feed])

    def _compare(self, base: int, old: list[View], new: list[View], near: bool) -> Delta | None:
        nbytes = sum([view.data.nbytes for view in new])
        room = np.empty(int(nbytes * (LARGEST_DELTA_NEAR if near else LARGEST_DELTA)), np.uint8)
        olds, news = (tuple([view.data for view in views]) for views in (old, new))
        found = core.find_changes(olds, news, self.push, room)
        return found and Delta(base, room[: found[0]].copy(), found[1])


class Shelf:
    """It has the last `keep` versions, and one more until the next push needs its memory."""

    def __init__(self, keep: int) -> None:
        self.keep = keep
        self.releases: dict[int, Release] = {}  # the oldest first

    @property
    def newest(self) -> Release | None:
        return next((release for release in reversed(self.releases.values()) if release.instalments), None)

    async def find(self, ask: Ask) -> Release:
        if (release := self.releases.get(ask.push)) is None or ask.batch not in release.blocks:
            raise Error("the publisher no longer has this version")
        return release

    def staying(self, wanted: Collection[int]) -> list[int]:
        """The pushes that outlast the next one, if subscribers are still receiving those in `wanted`."""
        pushes = list(self.releases)
        older = max(len(pushes) - self.keep, 0)
        return [push for push in pushes[:older] if push in wanted][:MOST_STRAGGLING] + pushes[older:]

    def clear(self, staying: Collection[int]) -> Arena:
        """Gives memory for the next version."""
        going = [self.releases.pop(push) for push in list(self.releases) if push not in staying]
        return Arena(next((release.arena for release in reversed(going) if not release.loans), None))
