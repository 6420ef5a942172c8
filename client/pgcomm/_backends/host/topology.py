"""Which ranks of a group work together, given the machines that they are on."""

import functools
from collections.abc import Sequence
from typing import NamedTuple


class Tree(NamedTuple):
    parent: int | None
    children: list[int]  # the one with the smallest subtree first


class Team:
    """Some ranks in a fixed order, seen from one of them."""

    __slots__ = ("index", "members", "size")

    def __init__(self, members: Sequence[int], rank: int) -> None:
        self.members = members
        self.size = len(members)
        self.index = members.index(rank)

    def at(self, offset: int) -> int:
        """The member `offset` places after this one, round the ring."""
        return self.members[(self.index + offset) % self.size]

    def binomial_tree(self, root: int) -> Tree:
        """As shallow as can be."""
        place = (self.index - self.members.index(root)) % self.size
        reach = place & -place or 1 << self.size.bit_length()
        offsets = (1 << bit for bit in range(reach.bit_length() - 1))
        children = [self.at(offset) for offset in offsets if place + offset < self.size]
        return Tree(self.at(-reach) if place else None, children)

    def binary_tree(self, root: int) -> Tree:
        """No member handles a byte more than twice. It is in order, so few edges leave a machine."""
        place = (self.index - self.members.index(root)) % self.size
        parent, node, below = None, 0, [range(1, self.size)]
        while node != place:
            span = below[0] if place in below[0] else below[1]
            parent, node = node, span[len(span) // 2]
            below = [range(node + 1, span.stop), range(span.start, node)]
        children = [self.at(span[len(span) // 2] - place) for span in below if span]
        return Tree(None if parent is None else self.at(parent - place), children)

    def star(self, root: int) -> Tree:
        """Each member needs only one turn on a core."""
        here = self.at(0) == root
        return Tree(None if here else root, [member for member in self.members if here and member != root])

    def chain(self, root: int) -> Tree:
        """No member handles a byte twice."""
        place = (self.index - self.members.index(root)) % self.size
        return Tree(self.at(-1) if place else None, [self.at(1)] if place + 1 < self.size else [])


class _Placement:
    """What is the same for every rank, and for a group and all its channels."""

    def __init__(self, machines: tuple[int, ...]) -> None:
        self.by_machine: dict[int, list[int]] = {}
        for member, machine in enumerate(machines):
            self.by_machine.setdefault(machine, []).append(member)
        parties = self.by_machine.values()
        self.in_turn = [member for party in parties for member in party]
        self.crowd = max(map(len, parties))
        # The first rank of every machine, the second, and so on while all machines have one.
        self.layers = list(zip(*parties, strict=False))


_placement = functools.lru_cache(8)(_Placement)


class Topology:
    def __init__(self, machines: Sequence[int], rank: int) -> None:
        placement = _placement(tuple(machines))
        layers = placement.layers
        self.one_machine = len(placement.by_machine) == 1
        self.mixed = 1 < len(placement.by_machine) < len(machines)
        self.crowd = placement.crowd  # the most ranks on any machine
        self.in_rank_order = Team(range(len(machines)), rank)
        # A ring in this order enters and leaves each machine once.
        self.everyone = Team(placement.in_turn, rank)
        self.local = Team(placement.by_machine[machines[rank]], rank)
        # The first rank of each machine, if this is one.
        self.leaders = Team(layers[0], rank) if self.local.index == 0 else None
        # The rank in this one's place on each machine, if all machines have as many.
        self.counterparts = Team(layers[self.local.index], rank) if len(layers) == self.crowd else None
