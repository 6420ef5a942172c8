"""A link through shared memory: a few slots in each direction, and a Unix socket as the doorbell.

A large array is lent instead: its message holds its address, and the receiver reads it from there.
"""

import asyncio
import contextlib
import ctypes
import functools
import mmap
import os
import platform
import socket
from collections.abc import Callable
from typing import Any

import numpy as np

from pgcomm._base import memfd
from pgcomm._base.arrays import HostArray, address_of
from pgcomm._base.log import log
from pgcomm._runtime.steps import Disagreement, LinkFailure
from pgcomm._transport.link import BYTE, CHUNK, STRIDE, Link
from pgcomm._transport.loans import Borrower, Piece, Seal

SLOTS = 4
_LOOKS = range(150)  # in `linger`
_WORTH_A_LOAN = 2 * CHUNK  # less goes through the slots, where the sender need not wait for the receiver

# Each side writes one half of the header, in 64-bit words, with a cache line for each purpose.
_LINE = 16
_RELEASED = 0  # how many of the other side's messages it is done with
_BORROWED = 1  # how many bytes it has read from the other side's memory
_FILLED = 2  # how many of those were poured
_NAPS = _LINE  # how often it has gone to sleep
_FORBIDDEN = _LINE + 1  # whether such a read has failed, so that it is not worth lending again
_SEAL_AT, _SEAL = _LINE + 2, _LINE + 3
# The message's number (from 1), stamp and size, and its address if it is lent and not in its slot.
_HEADS = tuple((2 + slot) * _LINE for slot in range(SLOTS))
_HALF = _HEADS[-1] + _LINE
# On AMD's Zen 3, a copy is 13 times slower if its target lies 1 to 31 bytes after its source, modulo a page.
# Large arrays begin 0, 16 or 64 bytes into a page, so the slots begin nowhere near there.
_SLOW_DISTANCES = range(1, 32)
_HEADER = 4096 + 21 * 64
_SIZE = _HEADER + 2 * SLOTS * CHUNK


def _find_fence() -> Callable[[], object] | None:
    with contextlib.suppress(OSError, AttributeError):
        return functools.partial(
            ctypes.PyDLL("libatomic.so.1").atomic_thread_fence, 5
        )  # memory_order_seq_cst
    return None


# x86 keeps stores in order, and loads too. Its one reordering can cost a wake-up, which the engine's
# next tick makes up for. Other processors need a real fence between a slot's data and its head.
_ORDERED = platform.machine() in ("x86_64", "AMD64")
_fence = None if _ORDERED else _find_fence()
AVAILABLE = memfd.AVAILABLE and (_ORDERED or _fence is not None)


def new_segment() -> int:
    """Memory with no name, so that it cannot outlive its two processes."""
    descriptor = memfd.create("pgcomm")
    os.ftruncate(descriptor, _SIZE)
    return descriptor


class _Slots(dict[np.dtype[Any], list[HostArray]]):
    """One direction's slots, viewed as each dtype that has been used."""

    def __init__(self, memory: mmap.mmap, side: int) -> None:
        self._memory = memory
        self._offsets = [_HEADER + (side * SLOTS + slot) * CHUNK for slot in range(SLOTS)]

    def __missing__(self, dtype: np.dtype[Any]) -> list[HostArray]:
        self[dtype] = [
            np.frombuffer(self._memory, dtype, CHUNK // dtype.itemsize, at) for at in self._offsets
        ]
        return self[dtype]


class ShmLink(Link):
    def __init__(self, peer: int, doorbell: socket.socket, segment: int, side: int, seal: Seal) -> None:
        memory = mmap.mmap(segment, _SIZE)
        words = memoryview(memory)[:_HEADER].cast("Q")
        self.peer = peer
        self._doorbell = doorbell
        self._ours = words[side * _HALF :]
        self._theirs = words[(1 - side) * _HALF :]
        self._outgoing = _Slots(memory, side)
        self._incoming = _Slots(memory, 1 - side)
        self._sent = self._received = 0
        self._room = SLOTS  # how many messages we may have sent before we must look again
        self._rung_for = 0
        self._hung_up = False
        self._borrower = Borrower(doorbell)
        self._ours[_SEAL_AT], self._ours[_SEAL] = seal.address, seal.word
        self._on_loan = self._declined = 0  # bytes of what is being poured: lent and unread, or to be copied
        self._loan = 0  # the number of that message
        self._poured = 0  # the peer's _FILLED, as far as `pour` has reported it
        self._filled = 0  # of the loan that is the next message

    def put(self, stamp: int, data: HostArray, address: int = 0) -> bool:
        sent = self._sent
        if sent >= self._room:
            self._room = self._released(sent - SLOTS + 1) + SLOTS
            if sent >= self._room:
                return False
        slot = sent % SLOTS
        if not address and (count := data.size):
            self._outgoing[data.dtype][slot][:count] = data
        ours, head = self._ours, _HEADS[slot]
        ours[head + 1] = stamp
        ours[head + 2] = data.nbytes
        ours[head + 3] = address
        if _fence:
            _fence()
        ours[head] = self._sent = sent + 1
        if self._theirs[_NAPS] != self._rung_for:
            self._ring()
        return True

    def peek(self) -> int | None:
        hung_up = self._hung_up  # first: what was sent before the hang-up must be seen
        head = _HEADS[self._received % SLOTS]
        if self._theirs[head] <= self._received:
            if hung_up:
                raise self._closed()
            return None
        if _fence:
            _fence()
        return self._theirs[head + 1]

    def take(self, stamp: int, dtype: np.dtype[Any]) -> HostArray | None:
        if (found := self.peek()) != stamp:
            if found is None:
                return None
            raise Disagreement
        slot = self._received % SLOTS
        return self._incoming[dtype][slot][: self._theirs[_HEADS[slot] + 2] // dtype.itemsize]

    def release(self) -> None:
        if _fence:
            _fence()
        self._ours[_RELEASED] = self._received = self._received + 1
        if self._theirs[_NAPS] != self._rung_for:
            self._ring()

    def pour(self, stamp: int, data: HostArray) -> int | None:
        if self._on_loan:
            returned = self._released(self._loan) >= self._loan  # first, so that the count is then final
            count = self._theirs[_FILLED] - self._poured
            if count == self._on_loan and not returned:
                return None
            self._poured += count
            self._on_loan -= count
            if returned:
                self._declined, self._on_loan = self._on_loan, 0
            if count or not returned:
                return count or None
        elif data.size >= _WORTH_A_LOAN and not self._declined and _ORDERED and not self._theirs[_FORBIDDEN]:
            if self.put(stamp, data, address_of(data)):
                self._loan, self._on_loan = self._sent, data.size
            return None
        piece = data if data.size <= CHUNK else data[:CHUNK]
        if not self.put(stamp, piece):
            return None
        if self._declined:
            self._declined -= piece.size
        return piece.size

    def fill(self, stamp: int, out: HostArray) -> int | None:
        if (found := self.peek()) != stamp:
            if found is None:
                return None
            raise Disagreement
        slot = self._received % SLOTS
        size, address = self._theirs[_HEADS[slot] + 2], self._theirs[_HEADS[slot] + 3]
        if not address:
            if size:
                out[:size] = self._incoming[BYTE][slot][:size]
            self.release()
            return size
        count = min(size - self._filled, out.size, STRIDE)
        if not self.borrow([(address + self._filled, address_of(out), count)]):
            count = 0
        self._filled += count
        self._ours[_FILLED] += count
        if not count or self._filled == size:  # what is left unread will come through the slots
            self._filled = 0
            self.release()
        return count or None

    def borrow(self, pieces: list[Piece]) -> bool:
        ours, theirs, total, slow = self._ours, self._theirs, 0, 0
        for source, target, size in pieces:
            total += size
            if (target - source) % 4096 in _SLOW_DISTANCES:
                slow += size
        if ours[_FORBIDDEN] or not _ORDERED or 2 * slow > total:
            return False
        if not self._borrower.read(pieces, theirs[_SEAL_AT], theirs[_SEAL]):
            log.debug("cannot read the memory of rank %d, so its arrays are copied twice", self.peer)
            ours[_FORBIDDEN] = 1
            return False
        ours[_BORROWED] += total
        return True

    def lent(self) -> int:
        return self._theirs[_BORROWED]

    def linger(self) -> bool:
        theirs, received = self._theirs, self._received
        head = _HEADS[received % SLOTS]
        for _ in _LOOKS:  # noqa: SIM110
            if theirs[head] > received:
                return True
        return False

    def watch(self, loop: asyncio.AbstractEventLoop, wake: Callable[[], object]) -> None:
        if not self._hung_up:
            self._ours[_NAPS] += 1
            loop.add_reader(self._doorbell.fileno(), self._answer, wake)

    def unwatch(self, loop: asyncio.AbstractEventLoop) -> None:
        loop.remove_reader(self._doorbell.fileno())

    def close(self) -> None:
        self._doorbell.close()
        del self._ours, self._theirs, self._outgoing, self._incoming  # the last view unmaps the memory

    def _released(self, needed: int) -> int:
        """How many of our messages the peer is done with. It fails if that can never reach `needed`."""
        hung_up = self._hung_up  # first: what was released before the hang-up must be seen
        released = self._theirs[_RELEASED]
        if released < needed and hung_up:
            raise self._closed()
        if _fence:
            _fence()
        return released

    def _ring(self) -> None:
        """Once for each nap. A peer that is awake costs no system call."""
        self._rung_for = self._theirs[_NAPS]
        with contextlib.suppress(OSError):
            self._doorbell.send(b"!", socket.MSG_NOSIGNAL)

    def _answer(self, wake: Callable[[], object]) -> None:
        try:
            self._hung_up = not self._doorbell.recv(4096)
        except BlockingIOError:
            pass
        except OSError:
            self._hung_up = True
        wake()

    def _closed(self) -> LinkFailure:
        return LinkFailure(self.peer, "the shared-memory link was closed")
