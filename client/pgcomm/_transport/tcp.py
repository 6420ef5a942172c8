"""A link over a TCP connection."""

import asyncio
import contextlib
import socket
import struct
from collections.abc import Callable
from typing import Any

import numpy as np

from pgcomm._base.arrays import HostArray
from pgcomm._runtime import sockets
from pgcomm._runtime.steps import Disagreement, LinkFailure
from pgcomm._transport.link import BYTE, CHUNK, Link

_HEAD = struct.Struct("<QQ")  # stamp, size
_POURED = 8 * CHUNK
_READ_AHEAD = 16 * 1024  # a small message comes in one call with its head; a large one is not copied twice


class TcpLink(Link):
    def __init__(self, peer: int, sock: socket.socket) -> None:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.peer = peer
        self._socket = sock
        self._where = "{}:{}".format(*sock.getpeername())
        self._buffer = np.empty(_HEAD.size + CHUNK + _READ_AHEAD, BYTE)
        self._bytes = self._buffer.data
        self._start = self._end = 0  # what is in the buffer and not consumed
        self._head: tuple[int, int] | None = None
        self._filled = 0  # of the array that `fill` is filling
        self._written = 0  # of the message that `put` is sending
        self._needs_input = self._needs_room = False

    @property
    def awaits_network(self) -> bool:
        return self._needs_input or self._needs_room

    def put(self, stamp: int, data: HostArray) -> bool:
        head, written = _HEAD.pack(stamp, data.nbytes), self._written
        parts: list[Any] = (
            [head[written:], data] if written < _HEAD.size else [data.view(BYTE)[written - _HEAD.size :]]
        )
        try:
            written += self._socket.sendmsg(parts, (), socket.MSG_NOSIGNAL)
        except BlockingIOError:
            pass
        except OSError as error:
            raise self._failure(sockets.describe(error)) from None
        self._needs_room = written < _HEAD.size + data.nbytes
        self._written = written if self._needs_room else 0
        return not self._needs_room

    def peek(self) -> int | None:
        if self._head is None:
            if not self._buffered(_HEAD.size, _READ_AHEAD):
                return None
            self._head = _HEAD.unpack_from(self._bytes, self._start)
            self._start += _HEAD.size
        return self._head[0]

    def take(self, stamp: int, dtype: np.dtype[Any]) -> HostArray | None:
        size = self._size_of_next(stamp, CHUNK)
        if size is None or not self._buffered(size, 0):
            return None
        return self._buffer[self._start : self._start + size].view(dtype)

    def release(self) -> None:
        assert self._head is not None
        self._start += self._head[1]
        self._head = None

    def pour(self, stamp: int, data: HostArray) -> int | None:
        piece = data if data.size <= _POURED else data[:_POURED]
        return piece.size if self.put(stamp, piece) else None

    def fill(self, stamp: int, out: HostArray) -> int | None:
        size = self._size_of_next(stamp, out.size)
        if size is None:
            return None
        if ahead := min(self._end - self._start, size - self._filled):
            out[:ahead] = self._buffer[self._start : self._start + ahead]
            self._start += ahead
            self._filled = ahead
        if self._filled < size:
            self._filled += self._read(out[self._filled : size])
        self._needs_input = self._filled < size
        if self._needs_input:
            return None
        self._head, self._filled = None, 0
        return size

    def watch(self, loop: asyncio.AbstractEventLoop, wake: Callable[[], object]) -> None:
        if self._needs_input:
            loop.add_reader(self._socket.fileno(), wake)
        if self._needs_room:
            loop.add_writer(self._socket.fileno(), wake)

    def unwatch(self, loop: asyncio.AbstractEventLoop) -> None:
        loop.remove_reader(self._socket.fileno())
        loop.remove_writer(self._socket.fileno())

    def close(self) -> None:
        # Closing with input unread would reset the connection, and discard what is still to be sent.
        with contextlib.suppress(OSError):
            for _ in range(64):
                if not self._socket.recv_into(self._bytes):
                    break
        self._socket.close()

    def _size_of_next(self, stamp: int, most: int) -> int | None:
        if self.peek() is None:
            return None
        assert self._head is not None
        if self._head[0] != stamp:
            raise Disagreement
        if self._head[1] > most:
            raise self._failure("a message is too large")
        return self._head[1]

    def _buffered(self, size: int, extra: int) -> bool:
        """Read until `size` bytes are in the buffer, taking up to `extra` more."""
        held = self._end - self._start
        if held < size:
            if not held or self._start + size + extra > len(self._bytes):
                self._bytes[:held] = self._bytes[self._start : self._end]
                self._start, self._end = 0, held
            self._end += self._read(self._bytes[self._end : self._start + size + extra])
        self._needs_input = self._end - self._start < size
        return not self._needs_input

    def _read(self, into: Any) -> int:
        try:
            count = self._socket.recv_into(into)
        except BlockingIOError:
            return 0
        except OSError as error:
            raise self._failure(sockets.describe(error)) from None
        if not count:
            raise self._failure("it was closed")
        return count

    def _failure(self, cause: str) -> LinkFailure:
        return LinkFailure(self.peer, f"TCP connection with {self._where}: {cause}")
