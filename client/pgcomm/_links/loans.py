"""Lets a process on the same host read an array where it lies, which saves one of two copies.

The lender may give up and reuse its memory, or die, while the borrower reads. So each read ends by fetching
the lender's seal, a random word, and counts only if that is still there.
"""

import ctypes
import os
import socket
import struct

_read_process = getattr(ctypes.CDLL(None), "process_vm_readv", None)

_RANGES = struct.Struct("8Q")  # four of C's iovec: where the data and the seal go, and where they come from
_WORD = 8
_TWO, _NO_FLAGS = ctypes.c_ulong(2), ctypes.c_ulong(0)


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
        self._ranges = ctypes.create_string_buffer(_RANGES.size)
        self._theirs = ctypes.byref(self._ranges, _RANGES.size // 2)
        self._found = ctypes.c_uint64()
        self._found_at = ctypes.addressof(self._found)

    def read(self, source: int, target: int, size: int, seal_at: int, seal: int) -> bool:
        """False if the kernel does not allow it, or the loan was recalled. `target` is then spoiled."""
        if _read_process is None:
            return False
        _RANGES.pack_into(self._ranges, 0, target, size, self._found_at, _WORD, source, size, seal_at, _WORD)
        count: int = _read_process(self._pid, self._ranges, _TWO, self._theirs, _TWO, _NO_FLAGS)
        return count == size + _WORD and self._found.value == seal
