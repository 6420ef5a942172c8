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
from pgcomm._runtime.work import Work
from pgcomm._sync.procedure import describe
from pgcomm._sync.weights.audience import Audience
from pgcomm._sync.weights.board import Board, leave, new_nonce, post_card
from pgcomm._sync.weights.crew import Crew
from pgcomm._sync.weights.feed import PATIENCE
from pgcomm._sync.weights.messages import as_number, error_from, plain_error
from pgcomm._sync.weights.peer import Peer
from pgcomm._sync.weights.shelf import Shelf
from pgcomm._sync.weights.tasks import outwait
from pgcomm.errors import Error, restate

REMEMBERED_VERSIONS = 4096


class Station:
    store: Store
    audience: Audience
    _via: Group  # whose end is this publisher's

    def __init__(self, board: Board, group: Group | None, keep: int) -> None:
        self.board = board
        self.crew = Crew(group, f"publisher of {board.name}")
        self.shelf = Shelf(keep)
        self.closed = False
        self.latest = 0  # push
        self._highest = self._recorded = 0  # of the versions of this name that were integers
        self._pushes: dict[bytes, int] = {}  # by version
        self._opened = contextlib.AsyncExitStack()
        self._closing: asyncio.Task[None] | None = None

    async def open(self) -> None:
        board, crew = self.board, self.crew
        async with contextlib.AsyncExitStack() as opened:
            opened.push_async_callback(crew.close)
            seat, refusal = None, None
            try:
                if crew.rank == 0:
                    opened.push_async_callback(leave, seat := await board.claim("publisher"))
            except Error as error:
                refusal = plain_error(error)
            refusal, nonce, self.latest = await crew.decided(
                [refusal, new_nonce(), int.from_bytes(os.urandom(7)) << 6], "publish"
            )
            if refusal is not None:
                raise error_from(refusal)
            opened.push_async_callback(leave, store := await board.connect())
            via = seat or crew.group
            assert via is not None
            self.store, self._via = store, via
            if len(set(await crew.gather(self.shelf.keep, "publish: keep"))) > 1:
                raise ValueError("the ranks of a publisher must pass the same keep")
            if seat is not None:
                self._highest = int(await store.peek(board.key("highest")) or 0)
                await post_card(store, board.key("publisher", ""), seat, "the publisher", nonce, crew.size)
            self.audience = Audience(board, store, self.shelf, via, nonce, crew.rank, crew.size)
            self._opened = opened.pop_all()
        scope_of(via).membership.session.background.at_exit[self._close_now] = None
        for group in filter(None, (seat, crew.group)):
            self.audience.tasks.start(self._end_with(group))

    async def _end_with(self, group: Group) -> None:
        await scope_of(group).generation.released.wait()
        self.audience.fail(scope_of(group).unusable() or Error("this publisher's group has ended"))

    def check(self) -> None:
        if failure := self.audience.failure or scope_of(self._via).unusable():
            raise restate(failure)

    def number(self, version: bytes | None) -> bytes:
        """On the first rank: the encoded version of a push, by default one that this name has never had."""
        seen = (status.highest for peer in self.audience.present() for status in peer.statuses)
        given = max([self._highest, *seen]) + 1 if version is None else objects.decode(version)
        self._highest = max(self._highest, as_number(given))
        return objects.encode(given)

    def record_number(self) -> None:
        """For later publishers. Nobody waits for the daemon, since the subscribers remember it too."""

        async def quietly(work: Work[None]) -> None:
            with contextlib.suppress(Error):
                await work

        if self._highest > self._recorded:
            self._recorded = self._highest
            self.audience.tasks.start(
                quietly(self.store.set(self.board.key("highest"), b"%d" % self._highest))
            )

    def next_push(self, version: bytes) -> int:
        self.latest += 1
        self._pushes.pop(version, None)
        self._pushes[version] = self.latest
        if len(self._pushes) > REMEMBERED_VERSIONS:
            del self._pushes[next(iter(self._pushes))]
        return self.latest

    async def census(self, at_least: int, version: bytes | None, timeout: float) -> dict[str, Any]:
        first = self._pushes.get(version or b"")
        return await self.audience.census(
            at_least, None if first is None else range(first, first + 2**32), version, timeout
        )

    async def close(self, error: BaseException | None) -> None:
        self.closed = True
        try:
            if error is None and self._closing is None and self.shelf.keep:
                with contextlib.suppress(Error):
                    await self._finish()
            elif error is not None and self._closing is None:
                self.crew.abort(f"the publisher was closed by {describe(error)}")
        finally:
            await self._close_now()

    async def _finish(self) -> None:
        """The last version reaches those who are receiving it, or waiting for it."""
        audience, newest = self.audience, self.shelf.newest
        if newest is None:
            return

        def some_receive() -> bool:
            return any(peer.offered is not None and peer.has_asked for peer in audience.present())

        def is_coming(peer: Peer) -> bool:
            lacks = newest.push not in (peer.holding.held, peer.outcome.push)
            return peer.offered is not None or (lacks and peer.finished_at > monotonic() - PATIENCE)

        deadline = monotonic() + newest.timeout
        while self.crew.rank == 0 and monotonic() < deadline:
            await audience.changed.until(
                lambda: some_receive() or not any(map(is_coming, audience.present())), PATIENCE
            )
            if not some_receive():
                break
            await audience.changed.until(lambda: not some_receive(), deadline - monotonic())
        await self.crew.decided(None, "publisher: close", newest.timeout + self.board.timeout)

    async def _close_now(self) -> None:
        self.closed = True
        self._closing = self._closing or asyncio.create_task(self._shut())
        await outwait(self._closing)

    async def _shut(self) -> None:
        background = scope_of(self._via).membership.session.background
        background.at_exit.pop(self._close_now, None)
        with background.held():
            await self.audience.close()
            self.shelf.clear(())
            await self._opened.aclose()
