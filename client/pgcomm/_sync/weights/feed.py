"""A group of those who hold a version and those who receive it. Its failure harms no other receiver."""

import asyncio
import contextlib
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

from pgcomm._api.channel import Channel, scope_of
from pgcomm._api.group import Group
from pgcomm._base.log import log
from pgcomm._runtime.work import Work, hand_over, succeeded, until_done
from pgcomm._sync.weights.messages import Bye, Message, as_plain, from_plain
from pgcomm._sync.weights.tasks import Signal, Tasks, stop, wait_shielded
from pgcomm._sync.weights.topic import Contact, Topic, leave
from pgcomm.errors import Error, GroupError, PeerError, TransportError

T = TypeVar("T")

GRACE = 2.0  # with a process that does not answer, where there is a way to go on without it
MESSAGES, HEADERS, DATA = range(3)  # tags


class Feed:
    """`peers` are the ranks of the other side."""

    def __init__(self, group: Group, peers: Sequence[int], changed: Signal) -> None:
        self.group = group
        self.peers = peers
        self.error: GroupError | None = None  # it is over
        self.left = False  # the other side has closed it in good order
        self.tasks = Tasks()  # they end with it
        self.order = defaultdict[int, asyncio.Lock](asyncio.Lock)  # of the buckets to or from a peer
        self.on_end: Callable[[GroupError], object] = lambda error: None
        self.opened: dict[bytes, Any] = {}  # the other side's buffers for CUDA IPC, by handle
        self.cleanup = contextlib.ExitStack()  # for when it is over
        self._changed = changed
        self._transfers = 0
        self._buckets = Counter[int]()

    def is_near(self, first: int, second: int) -> bool:
        """Whether two ranks share memory."""
        machines = scope_of(self.group).generation.machines
        return machines[first] == machines[second]

    def next_lane(self, peer: int) -> Channel:
        """For a host bucket. A link rests while its ends take turns, so two of them alternate."""
        self._buckets[peer] += 1
        return self.group if self._buckets[peer] % 2 else self.group.channel("buckets")

    def tell(self, message: Message, peer: int | None = None) -> None:
        """One peer, or all. If that fails, the feed ends."""
        if self.error is None:
            self._send(message, self.peers if peer is None else [peer])

    async def finish(self, work: Work[T]) -> T:
        """Await a transfer without driving it, so that this thread stays free. Cancelling ends the feed."""
        self._transfers += 1
        try:
            hand_over(work)
            await until_done(work)
        except asyncio.CancelledError:
            self.abort("a transfer was cancelled")
            await wait_shielded(asyncio.ensure_future(until_done(work)))
            raise
        finally:
            self._transfers -= 1
        return work.wait()

    def abort(self, reason: str) -> None:
        self.group.abort(reason)
        self._end(scope_of(self.group).unusable() or GroupError(reason))

    async def run(self, handle: Callable[[int, Message], object]) -> None:
        """Until it is over. Cancelling closes it in good order."""
        readers = [asyncio.create_task(self._read(peer, handle)) for peer in self.peers]
        try:
            await self._changed.until(lambda: self.error)
        finally:
            await wait_shielded(asyncio.create_task(self._close(readers)))

    def _send(self, message: Message, peers: Sequence[int]) -> None:
        for peer in peers:
            self.group.send_object(as_plain(message), peer, MESSAGES)

    def _end(self, error: Error) -> None:
        if self.error is None:
            self.error = error if isinstance(error, GroupError) else GroupError(str(error))
            self.on_end(self.error)
            self._changed.notify()

    async def _read(self, peer: int, handle: Callable[[int, Message], object]) -> None:
        try:
            while True:
                if not (work := self.group.recv_object(peer, MESSAGES)).done():
                    hand_over(work)
                    await until_done(work)
                if isinstance(message := from_plain(work.wait()), Bye):
                    break
                if self.error is None:
                    handle(peer, message)
                    self._changed.notify()
        except Error as error:
            self._end(error)
        else:
            self.left = True
            self._end(PeerError("the other side has closed", [peer]))

    async def _close(self, readers: list[asyncio.Task[None]]) -> None:
        self._end(GroupError("it was closed"))
        if scope_of(self.group).unusable() is None:
            self._send(Bye(), self.peers)
            _, unanswered = await asyncio.wait(readers, timeout=GRACE)
            if unanswered or self._transfers:
                self.abort("it was closed")
        await self.tasks.stop()
        await asyncio.gather(*readers)
        self.cleanup.close()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(GRACE):
                await leave(self.group)


class Side(Protocol):
    def attach(self, feed: Feed) -> Callable[[int, Message], object]:
        """A new feed has formed. Gives what handles its messages."""

    def vanished(self) -> None:
        """The other side is dead, or has closed."""


async def maintain(
    topic: Topic,
    name: str,
    rank: int,
    peers: range,
    size: int,
    other: Contact,
    via: Group,
    side: Side,
    changed: Signal,
) -> None:
    """Keep a feed with the owner of `other`, for as long as that lives. Knocks go out `via` some group."""
    delay = 0.0
    while True:
        try:
            if (group := await _meet(topic.join(name, rank, size, math.inf), other, via, side)) is None:
                return
        except Error as error:
            log.debug("the feed %r of %r did not form: %s", name, topic.name, error)
            await asyncio.sleep(GRACE)
            continue
        feed = Feed(group, peers, changed)
        await feed.run(side.attach(feed))
        if feed.left:
            side.vanished()
            return
        if isinstance(feed.error, TransportError):
            log.warning("%r lost its link with %r, and tries again: %s", topic.name, other.id, feed.error)
            await asyncio.sleep(delay)
            delay = min(2 * delay + 0.01, GRACE)


async def _meet(joining: Work[Group], other: Contact, via: Group, side: Side) -> Group | None:
    async def knock() -> None:
        delay = 0.01
        while not await scope_of(via).membership.is_gone(other.endpoint):
            await asyncio.sleep(delay := min(2 * delay, 1.0))
        side.vanished()
        await asyncio.sleep(GRACE)  # a firewall refuses as the dead do. If so, the links will say it

    tasks = [asyncio.ensure_future(until_done(joining)), asyncio.create_task(knock())]
    wanted = False
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        wanted = joining.done()
    finally:
        tasks[1].cancel()
        if not wanted:
            await wait_shielded(asyncio.create_task(withdraw(joining)))
            await stop(tasks)
    return joining.wait() if wanted else None


async def withdraw(joining: Work[Group]) -> None:
    joining.cancel()
    await until_done(joining)
    if succeeded(joining):
        joining.wait().abort("it was closed")
        await leave(joining.wait())
    else:
        with contextlib.suppress(Error, asyncio.CancelledError):
            joining.wait()
