"""The key-value store of a job or of a generation."""

import asyncio
import itertools
import weakref
from collections import deque
from collections.abc import Callable, Coroutine, Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

from pgcomm._base import settings
from pgcomm._base.settings import integer, seconds, text
from pgcomm._control.session import GRACE, Request, Session, wait_for
from pgcomm._runtime import fork
from pgcomm._runtime.background import Opening, Task
from pgcomm._runtime.work import Work, finished, until_done
from pgcomm.errors import Error, LimitError, StoreTimeout, restate
from pgproto import messages as m

T = TypeVar("T")
Value = bytes | bytearray | memoryview | str

_watch_ids = itertools.count()


class Change(NamedTuple):
    """A key's new value, or None if it was deleted or has expired."""

    key: str
    value: bytes | None


class Store:
    """Keys, queues and barriers at the daemon. `connect` gives a job's, and `Group.store` a generation's.

    Each method starts its request at the call, in call order, and returns a `Work`. Requests are
    linearizable and take effect once, also across a reconnect. Many tasks and threads may share a store.
    `timeout=None` means the store's own. A wait that runs out raises `StoreTimeout`, and a daemon that
    stays unreachable `ServerError`.
    """

    def __init__(
        self,
        session: Session,
        timeout: float,
        scope: m.Scope | None = None,
        failure: Callable[[], Error | None] = lambda: None,
    ) -> None:
        self._session = session
        self._timeout = timeout
        self._scope = scope
        self._failure = failure
        self._closed = False
        self._tasks: dict[asyncio.Task[Any], bool] = {}  # -> whether closing waits for it

    def set(
        self,
        key: str,
        value: Value,
        ttl: float | None = None,
        ephemeral: bool = False,
        *,
        timeout: float | None = None,
    ) -> Work[None]:
        """Set a key. It goes after `ttl` seconds or, if `ephemeral`, when this client closes or is lost.

        If cancelled, it may or may not have happened.
        """
        return self.multi_set({text(key, "key"): value}, ttl, ephemeral, timeout=timeout)

    def multi_set(
        self,
        items: Mapping[str, Value],
        ttl: float | None = None,
        ephemeral: bool = False,
        *,
        timeout: float | None = None,
    ) -> Work[None]:
        """Set several keys at one moment. If cancelled, it has set all of them or none."""
        if not isinstance(items, Mapping):
            raise TypeError(f"items must be a mapping of keys to values, not {type(items).__name__}")
        checked = {text(key, "key"): as_bytes(value) for key, value in items.items()}
        return self._ask(m.Set(checked, _ttl(ttl), bool(ephemeral), self._scope), timeout)

    def get(self, key: str, timeout: float | None = None) -> Work[bytes]:
        """The key's value, once it has one. Cancelling is harmless."""
        return self._ask(m.Get([text(key, "key")], scope=self._scope), timeout, lambda values: values[0])

    def multi_get(self, keys: Iterable[str], timeout: float | None = None) -> Work[list[bytes]]:
        """The keys' values at one moment, once they all have one. Cancelling is harmless."""
        return self._ask(m.Get(_keys(keys), scope=self._scope), timeout)

    def wait(self, keys: Iterable[str], timeout: float | None = None) -> Work[None]:
        """Wait until all the keys have a value. Cancelling is harmless."""
        return self._ask(m.Get(_keys(keys), values=False, scope=self._scope), timeout)

    def peek(self, key: str, *, timeout: float | None = None) -> Work[bytes | None]:
        """The key's value, or None. It does not wait for the key. Cancelling is harmless."""
        return self._ask(m.Peek(text(key, "key"), self._scope), timeout)

    def keys(self, prefix: str = "", *, timeout: float | None = None) -> Work[list[str]]:
        """The keys that start with `prefix`, sorted. Cancelling is harmless."""
        return self._ask(m.Keys(text(prefix, "prefix"), self._scope), timeout)

    def add(self, key: str, amount: int = 1, *, timeout: float | None = None) -> Work[int]:
        """Add to a 64-bit counter, kept as decimal text and 0 if absent, and return the sum.

        Like `append`, it keeps the key's `ttl` and owner. If cancelled, it may or may not have happened.
        """
        return self._ask(m.Add(text(key, "key"), integer(amount, "amount"), self._scope), timeout)

    def append(self, key: str, value: Value, *, timeout: float | None = None) -> Work[None]:
        """Add bytes to the end of a value, empty if absent. If cancelled, it may or may not have happened."""
        return self._ask(m.Append(text(key, "key"), as_bytes(value), self._scope), timeout)

    def compare_set(
        self,
        key: str,
        expected: Value | None,
        value: Value,
        ttl: float | None = None,
        ephemeral: bool = False,
        *,
        timeout: float | None = None,
    ) -> Work[bool]:
        """Do a `set` if the key holds `expected` (None: is absent), and return whether it did.

        If cancelled, it may or may not have happened.
        """
        old = None if expected is None else as_bytes(expected)
        request = m.CompareSet(
            text(key, "key"), old, as_bytes(value), _ttl(ttl), bool(ephemeral), self._scope
        )
        return self._ask(request, timeout)

    def delete(self, key: str, *, timeout: float | None = None) -> Work[bool]:
        """Delete a key, and return whether it was there. If cancelled, it may or may not have happened."""
        return self._ask(m.Delete(text(key, "key"), self._scope), timeout)

    def push(self, queue: str, item: Value, *, timeout: float | None = None) -> Work[None]:
        """Add an item to the end of a queue. Queues are named apart from keys.

        If cancelled, it may or may not have happened.
        """
        return self._ask(m.Push(text(queue, "queue"), as_bytes(item), scope=self._scope), timeout)

    def pop(self, queue: str, timeout: float | None = None) -> Work[bytes]:
        """Take the oldest item of a queue, once there is one. Cancelling loses and reorders nothing."""
        request, limit = m.Pop(text(queue, "queue"), self._scope), self._time_limit(timeout)
        taken: list[m.Item] = []

        def put_back(item: m.Item) -> Request:
            return self._session.send(m.Push(queue, item.value, item.ticket, self._scope))

        async def take() -> bytes:
            taken.append(await self._session.call(request, m.Item, limit, undo=put_back))
            return taken[0].value

        async def give_back() -> None:
            await wait_for(put_back(taken[0]).reply, GRACE)

        return self._start(take, undo=lambda _: Task(give_back()))

    def barrier(self, name: str, size: int, timeout: float | None = None) -> Work[None]:
        """Wait until `size` callers are at the barrier. The name can be used again at once.

        Cancelling or timing out takes the arrival back, unless the barrier was released already.
        """
        if integer(size, "size") < 1:
            raise ValueError(f"size must be at least 1, not {size}")
        return self._ask(m.Barrier(text(name, "name"), int(size), self._scope), timeout)

    def watch(self, prefix: str = "") -> "Watch":
        """Iterate over the keys under `prefix` that are present now, and then over every change, in order.

        Cancelling a step of the iteration loses no change.
        """
        return Watch(self, text(prefix, "prefix"))

    def close(self) -> Work[None]:
        """Finish the pending requests, end the watches, and close. Cancelling cancels those requests."""
        return self.__aexit__(None, None, None)

    def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> Work[None]:
        if self._session.background.inherited:
            return finished(None)
        self._closed = True
        return Task(self._shut(patiently=error is None))

    async def _shut(self, patiently: bool = False) -> None:
        try:
            if patiently and (awaited := [task for task, counts in self._tasks.items() if counts]):
                await asyncio.wait(awaited)
        finally:
            for task in self._tasks:
                if not task.cancelling():
                    task.cancel()
            if self._tasks:
                await asyncio.wait(self._tasks)
            if self._scope is None:
                self._session.background.at_exit.pop(self._shut, None)
                await self._session.close()

    def _time_limit(self, timeout: float | None) -> float:
        return self._timeout if timeout is None else seconds(timeout, "timeout")

    def _ask(
        self, request: m.Message, timeout: float | None, pick: Callable[[Any], Any] = lambda value: value
    ) -> Work[Any]:
        limit = self._time_limit(timeout)

        async def ask() -> Any:
            return pick((await self._session.call(request, m.Ok, limit)).value)

        return self._start(ask)

    def _start(
        self,
        action: Callable[[], Coroutine[Any, Any, T]],
        undo: Callable[[T], Work[Any]] | None = None,
        delays_close: bool = True,
    ) -> Work[T]:
        if self._session.background.inherited:
            raise Error(fork.MESSAGE)
        closed = self._closed

        async def run() -> T:
            if failure := self._failure() or self._session.failure:
                raise restate(failure)
            if closed:
                raise Error("this store is closed")
            task = asyncio.current_task()
            assert task is not None
            self._tasks[task] = delays_close
            try:
                return await action()
            finally:
                del self._tasks[task]

        return Task(run(), undo)


class Watch:
    """An asynchronous iterator of `Change`. It ends when it, or its store, is closed."""

    def __init__(self, store: Store, prefix: str) -> None:
        self._store = store
        self._id = next(_watch_ids)
        self._changes: deque[Change] = deque()
        self._seen = 0
        self._polling = asyncio.Lock()
        self._opening = store._ask(m.Watch(self._id, prefix, store._scope), None)
        background, unwatch = store._session.background, m.Unwatch(self._id, store._scope)
        # One turn later, as the task that sends the watch is, or this would overtake it.
        self._unwatch = weakref.finalize(
            self, background.call, background.loop.call_soon, store._session.send, unwatch
        )
        self._unwatch.atexit = False

    def __aiter__(self) -> "Watch":
        return self

    async def __anext__(self) -> Change:
        while not self._changes:
            if not await self._fetch():
                raise StopAsyncIteration
        return self._changes.popleft()

    async def aclose(self) -> None:
        """Stop watching. Dropping the iterator does that too."""
        self._unwatch()

    def _fetch(self) -> Work[bool]:
        """Wait a while for more changes. False if there will be none."""
        if self._store._closed or not self._unwatch.alive:
            return finished(False)
        return self._store._start(self._poll, delays_close=False)

    async def _poll(self) -> bool:
        store = self._store
        try:
            async with self._polling:
                await until_done(self._opening)
                self._opening.wait()
                if not self._changes:
                    poll = m.Poll(self._id, self._seen, store._scope)
                    batch = await store._session.call(poll, m.Changes, max(store._timeout, 1.0))
                    self._seen += len(batch.changes)
                    self._changes.extend(Change(change.key, change.value) for change in batch.changes)
        except StoreTimeout:
            pass  # the daemon is there, and a watch has no deadline
        except LimitError:
            if self._unwatch.alive:  # otherwise the poll came after the watch was closed
                raise
        except asyncio.CancelledError:
            if not store._closed:
                raise
        return True


def connect(
    url: str | None = None,
    *,
    job: str | None = None,
    token: str | None = None,
    timeout: float = settings.TIMEOUT,
    liveness: float = settings.LIVENESS,
) -> Opening[Store]:
    """Connect to a job's store: `await connect(...)`, or `async with connect(...) as store`.

    `url`, `job` and `token` are as for `join`. It keeps trying for `timeout` seconds, which is also
    each request's default. Ephemeral keys go once the daemon has heard nothing from this client for
    `liveness` seconds. Cancelling leaves nothing open.
    """
    target = settings.target(url, job, token, liveness)
    limit = seconds(timeout, "timeout")

    async def open_store() -> Store:
        session = Session(target)
        try:
            await session.open(limit)
        except BaseException:
            await session.close()
            raise
        store = Store(session, limit)
        session.background.at_exit[store._shut] = None
        return store

    return Opening(open_store())


def target_of(store: Store) -> settings.Target:
    return store._session.target


def as_bytes(value: Value) -> bytes:
    if isinstance(value, str):
        return text(value, "value").encode()
    if not isinstance(value, bytes | bytearray | memoryview):
        raise TypeError(f"a value must be bytes or str, not {type(value).__name__}")
    return bytes(value)


def _keys(keys: Iterable[str]) -> list[str]:
    if isinstance(keys, str | bytes):
        raise TypeError(f"keys must be a list of keys: write [{keys!r}]")
    return [text(key, "key") for key in keys]


def _ttl(ttl: float | None) -> float | None:
    if ttl is not None and seconds(ttl, "ttl") == 0:
        raise ValueError("ttl must be over 0 seconds, or None")
    return None if ttl is None else float(ttl)
