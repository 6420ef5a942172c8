"""Lines up the receivers that need the same parcels, so that the publisher sends them only to the first."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable
from time import monotonic

from pgcomm._sync.weights.feed import PATIENCE, Feed
from pgcomm._sync.weights.messages import Query, Route
from pgcomm._sync.weights.peer import Peer
from pgcomm._sync.weights.shelf import Release
from pgcomm._sync.weights.tasks import Signal

SHORTEST_WAIT = 0.25  # for the others to ask, when the version is kept
BANDWIDTH = 1e9  # beyond that, waiting is worth what one more copy would take at this rate


class Chains:
    """Of one push. Those who ask at about one time form chains, and those who come later form others."""

    def __init__(
        self, release: Release, kept: bool, peers: Callable[[], Iterable[Peer]], changed: Signal
    ) -> None:
        self.push = release.push
        self._kept = kept
        self._peers = peers
        self._changed = changed
        worth = max(SHORTEST_WAIT, release.instalments[0].manifest.nbytes / BANDWIDTH)
        self._wait = min(PATIENCE, worth if kept else release.timeout / 4)
        self._first_asked = monotonic()
        self._asking: dict[Peer, list[tuple[Feed, int, bytes]]] = defaultdict(list)
        self._routed: set[Peer] = set()

    def add(self, peer: Peer, rank: int, query: Query) -> bool:
        """True if `form` must be started."""
        assert peer.feed is not None
        first = not self._asking
        self._asking[peer].append((peer.feed, rank, query.needs))
        peer.tardy &= monotonic() > self._first_asked + self._wait
        return first

    async def form(self) -> None:
        await self._changed.until(lambda: not any(map(self._is_expected, self._peers())), self._wait)
        for peer in filter(self._is_expected, self._peers()):
            peer.tardy = True
        asking, self._asking = self._asking, defaultdict(list)
        self._routed.update(asking)
        chains: dict[bytes, list[tuple[Feed, int, str]]] = defaultdict(list)
        # The same order each time, so that the feeds are used again, and with neighbours on one host.
        for peer in sorted(asking, key=lambda each: (each.card.endpoint.host, each.card.id)):
            for feed, rank, needs in sorted(asking[peer], key=lambda each: each[1]):
                if feed.error is None:
                    chains[needs].append((feed, feed.peers[rank], f"{peer.card.nonce}.{rank}"))
        for chain in chains.values():
            names = [None, *(f"relay {a[2]} {b[2]}" for a, b in itertools.pairwise(chain)), None]
            for position, (feed, rank, _) in enumerate(chain):
                feed.tell(Route(self.push, names[position], names[position + 1], position), rank)

    def _is_expected(self, peer: Peer) -> bool:
        if (
            peer.tardy
            or peer.gone
            or peer in self._routed
            or peer.outcome.push == self.push
            or not peer.is_far
        ):
            return False
        if len(self._asking.get(peer, ())) >= peer.card.size:
            return False
        if (release := peer.due or peer.offered) is not None:
            return release.push == self.push
        return self._kept and peer.finished_at > self._first_asked - self._wait  # it may be back in a moment
