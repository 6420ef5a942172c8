"""Picks the pattern for each collective, by size and topology.

The choice depends only on the signature and the topology, so ranks that agree make the same one.
"""

from collections.abc import Sequence

from pgcomm._backends.host import algorithms
from pgcomm._backends.host.algorithms import CHUNK, Blocks
from pgcomm._backends.host.reductions import Reduction
from pgcomm._backends.host.schedule import NOTHING, Schedule, Span, copy, receive, send
from pgcomm._backends.host.topology import Team, Topology, Tree

TINY = 256  # up to here, one of a few ranks on a machine adds for all sooner than they take log N rounds
SMALL = 64 * 1024  # up to here the number of rounds matters more than the bytes
SMALL_PER_RANK = 4 * 1024  # and a ring needs at least this much in each of its N blocks
FEW = 8  # up to here one message to each peer beats log N rounds
FEW_APART = 32  # the same between machines, where a round costs several messages
RING_BLOCK = 128 * 1024  # a block that takes longer to send than to arrive


class Collectives:
    """Each method adds this rank's part to `s`. `rows` has an equal block for each rank.

    What a rank has no use for, such as the target of a `reduce` elsewhere than on its root, is left alone.
    """

    def __init__(self, topology: Topology) -> None:
        self.topology = topology
        self.rank, self.size = topology.in_rank_order.index, topology.in_rank_order.size
        self._small = min(max(SMALL, SMALL_PER_RANK * self.size), 2**20)
        self._few = FEW if topology.one_machine else FEW_APART
        # Within a machine a block should stay in the cache. Over a network it should cover the latency.
        self._block = 4 * CHUNK if topology.one_machine else 8 * CHUNK
        # Ranks may share cores, and then each round of a ring waits until every one of them has had a turn.
        self._direct = direct = self.size == 2 or (topology.one_machine and self.size <= FEW)
        self._scatter_sums = algorithms.direct_reduce_scatter if direct else algorithms.ring_reduce_scatter
        self._gather_blocks = algorithms.direct_all_gather if direct else algorithms.ring_all_gather

    def all_reduce(self, s: Schedule, source: Span, target: Span, how: Reduction) -> None:
        topology = self.topology
        # Two ranks save an exchange if both add everything, but TCP moves long messages faster unadded.
        both_add = self.size == 2 and (topology.one_machine or source.nbytes <= 32 * CHUNK)
        if self.size == 1:
            s.in_turn(copy(source, target))
        elif source.nbytes <= self._small or both_add:
            self._small_all_reduce(s, source, target, how)
        elif topology.mixed and topology.counterparts is not None:
            self._large_all_reduce(s, [topology.local, topology.counterparts], source, target, how)
        else:
            self._large_all_reduce(s, [topology.everyone], source, target, how)

    def _small_all_reduce(self, s: Schedule, source: Span, target: Span, how: Reduction) -> None:
        topology, sums = self.topology, how.room_for(s, target)
        source = how.widened(s, source, sums)
        if topology.mixed:
            tree = topology.local.binomial_tree(topology.local.members[0])
            partial = algorithms.tree_reduce(s, tree, source, sums, how.kernel)
            if topology.leaders is not None:
                algorithms.doubling_all_reduce(s, topology.leaders, partial, sums, how.kernel)
            algorithms.tree_broadcast(s, tree, sums)
        elif self._direct and self.size > 2 and source.nbytes <= TINY:
            star = topology.everyone.star(0)
            algorithms.tree_reduce(s, star, source, sums, how.kernel)
            algorithms.tree_broadcast(s, star, sums)
        else:
            algorithms.doubling_all_reduce(s, topology.everyone, source, sums, how.kernel)
        how.finish(s, sums, target)

    def _large_all_reduce(
        self, s: Schedule, teams: Sequence[Team], source: Span, target: Span, how: Reduction
    ) -> None:
        """Scatter the sums among the first team, finish each part among the next, and gather them again."""
        team, widens = teams[0], source.number != how.partial
        if not teams[1:] and self._ring_is_slow(team, source.nbytes):
            for piece in s.pieces(
                source.length, algorithms.SCRATCH // how.partial.size if widens else source.length
            ):
                result = target.cut(*piece)
                sums = how.room_for(s, result)
                s.in_turn(copy(source.cut(*piece), sums))
                own = algorithms.halving_reduce_scatter(s, team, sums, how.kernel)
                how.finish(s, own, result.blocks(team.index, team.index + 1, team.size))
                algorithms.doubling_all_gather(s, team, result)
            return
        for piece in s.pieces(source.length, team.size * self._block // how.partial.size):
            blocks = target.cut(*piece).split(team.size)
            own = how.room_for(s, blocks[team.index])
            self._scatter_sums(s, team, source.cut(*piece).split(team.size), own, how)
            if teams[1:]:
                self._large_all_reduce(s, teams[1:], own, own, how)
            how._replace(divisor=1 if teams[1:] else how.divisor).finish(s, own, blocks[team.index])
            self._gather_blocks(s, team, blocks)

    def reduce(self, s: Schedule, source: Span, target: Span, how: Reduction, root: int) -> None:
        tree, here = self._tree(root, source.nbytes), root == self.rank
        for piece in s.pieces(source.length, CHUNK // how.partial.size):
            out = how.room_for(s, target.cut(*piece)) if here else s.scratch(piece.length, how.partial)
            partial = algorithms.tree_reduce(
                s, tree, how.widened(s, source.cut(*piece), out), out, how.kernel
            )
            if here:
                how.finish(s, partial, target.cut(*piece))
        self._confirm(s, root)

    def reduce_scatter(self, s: Schedule, rows: Span, target: Span, how: Reduction) -> None:
        team = self.topology.everyone
        if team.size == 1:
            s.in_turn(copy(rows, target))
        elif self._ring_is_slow(team, rows.nbytes):
            algorithms.halving_reduce_rows(s, self.topology.in_rank_order, rows, target, how)
        elif not self._direct and rows.nbytes <= self._small:
            sums = s.scratch(rows.length, rows.number)
            self.all_reduce(s, rows, sums, how)
            s.in_turn(copy(sums.blocks(self.rank, self.rank + 1, self.size), target))
        else:
            blocks = self._in_ring_order(rows)
            for piece in s.pieces(
                target.length, self._block // how.partial.size if self.size > 2 else target.length
            ):
                sums = how.room_for(s, target.cut(*piece))
                self._scatter_sums(s, team, [block.cut(*piece) for block in blocks], sums, how)
                how.finish(s, sums, target.cut(*piece))

    def broadcast(self, s: Schedule, arrays: Sequence[Span], root: int) -> None:
        nbytes, everyone = sum(data.length for data in arrays), self.topology.everyone
        direct = self._direct and (self.topology.one_machine or len(arrays) == 1)
        # The root of two need not hear from its peer before it sends: the peer lacks no other stamp.
        at_once = direct and self.size == 2
        if not at_once:
            algorithms.report_up(s, everyone.binomial_tree(root))
        if direct:
            algorithms.direct_broadcast(s, everyone, root, arrays or [NOTHING])
        else:
            algorithms.packed_broadcast(s, self._tree(root, nbytes), arrays)
        if at_once:
            s.also(receive(1 - root, NOTHING) if root == self.rank else send(root, NOTHING))

    def all_gather(self, s: Schedule, source: Span, rows: Blocks) -> None:
        """Listed rows may differ in size."""
        team = self.topology.everyone
        nbytes = sum(row.length for row in rows) if isinstance(rows, list) else rows.length
        if self.size > 3 and nbytes <= self._small and not self._direct:
            algorithms.bruck_all_gather(s, self.topology.in_rank_order, source, rows)
            return
        blocks = self._in_ring_order(rows)
        own, blocks[team.index] = copy(source, blocks[team.index]), source
        if self.size == 1:
            s.together()
        elif self._ring_is_slow(team, nbytes):
            algorithms.doubling_all_gather(s, team, blocks)
        else:
            self._gather_blocks(s, team, blocks)
        s.also(own)

    def gather(self, s: Schedule, source: Span, rows: Span, root: int) -> None:
        here = root == self.rank
        if self.size > self._few and rows.length <= self._small:
            self.all_gather(s, source, rows if here else s.scratch(rows.length))
            return
        if here:
            s.in_turn(
                *(
                    copy(source, row) if peer == root else receive(peer, row)
                    for peer, row in enumerate(rows.split(self.size))
                )
            )
        else:
            s.in_turn(send(root, source))
        self._confirm(s, root)

    def scatter(self, s: Schedule, rows: Span, target: Span, root: int) -> None:
        here = root == self.rank
        if self.size > self._few and rows.length <= self._small:
            rows = rows if here else s.scratch(rows.length)
            self.broadcast(s, [rows], root)
            s.in_turn(copy(rows.blocks(self.rank, self.rank + 1, self.size), target))
            return
        algorithms.report_up(s, self.topology.everyone.binomial_tree(root))
        if here:
            s.together(
                *(
                    [copy(row, target) if peer == root else send(peer, row)]
                    for peer, row in enumerate(rows.split(self.size))
                )
            )
        else:
            s.in_turn(receive(root, target))

    def all_to_all(self, s: Schedule, sources: Blocks, targets: Blocks) -> None:
        """Listed blocks may differ in size."""
        team = self.topology.in_rank_order
        if isinstance(sources, list) and isinstance(targets, list):
            algorithms.direct_all_to_all(s, team, sources, targets)
        elif isinstance(sources, Span) and isinstance(targets, Span):
            if self.size > self._few and sources.length <= max(SMALL, 256 * self.size):
                algorithms.bruck_all_to_all(s, team, sources, targets)
            else:
                algorithms.direct_all_to_all(s, team, sources.split(self.size), targets.split(self.size))

    def _in_ring_order(self, rows: Blocks) -> list[Span]:
        listed = rows if isinstance(rows, list) else rows.split(self.size)
        return [listed[member] for member in self.topology.everyone.members]

    def _tree(self, root: int, nbytes: int) -> Tree:
        """A chain needs enough pieces to keep all its members busy."""
        team = self.topology.everyone
        if 2 * nbytes // CHUNK > team.size > 2:
            return team.chain(root)
        if team.size > FEW and nbytes >= 2 * CHUNK:
            return team.binary_tree(root)
        return team.binomial_tree(root)

    def _ring_is_slow(self, team: Team, nbytes: int) -> bool:
        """Whether its N rounds cost more than it saves over halving and doubling."""
        topology = self.topology
        if topology.one_machine:
            return team.size > FEW and nbytes < team.size * RING_BLOCK
        # A ring through k ranks on each machine waits for the network, and loads it, k times less.
        crowd = topology.crowd if team is topology.everyone else 1
        return team.size > 3 and nbytes * crowd**2 < team.size * RING_BLOCK

    def _confirm(self, s: Schedule, root: int) -> None:
        """The root has had everybody's data, and tells them that they all agree."""
        algorithms.tree_broadcast(s, self.topology.everyone.binomial_tree(root), NOTHING)
