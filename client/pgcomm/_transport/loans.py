"""Lets a process on the same host read an array where it lies, which saves one of two copies.

The lender may give up and reuse its memory, or die, while the borrower reads. So each read ends by fetching
the lender's seal, a random word, and counts only if that is still there.
"""

import ctypes
import os
import socket
import struct
from array import array

_read_process = getattr(ctypes.CDLL(None), "process_vm_readv", None)

MOST_PIECES = 1000  # the kernel takes 1,024 ranges

Piece = tuple[int, int, int]  # an address in the lender, one in the borrower, and a size

_WORD = 8
_ZERO = ctypes.c_ulong(0)


class Seal:
    """One for all the loans of a generation."""

    def __init__(self) -> None:
        self.word = int.from_bytes(os.urandom(_WORD)) | 1
        self._memory = ctypes.c_uint64(self.word)
        self.address = ctypes.addressof(self._memory)

    def recall(self) -> None:
        """No read that ends after this counts, so all that was lent may be reused."""
        self._memory.value = 0


class Borrower:
    def __init__(self, connection: socket.socket) -> None:
        credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("3i"))
        self._pid: int = struct.unpack("3i", credentials)[0]  # as this process's namespace has it
        self._found = ctypes.c_uint64()
        self._found_at = ctypes.addressof(self._found)

    def read(self, pieces: list[Piece], seal_at: int, seal: int) -> bool:
        """False if the kernel does not allow it, or the loan was recalled. The targets are then spoiled."""
        if _read_process is None:
            return False
        ours, theirs, total = array("Q"), array("Q"), 0  # of C's iovec
        for source, target, size in (*pieces, (seal_at, self._found_at, _WORD)):
            ours.extend((target, size))
            theirs.extend((source, size))
            total += size
        count = ctypes.c_ulong(len(pieces) + 1)
        done: int = _read_process(self._pid, ours.tobytes(), count, theirs.tobytes(), count, _ZERO)
        return done == total and self._found.value == seal
