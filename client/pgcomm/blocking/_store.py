from collections.abc import Iterator

from pgcomm._control import store
from pgcomm.blocking._wrap import Closing, iterate, opens, waits


class Store(Closing[store.Store]):
    """`pgcomm.Store`, with each method waiting for its result. Ctrl-C cancels it."""

    set = waits(store.Store.set)
    multi_set = waits(store.Store.multi_set)
    get = waits(store.Store.get)
    multi_get = waits(store.Store.multi_get)
    wait = waits(store.Store.wait)
    peek = waits(store.Store.peek)
    keys = waits(store.Store.keys)
    add = waits(store.Store.add)
    append = waits(store.Store.append)
    compare_set = waits(store.Store.compare_set)
    delete = waits(store.Store.delete)
    push = waits(store.Store.push)
    pop = waits(store.Store.pop)
    barrier = waits(store.Store.barrier)
    close = waits(store.Store.close)

    def watch(self, prefix: str = "") -> Iterator[store.Change]:
        """Iterate over the keys under `prefix` that are present now, and then over every change, in order."""
        return iterate(self.__wrapped__.watch(prefix))


connect = opens(store.connect, Store)
