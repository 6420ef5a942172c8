"""A subscriber's dealings with the board: its key, the latest offer, and the group that the offer names.

Its coroutines run on the background thread.
"""

import asyncio
import contextlib
import math
import os
from collections.abc import Callable

from pgcomm._api.group import Group
from pgcomm._base.errors import Error, GroupError, GroupTimeout, PeerError, restate
from pgcomm._base.log import log
from pgcomm._control.store import Store, Watch
from pgcomm._runtime import objects
from pgcomm._runtime.background import Task
from pgcomm._runtime.work import until_done
from pgcomm._sync.weights.board import Board, Offer, Receipt, leave, read_offer, unless
from pgproto.text import duration


class Presence:
    _store: Store

    def __init__(self, board: Board, subscriber: str) -> None:
        self.board = board
        self.id = subscriber
        self._key = ""
        self._listed = self._closed = False
        self._failure: Error | None = None
        self._receipt = Receipt()
        self._offer = read_offer(None)
        self._changed = asyncio.Event()
        self._opened = contextlib.AsyncExitStack()
        self._group: Group | None = None
        self._group_name: str | None = None

    async def open(self) -> None:
        await self._connect()
        self._follower = Task(self._follow())

    async def close(self, error: BaseException | None) -> None:
        """`error` is why an update that is under way is given up."""
        self._closed = True
        self._announce_change()
        self._follower.cancel()
        try:
            await until_done(self._follower)
            await self._opened.aclose()
        finally:
            await self._leave_group(error)

    async def next_offer(self, seen: str | None) -> Offer | None:
        """Wait for a push to this subscriber other than `seen`. None once it is closed."""
        while not self._closed:
            changed, offer = self._changed, self._offer
            if self._failure is not None:
                raise restate(self._failure)
            if offer.push not in (None, seen) and self._key in offer.roster and self._listed:
                return offer
            if not self._listed:
                with contextlib.suppress(Error):  # the follower connects again, or gives up
                    await self._register()
            if self._group is not None and self._group_name != offer.group:
                await self._leave_group()
            await changed.wait()
        return None

    def group_at_hand(self, offer: Offer) -> Group | None:
        """From any thread: the group of the last push, if `offer` is current and names it."""
        return self._group if offer is self._offer and offer.group == self._group_name else None

    async def enter(self, invitation: Offer, cause: GroupError | None) -> Group:
        """The group in which a push goes on. `cause` is how the previous one failed."""
        spent: str | None = None
        if cause is not None:
            spent = self._group_name
            await self._leave_group()
            if 0 in cause.ranks and read_offer(await self._store.peek(self.board.offer_key)).group == spent:
                raise cause
        timeout = self.board.timeout + invitation.timeout
        try:
            async with asyncio.timeout(None if math.isinf(timeout) else timeout):
                return await self._enter(invitation.push, spent, cause)
        except TimeoutError:
            raise GroupTimeout(f"the publisher did not go on within {duration(timeout)}", [0]) from None

    async def _enter(self, push: str | None, spent: str | None, cause: GroupError | None) -> Group:
        def is_over() -> bool:
            return self._closed or self._offer.push != push or self._key not in self._offer.roster

        while True:
            while not is_over() and self._offer.group in (None, spent):
                await self._changed.wait()
            if is_over():
                raise cause or PeerError("the publisher went on without this subscriber, or has gone")
            offer = self._offer
            if self._group_name != offer.group:
                await self._leave_group()
                await self._join(offer)
            if self._group is not None:
                return self._group
            spent = offer.group

    async def _join(self, offer: Offer) -> None:
        assert offer.group is not None
        rank, size = offer.roster.index(self._key) + 1, len(offer.roster) + 1
        joining = self.board.join(offer.group, rank, size, math.inf)
        superseded = self._until(lambda: self._closed or self._offer.group != offer.group)
        self._group = await unless(superseded, joining)
        self._group_name = None if self._group is None else offer.group

    def acknowledge(self, offer: Offer) -> None:
        """From any thread."""
        self._receipt = Receipt(offer.push, offer.version)
        if self._listed and not self._closed:
            self._store.set(self._key, objects.encode(self._receipt), ephemeral=True)

    async def withdraw(self, error: BaseException) -> None:
        """Drop out of a push, and be ready for the next under a key that this one's blame cannot touch."""
        try:
            if not self._closed:
                with contextlib.suppress(Error):
                    await asyncio.gather(self._store.delete(self._key), self._register())
        finally:
            await self._leave_group(error)

    async def _leave_group(self, error: BaseException | None = None) -> None:
        group, self._group, self._group_name = self._group, None, None
        await leave(group, error)

    async def _register(self) -> None:
        self._key = self.board.subscriber_prefix(self.id) + os.urandom(6).hex()
        self._listed = True
        await self._store.set(self._key, objects.encode(self._receipt), ephemeral=True)

    async def _connect(self) -> None:
        board, prefix = self.board, self.board.subscriber_prefix(self.id)
        async with contextlib.AsyncExitStack() as opened:
            opened.push_async_callback(leave, await board.claim(f"subscriber {self.id}"))
            store = self._store = await board.connect()
            opened.push_async_callback(leave, store)
            await asyncio.gather(*map(store.delete, await store.keys(prefix)))  # a dead namesake's
            self._watches = store.watch(board.offer_key), store.watch(prefix)
            await self._register()
            self._opened = opened.pop_all()

    async def _follow(self) -> None:
        """Keep up with the board, and connect afresh if the daemon has forgotten this client."""
        try:
            while True:
                try:
                    await unless(*map(self._read, self._watches))
                    break
                except Error as error:
                    log.warning("subscriber %r of %r connects again: %s", self.id, self.board.name, error)
                self._offer = read_offer(None)
                self._announce_change()
                await self._opened.aclose()
                await self._connect()
        except Error as error:
            self._failure = error
        else:
            self._closed = True  # the process is exiting
        self._announce_change()

    async def _read(self, watch: Watch) -> None:
        async for key, value in watch:
            if key == self.board.offer_key:
                self._offer = read_offer(value)
            elif key == self._key and value is None:
                self._listed = False
            self._announce_change()

    def _announce_change(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            await self._changed.wait()
