"""The latest operations of a generation, which the core records as they end."""

import functools
import itertools
import mmap
import weakref
from collections.abc import Callable
from types import CodeType
from typing import Any

import numpy as np

from pgcomm._base.signature import Signature, describe_site
from pgcomm._native import core
from pgcomm._runtime.operation import Lane
from pgproto import messages as m
from pgproto import timeline

Entries = np.ndarray[Any, np.dtype[np.void]]

CAPACITY = 4096
ENTRY = np.dtype(
    {"names": timeline.Entry._fields, "formats": list(timeline.CODES), "itemsize": timeline.ENTRY.size}
)


def size_for(capacity: int) -> int:
    """The count takes the room of one entry."""
    return (1 + capacity) * ENTRY.itemsize


def count_in(memory: mmap.mmap | bytes) -> int:
    return int(np.frombuffer(memory, np.uint64, 1)[0])


def entries_in(memory: mmap.mmap | bytes, most: int) -> Entries:
    """A copy of the latest, in the order in which they ended. The core may be writing meanwhile."""
    slots = np.frombuffer(memory, f"V{ENTRY.itemsize}")[1:]
    end = count_in(memory)
    start = max(0, end - min(most, len(slots)))
    copied: Entries = slots.take(np.arange(start, end), mode="wrap").view(ENTRY)
    return copied[max(0, count_in(memory) + 1 - len(slots) - start) :]


class Ring:
    """Any thread may read it."""

    def __init__(
        self,
        native: core.Engine,
        memory: mmap.mmap | None = None,
        on_call: Callable[[m.Call], object] = lambda call: None,
    ) -> None:
        """`on_call` hears of each call that gets a number, on the caller's thread."""
        self._memory = memory or mmap.mmap(-1, size_for(CAPACITY), mmap.MAP_PRIVATE)
        self.calls: weakref.WeakValueDictionary[int, m.Call] = weakref.WeakValueDictionary()
        calls, numbers = self.calls, itertools.count()

        @functools.lru_cache(2 * CAPACITY)
        def describe(lane: str, signature: Signature, code: CodeType, offset: int) -> m.Call:
            call = m.Call(next(numbers) % 2**32, lane, signature.fields, describe_site(code, offset))
            calls[call.number] = call
            on_call(call)
            return call

        def number(lane: Lane, signature: Signature, code: CodeType, offset: int) -> int:
            return describe(lane.name, signature, code, offset).number

        native.record_in(self._memory, number)

    @property
    def count(self) -> int:
        """Of all the operations that have ended."""
        return count_in(self._memory)

    def latest(self, most: int = CAPACITY) -> Entries:
        return entries_in(self._memory, min(most, CAPACITY))
