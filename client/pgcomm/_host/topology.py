"""Which ranks of a group work together, given the machines that they are on."""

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

    def chain(self, root: int) -> Tree:
        """No member handles a byte twice."""
        place = (self.index - self.members.index(root)) % self.size
        return Tree(self.at(-1) if place else None, [self.at(1)] if place + 1 < self.size else [])


class Topology:
    def __init__(self, machines: Sequence[int], rank: int) -> None:
        by_machine: dict[int, list[int]] = {}
        for member, machine in enumerate(machines):
            by_machine.setdefault(machine, []).append(member)
        parties = list(by_machine.values())
        self.one_machine = len(parties) == 1
        self.mixed = 1 < len(parties) < len(machines)
        self.in_rank_order = Team(range(len(machines)), rank)
        # A ring in this order enters and leaves each machine once.
        self.everyone = Team([member for party in parties for member in party], rank)
        self.local = Team(by_machine[machines[rank]], rank)
        # The first rank of each machine, if this is one.
        self.leaders = Team([party[0] for party in parties], rank) if self.local.index == 0 else None
        # The rank in this one's place on each machine, if all machines have as many.
        even = all(len(party) == self.local.size for party in parties)
        self.counterparts = Team([party[self.local.index] for party in parties], rank) if even else None
