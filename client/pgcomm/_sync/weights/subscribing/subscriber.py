"""The inference server's side of weight sync between programs."""

import asyncio
import os
import socket
from collections.abc import AsyncIterator, Coroutine, Iterator, Mapping
from typing import Any, NamedTuple

from pgcomm._api.group import Group
from pgcomm._base import settings
from pgcomm._base.arrays import Array
from pgcomm._runtime import objects
from pgcomm._runtime.background import Opening, Task
from pgcomm._runtime.work import Work, succeeded
from pgcomm._sync import memory
from pgcomm._sync.procedure import describe, settle
from pgcomm._sync.weights.blocks import Blocks
from pgcomm._sync.weights.broadcast import State
from pgcomm._sync.weights.destination import Destination, Named
from pgcomm._sync.weights.manifest import Manifest, decode
from pgcomm._sync.weights.progress import Progress, ProgressMeter
from pgcomm._sync.weights.subscribing.reception import Declined, Reception, Report
from pgcomm._sync.weights.subscribing.session import SubscriberSession
from pgcomm._sync.weights.topic import Topic, checked_group, short
from pgcomm.errors import GroupError


class ArrayInfo(NamedTuple):
    """Of a whole array, however it is cut."""

    shape: tuple[int, ...]
    dtype: str


class _Arrays(Mapping[str, ArrayInfo]):
    def __init__(self, manifest: Manifest) -> None:
        self._entries = manifest.entries

    def __getitem__(self, name: str) -> ArrayInfo:
        return ArrayInfo(*self._entries[name].spec[:2])

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __repr__(self) -> str:
        return repr(dict(self))


class Update:
    """One version, as it reaches one subscriber. Receive it once, or iterate over its `(name, array)` once.

    Unless the publisher keeps versions, it waits for that. Going on to the next update passes this one over.
    """

    def __init__(
        self, name: str, reception: Reception, manifest: Manifest | None, like: Array | None
    ) -> None:
        self._name = name
        self._reception = reception
        self._version = objects.decode(reception.offer.version)
        self._arrays = manifest and _Arrays(manifest)
        self._like = like
        self._begun = False

    def __repr__(self) -> str:
        return f"<pgcomm update of {self._name!r}: version {self.version!r}>"

    @property
    def version(self) -> Any:
        """What the publisher passed to `push`."""
        return self._version

    @property
    def arrays(self) -> Mapping[str, ArrayInfo] | None:
        """Each array's name, shape and dtype. None for a stream that the publisher does not keep."""
        return self._arrays

    async def receive(
        self, into: State | None = None, *, strict: bool = True, progress: Progress | None = None
    ) -> dict[str, Any]:
        """The arrays, by name: new ones, or the arrays, `Shard`s and DTensors of `into`, overwritten.

        Names, shapes and dtypes are checked before `into` is written; for a stream, as each array comes.
        With `strict=False`, a name that only one side has is left out. `progress(done, total)` is told the
        bytes so far.

        A failure is a `GroupError`, on all the ranks of a `group`. After that, or cancelling, the
        subscription goes on, but `into` may hold a mix of old and new weights.
        """
        self._require_fresh()
        meter = ProgressMeter(progress)
        try:
            blocks = None if into is None else await Blocks("into", writable=True).add_all(into)
        except (
            asyncio.CancelledError,
            KeyboardInterrupt,
        ) as error:  # the other ranks must not wait for this one
            self._begun = True
            await settle([Task(self._reception.stop(GroupError(f"it was stopped by {describe(error)}")))])
            raise
        step = self._begin(blocks, bool(strict), False, meter.wanted)
        while True:
            report = await self._report(step, meter)
            if report.over:
                state = dict(report.arrived)
                report.arrived.clear()
                return state
            step = self._reception.step()

    async def __aiter__(self) -> AsyncIterator[Named]:
        step, over = self._begin(None, True, True, True), False
        try:
            while not over:
                arrived, _, _, over, _ = await self._report(step, ProgressMeter(None))
                for name in list(arrived):
                    yield name, arrived.pop(name)  # the caller decides how long an array lives
                step = None if over else self._reception.step()  # type: ignore[assignment]
        finally:
            if not over:
                Task(self._reception.stop(Declined("it passed the update over")))

    def _require_fresh(self) -> None:
        if self._begun or self._reception.passed_over:
            raise ValueError("an update can be received only once, and only until the next is asked for")

    def _begin(
        self, into: Blocks | None, strict: bool, one_by_one: bool, stepwise: bool
    ) -> Coroutine[Any, Any, Report]:
        self._require_fresh()
        self._begun = True
        like = self._like
        if like is not None and like.device != "cpu":
            like = memory.inspect("like", like.original)  # for the stream that is current now
        return self._reception.begin(Destination(into, like, strict), one_by_one, stepwise)

    async def _report(self, step: Coroutine[Any, Any, Report], meter: ProgressMeter) -> Report:
        stepping = Task(step)
        try:
            report = await stepping
            meter.total = report.total
            meter.tell(report.done)
        except GeneratorExit:
            Task(self._reception.stop(Declined("it passed the update over")))
            raise
        except BaseException as error:
            stopping = Task(self._reception.stop(GroupError(f"it was stopped by {describe(error)}")))
            await settle([stopping])
            if (
                not isinstance(error, asyncio.CancelledError)
                or not succeeded(stopping)
                or not (last := stopping.wait())
            ):
                raise
            _cancel_later()
            return last
        if report.error is not None:
            raise report.error
        return report


def _cancel_later() -> None:
    """The others count on this rank having the version, so its caller must get it. A timeout is then over."""
    if task := asyncio.current_task():

        def cancel_again() -> None:
            if task.cancelling():
                task.uncancel()
                task.cancel()

        task.get_loop().call_soon(cancel_again)


class Subscription:
    """An asynchronous iterator of `Update`, with no deadline. `subscribe` makes it, and closing ends it."""

    def __init__(self, session: SubscriberSession, like: Array | None) -> None:
        self._session = session
        self._like = like
        self._latest: Reception | None = None
        self._undelivered: Update | None = None  # its caller was cancelled at the last moment

    @property
    def id(self) -> str:
        """The name under which the publisher sees this subscriber."""
        return self._session.id

    def __aiter__(self) -> "Subscription":
        return self

    async def __anext__(self) -> Update:
        """Cancelling is harmless."""
        await Task(self._prepare())
        update, self._undelivered = self._undelivered, None
        if update is None:
            raise StopAsyncIteration
        return update

    def close(self) -> Work[None]:
        """Unsubscribe. An update that is under way fails. For a `group`, it ends on all the ranks."""
        return self.__aexit__(None, None, None)

    def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> Work[None]:
        self._undelivered = None
        return Task(self._session.close())

    async def _prepare(self) -> None:
        session = self._session
        if self._undelivered is not None:
            return
        if self._latest is not None:
            self._latest.passed_over = True
            await self._latest.stop(Declined("it passed the update over"))
            self._latest = None
        if (found := await session.next_offer()) is not None:
            number, offer, feed = found
            manifest = None if offer.manifest is None else await decode(offer.manifest)
            session.take_offer()
            self._latest = Reception(session, number, offer, feed)
            self._undelivered = Update(session.topic.name, self._latest, manifest, self._like)


def subscribe(
    url: str | None = None,
    *,
    job: str | None = None,
    name: str = "weights",
    id: str | None = None,
    group: Group | None = None,
    like: Any = None,
    token: str | None = None,
    timeout: float = settings.TIMEOUT,
    liveness: float = settings.LIVENESS,
) -> Opening[Subscription]:
    """Subscribe to `name`: `await subscribe(...)`, or `async with subscribe(...) as updates`.

    It gets later pushes, by this publisher and its successors, and at once the newest that is kept. With
    `group`, all its ranks call this, and are one subscriber with the `id` of the first: they see the same
    updates, and each update succeeds on all or fails on all.

    An `id` that a live subscriber has is a `JoinError`. New arrays are in the library and on the device of
    `like` (default: NumPy). `timeout` bounds the wait for the daemon, and for a publisher that stalls during
    a push. Cancelling leaves nothing open.
    """
    topic = Topic.checked(url, job, name, token, timeout, liveness)
    made_up = f"{socket.gethostname()[:40]}-{os.getpid()}-{os.urandom(2).hex()}"
    session = SubscriberSession(topic, made_up if id is None else short(id, "id"), checked_group(group))
    model = None if like is None else memory.inspect("like", like).new((0,))

    async def open_subscription() -> Subscription:
        await session.open()
        return Subscription(session, model)

    return Opening(open_subscription())
