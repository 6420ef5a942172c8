from collections.abc import AsyncIterable, Iterator
from typing import Any

from pgcomm._sync.script import block
from pgcomm._sync.weights import broadcast, publisher, subscriber
from pgcomm._sync.weights.broadcast import State
from pgcomm._sync.weights.flow import Progress
from pgcomm.blocking._group import Group
from pgcomm.blocking._unwrap import unwrap
from pgcomm.blocking._wrap import Closing, opens, waits


def broadcast_state(
    group: Group, state: State | None, root: int = 0, *, like: Any = None, progress: Progress | None = None
) -> dict[str, Any]:
    """Copy the root's `state` to all ranks, and return it; see `pgcomm.broadcast_state`."""
    return block(broadcast.start(unwrap(group, "broadcast_state"), state, root, like, progress))


class Publisher(Closing[publisher.Publisher]):
    """`pgcomm.Publisher`, with each method waiting for its result. Ctrl-C cancels it."""

    def __init__(self, inner: publisher.Publisher) -> None:
        self._inner = inner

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
        return block(self._inner._push(state, version, timeout, progress))


class Update:
    """`pgcomm.Update`: receive it once, or iterate over its `(name, array)` once."""

    def __init__(self, inner: subscriber.Update) -> None:
        self._inner = inner

    def __repr__(self) -> str:
        return repr(self._inner)

    @property
    def version(self) -> Any:
        """What the publisher passed to `push`."""
        return self._inner.version

    def receive(self, into: State | None = None, *, progress: Progress | None = None) -> dict[str, Any]:
        """All the arrays, by name; see `pgcomm.Update.receive`."""
        return block(self._inner._receive(into, progress))

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        self._inner._begin(None, None)
        try:
            while arrived := block(self._inner._take()):
                while arrived:
                    yield arrived.pop(0)
        finally:
            self._inner._pass_over()


class Subscription(Closing[subscriber.Subscription]):
    """An iterator of `Update`, with no deadline. Closing it, from any thread, ends it."""

    def __init__(self, inner: subscriber.Subscription) -> None:
        self._inner = inner

    @property
    def id(self) -> str:
        """The name under which the publisher sees this subscriber."""
        return self._inner.id

    close = waits(subscriber.Subscription.close)

    def __iter__(self) -> "Subscription":
        return self

    def __next__(self) -> Update:
        if (update := block(self._inner._next())) is None:
            raise StopIteration
        return Update(update)


publish = opens(publisher.publish, Publisher)
subscribe = opens(subscriber.subscribe, Subscription)
