"""A subscriber's rank on the background thread: its feed with the publisher, and the next offer."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Callable
from typing import Any

from pgcomm._api.channel import scope_of
from pgcomm._api.group import Group
from pgcomm._base.log import log
from pgcomm._control.store import Store
from pgcomm._runtime.background import Background
from pgcomm._sync.weights.feed import GRACE, Feed, maintain
from pgcomm._sync.weights.messages import (
    Batch,
    Message,
    Offer,
    Repeats,
    Route,
    Status,
    error_from,
    plain_error,
)
from pgcomm._sync.weights.ranks import RankGroup
from pgcomm._sync.weights.subscribing.holdings import Holdings
from pgcomm._sync.weights.subscribing.relay import Neighbours
from pgcomm._sync.weights.subscribing.replica import NEXT, Replica
from pgcomm._sync.weights.tasks import Signal, Tasks, cancel, wait_shielded
from pgcomm._sync.weights.topic import Contact, Topic, leave, new_nonce, register
from pgcomm.errors import Error, restate


class SubscriberSession:
    store: Store
    _background: Background
    _via: Group  # for knocking

    def __init__(self, topic: Topic, id: str, group: Group | None) -> None:
        self.topic = topic
        self.id = id
        self.changed = Signal()
        self.replica = Replica(group, self.changed)
        self.neighbours = Neighbours(topic, self.changed)
        self.holdings = Holdings()
        self.status = Status()
        self.closed = False
        self.feed: Feed | None = None  # the latest
        self.batches: deque[Batch] = deque()
        self.route: Route | None = None
        self.receptions = Tasks()
        self._failure: Error | None = None
        self._nonce = new_nonce()
        self._key: str | None = None  # of the contact, on the first rank
        self._offer: tuple[Offer, Feed] | None = None  # that the first rank has not put to the replica yet
        self._offered_on: Feed | None = None
        self._number = self._voted = 0  # of updates that were taken, and that this rank has asked for
        self._from_publisher, self._to_replica, from_replica = Repeats(), Repeats(), Repeats()
        self.replica.on_offer = lambda fields: from_replica.restore(Offer(*fields))
        self._opened = contextlib.AsyncExitStack()
        self._tasks = Tasks()
        self._closing: asyncio.Task[None] | None = None

    async def open(self) -> None:
        ranks, refusal = RankGroup(self.replica.group, f"subscriber of {self.topic.name}"), None
        try:
            try:
                if ranks.rank == 0:
                    await self._connect()
            except Error as error:
                refusal = plain_error(error)
            refusal, self.id, self._nonce = await ranks.decided([refusal, self.id, self._nonce], "subscribe")
            if refusal is not None:
                raise error_from(refusal)
            if ranks.rank:
                await self._connect()
            await ranks.close()
            self.replica.open(self.topic.key("votes", self._nonce, ""))
        except BaseException:
            await self._opened.aclose()
            await ranks.close()
            raise
        self._background = scope_of(self._via).membership.session.background
        self._background.at_exit[self.close] = None
        self._tasks.start(self._stay_connected())

    async def close(self) -> None:
        self.closed = True
        self.changed.notify()
        self._closing = self._closing or asyncio.create_task(self._shut())
        await wait_shielded(self._closing)

    def announce(self, **changes: Any) -> None:
        if (status := self.status._replace(**changes)) != self.status:
            self.status = status
            if self.feed is not None:
                self.feed.tell(status)

    async def next_offer(self) -> tuple[int, Offer, Feed | None] | None:
        """Its number, and on the first rank the feed that it came by. None once the subscription is closed.

        It stays the next until `take_offer`, so cancelling is harmless.
        """
        replica, number = self.replica, self._number
        ballot = replica.ballot(number)
        if self._voted == number and replica.rank == 0:
            # The version is chosen when the last rank asks for it.
            await self._until(lambda: len(ballot.votes[NEXT]) == replica.size - 1)
            try:
                while not self._has_offer() and not self._is_over():
                    self.announce(waiting=True)
                    await self._until(lambda: not self.status.waiting)
            finally:
                self.announce(waiting=False)
            if self._offer is not None and not self._is_over():
                (offer, self._offered_on), self._offer = self._offer, None
                self._voted += 1
                replica.vote(number, NEXT, list(self._to_replica.shorten(offer)))
        elif self._voted == number:
            self._voted += 1
            replica.vote(number, NEXT)
        await self._until(lambda: 0 in ballot.votes[NEXT])
        if self.closed or replica.ended:
            return None
        if failure := self._failure or replica.failure:
            raise restate(failure)
        return number, ballot.votes[NEXT][0], self._offered_on

    def take_offer(self) -> None:
        self._number += 1

    def attach(self, feed: Feed) -> Callable[[int, Message], None]:
        self.feed, self._from_publisher = feed, Repeats()
        feed.tell(self.status)
        self.changed.notify()
        return lambda peer, message: self._handle(feed, message)

    def vanished(self) -> None:
        pass

    def _has_offer(self) -> bool:
        return self._offer is not None and self._offer[1].error is None

    def _is_over(self) -> object:
        return self.closed or self._failure or self.replica.failure or self.replica.ended

    async def _until(self, condition: Callable[[], object]) -> None:
        await self.changed.until(lambda: self._is_over() or condition())

    def _handle(self, feed: Feed, message: Message) -> None:
        match message:
            case Offer():
                self._offer = self._from_publisher.restore(message), feed
                self.status = self.status._replace(waiting=False)  # as the publisher knows
            case Batch():
                if self.batches and self.batches[0].push != message.push:
                    self.batches.clear()
                self.batches.append(message)
            case Route():
                self.route = message

    async def _connect(self) -> None:
        topic, replica = self.topic, self.replica
        async with contextlib.AsyncExitStack() as opened:
            lock = None
            if replica.rank == 0:
                opened.push_async_callback(leave, lock := await topic.claim(f"subscriber {self.id}"))
            opened.push_async_callback(leave, store := await topic.connect())
            if lock is not None:
                prefix = topic.key("subscribers", self.id, "")
                self._key = await register(store, prefix, lock, self.id, self._nonce, replica.size)
            via = lock or replica.group
            assert via is not None
            self.store, self._via, self._opened = store, via, opened.pop_all()

    async def _stay_connected(self) -> None:
        """Connect afresh whenever the daemon has forgotten this client, until the replica is over."""
        replica = self.replica
        try:
            while True:
                tasks = Tasks()
                watchers = [tasks.start(self._follow_publishers(tasks))]
                watchers += [] if self._key is None else [tasks.start(self._watch_contact(self._key))]
                watchers.append(tasks.start(self.changed.until(lambda: replica.failure or replica.ended)))
                try:
                    await asyncio.wait(watchers, return_when=asyncio.FIRST_COMPLETED)
                    if replica.failure or replica.ended:
                        await self.receptions.wait()
                finally:
                    await tasks.stop()
                    await wait_shielded(asyncio.create_task(self._opened.aclose()))
                if replica.failure or replica.ended:
                    return
                cause = next(each.result() for each in watchers if not each.cancelled())
                log.warning("subscriber %r of %r connects again: %s", self.id, self.topic.name, cause)
                await self._connect()
        except Error as error:
            self._failure = error
            self.changed.notify()

    async def _watch_contact(self, key: str) -> object:
        try:
            async with contextlib.aclosing(self.store.watch(key)) as watch:
                async for _, value in watch:
                    if value is None:
                        break
        except Error as error:
            return error
        return "its contact was deleted, as it is after a silence of `liveness`"

    async def _follow_publishers(self, tasks: Tasks) -> object:
        feed_tasks: dict[str, asyncio.Task[None]] = {}
        try:
            async with contextlib.aclosing(self.store.watch(self.topic.key("publisher", ""))) as watch:
                async for key, value in watch:
                    if value is not None:
                        feed_tasks[key] = tasks.start(self._keep_feed(Contact.decoded(value)))
                    elif key in feed_tasks:
                        cancel(feed_tasks.pop(key))
        except Error as error:
            return error
        return "its store was closed"

    async def _keep_feed(self, contact: Contact) -> None:
        name, rank, size = (
            f"feed {contact.nonce} {self._nonce}",
            contact.size + self.replica.rank,
            contact.size + self.replica.size,
        )
        await maintain(
            self.topic, name, rank, range(contact.size), size, contact, self._via, self, self.changed
        )

    async def _shut(self) -> None:
        self._background.at_exit.pop(self.close, None)
        with self._background.held():
            await self.receptions.wait()
            await asyncio.gather(self.replica.close(GRACE), self.neighbours.tasks.stop(), self._tasks.stop())
            await self._opened.aclose()
