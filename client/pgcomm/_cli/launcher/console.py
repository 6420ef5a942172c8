"""Merges the output of many processes into this one's, line by line."""

import asyncio
import contextlib
import os
import queue
import select
import threading
from dataclasses import dataclass

STDOUT, STDERR = 1, 2


@dataclass(frozen=True, eq=False)
class Source:
    """One stream of one process."""

    fd: int
    prefix: bytes


class Console:
    """Writes from a thread, so that a reader who stalls cannot keep the launcher from acting on signals."""

    def __init__(self, name: str) -> None:
        self._loop = asyncio.get_running_loop()
        self.failed: asyncio.Future[OSError] = self._loop.create_future()
        self._notes = Source(STDERR, f"{name}: ".encode())
        self._queue: queue.SimpleQueue[tuple[int, bytes, asyncio.Future[None]]] = queue.SimpleQueue()
        # For each file, the source whose line is unfinished there, and how that line ends so far.
        self._unfinished: dict[int, tuple[Source, bytes]] = {}
        self._one_file = os.path.sameopenfile(STDOUT, STDERR)
        threading.Thread(target=self._write_queued, name="pgcomm-console", daemon=True).start()

    def note(self, text: str) -> asyncio.Future[None]:
        """Say something in the launcher's own name."""
        return self.write(self._notes, f"{text}\n".encode(errors="backslashreplace"))

    def write(self, source: Source, data: bytes) -> asyncio.Future[None]:
        """Queue `data` with its prefixes. The future is done once it has been written."""
        written = self._loop.create_future()
        self._queue.put((source.fd, self._prefixed(source, data) if data else b"", written))
        return written

    def flush(self) -> asyncio.Future[None]:
        return self.write(self._notes, b"")

    def _prefixed(self, source: Source, data: bytes) -> bytes:
        file = STDOUT if self._one_file else source.fd
        owner, last_byte = self._unfinished.pop(file, (None, b""))
        # A carriage return starts a line too, so progress bars keep their prefix.
        lines = data.splitlines(keepends=True)
        continues = owner is source and (last_byte != b"\r" or lines[0] == b"\n")
        parts = [b"\n"] if owner not in (None, source) else []
        for number, line in enumerate(lines):
            bare = line == b"\r" or (number == 0 and continues)
            parts.append(line if bare else source.prefix + line)
        if not data.endswith(b"\n"):
            self._unfinished[file] = source, data[-1:]
        return b"".join(parts)

    def _write_queued(self) -> None:
        while True:
            fd, data, written = self._queue.get()
            error = None
            try:
                _write_all(fd, data)
            except OSError as caught:
                error = caught
            with contextlib.suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self._report, written, error)

    def _report(self, written: asyncio.Future[None], error: OSError | None) -> None:
        if error and not self.failed.done():
            self.failed.set_result(error)
        if not written.done():
            written.set_result(None)


def _write_all(fd: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(fd, rest) :]
        except BlockingIOError:  # whoever shares the file made it non-blocking
            select.select([], [fd], [])
