"""Lines up the receivers that need the same buckets, so that the publisher sends them only to the first."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable
from time import monotonic

from pgcomm._sync.weights.feed import GRACE, Feed
from pgcomm._sync.weights.messages import Route, RouteRequest
from pgcomm._sync.weights.publishing.peer import Peer
from pgcomm._sync.weights.publishing.snapshots import Snapshot
from pgcomm._sync.weights.tasks import Signal

SHORTEST_WAIT = 0.25  # for the others to ask, when the version is kept
BANDWIDTH = 1e9  # beyond that, waiting is worth what one more copy would take at this rate


class Chains:
    """Of one push. Those who ask at about one time form chains, and those who come later form others."""

    def __init__(
        self, snapshot: Snapshot, kept: bool, peers: Callable[[], Iterable[Peer]], changed: Signal
    ) -> None:
        self.push = snapshot.push
        self._kept = kept
        self._peers = peers
        self._changed = changed
        worth = max(SHORTEST_WAIT, snapshot.batches[0].manifest.nbytes / BANDWIDTH)
        self._wait = min(GRACE, worth if kept else snapshot.timeout / 4)
        self._first_asked = monotonic()
        self._asking: dict[Peer, list[tuple[Feed, int, bytes]]] = defaultdict(list)
        self._routed: set[Peer] = set()

    def add(self, peer: Peer, rank: int, route_request: RouteRequest) -> bool:
        """True if `build` must be started."""
        assert peer.feed is not None
        first = not self._asking
        self._asking[peer].append((peer.feed, rank, route_request.needs))
        peer.late &= monotonic() > self._first_asked + self._wait
        return first

    async def build(self) -> None:
        await self._changed.until(lambda: not any(map(self._is_expected, self._peers())), self._wait)
        for peer in filter(self._is_expected, self._peers()):
            peer.late = True
        asking, self._asking = self._asking, defaultdict(list)
        self._routed.update(asking)
        chains: dict[bytes, list[tuple[Feed, int, str]]] = defaultdict(list)
        # The same order each time, so that the feeds are used again, and with neighbours on one host.
        for peer in sorted(asking, key=lambda each: (each.contact.endpoint.host, each.contact.id)):
            for feed, rank, needs in sorted(asking[peer], key=lambda each: each[1]):
                if feed.error is None:
                    chains[needs].append((feed, feed.peers[rank], f"{peer.contact.nonce}.{rank}"))
        for chain in chains.values():
            names = [None, *(f"relay {a[2]} {b[2]}" for a, b in itertools.pairwise(chain)), None]
            for position, (feed, rank, _) in enumerate(chain):
                feed.tell(Route(self.push, names[position], names[position + 1], position), rank)

    def _is_expected(self, peer: Peer) -> bool:
        if (
            peer.late
            or peer.gone
            or peer in self._routed
            or peer.outcome.push == self.push
            or not peer.is_far
        ):
            return False
        if len(self._asking.get(peer, ())) >= peer.contact.size:
            return False
        if (snapshot := peer.due or peer.offered) is not None:
            return snapshot.push == self.push
        return self._kept and peer.finished_at > self._first_asked - self._wait  # it may be back in a moment
