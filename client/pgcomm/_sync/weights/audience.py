"""One rank of the publisher among its subscribers: who they are, and what they hold and are offered."""

import asyncio
import contextlib
from time import monotonic
from typing import Any

from pgcomm._api.group import Group
from pgcomm._control.store import Store
from pgcomm._runtime import objects
from pgcomm._sync.weights.board import Board, Card
from pgcomm._sync.weights.chains import Chains
from pgcomm._sync.weights.feed import PATIENCE, maintain
from pgcomm._sync.weights.messages import Query, Route
from pgcomm._sync.weights.peer import Peer
from pgcomm._sync.weights.shelf import Release, Shelf
from pgcomm._sync.weights.tasks import Signal, Tasks, cancel
from pgcomm.errors import Error, GroupError, StoreTimeout, restate
from pgproto.text import duration

SMALLEST_RELAYED = 2**20


class Audience:
    """The publisher has `size` ranks, and goes by `nonce`. Only its first rank makes offers."""

    def __init__(
        self, board: Board, store: Store, shelf: Shelf, via: Group, nonce: str, rank: int, size: int
    ) -> None:
        self.changed = Signal()
        self.peers: dict[str, Peer] = {}  # by the keys of their cards
        self.failure: Error | None = None
        self.tasks = Tasks()
        self._board = board
        self._store = store
        self._shelf = shelf
        self._via = via
        self._nonce, self._rank, self._size = nonce, rank, size
        self._prefix = board.key("subscribers", "")
        self._keepers: dict[str, asyncio.Task[None]] = {}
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
                back = await self._store.peek(self._board.key("back", peer.card.id))
                peer.stuck = None if back == b"%d" % stuck.push else peer.stuck

    async def census(
        self, at_least: int, pushes: range | None, version: bytes | None, timeout: float
    ) -> dict[str, Any]:
        """With a `version`, only those count that hold it or one of `pushes`. By default all must count."""

        def counts(peer: Peer) -> bool:
            held = peer.holding
            return version is None or held.version == version or (held.held or 0) in (pushes or ())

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
        found = {peer.card.id: _version_of(peer) for peer in self.present()}
        if not is_enough():
            holding = "" if version is None else f" with version {objects.decode(version)!r}"
            raise StoreTimeout(
                f"{self._board.name!r} has {sum(map(counts, self.present()))} of {at_least or len(found)} "
                f"subscribers{holding} after {duration(timeout)}: {dict(sorted(found.items())[:20])}"
            )
        for peer in self.peers.values():
            peer.trouble = None if peer.gone else peer.trouble  # the caller has seen that
        return dict(sorted(found.items()))

    def troubles(self) -> dict[str, GroupError]:
        """Those that no report has mentioned."""
        found = {peer.card.id: peer.trouble for peer in self.peers.values() if peer.trouble is not None}
        for peer in self.peers.values():
            peer.trouble = None
        return found

    def attend(self, peer: Peer) -> None:
        """Give it what it is ready for."""
        kept = self._shelf.keep > 0
        release = self._shelf.newest if kept else peer.due
        is_free = self._rank == 0 and peer.is_ready and peer.offered is None
        if is_free and release is not None and (not kept or peer.wants(release)):
            peer.offer(release, kept, self._is_relayed(peer, release))
        peer.tell_batches()
        self.changed.notify()

    def fail(self, error: Error) -> None:
        self.failure = self.failure or error
        self.changed.notify()

    async def close(self) -> None:
        self.fail(Error("this publisher is closed"))
        await self.tasks.stop()

    def _is_relayed(self, peer: Peer, release: Release) -> bool:
        manifest, last = release.instalments[0]
        if not peer.is_far or (last and manifest.nbytes < SMALLEST_RELAYED):
            return False
        return peer.card.size > 1 or any(other is not peer and other.is_far for other in self.present())

    def _route(self, peer: Peer, rank: int, query: Query) -> None:
        self._chains = {push: each for push, each in self._chains.items() if push in self._shelf.releases}
        if (release := peer.offered) is None or release.push != query.push:
            assert peer.feed is not None
            peer.feed.tell(Route(query.push, None, None, 0), peer.feed.peers[rank])
            return
        if query.push not in self._chains:
            self._chains[query.push] = Chains(release, self._shelf.keep > 0, self.present, self.changed)
        if self._chains[query.push].add(peer, rank, query):
            self.tasks.start(self._chains[query.push].form())

    async def _hear_from_all(self) -> None:
        """One without a feed may be dead, or may hold something else than it last said."""

        def silent() -> list[Peer]:
            return [peer for peer in self.present() if not peer.is_ready]

        latest = max((peer.lost_at for peer in silent()), default=0.0)
        await self.changed.until(lambda: self.failure or not silent(), latest + PATIENCE - monotonic())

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
            cancel(self._keepers.pop(key))
        elif value is not None and key not in self.peers and self.failure is None:
            card, size = Card.decoded(value), self._size
            peer = self.peers[key] = Peer(card, self._shelf, self.attend, self._route)
            name, ranks = f"feed {self._nonce} {card.nonce}", range(size, size + card.size)
            self._keepers[key] = self.tasks.start(
                maintain(
                    self._board, name, self._rank, ranks, ranks.stop, card, self._via, peer, self.changed
                )
            )
            self.changed.notify()


def _version_of(peer: Peer) -> Any:
    version = peer.holding.version
    return None if version is None else objects.decode(version)
