"""A link through shared memory: a few slots in each direction, and a Unix socket as the doorbell."""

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

from pgcomm._arrays import HostArray
from pgcomm._links.link import CHUNK, Link
from pgcomm._steps import Disagreement, LinkFailure

SLOTS = 4

# Each side writes one half of the header, in 64-bit words, with a cache line for each purpose.
_LINE = 16
_RELEASED = 0  # how many of the other side's messages it is done with
_NAPS = _LINE  # how often it has gone to sleep
_HEADS = tuple((2 + slot) * _LINE for slot in range(SLOTS))  # the message's number (from 1), stamp and size
_HALF = _HEADS[-1] + _LINE
# On AMD's Zen 3, memcpy is 13 times slower if its target lies 1 to 31 bytes after its source, modulo a page.
# Large arrays begin 0, 16 or 64 bytes into a page, so the slots begin nowhere near there.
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
AVAILABLE = hasattr(os, "memfd_create") and (_ORDERED or _fence is not None)


def new_segment() -> int:
    """Memory with no name, so that it cannot outlive its two processes."""
    descriptor = os.memfd_create("pgcomm")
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
    def __init__(self, peer: int, doorbell: socket.socket, segment: int, side: int) -> None:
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

    def put(self, stamp: int, data: HostArray) -> bool:
        sent = self._sent
        if sent >= self._room:
            hung_up = self._hung_up
            self._room = self._theirs[_RELEASED] + SLOTS
            if sent >= self._room:
                if hung_up:
                    raise self._closed()
                return False
            if _fence:
                _fence()
        slot = sent % SLOTS
        self._outgoing[data.dtype][slot][: data.size] = data
        ours, head = self._ours, _HEADS[slot]
        ours[head + 1] = stamp
        ours[head + 2] = data.nbytes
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
        found = self.peek()
        if found is None:
            return None
        if found != stamp:
            raise Disagreement
        slot = self._received % SLOTS
        return self._incoming[dtype][slot][: self._theirs[_HEADS[slot] + 2] // dtype.itemsize]

    def release(self) -> None:
        if _fence:
            _fence()
        self._ours[_RELEASED] = self._received = self._received + 1
        if self._theirs[_NAPS] != self._rung_for:
            self._ring()

    def watch(self, loop: asyncio.AbstractEventLoop, wake: Callable[[], object]) -> None:
        if not self._hung_up:
            self._ours[_NAPS] += 1
            loop.add_reader(self._doorbell.fileno(), self._answer, wake)

    def unwatch(self, loop: asyncio.AbstractEventLoop) -> None:
        loop.remove_reader(self._doorbell.fileno())

    def close(self) -> None:
        self._doorbell.close()
        del self._ours, self._theirs, self._outgoing, self._incoming  # the last view unmaps the memory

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
