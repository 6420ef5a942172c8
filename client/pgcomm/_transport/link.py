"""What all links have in common."""

import asyncio
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

from pgcomm._base.arrays import HostArray
from pgcomm._transport.loans import Piece

CHUNK = 256 * 1024  # the largest message; a few of them fit in a core's own cache
STRIDE = 16 * CHUNK  # the most that one call copies, so that it takes under a millisecond
BYTE = np.dtype(np.uint8)


class Link(ABC):
    """Carries messages, each a flat contiguous array with a 64-bit stamp. No method blocks.

    A call that returns False or None is repeated later with the same arguments. A message whose stamp
    is not the expected one raises Disagreement, and a peer that can no longer be waited for LinkFailure.
    """

    peer: int  # as a rank of the joined group

    @abstractmethod
    def put(self, stamp: int, data: HostArray) -> bool:
        """Send a message. True once `data` is no longer needed."""

    @abstractmethod
    def peek(self) -> int | None:
        """The stamp of the next message."""

    @abstractmethod
    def take(self, stamp: int, dtype: np.dtype[Any]) -> HostArray | None:
        """The next message where it lies. It stays the next one, and valid, until `release`."""

    @abstractmethod
    def release(self) -> None: ...

    def linger(self) -> bool:
        """Wait a few microseconds for a message, if that takes no system call. True if one is there."""
        return False

    # For bytes that need no arithmetic on arrival. A link may move more than CHUNK of those at a time.

    def pour(self, stamp: int, data: HostArray) -> int | None:
        """Send the first bytes of `data`, and return how many. It may wait for the peer's `fill`."""
        piece = data if data.size <= CHUNK else data[:CHUNK]
        return piece.size if self.put(stamp, piece) else None

    def fill(self, stamp: int, out: HostArray) -> int | None:
        """Receive what was poured into the first bytes of `out`, and return how many."""
        data = self.take(stamp, BYTE)
        if data is None:
            return None
        out[: data.size] = data
        self.release()
        return data.size

    def borrow(self, pieces: list[Piece]) -> bool:
        """Read up to STRIDE bytes straight from the peer's memory. After False they must come another way."""
        return False

    def lent(self) -> int:
        """How many bytes the peer has borrowed so far."""
        return 0

    # On the background thread

    @abstractmethod
    def watch(self, loop: asyncio.AbstractEventLoop, wake: Callable[[], object]) -> None:
        """Call `wake` when a call that failed might succeed. Try that call once more after this one."""

    @abstractmethod
    def unwatch(self, loop: asyncio.AbstractEventLoop) -> None: ...

    def close(self) -> None:  # noqa: B027
        """What was put still reaches the peer."""

    @property
    def awaits_network(self) -> bool:
        """Whether its last call failed in a way that a silent network would explain."""
        return False


class OwnLink(Link):
    """From a rank to itself, so that a ring of one needs no special case."""

    def __init__(self, peer: int) -> None:
        self.peer = peer
        self._messages: deque[tuple[int, HostArray]] = deque()

    def put(self, stamp: int, data: HostArray) -> bool:
        self._messages.append((stamp, data.copy()))
        return True

    def peek(self) -> int | None:
        return self._messages[0][0] if self._messages else None

    def take(self, stamp: int, dtype: np.dtype[Any]) -> HostArray | None:
        return self._messages[0][1].view(dtype) if self._messages else None

    def release(self) -> None:
        self._messages.popleft()

    def watch(self, loop: asyncio.AbstractEventLoop, wake: Callable[[], object]) -> None:
        pass  # only this rank's own operations fill it, and the engine steps those

    def unwatch(self, loop: asyncio.AbstractEventLoop) -> None:
        pass
