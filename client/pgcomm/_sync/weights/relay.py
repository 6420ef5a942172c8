"""A subscriber's place in a chain: it takes parcels from one neighbour, and passes them on to the other.

It can pass on only what it is receiving, since the arrays are the caller's again afterwards. A neighbour that
does not keep up is dropped, and whoever loses its source asks the publisher for the rest.
"""

import asyncio
import contextlib
import math
from time import monotonic

from pgcomm._runtime.work import until_done
from pgcomm._sync.weights.board import Board
from pgcomm._sync.weights.feed import Feed, withdraw
from pgcomm._sync.weights.messages import Ask, Message, Route
from pgcomm._sync.weights.plan import Parcel, Plan
from pgcomm._sync.weights.tasks import Signal, Tasks, cancel, outwait
from pgcomm._sync.weights.transfer import Cargo, Stock, lend
from pgcomm.errors import Error

SLOWEST = 1e8  # bytes a second that a neighbour, and this rank's caller, must keep up with


class Line:
    """The feed with a neighbour, from the moment at which it is wanted. Upstream is rank 0."""

    task: asyncio.Task[None]

    def __init__(self, changed: Signal) -> None:
        self.feed: Feed | None = None
        self.stock: Relay | None = None
        self._dropped = False
        self._changed = changed

    @property
    def is_over(self) -> bool:
        return self._dropped or (self.feed is not None and self.feed.error is not None)

    def drop(self, reason: str | None = None) -> None:
        """Without a reason, it is closed in good order."""
        if self.feed is not None and reason is not None:
            self.feed.abort(reason)
        self._dropped = True
        cancel(self.task)
        self._changed.notify()

    async def run(self, board: Board, name: str, rank: int, namesake: "Line | None") -> None:
        try:
            if namesake is not None:
                await outwait(namesake.task)
            joining = board.join(name, rank, 2, math.inf)
            try:
                await until_done(joining)
            except asyncio.CancelledError:
                await outwait(asyncio.create_task(withdraw(joining)))
                raise
            with contextlib.suppress(Error):
                self.feed = Feed(joining.wait(), [1 - rank], self._changed)
                self._changed.notify()
                await self.feed.run(self._handle)
        finally:
            self._dropped = True
            self._changed.notify()

    def _handle(self, peer: int, message: Message) -> None:
        if self.feed is not None and isinstance(message, Ask):
            lend(self.feed, peer, message, self._find)

    async def _find(self, ask: Ask) -> Stock:
        await self._changed.until(lambda: self.stock is not None and self.stock.push == ask.push)
        assert self.stock is not None
        return self.stock


class Lines:
    """Those of the latest route stay open, since the next push will most likely take it again."""

    def __init__(self, board: Board, changed: Signal) -> None:
        self.tasks = Tasks()
        self._board = board
        self._changed = changed
        self._lines: dict[str, Line] = {}

    def along(self, route: Route) -> tuple[Line | None, Line | None]:
        """Upstream and downstream."""
        for name, line in list(self._lines.items()):
            if name not in (route.upstream, route.downstream):
                line.drop()
            if line.task.done():
                del self._lines[name]
        return self._line(route.upstream, 1), self._line(route.downstream, 0)

    def _line(self, name: str | None, rank: int) -> Line | None:
        if name is None:
            return None
        if (line := self._lines.get(name)) is None or line.is_over:
            namesake, line = line, Line(self._changed)
            self._lines[name], line.task = line, self.tasks.start(line.run(self._board, name, rank, namesake))
        return line


class Relay(Stock):
    """The parcels of one push that the downstream neighbour has yet to take."""

    def __init__(self, push: int, line: Line, patience: float, changed: Signal) -> None:
        super().__init__()
        self.push = push
        self._line = line
        self._patience = self._spare = patience
        self._changed = changed
        self._batches = 0
        self._owed: dict[tuple[int, int, bytes], Cargo | None] = {}  # None until it has arrived
        line.stock = self
        changed.notify()

    def expect(self, plan: Plan) -> None:
        self._owed.update(dict.fromkeys((self._batches, each.holder, each.pieces) for each in plan.parcels))
        self._batches += 1
        self._changed.notify()

    def put(self, batch: int, parcel: Parcel, cargo: Cargo) -> None:
        if self._line.is_over:
            self._owed.clear()
        else:
            self._owed[batch, parcel.holder, parcel.pieces] = cargo
            self._spare = min(self._patience, self._spare + parcel.nbytes / SLOWEST)
            self._changed.notify()

    def spend(self, seconds: float) -> None:
        """Time for which the chain has stood still here."""
        self._spare -= seconds
        if self._spare <= 0:
            self._line.drop("a neighbour in the chain was too slow")

    async def pass_on(self) -> None:
        """Returns once the neighbour no longer needs what has arrived."""
        start, line = monotonic(), self._line
        if not await self._changed.until(lambda: line.is_over or not any(self._owed.values()), self._spare):
            self._spare = 0
        self.spend(monotonic() - start)
        if line.is_over:
            await self.recall("the chain has ended", patience=0)

    async def close(self) -> None:
        self._line.stock = None
        if self._owed or self.loans:
            self._line.drop("its source in the chain has stopped")
        await self.recall("its source in the chain has stopped", patience=0)

    async def cargo(self, ask: Ask, near: bool) -> Cargo:
        key = ask.batch, ask.holder, ask.pieces
        await self._changed.until(lambda: ask.batch < self._batches and self._owed.get(key, True))
        if (cargo := self._owed.get(key)) is None:
            raise Error("the neighbours in the chain need different parcels")
        return cargo

    async def served(self, ask: Ask, feed: Feed, nbytes: int) -> None:
        self._owed.pop((ask.batch, ask.holder, ask.pieces), None)
        self.loans.pop(asyncio.current_task(), None)  # type: ignore[arg-type]
        self._changed.notify()
