"""One rank of the publisher among its subscribers: who they are, and what they hold and are offered."""

import asyncio
import contextlib
from collections.abc import Mapping
from time import monotonic
from typing import Any

from pgcomm._api.group import Group
from pgcomm._control.store import Store
from pgcomm._runtime import objects
from pgcomm._sync.weights.feed import GRACE, maintain
from pgcomm._sync.weights.messages import Route, RouteRequest
from pgcomm._sync.weights.publishing.chains import Chains
from pgcomm._sync.weights.publishing.peer import Peer
from pgcomm._sync.weights.publishing.snapshots import Snapshot, SnapshotCache
from pgcomm._sync.weights.tasks import Signal, Tasks, cancel
from pgcomm._sync.weights.topic import Contact, Topic
from pgcomm.errors import Error, GroupError, StoreTimeout, restate
from pgproto.text import duration

SMALLEST_RELAYED = 2**20
MOST_PUSHES = 2**32  # of one publisher, whose numbers start at a random place


class Subscribers:
    """The publisher has `size` ranks, and goes by `nonce`. Only its first rank makes offers."""

    def __init__(
        self, topic: Topic, store: Store, cache: SnapshotCache, via: Group, nonce: str, rank: int, size: int
    ) -> None:
        self.changed = Signal()
        self.peers: dict[str, Peer] = {}  # by the keys of their contacts
        self.failure: Error | None = None
        self.tasks = Tasks()
        self._topic = topic
        self._store = store
        self._cache = cache
        self._via = via
        self._nonce, self._rank, self._size = nonce, rank, size
        self._prefix = topic.key("subscribers", "")
        self._feed_tasks: dict[str, asyncio.Task[None]] = {}
        self._chains: dict[int, Chains] = {}
        self.tasks.start(self._follow())

    def present(self) -> list[Peer]:
        return [peer for peer in self.peers.values() if not peer.gone]

    async def catch_up(self) -> None:
        """With all that subscribers had told the daemon before now."""
        for key in await self._store.keys(self._prefix):
            if key not in self.peers and (value := await self._store.peek(key)) is not None:
                self._note(key, value)
        for peer in self.present():
            if (stuck := peer.stuck) is not None:
                back = await self._store.peek(self._topic.key("back", peer.contact.id))
                peer.stuck = None if back == b"%d" % stuck.push else peer.stuck

    async def versions_held(
        self, at_least: int, version: bytes | None, pushes: Mapping[bytes, int], timeout: float
    ) -> dict[str, Any]:
        """With a `version`, only those count that hold it or a later push. By default all must count.

        `pushes` has this publisher's latest push of each version. An earlier one may have had other bits.
        """

        def counts(peer: Peer) -> bool:
            if version is not None and version in pushes:
                return 0 <= (peer.holding.held or 0) - pushes[version] < MOST_PUSHES
            return version in (None, peer.holding.version)

        def is_enough() -> bool:
            present = self.present()
            return sum(map(counts, present)) >= (at_least or len(present))

        deadline = monotonic() + timeout
        await self.catch_up()
        while True:
            await self.changed.until(lambda: self.failure or is_enough(), deadline - monotonic())
            await self._hear_from_all()
            if self.failure is not None:
                raise restate(self.failure)
            if is_enough() or monotonic() >= deadline:
                break
        found = {peer.contact.id: _version_of(peer) for peer in self.present()}
        if not is_enough():
            holding = "" if version is None else f" with version {objects.decode(version)!r}"
            raise StoreTimeout(
                f"{self._topic.name!r} has {sum(map(counts, self.present()))} of {at_least or len(found)} "
                f"subscribers{holding} after {duration(timeout)}: {dict(sorted(found.items())[:20])}"
            )
        for peer in self.peers.values():
            peer.unreported = None if peer.gone else peer.unreported  # the caller has seen that
        return dict(sorted(found.items()))

    def unreported_failures(self) -> dict[str, GroupError]:
        """Those that no report has mentioned."""
        found = {
            peer.contact.id: peer.unreported for peer in self.peers.values() if peer.unreported is not None
        }
        for peer in self.peers.values():
            peer.unreported = None
        return found

    def attend(self, peer: Peer) -> None:
        """Give it what it is ready for."""
        kept = self._cache.keep > 0
        snapshot = self._cache.newest if kept else peer.due
        is_free = self._rank == 0 and peer.is_ready and peer.offered is None
        if is_free and snapshot is not None and (not kept or peer.wants(snapshot)):
            peer.offer(snapshot, kept, self._is_relayed(peer, snapshot))
        peer.tell_batches()
        self.changed.notify()

    def fail(self, error: Error) -> None:
        self.failure = self.failure or error
        self.changed.notify()

    async def close(self) -> None:
        self.fail(Error("this publisher is closed"))
        await self.tasks.stop()

    def _is_relayed(self, peer: Peer, snapshot: Snapshot) -> bool:
        manifest, last = snapshot.batches[0]
        if not peer.is_far or (last and manifest.nbytes < SMALLEST_RELAYED):
            return False
        return peer.contact.size > 1 or any(other is not peer and other.is_far for other in self.present())

    def _route(self, peer: Peer, rank: int, route_request: RouteRequest) -> None:
        self._chains = {push: each for push, each in self._chains.items() if push in self._cache.snapshots}
        if (snapshot := peer.offered) is None or snapshot.push != route_request.push:
            assert peer.feed is not None
            peer.feed.tell(Route(route_request.push, None, None, 0), peer.feed.peers[rank])
            return
        if route_request.push not in self._chains:
            self._chains[route_request.push] = Chains(
                snapshot, self._cache.keep > 0, self.present, self.changed
            )
        if self._chains[route_request.push].add(peer, rank, route_request):
            self.tasks.start(self._chains[route_request.push].build())

    async def _hear_from_all(self) -> None:
        """One without a feed may be dead, or may hold something else than it last said."""

        def silent() -> list[Peer]:
            return [peer for peer in self.present() if not peer.is_ready]

        latest = max((peer.lost_at for peer in silent()), default=0.0)
        await self.changed.until(lambda: self.failure or not silent(), latest + GRACE - monotonic())

    async def _follow(self) -> None:
        watch = self._store.watch(self._prefix)
        try:
            async with contextlib.aclosing(watch):
                async for key, value in watch:
                    self._note(key, value)
        except Error as error:
            self.fail(error)

    def _note(self, key: str, value: bytes | None) -> None:
        if value is None and key in self.peers:
            self.peers.pop(key).vanished()
            cancel(self._feed_tasks.pop(key))
        elif value is not None and key not in self.peers and self.failure is None:
            contact, size = Contact.decoded(value), self._size
            peer = self.peers[key] = Peer(contact, self._cache, self.attend, self._route)
            name, ranks = f"feed {self._nonce} {contact.nonce}", range(size, size + contact.size)
            self._feed_tasks[key] = self.tasks.start(
                maintain(
                    self._topic, name, self._rank, ranks, ranks.stop, contact, self._via, peer, self.changed
                )
            )
            self.changed.notify()


def _version_of(peer: Peer) -> Any:
    version = peer.holding.version
    return None if version is None else objects.decode(version)
