"""Picks the pattern for each collective, by size and topology, over flat contiguous arrays.

The choice depends only on the signature and the topology, so ranks that agree make the same one.
"""

import functools
from collections.abc import Sequence
from typing import cast

import numpy as np

from pgcomm._backends.host import algorithms, many
from pgcomm._backends.host.algorithms import spans, split
from pgcomm._backends.host.reductions import Reduction
from pgcomm._backends.host.staging import copy
from pgcomm._backends.host.topology import Team, Topology, Tree
from pgcomm._backends.host.transfer import NOTHING, receive, send
from pgcomm._base.arrays import HostArray
from pgcomm._runtime.steps import Steps
from pgcomm._transport.link import BYTE, CHUNK
from pgcomm._transport.wire import Wire

SMALL = 64 * 1024  # up to here the number of rounds matters more than the bytes
SMALL_PER_RANK = 4 * 1024  # and a ring needs at least this much in each of its N blocks
FEW = 8  # up to here one message to each peer beats log N rounds
FEW_APART = 32  # the same between machines, where a round costs several messages
RING_BLOCK = 128 * 1024  # a block that takes longer to send than to arrive


class Collectives:
    def __init__(self, wire: Wire, topology: Topology) -> None:
        self.wire = wire
        self.topology = topology
        self._small = min(max(SMALL, SMALL_PER_RANK * wire.size), 2**20)
        self._few = FEW if topology.one_machine else FEW_APART
        # Within a machine a block should stay in the cache. Over a network it should cover the latency.
        self._block = 4 * CHUNK if topology.one_machine else 8 * CHUNK
        # Ranks may share cores, and then each round of a ring waits until every one of them has had a turn.
        direct = topology.one_machine and 2 < wire.size <= FEW
        self._scatter_sums = algorithms.direct_reduce_scatter if direct else algorithms.ring_reduce_scatter
        self._gather_blocks = algorithms.direct_all_gather if direct else algorithms.ring_all_gather
        self._binomial_tree = functools.lru_cache(8)(topology.everyone.binomial_tree)

    def all_reduce(self, source: HostArray, target: HostArray, reduction: Reduction) -> Steps[None]:
        wire, topology = self.wire, self.topology
        if wire.size == 1:
            return copy(NOTHING, NOTHING) if source is target else copy(source, target)
        if source.nbytes > self._small:
            if topology.mixed and topology.counterparts is not None:
                return self._ring_all_reduce(
                    [topology.local, topology.counterparts], source, target, reduction
                )
            return self._ring_all_reduce([topology.everyone], source, target, reduction)
        if reduction.exact and not topology.mixed and not reduction.averages:
            return algorithms.doubling_all_reduce(wire, topology.everyone, source, target, reduction.fold)
        return self._small_all_reduce(source, target, reduction)

    def _small_all_reduce(self, source: HostArray, target: HostArray, reduction: Reduction) -> Steps[None]:
        wire, topology, fold = self.wire, self.topology, reduction.fold
        if reduction.exact and not topology.mixed:
            yield from algorithms.doubling_all_reduce(wire, topology.everyone, source, target, fold)
        else:
            team = topology.local if reduction.exact else topology.everyone
            tree = team.binomial_tree(team.members[0])
            yield from algorithms.tree_reduce(wire, tree, source, target, fold)
            if reduction.exact and topology.leaders is not None:
                yield from algorithms.doubling_all_reduce(wire, topology.leaders, target, target, fold)
            yield from algorithms.tree_broadcast(wire, tree, target)
        self._finish(target, reduction)

    def _ring_all_reduce(
        self, teams: Sequence[Team], source: HostArray, target: HostArray, reduction: Reduction
    ) -> Steps[None]:
        """Scatter the sums among the first team, finish each part among the next, and gather them again."""
        team = teams[0]
        if not teams[1:] and self._ring_is_slow(team, source.nbytes):
            if source is not target:
                yield from copy(source, target)
            own = yield from algorithms.halving_reduce_scatter(self.wire, team, target, reduction.fold)
            self._finish(own, reduction)
            yield from algorithms.doubling_all_gather(self.wire, team, target)
            return
        for span in spans(source.size, team.size * self._block // source.itemsize):
            blocks = split(target[span], team.size)
            own = blocks[team.index]
            sources = blocks if source is target else split(source[span], team.size)
            yield from self._scatter_sums(self.wire, team, sources, own, reduction.fold)
            if teams[1:]:
                yield from self._ring_all_reduce(teams[1:], own, own, reduction)
            else:
                self._finish(own, reduction)
            yield from self._gather_blocks(self.wire, team, blocks)

    def reduce(
        self, source: HostArray, target: HostArray | None, reduction: Reduction, root: int
    ) -> Steps[None]:
        tree = self._tree(root, source.nbytes)
        for span in spans(source.size, CHUNK // source.itemsize):
            out = None if target is None else target[span]
            yield from algorithms.tree_reduce(self.wire, tree, source[span], out, reduction.fold)
            if out is not None:
                self._finish(out, reduction)
        yield from self._confirm(root)

    def reduce_scatter(self, rows: HostArray, target: HostArray, reduction: Reduction) -> Steps[None]:
        team = self.topology.everyone
        if team.size == 1:
            yield from copy(rows[0], target)
        elif self._ring_is_slow(team, rows.nbytes):
            team = self.topology.in_rank_order
            yield from algorithms.halving_reduce_rows(self.wire, team, rows, target, reduction.fold)
            self._finish(target, reduction)
        elif team.size > 2 and rows.nbytes <= self._small:
            sums = np.empty(rows.shape, rows.dtype)
            yield from self.all_reduce(rows.ravel(), sums.ravel(), reduction)
            target[...] = sums[self.wire.rank]
        else:
            for span in spans(target.size, self._block // target.itemsize):
                blocks = [rows[member, span] for member in team.members]
                yield from self._scatter_sums(self.wire, team, blocks, target[span], reduction.fold)
                self._finish(target[span], reduction)

    def broadcast(self, data: HostArray, root: int) -> Steps[None]:
        return self.broadcast_many([data], root)

    def broadcast_many(self, arrays: list[HostArray], root: int) -> Steps[None]:
        wire, nbytes = self.wire, sum(map(len, arrays))
        if not (self.topology.one_machine and wire.size <= FEW and nbytes > CHUNK):
            yield from algorithms.report_up(wire, self._binomial_tree(root))
        elif wire.rank == root:
            if (yield from many.lend_to_all(wire, arrays)):
                return
        elif (yield from many.borrow_from(wire, root, arrays)):
            return
        yield from many.pass_down(wire, self._tree(root, nbytes), arrays)

    def all_gather(self, source: HostArray, rows: HostArray) -> Steps[None]:
        if self.wire.size > 3 and rows.nbytes <= self._small:
            return algorithms.bruck_all_gather(self.wire, self.topology.in_rank_order, source, rows)
        return self._ring_all_gather(source, cast(Sequence[HostArray], rows))

    def all_gather_uneven(self, source: HostArray, targets: Sequence[HostArray]) -> Steps[None]:
        size, longest = self.wire.size, max(map(len, targets))
        if size * longest > self._small:
            yield from self._ring_all_gather(source, targets)
            return
        rows = np.zeros((size, longest), BYTE)
        rows[self.wire.rank, : source.size] = source
        yield from self.all_gather(rows[self.wire.rank], rows)
        for row, target in zip(rows, targets, strict=True):
            target[...] = row[: target.size]

    def _ring_all_gather(self, source: HostArray, targets: Sequence[HostArray]) -> Steps[None]:
        team = self.topology.everyone
        blocks = [targets[member] for member in team.members]
        blocks[team.index] = source
        if self._ring_is_slow(team, sum(map(len, blocks))):
            yield from algorithms.doubling_all_gather(self.wire, team, blocks)
        else:
            yield from self._gather_blocks(self.wire, team, blocks)
        yield from copy(source, targets[self.wire.rank])

    def gather(self, source: HostArray, rows: HostArray | None, root: int) -> Steps[None]:
        size = self.wire.size
        if size > self._few and size * source.nbytes <= self._small:
            yield from self.all_gather(source, np.empty((size, source.size), BYTE) if rows is None else rows)
            return
        if rows is None:
            yield from send(self.wire, root, source)
        else:
            for peer, row in enumerate(rows):
                yield from copy(source, row) if peer == root else receive(self.wire, peer, row)
        yield from self._confirm(root)

    def scatter(self, rows: HostArray | None, target: HostArray, root: int) -> Steps[None]:
        size = self.wire.size
        if size > self._few and size * target.nbytes <= self._small:
            rows = np.empty((size, target.size), BYTE) if rows is None else rows
            yield from self.broadcast(rows.ravel(), root)
            target[...] = rows[self.wire.rank]
            return
        yield from algorithms.report_up(self.wire, self._binomial_tree(root))
        if rows is None:
            yield from receive(self.wire, root, target)
        else:
            for span in spans(target.size, self._block):  # in turns, so that all the peers copy at one time
                for peer, row in enumerate(rows):
                    if peer != root:
                        yield from send(self.wire, peer, row[span])
                target[span] = rows[root, span]
                yield

    def all_to_all(self, sources: HostArray, targets: HostArray) -> Steps[None]:
        if self.wire.size > self._few and sources.nbytes <= max(SMALL, 256 * self.wire.size):
            return algorithms.bruck_all_to_all(self.wire, self.topology.in_rank_order, sources, targets)
        return self.all_to_all_uneven(cast(Sequence[HostArray], sources), cast(Sequence[HostArray], targets))

    def all_to_all_uneven(self, sources: Sequence[HostArray], targets: Sequence[HostArray]) -> Steps[None]:
        if not self.topology.one_machine:
            return algorithms.direct_all_to_all(self.wire, self.topology.in_rank_order, sources, targets)
        return algorithms.pairwise_all_to_all(self.wire, self.topology.in_rank_order, sources, targets)

    def all_gather_counts(self, count: int) -> Steps[list[int]]:
        counts = np.empty((self.wire.size, 1), np.int64)
        yield from self.all_gather(np.array([count], np.int64).view(BYTE), counts.view(BYTE))
        return [int(each) for each in counts.ravel()]

    def all_to_all_counts(self, counts: Sequence[int]) -> Steps[list[int]]:
        ours = np.array(counts, np.int64).reshape(-1, 1)
        theirs = np.empty_like(ours)
        yield from self.all_to_all(ours.view(BYTE), theirs.view(BYTE))
        return [int(each) for each in theirs.ravel()]

    def _tree(self, root: int, nbytes: int) -> Tree:
        """A chain needs enough pieces to keep all its members busy."""
        team = self.topology.everyone
        if 2 * nbytes // CHUNK > team.size > 2:
            return team.chain(root)
        if team.size > FEW and nbytes >= 2 * CHUNK:
            return team.binary_tree(root)
        return self._binomial_tree(root)

    def _ring_is_slow(self, team: Team, nbytes: int) -> bool:
        """Whether its N rounds cost more than it saves over halving and doubling."""
        topology = self.topology
        if topology.one_machine:
            return team.size > FEW and nbytes < team.size * RING_BLOCK
        # A ring through k ranks on each machine waits for the network, and loads it, k times less.
        crowd = topology.crowd if team is topology.everyone else 1
        return team.size > 3 and nbytes * crowd**2 < team.size * RING_BLOCK

    def _confirm(self, root: int) -> Steps[None]:
        """The root has had everybody's data, and tells them that they all agree."""
        return algorithms.tree_broadcast(self.wire, self._binomial_tree(root), NOTHING)

    def _finish(self, sums: HostArray, reduction: Reduction) -> None:
        if reduction.averages:
            np.divide(sums, self.wire.size, sums)
