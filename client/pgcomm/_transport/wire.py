"""The links that one ordered series of operations has to itself."""

import hashlib
from collections.abc import Callable, Sequence

from pgcomm._runtime.steps import ELSEWHERE, Steps
from pgcomm._transport.link import Link


class Wire:
    """Peers are ranks of the wire's own group. `stamp` marks the messages of the current operation.

    No two wires share a link, so nothing is multiplexed, and one that waits holds up no other.
    """

    __slots__ = ("_open", "id", "links", "rank", "ranks", "size", "stamp")

    def __init__(
        self, name: str, ranks: Sequence[int], rank: int, open_link: Callable[[bytes, int], Link | None]
    ) -> None:
        self.id = hashlib.blake2b(name.encode(), digest_size=16).digest()
        self.ranks = ranks  # in the joined group
        self.rank = rank
        self.size = len(ranks)
        self.stamp = 0
        self.links: dict[int, Link] = {}
        self._open = open_link

    def link(self, peer: int) -> Link | None:
        """None while it is being opened."""
        link = self.links.get(peer) or self._open(self.id, self.ranks[peer])
        if link is not None:
            self.links[peer] = link
        return link

    def opened(self, peer: int) -> Steps[Link]:
        while (link := self.link(peer)) is None:
            yield ELSEWHERE
        return link
