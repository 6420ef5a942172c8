"""A publisher on the background thread: its opening and closing, and the numbers of its versions."""

import asyncio
import contextlib
import os
from time import monotonic
from typing import Any

from pgcomm._api.channel import scope_of
from pgcomm._api.group import Group
from pgcomm._control.store import Store
from pgcomm._runtime import objects
from pgcomm._sync.procedure import describe, settle
from pgcomm._sync.weights.feed import GRACE
from pgcomm._sync.weights.messages import as_number, error_from, plain_error
from pgcomm._sync.weights.publishing.peer import Peer
from pgcomm._sync.weights.publishing.snapshots import SnapshotCache
from pgcomm._sync.weights.publishing.subscribers import Subscribers
from pgcomm._sync.weights.ranks import RankGroup
from pgcomm._sync.weights.tasks import wait_shielded
from pgcomm._sync.weights.topic import Topic, leave, new_nonce, register
from pgcomm.errors import Error, restate

REMEMBERED_VERSIONS = 4096


class PublisherSession:
    store: Store
    subscribers: Subscribers
    _via: Group  # whose end is this publisher's

    def __init__(self, topic: Topic, group: Group | None, keep: int) -> None:
        self.topic = topic
        self.ranks = RankGroup(group, f"publisher of {topic.name}")
        self.cache = SnapshotCache(keep)
        self.closed = False
        self.latest = 0  # push
        self._highest = 0  # of the versions of this name that were integers
        self._recording: asyncio.Task[None] | None = None
        self._pushes: dict[bytes, int] = {}  # by version
        self._opened = contextlib.AsyncExitStack()
        self._closing: asyncio.Task[None] | None = None

    async def open(self) -> None:
        topic, ranks = self.topic, self.ranks
        async with contextlib.AsyncExitStack() as opened:
            opened.push_async_callback(ranks.close)
            lock, refusal = None, None
            try:
                if ranks.rank == 0:
                    opened.push_async_callback(leave, lock := await topic.claim("publisher"))
            except Error as error:
                refusal = plain_error(error)
            refusal, nonce, self.latest = await ranks.decided(
                [refusal, new_nonce(), int.from_bytes(os.urandom(7)) << 6], "publish"
            )
            if refusal is not None:
                raise error_from(refusal)
            opened.push_async_callback(leave, store := await topic.connect())
            via = lock or ranks.group
            assert via is not None
            self.store, self._via = store, via
            if len(set(await ranks.gather(self.cache.keep, "publish: keep"))) > 1:
                raise ValueError("the ranks of a publisher must pass the same keep")
            if lock is not None:
                self._highest = int(await store.peek(topic.key("highest")) or 0)
                await register(store, topic.key("publisher", ""), lock, "the publisher", nonce, ranks.size)
            self.subscribers = Subscribers(topic, store, self.cache, via, nonce, ranks.rank, ranks.size)
            self._opened = opened.pop_all()
        scope_of(via).membership.session.background.at_exit[self._close_now] = None
        for group in filter(None, (lock, ranks.group)):
            self.subscribers.tasks.start(self._end_with(group))

    async def _end_with(self, group: Group) -> None:
        await scope_of(group).generation.released.wait()
        self.subscribers.fail(scope_of(group).unusable() or Error("this publisher's group has ended"))

    def check(self) -> None:
        if failure := self.subscribers.failure or scope_of(self._via).unusable():
            raise restate(failure)

    def number(self, version: bytes | None) -> bytes:
        """On the first rank: the encoded version of a push, by default one that this name has never had."""
        seen = (status.highest for peer in self.subscribers.present() for status in peer.statuses)
        given = max([self._highest, *seen]) + 1 if version is None else objects.decode(version)
        if (number := as_number(given)) > self._highest:
            self._highest, self._recording = number, self.subscribers.tasks.start(self._record(number))
        return objects.encode(given)

    async def until_recorded(self) -> None:
        """Until later publishers will know of the latest number. It must not be used before."""
        if self._recording is not None and not self._recording.done():
            await asyncio.wait([self._recording])

    async def _record(self, number: int) -> None:
        recording = self.store.set(self.topic.key("highest"), b"%d" % number, timeout=GRACE)
        try:
            with contextlib.suppress(Error):  # without a daemon, the subscribers still remember it
                await recording
        finally:
            await settle([recording])

    def next_push(self, version: bytes) -> int:
        self.latest += 1
        self._pushes.pop(version, None)
        self._pushes[version] = self.latest
        if len(self._pushes) > REMEMBERED_VERSIONS:
            del self._pushes[next(iter(self._pushes))]
        return self.latest

    async def versions_held(self, at_least: int, version: bytes | None, timeout: float) -> dict[str, Any]:
        return await self.subscribers.versions_held(at_least, version, self._pushes, timeout)

    async def close(self, error: BaseException | None) -> None:
        self.closed = True
        try:
            if error is None and self._closing is None and self.cache.keep:
                with contextlib.suppress(Error):
                    await self._finish()
            elif error is not None and self._closing is None:
                self.ranks.abort(f"the publisher was closed by {describe(error)}")
        finally:
            await self._close_now()

    async def _finish(self) -> None:
        """The last version reaches those who are receiving it, or waiting for it."""
        subscribers, newest = self.subscribers, self.cache.newest
        if newest is None:
            return

        def some_receive() -> bool:
            return any(
                peer.offered is newest or (peer.offered is not None and peer.has_requested)
                for peer in subscribers.present()
            )

        def is_coming(peer: Peer) -> bool:
            lacks = newest.push not in (peer.holding.held, peer.outcome.push)
            return peer.offered is not None or (lacks and peer.finished_at > monotonic() - GRACE)

        deadline = monotonic() + newest.timeout
        while self.ranks.rank == 0 and monotonic() < deadline:
            await subscribers.changed.until(
                lambda: some_receive() or not any(map(is_coming, subscribers.present())), GRACE
            )
            if not some_receive():
                break
            await subscribers.changed.until(lambda: not some_receive(), deadline - monotonic())
        await self.ranks.decided(None, "publisher: close", newest.timeout + self.topic.timeout)

    async def _close_now(self) -> None:
        self.closed = True
        self._closing = self._closing or asyncio.create_task(self._shut())
        await wait_shielded(self._closing)

    async def _shut(self) -> None:
        background = scope_of(self._via).membership.session.background
        background.at_exit.pop(self._close_now, None)
        with background.held():
            await self.subscribers.close()
            self.cache.clear(())
            await self._opened.aclose()
