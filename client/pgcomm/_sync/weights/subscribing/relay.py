"""A subscriber's place in a chain: it takes buckets from one neighbour, and passes them on to the other.

It can pass on only what it is receiving, since the arrays are the caller's again afterwards. A neighbour that
does not keep up is dropped, and whoever loses its source asks the publisher for the rest.
"""

import asyncio
import contextlib
import math
from time import monotonic

from pgcomm._runtime.work import until_done
from pgcomm._sync.weights.feed import Feed, withdraw
from pgcomm._sync.weights.messages import Message, Request, Route
from pgcomm._sync.weights.plan import Bucket, Plan
from pgcomm._sync.weights.tasks import Signal, Tasks, cancel, wait_shielded
from pgcomm._sync.weights.topic import Topic
from pgcomm._sync.weights.transfer import Payload, Source, serve
from pgcomm.errors import Error

SLOWEST = 1e8  # bytes a second that a neighbour, and this rank's caller, must keep up with


class Neighbour:
    """The feed with a neighbour, from the moment at which it is wanted. Upstream is rank 0."""

    task: asyncio.Task[None]

    def __init__(self, changed: Signal) -> None:
        self.feed: Feed | None = None
        self.source: Relay | None = None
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

    async def run(self, topic: Topic, name: str, rank: int, previous: "Neighbour | None") -> None:
        try:
            if previous is not None:
                await wait_shielded(previous.task)
            joining = topic.join(name, rank, 2, math.inf)
            try:
                await until_done(joining)
            except asyncio.CancelledError:
                await wait_shielded(asyncio.create_task(withdraw(joining)))
                raise
            with contextlib.suppress(Error):
                self.feed = Feed(joining.wait(), [1 - rank], self._changed)
                self._changed.notify()
                await self.feed.run(self._handle)
        finally:
            self._dropped = True
            self._changed.notify()

    def _handle(self, peer: int, message: Message) -> None:
        if self.feed is not None and isinstance(message, Request):
            serve(self.feed, peer, message, self._find)

    async def _find(self, request: Request) -> Source:
        await self._changed.until(lambda: self.source is not None and self.source.push == request.push)
        assert self.source is not None
        return self.source


class Neighbours:
    """Those of the latest route stay open, since the next push will most likely take it again."""

    def __init__(self, topic: Topic, changed: Signal) -> None:
        self.tasks = Tasks()
        self._topic = topic
        self._changed = changed
        self._neighbours: dict[str, Neighbour] = {}

    def along(self, route: Route) -> tuple[Neighbour | None, Neighbour | None]:
        """Upstream and downstream."""
        for name, neighbour in list(self._neighbours.items()):
            if name not in (route.upstream, route.downstream):
                neighbour.drop()
            if neighbour.task.done():
                del self._neighbours[name]
        return self._neighbour(route.upstream, 1), self._neighbour(route.downstream, 0)

    def _neighbour(self, name: str | None, rank: int) -> Neighbour | None:
        if name is None:
            return None
        if (neighbour := self._neighbours.get(name)) is None or neighbour.is_over:
            previous, neighbour = neighbour, Neighbour(self._changed)
            self._neighbours[name], neighbour.task = (
                neighbour,
                self.tasks.start(neighbour.run(self._topic, name, rank, previous)),
            )
        return neighbour


class Relay(Source):
    """The buckets of one push that the downstream neighbour has yet to take."""

    def __init__(self, push: int, neighbour: Neighbour, grace: float, changed: Signal) -> None:
        super().__init__()
        self.push = push
        self._neighbour = neighbour
        self._grace = self._spare = grace
        self._changed = changed
        self._batches = 0
        self._owed: dict[tuple[int, int, bytes], Payload | None] = {}  # None until it has arrived
        neighbour.source = self
        changed.notify()

    def expect(self, plan: Plan) -> None:
        self._owed.update(dict.fromkeys((self._batches, each.holder, each.pieces) for each in plan.buckets))
        self._batches += 1
        self._changed.notify()

    def put(self, batch: int, bucket: Bucket, payload: Payload) -> None:
        if self._neighbour.is_over:
            self._owed.clear()
        else:
            self._owed[batch, bucket.holder, bucket.pieces] = payload
            self._spare = min(self._grace, self._spare + bucket.nbytes / SLOWEST)
            self._changed.notify()

    def spend(self, seconds: float) -> None:
        """Time for which the chain has stood still here."""
        self._spare -= seconds
        if self._spare <= 0:
            self._neighbour.drop("a neighbour in the chain was too slow")

    async def pass_on(self) -> None:
        """Returns once the neighbour no longer needs what has arrived."""
        start, neighbour = monotonic(), self._neighbour
        if not await self._changed.until(
            lambda: neighbour.is_over or not any(self._owed.values()), self._spare
        ):
            self._spare = 0
        self.spend(monotonic() - start)
        if neighbour.is_over:
            await self.reclaim("the chain has ended", grace=0)

    async def close(self) -> None:
        self._neighbour.source = None
        if self._owed or self.sends:
            self._neighbour.drop("its source in the chain has stopped")
        await self.reclaim("its source in the chain has stopped", grace=0)

    async def payload(self, request: Request, near: bool) -> Payload:
        key = request.batch, request.holder, request.pieces
        await self._changed.until(lambda: request.batch < self._batches and self._owed.get(key, True))
        if (payload := self._owed.get(key)) is None:
            raise Error("the neighbours in the chain need different buckets")
        return payload

    async def served(self, request: Request, feed: Feed, nbytes: int) -> None:
        self._owed.pop((request.batch, request.holder, request.pieces), None)
        self.sends.pop(asyncio.current_task(), None)  # type: ignore[arg-type]
        self._changed.notify()
