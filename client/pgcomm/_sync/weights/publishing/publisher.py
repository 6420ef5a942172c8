"""The trainer's side of weight sync between programs."""

from collections import deque
from collections.abc import AsyncIterable, Collection, Coroutine, Iterable
from typing import Any, TypeVar

import numpy as np

from pgcomm._api.group import Group
from pgcomm._base import settings
from pgcomm._base.settings import integer, seconds
from pgcomm._runtime import objects
from pgcomm._runtime.background import Opening, Task
from pgcomm._runtime.work import Work
from pgcomm._sync.procedure import settle
from pgcomm._sync.weights.blocks import Arena, Blocks
from pgcomm._sync.weights.broadcast import State
from pgcomm._sync.weights.progress import Progress, ProgressMeter, ProgressQueue
from pgcomm._sync.weights.publishing.push import Push, PushReport
from pgcomm._sync.weights.publishing.session import PublisherSession
from pgcomm._sync.weights.publishing.stream import Stream
from pgcomm._sync.weights.topic import Topic, checked_group
from pgcomm.errors import Error

T = TypeVar("T")


class Publisher:
    """Sends a model's arrays to whoever subscribes to its name. `publish` makes it."""

    def __init__(self, session: PublisherSession) -> None:
        self._session = session
        self._pushing = False
        self._arenas: deque[Arena] = deque()
        self._step: Work[Any] | None = None  # of the push, on the background thread

    def subscribers(
        self, at_least: int = 0, *, version: Any = None, timeout: float | None = None
    ) -> Work[dict[str, Any]]:
        """Each subscriber's id and the version that it holds, once there are `at_least`.

        None stands for one that holds none, or has begun to overwrite it. With `version`, it waits until
        `at_least` hold that version or a later push, or by default all. Running out of time is a
        `StoreTimeout`. Any one rank may call it. Cancelling is harmless.
        """
        wanted = None if version is None else objects.encode(version)
        return Task(
            self._session.versions_held(integer(at_least, "at_least"), wanted, self._timeout(timeout))
        )

    async def push(
        self,
        state: State | AsyncIterable[tuple[str, Any]],
        version: Any = None,
        *,
        dtype: Any = None,
        timeout: float | None = None,
        progress: Progress | None = None,
    ) -> PushReport:
        """Make `state` the newest version. Subscribers' failures are reported, never raised.

        `state` maps names to arrays, `Shard`s or DTensors, which must be left alone meanwhile. Or it is a
        stream: an iterator or asynchronous iterable of such pairs. That is consumed to its end even if nobody
        listens, and each array is free again when the next is asked for. Floating-point arrays are cast to
        `dtype`. `version` is plain data, by default the next integer that this name has not had.

        With `keep`, it returns once it has made its copy. Otherwise it waits for the present subscribers, and
        drops each that has taken `timeout` seconds, not counting the stream's own time.
        `progress(done, total)` is told the bytes so far; a stream's total is None.

        Cancelling fails the update for its receivers. With a `group`, all ranks call it, and cancelling it or
        raising in it also ends that group's generation.
        """
        push = Push(
            self._session, None if version is None else objects.encode(version), self._timeout(timeout)
        )
        if self._pushing:
            raise ValueError("the previous push has not ended: a publisher makes one at a time")
        self._pushing = True
        try:
            return await self._push(push, state, _name_of(dtype), ProgressMeter(progress))
        except GeneratorExit:
            raise
        except BaseException as error:
            await settle([Task(push.abandon(error, self._step))])
            raise
        finally:
            self._pushing, self._step = False, None

    def close(self) -> Work[None]:
        """Give up the name. Subscribers wait for the next publisher. With a `group`, all ranks call it.

        With `keep`, those that are receiving or waiting first get the newest version, within its `timeout`.
        """
        return self.__aexit__(None, None, None)

    def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> Work[None]:
        self._session.closed = True
        self._arenas = deque()
        return Task(self._session.close(error))

    async def _push(self, push: Push, state: Any, cast: str | None, meter: ProgressMeter) -> PushReport:
        if not isinstance(state, Iterable | AsyncIterable):
            raise TypeError(
                f"state must map names to arrays, or yield such pairs, not be {type(state).__name__}"
            )
        queue = ProgressQueue(meter.wanted)
        beginning = self._start(push.begin()) if self._session.cache.keep else None
        if not isinstance(state, Collection):
            stream = Stream(state, cast, self._session.ranks.size, self._arenas)
            if beginning is not None:
                blocks = await stream.copy_all(await beginning, meter.tell)
                return await self._start(push.keep(blocks, ties_known=False))
            while not (report := await self._serve(push, *await stream.take(), meter, queue)):
                pass
            return report
        blocks = await Blocks("state", cast).add_all(state)
        meter.total = blocks.nbytes
        if beginning is not None:
            await blocks.copy_all(await beginning, meter.tell)
            return await self._start(push.keep(blocks, ties_known=True))
        report = await self._serve(push, blocks, True, None, meter, queue)
        assert report is not None
        meter.tell(blocks.nbytes if report.delivered else 0)
        return report

    def _start(self, step: Coroutine[Any, Any, T]) -> Work[T]:
        self._step = task = Task(step)
        return task

    async def _serve(
        self,
        push: Push,
        blocks: Blocks,
        last: bool,
        lag: int | None,
        meter: ProgressMeter,
        queue: ProgressQueue,
    ) -> PushReport | None:
        serving = self._start(push.serve(blocks, last, lag, queue))
        while queue.wanted and (done := await Task(queue.next())) is not None:
            meter.tell(done)
        return await serving

    def _timeout(self, timeout: float | None) -> float:
        if self._session.closed:
            raise Error("this publisher is closed")
        return self._session.topic.timeout if timeout is None else seconds(timeout, "timeout")


def _name_of(dtype: Any) -> str | None:
    if dtype is None:
        return None
    name = np.dtype(dtype).name if isinstance(dtype, type) else str(dtype).removeprefix("torch.")
    if not name.startswith(("float", "bfloat")):
        raise ValueError(f"dtype must be a floating-point type, such as 'bfloat16', not {name!r}")
    return name


def publish(
    url: str | None = None,
    *,
    job: str | None = None,
    name: str = "weights",
    group: Group | None = None,
    keep: int = 0,
    token: str | None = None,
    timeout: float = settings.TIMEOUT,
    liveness: float = settings.LIVENESS,
) -> Opening[Publisher]:
    """Become the publisher of `name`: `await publish(...)`, or `async with publish(...) as publisher`.

    With `group`, all its ranks call this, and each pushes its own part. With `keep`, the publisher holds a
    copy of that many versions, and of one more, which subscribers take when they are ready.

    If a live process publishes under that name in the job, this is a `JoinError`. `timeout` is the default
    of `push` and `subscribers`. Cancelling leaves nothing open.
    """
    if integer(keep, "keep") < 0:
        raise ValueError(f"keep must be 0 or more, not {keep}")
    session = PublisherSession(
        Topic.checked(url, job, name, token, timeout, liveness), checked_group(group), int(keep)
    )

    async def open_publisher() -> Publisher:
        await session.open()
        return Publisher(session)

    return Opening(open_publisher())
