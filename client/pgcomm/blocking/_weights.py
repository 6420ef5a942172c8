from collections.abc import AsyncIterable, Iterator, Mapping
from typing import Any

from pgcomm._base import settings
from pgcomm._runtime.work import block
from pgcomm._sync.weights import broadcast
from pgcomm._sync.weights.broadcast import State
from pgcomm._sync.weights.progress import Progress
from pgcomm._sync.weights.publishing import publisher
from pgcomm._sync.weights.publishing.push import PushReport
from pgcomm._sync.weights.subscribing import subscriber
from pgcomm.blocking._group import Group, unwrap
from pgcomm.blocking._wrap import Closing, Wrapper, iterate


def broadcast_state(
    group: Group, state: State | None, root: int = 0, *, like: Any = None, progress: Progress | None = None
) -> dict[str, Any]:
    """Copy the root's `state` to all ranks, and return it; see `pgcomm.broadcast_state`."""
    inner = unwrap(group, "broadcast_state")
    return block(broadcast.broadcast_state(inner, state, root, like=like, progress=progress))


class Publisher(Closing[publisher.Publisher]):
    """`pgcomm.Publisher`, with each method waiting for its result. Ctrl-C cancels it."""

    def subscribers(
        self, at_least: int = 0, *, version: Any = None, timeout: float | None = None
    ) -> dict[str, Any]:
        """Each subscriber's id and the version that it holds; see `pgcomm.Publisher.subscribers`."""
        return self.__wrapped__.subscribers(at_least, version=version, timeout=timeout).wait()

    def push(
        self,
        state: State,
        version: Any = None,
        *,
        dtype: Any = None,
        timeout: float | None = None,
        progress: Progress | None = None,
    ) -> PushReport:
        """Make `state` the newest version; see `pgcomm.Publisher.push`."""
        if isinstance(state, AsyncIterable):
            raise TypeError("pgcomm.blocking cannot await: pass a plain iterable")
        return block(self.__wrapped__.push(state, version, dtype=dtype, timeout=timeout, progress=progress))

    def close(self) -> None:
        """Give up the name; see `pgcomm.Publisher.close`."""
        self.__wrapped__.close().wait()


class Update(Wrapper[subscriber.Update]):
    """`pgcomm.Update`: receive it once, or iterate over its `(name, array)` once."""

    def __repr__(self) -> str:
        return repr(self.__wrapped__)

    @property
    def version(self) -> Any:
        """What the publisher passed to `push`."""
        return self.__wrapped__.version

    @property
    def arrays(self) -> Mapping[str, subscriber.ArrayInfo] | None:
        """Each array's name, shape and dtype. None for a stream that the publisher does not keep."""
        return self.__wrapped__.arrays

    def receive(
        self, into: State | None = None, *, strict: bool = True, progress: Progress | None = None
    ) -> dict[str, Any]:
        """All the arrays, by name; see `pgcomm.Update.receive`."""
        return block(self.__wrapped__.receive(into, strict=strict, progress=progress))

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        return iterate(aiter(self.__wrapped__))


class Subscription(Closing[subscriber.Subscription]):
    """An iterator of `Update`, with no deadline. Closing it, from any thread, ends it."""

    @property
    def id(self) -> str:
        """The name under which the publisher sees this subscriber."""
        return self.__wrapped__.id

    def close(self) -> None:
        """Unsubscribe; see `pgcomm.Subscription.close`."""
        self.__wrapped__.close().wait()

    def __iter__(self) -> "Subscription":
        return self

    def __next__(self) -> Update:
        return Update(next(iterate(self.__wrapped__)))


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
) -> Publisher:
    """Become the publisher of `name`; see `pgcomm.publish`."""
    inner = None if group is None else unwrap(group, "publish")
    opening = publisher.publish(
        url, job=job, name=name, group=inner, keep=keep, token=token, timeout=timeout, liveness=liveness
    )
    return Publisher(opening.wait())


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
) -> Subscription:
    """Subscribe to `name`; see `pgcomm.subscribe`."""
    inner = None if group is None else unwrap(group, "subscribe")
    opening = subscriber.subscribe(
        url,
        job=job,
        name=name,
        id=id,
        group=inner,
        like=like,
        token=token,
        timeout=timeout,
        liveness=liveness,
    )
    return Subscription(opening.wait())
