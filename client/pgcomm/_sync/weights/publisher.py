"""The trainer's side of weight sync between programs."""

import itertools
from collections.abc import AsyncIterable, Mapping
from time import monotonic
from typing import Any, NamedTuple

from pgcomm._api.group import Group
from pgcomm._base import settings
from pgcomm._base.errors import Error, GroupError
from pgcomm._base.settings import integer, seconds
from pgcomm._runtime import objects
from pgcomm._runtime.background import Opening, Task
from pgcomm._runtime.work import Work
from pgcomm._sync.weights.audience import Audience, Delivery
from pgcomm._sync.weights.batches import Batch, Batches, Header
from pgcomm._sync.weights.board import Board, id_of
from pgcomm._sync.weights.broadcast import State
from pgcomm._sync.weights.flow import Meter, Outflow, Progress


class PushReport(NamedTuple):
    """What became of a push, by subscriber id."""

    version: Any
    delivered: list[str]
    failed: dict[str, GroupError]


class Publisher:
    """Sends a model's arrays to whoever subscribes to its name. `publish` makes it."""

    def __init__(self, audience: Audience) -> None:
        self._audience = audience
        self._pushes = 0
        self._outline: list[tuple[str, type]] | None = None  # of the last state that was pushed
        self._closed = False

    def subscribers(self, at_least: int = 0, *, timeout: float | None = None) -> Work[dict[str, Any]]:
        """Each subscriber's id and the last version it received (None if none), once there are `at_least`.

        Running out of time is a `StoreTimeout`. Cancelling is harmless.
        """
        return Task(self._audience.census(integer(at_least, "at_least"), self._timeout(timeout)))

    async def push(
        self,
        state: State | AsyncIterable[tuple[str, Any]],
        version: Any = None,
        *,
        timeout: float | None = None,
        progress: Progress | None = None,
    ) -> PushReport:
        """Send `state` to the present subscribers. Their failures are reported, never raised.

        `state` maps names to arrays, which must be left alone meanwhile. Or it is a stream: an iterator or
        asynchronous iterable of `(name, array)`. That is consumed to its end even if nobody listens, and each
        array is free again when the next is asked for. `version` is plain data, by default the push's number.

        When the subscribers have taken `timeout` seconds, not counting the stream's own time, those that hold
        the push up are dropped, and it goes on with the others. `progress(done, total)` is told the bytes so
        far; a stream's total is None. Cancelling fails the update for its receivers, and harms nothing else.
        """
        audience = self._audience
        version = objects.decode(objects.encode(self._pushes + 1 if version is None else version))
        delivery = Delivery(version, self._timeout(timeout))
        push = _Push(audience, delivery, Batches(state), Meter(progress))
        outline = (
            [(name, type(array)) for name, array in state.items()] if isinstance(state, Mapping) else None
        )
        if audience.delivery is not None:
            raise ValueError("the previous push has not ended: a publisher makes one at a time")
        audience.delivery = delivery
        self._pushes += 1
        try:
            await push.send(outline is not None and outline == self._outline)
            self._outline = outline
        except GeneratorExit:
            raise
        except BaseException as error:
            await push.abort(error)
            raise
        finally:
            audience.conclude(delivery)
        failed = {id_of(key): error for key, error in delivery.failed.items()}
        return PushReport(version, sorted(map(id_of, delivery.delivered)), failed)

    def close(self) -> Work[None]:
        """Give up the name. Subscribers go on waiting, for the next publisher."""
        return self.__aexit__(None, None, None)

    def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> Work[None]:
        self._closed = True
        return Task(self._audience.close())

    def _timeout(self, timeout: float | None) -> float:
        if self._closed:
            raise Error("this publisher is closed")
        return self._audience.board.timeout if timeout is None else seconds(timeout, "timeout")


class _Push:
    """Sends batch after batch. When a group fails, it carries on in the next from where all have got to."""

    def __init__(self, audience: Audience, delivery: Delivery, batches: Batches, meter: Meter) -> None:
        self._audience = audience
        self._delivery = delivery
        self._batches = batches
        self._meter = meter
        self._group: Group | None = None
        self._flow: Outflow | None = None
        self._allowance = self._deadline = 0.0
        self._done_when_formed = 0

    async def send(self, familiar: bool) -> None:
        delivery = self._delivery
        if familiar:  # so it will hardly be refused, and both sides may inspect their arrays at one time
            await self._healthy_group()
        for number in itertools.count():
            batch = await self._batches.take()
            if self._batches.whole:
                self._meter.total = batch.manifest.nbytes
            await self._send_batch(number, batch)
            if batch.last:
                break
            del batch  # a stream's array must be freed before it makes the next
        delivery.delivered += delivery.members

    async def abort(self, error: BaseException) -> None:
        await Task(self._audience.disband(error))
        if self._flow is not None:
            await self._flow.release()

    async def _send_batch(self, number: int, batch: Batch) -> None:
        flow = self._flow = Outflow(batch.manifest, batch.views, self._meter)
        header = Header(number, batch.manifest.encoded, batch.last, self._batches.whole, False)
        while group := await self._healthy_group():
            self._deadline = monotonic() + self._allowance
            try:
                await group.broadcast_object(header, label="header", timeout=self._time_left())
                await flow.attach(group, 0, header.resumed, self._time_left)
                await flow.complete()
            except GroupError as error:
                await flow.release()
                self._group, header = None, header._replace(resumed=True)
                progressed = self._meter.done > self._done_when_formed
                await Task(self._audience.recover(self._delivery, error, progressed))
            else:
                self._allowance = self._time_left()
                break
        self._flow = None

    async def _healthy_group(self) -> Group | None:
        if self._group is None and (self._delivery.members or not self._delivery.begun):
            self._group = await Task(self._audience.convene(self._delivery))
            self._allowance, self._done_when_formed = self._delivery.timeout, self._meter.done
        return self._group

    def _time_left(self) -> float:
        return max(0.0, self._deadline - monotonic())


def publish(
    url: str | None = None,
    *,
    job: str | None = None,
    name: str = "weights",
    token: str | None = None,
    timeout: float = settings.TIMEOUT,
    liveness: float = settings.LIVENESS,
) -> Opening[Publisher]:
    """Become the publisher of `name`: `await publish(...)`, or `async with publish(...) as publisher`.

    If a live process publishes under that name in the job, this is a `JoinError`. `timeout` is the default
    of `push` and `subscribers`. Cancelling leaves nothing open.
    """
    board = Board.checked(url, job, name, token, timeout, liveness)

    async def open_publisher() -> Publisher:
        return Publisher(await Audience.open(board))

    return Opening(open_publisher())
