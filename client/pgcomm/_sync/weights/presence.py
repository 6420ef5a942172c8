"""A subscriber's rank on the background thread: its card, its feed with the publisher, and the next offer."""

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
from pgcomm._sync.weights.board import Board, Card, leave, new_nonce, post_card
from pgcomm._sync.weights.crew import Crew
from pgcomm._sync.weights.feed import PATIENCE, Feed, maintain
from pgcomm._sync.weights.holdings import Holdings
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
from pgcomm._sync.weights.party import NEXT, Party
from pgcomm._sync.weights.relay import Lines
from pgcomm._sync.weights.tasks import Signal, Tasks, cancel, outwait
from pgcomm.errors import Error, restate


class Presence:
    store: Store
    _background: Background
    _via: Group  # for knocking

    def __init__(self, board: Board, id: str, group: Group | None) -> None:
        self.board = board
        self.id = id
        self.changed = Signal()
        self.party = Party(group, self.changed)
        self.lines = Lines(board, self.changed)
        self.holdings = Holdings()
        self.status = Status()
        self.closed = False
        self.feed: Feed | None = None  # the latest
        self.batches: deque[Batch] = deque()
        self.route: Route | None = None
        self.receptions = Tasks()
        self._failure: Error | None = None
        self._nonce = new_nonce()
        self._key: str | None = None  # of the card, on the first rank
        self._offer: tuple[Offer, Feed] | None = None  # that the first rank has not put to the party yet
        self._offered_on: Feed | None = None
        self._number = self._voted = 0  # of updates that were taken, and that this rank has asked for
        self._from_publisher, self._to_party, from_party = Repeats(), Repeats(), Repeats()
        self.party.on_offer = lambda fields: from_party.restore(Offer(*fields))
        self._opened = contextlib.AsyncExitStack()
        self._tasks = Tasks()
        self._closing: asyncio.Task[None] | None = None

    async def open(self) -> None:
        crew, refusal = Crew(self.party.group, f"subscriber of {self.board.name}"), None
        try:
            try:
                if crew.rank == 0:
                    await self._connect()
            except Error as error:
                refusal = plain_error(error)
            refusal, self.id, self._nonce = await crew.decided([refusal, self.id, self._nonce], "subscribe")
            if refusal is not None:
                raise error_from(refusal)
            if crew.rank:
                await self._connect()
            await crew.close()
            self.party.open(self.board.key("votes", self._nonce, ""))
        except BaseException:
            await self._opened.aclose()
            await crew.close()
            raise
        self._background = scope_of(self._via).membership.session.background
        self._background.at_exit[self.close] = None
        self._tasks.start(self._stay())

    async def close(self) -> None:
        self.closed = True
        self.changed.notify()
        self._closing = self._closing or asyncio.create_task(self._shut())
        await outwait(self._closing)

    def announce(self, **changes: Any) -> None:
        if (status := self.status._replace(**changes)) != self.status:
            self.status = status
            if self.feed is not None:
                self.feed.tell(status)

    async def next_offer(self) -> tuple[int, Offer, Feed | None] | None:
        """Its number, and on the first rank the feed that it came by. None once the subscription is closed.

        It stays the next until `take_offer`, so cancelling is harmless.
        """
        party, number = self.party, self._number
        ballot = party.ballot(number)
        if self._voted == number and party.rank == 0:
            # The version is chosen when the last rank asks for it.
            await self._until(lambda: len(ballot.votes[NEXT]) == party.size - 1)
            try:
                while not self._has_offer() and not self._is_over():
                    self.announce(waiting=True)
                    await self._until(lambda: not self.status.waiting)
            finally:
                self.announce(waiting=False)
            if self._offer is not None and not self._is_over():
                (offer, self._offered_on), self._offer = self._offer, None
                self._voted += 1
                party.vote(number, NEXT, list(self._to_party.shorten(offer)))
        elif self._voted == number:
            self._voted += 1
            party.vote(number, NEXT)
        await self._until(lambda: 0 in ballot.votes[NEXT])
        if self.closed or party.disbanded:
            return None
        if failure := self._failure or party.failure:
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
        return self.closed or self._failure or self.party.failure or self.party.disbanded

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
        board, party = self.board, self.party
        async with contextlib.AsyncExitStack() as opened:
            seat = None
            if party.rank == 0:
                opened.push_async_callback(leave, seat := await board.claim(f"subscriber {self.id}"))
            opened.push_async_callback(leave, store := await board.connect())
            if seat is not None:
                prefix = board.key("subscribers", self.id, "")
                self._key = await post_card(store, prefix, seat, self.id, self._nonce, party.size)
            via = seat or party.group
            assert via is not None
            self.store, self._via, self._opened = store, via, opened.pop_all()

    async def _stay(self) -> None:
        """Connect afresh whenever the daemon has forgotten this client, until the party is over."""
        party = self.party
        try:
            while True:
                tasks = Tasks()
                watchers = [tasks.start(self._follow_publishers(tasks))]
                watchers += [] if self._key is None else [tasks.start(self._watch_card(self._key))]
                watchers.append(tasks.start(self.changed.until(lambda: party.failure or party.disbanded)))
                try:
                    await asyncio.wait(watchers, return_when=asyncio.FIRST_COMPLETED)
                    if party.failure or party.disbanded:
                        await self.receptions.wait()
                finally:
                    await tasks.stop()
                    await outwait(asyncio.create_task(self._opened.aclose()))
                if party.failure or party.disbanded:
                    return
                cause = next(each.result() for each in watchers if not each.cancelled())
                log.warning("subscriber %r of %r connects again: %s", self.id, self.board.name, cause)
                await self._connect()
        except Error as error:
            self._failure = error
            self.changed.notify()

    async def _watch_card(self, key: str) -> object:
        try:
            async with contextlib.aclosing(self.store.watch(key)) as watch:
                async for _, value in watch:
                    if value is None:
                        break
        except Error as error:
            return error
        return "its card was deleted, as it is after a silence of `liveness`"

    async def _follow_publishers(self, tasks: Tasks) -> object:
        keepers: dict[str, asyncio.Task[None]] = {}
        try:
            async with contextlib.aclosing(self.store.watch(self.board.key("publisher", ""))) as watch:
                async for key, value in watch:
                    if value is not None:
                        keepers[key] = tasks.start(self._keep_feed(Card.decoded(value)))
                    elif key in keepers:
                        cancel(keepers.pop(key))
        except Error as error:
            return error
        return "its store was closed"

    async def _keep_feed(self, card: Card) -> None:
        name, rank, size = (
            f"feed {card.nonce} {self._nonce}",
            card.size + self.party.rank,
            card.size + self.party.size,
        )
        await maintain(self.board, name, rank, range(card.size), size, card, self._via, self, self.changed)

    async def _shut(self) -> None:
        self._background.at_exit.pop(self.close, None)
        with self._background.held():
            await self.receptions.wait()
            await asyncio.gather(self.party.close(PATIENCE), self.lines.tasks.stop(), self._tasks.stop())
            await self._opened.aclose()
