"""A `torch.distributed.Store` over pgcomm's."""

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Self, TypeVar

import torch.distributed as dist

from pgcomm._base.settings import Target
from pgcomm._control import store as _store
from pgcomm._runtime.work import Work
from pgcomm.errors import StoreTimeout
from pgcomm.torch._errors import translated

T = TypeVar("T")
Value = bytes | str

DEFAULT_TIMEOUT = timedelta(seconds=300)

# torch's C++ side holds no reference to the Python object, and fails once that is collected.
_open_stores: set["Adapter"] = set()


class Adapter(dist.Store):
    """torch's store interface over a store that is open already. `close` ends it by calling `closer`."""

    def __init__(self, store: _store.Store, closer: Callable[[], Work[None]], timeout: timedelta) -> None:
        super().__init__()
        self.set_timeout(timeout)
        self._store = store
        self._closer = closer
        _open_stores.add(self)

    @property
    def target(self) -> Target:
        return _store.target_of(self._store)

    def set(self, key: str, value: Value) -> None:
        _result(self._store.set(key, value, timeout=self._time_limit()))

    def multi_set(self, keys: Sequence[str], values: Sequence[Value]) -> None:
        _result(self._store.multi_set(dict(zip(keys, values, strict=True)), timeout=self._time_limit()))

    def get(self, key: str) -> bytes:
        return _result(self._store.get(key, self._time_limit()))

    def multi_get(self, keys: Sequence[str]) -> list[bytes]:
        return _result(self._store.multi_get(keys, self._time_limit()))

    def wait(self, keys: Sequence[str], timeout: timedelta | None = None) -> None:
        _result(self._store.wait(keys, self._time_limit() if timeout is None else timeout.total_seconds()))

    def check(self, keys: Sequence[str]) -> bool:
        peeks = [self._store.peek(key, timeout=self._time_limit()) for key in keys]
        return None not in [_result(peek) for peek in peeks]

    def add(self, key: str, amount: int) -> int:
        return _result(self._store.add(key, amount, timeout=self._time_limit()))

    def append(self, key: str, value: Value) -> None:
        _result(self._store.append(key, value, timeout=self._time_limit()))

    def compare_set(self, key: str, expected: Value, desired: Value) -> bytes:
        """The value afterwards. As in torch, a missing key matches b"", and otherwise gives `expected`."""
        old, new = _store.as_bytes(expected), _store.as_bytes(desired)
        while True:
            current = _result(self._store.peek(key, timeout=self._time_limit()))
            if (current or b"") != old:
                return old if current is None else current
            if _result(self._store.compare_set(key, current, new, timeout=self._time_limit())):
                return new

    def delete_key(self, key: str) -> bool:
        return _result(self._store.delete(key, timeout=self._time_limit()))

    def list_keys(self) -> list[str]:
        return _result(self._store.keys(timeout=self._time_limit()))

    def num_keys(self) -> int:
        return len(self.list_keys())

    def queue_push(self, key: str, value: Value) -> None:
        _result(self._store.push(key, value, timeout=self._time_limit()))

    def queue_pop(self, key: str, block: bool = True) -> bytes:
        try:
            return _result(self._store.pop(key, self._time_limit() if block else 0))
        except StoreTimeout as error:
            if block:
                raise
            raise dist.QueueEmptyError(str(error)) from None

    def has_extended_api(self) -> bool:
        return True

    def clone(self) -> Self:
        """Itself: a thread that waits on this store holds up no other."""
        return self

    def close(self) -> None:
        """Disconnect. Otherwise it stays open until the process ends."""
        _open_stores.discard(self)
        _result(self._closer())

    # The names that C++ looks for.
    deleteKey = delete_key
    getNumKeys = num_keys

    def _time_limit(self) -> float:
        return float(self.timeout.total_seconds()) or float("inf")  # torch's zero means no limit


class Store(Adapter):
    """A job's store at the daemon, for torch. Unlike a TCPStore, it rides out a restart of the daemon.

    The arguments default as those of `pgcomm.connect` do, whose keys these are.
    """

    def __init__(
        self,
        url: str | None = None,
        *,
        job: str | None = None,
        token: str | None = None,
        timeout: timedelta = DEFAULT_TIMEOUT,
    ) -> None:
        if not isinstance(timeout, timedelta):
            raise TypeError(f"timeout must be a timedelta, as in torch, not {type(timeout).__name__}")
        limit = timeout.total_seconds() or float("inf")
        store = _result(_store.connect(url, job=job, token=token, timeout=limit))
        super().__init__(store, store.close, timeout)


def _result(work: Work[T]) -> T:
    with translated():
        return work.wait()
