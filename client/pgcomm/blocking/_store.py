from collections.abc import Iterator

from pgcomm import _store
from pgcomm.blocking._wrap import Closing, opens, waits


class Store(Closing[_store.Store]):
    """`pgcomm.Store`, with each method waiting for its result. Ctrl-C cancels it."""

    def __init__(self, inner: _store.Store) -> None:
        self._inner = inner

    set = waits(_store.Store.set)
    multi_set = waits(_store.Store.multi_set)
    get = waits(_store.Store.get)
    multi_get = waits(_store.Store.multi_get)
    wait = waits(_store.Store.wait)
    peek = waits(_store.Store.peek)
    keys = waits(_store.Store.keys)
    add = waits(_store.Store.add)
    append = waits(_store.Store.append)
    compare_set = waits(_store.Store.compare_set)
    delete = waits(_store.Store.delete)
    push = waits(_store.Store.push)
    pop = waits(_store.Store.pop)
    barrier = waits(_store.Store.barrier)
    close = waits(_store.Store.close)

    def watch(self, prefix: str = "") -> Iterator[_store.Change]:
        """Iterate over the keys under `prefix` that are present now, and then over every change, in order."""
        return _changes(self._inner.watch(prefix))


def _changes(watch: _store.Watch) -> Iterator[_store.Change]:
    while watch._changes or watch._fetch().wait():
        if watch._changes:
            yield watch._changes.popleft()


connect = opens(_store.connect, Store)
