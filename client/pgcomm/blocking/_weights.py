from collections.abc import AsyncIterable, Iterator
from typing import Any

from pgcomm._runtime.work import block
from pgcomm._sync.weights import broadcast, publisher, subscriber
from pgcomm._sync.weights.broadcast import State
from pgcomm._sync.weights.flow import Progress
from pgcomm.blocking._group import Group, unwrap
from pgcomm.blocking._wrap import Closing, Wrapper, iterate, opens, waits


def broadcast_state(
    group: Group, state: State | None, root: int = 0, *, like: Any = None, progress: Progress | None = None
) -> dict[str, Any]:
    """Copy the root's `state` to all ranks, and return it; see `pgcomm.broadcast_state`."""
    inner = unwrap(group, "broadcast_state")
    return block(broadcast.broadcast_state(inner, state, root, like=like, progress=progress))


class Publisher(Closing[publisher.Publisher]):
    """`pgcomm.Publisher`, with each method waiting for its result. Ctrl-C cancels it."""

    subscribers = waits(publisher.Publisher.subscribers)
    close = waits(publisher.Publisher.close)

    def push(
        self,
        state: State,
        version: Any = None,
        *,
        timeout: float | None = None,
        progress: Progress | None = None,
    ) -> publisher.PushReport:
        """Send `state` to the present subscribers; see `pgcomm.Publisher.push`."""
        if isinstance(state, AsyncIterable):
            raise TypeError("pgcomm.blocking cannot await: pass a plain iterable")
        return block(self.__wrapped__.push(state, version, timeout=timeout, progress=progress))


class Update(Wrapper[subscriber.Update]):
    """`pgcomm.Update`: receive it once, or iterate over its `(name, array)` once."""

    def __repr__(self) -> str:
        return repr(self.__wrapped__)

    @property
    def version(self) -> Any:
        """What the publisher passed to `push`."""
        return self.__wrapped__.version

    def receive(self, into: State | None = None, *, progress: Progress | None = None) -> dict[str, Any]:
        """All the arrays, by name; see `pgcomm.Update.receive`."""
        return block(self.__wrapped__.receive(into, progress=progress))

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        return iterate(aiter(self.__wrapped__))


class Subscription(Closing[subscriber.Subscription]):
    """An iterator of `Update`, with no deadline. Closing it, from any thread, ends it."""

    @property
    def id(self) -> str:
        """The name under which the publisher sees this subscriber."""
        return self.__wrapped__.id

    close = waits(subscriber.Subscription.close)

    def __iter__(self) -> "Subscription":
        return self

    def __next__(self) -> Update:
        return Update(next(iterate(self.__wrapped__)))


publish = opens(publisher.publish, Publisher)
subscribe = opens(subscriber.subscribe, Subscription)
