"""A rank's timeline in one generation: for the daemon when it asks, and in files for `pgcomm run --trace`."""

import dataclasses
import functools
import os
import socket
import time
from collections import deque
from pathlib import Path

from pgcomm._base.log import log
from pgcomm._native import core
from pgcomm._runtime import trace_files
from pgcomm._runtime.ring import Ring
from pgproto import messages as m

KEPT_READINGS = 32
# A report has to fit one frame.
MOST_CALLS = 1024
ROOM_FOR_CALLS = 2**17  # characters
UNKNOWN_ERROR = 3600.0  # of the host's own time of day


class Timeline:
    """On the background thread."""

    def __init__(self, native: core.Engine, group: str, formed: m.Formed) -> None:
        self._blank = m.Timeline(
            group, formed.generation, formed.rank, socket.gethostname(), os.getpid(), _clock_name(), 0.0
        )
        self._readings = deque([m.Reading(time.monotonic(), time.time(), UNKNOWN_ERROR)], KEPT_READINGS)
        self._files = _open_files()
        if self._files is None:
            self.ring = Ring(native)
        else:
            self.ring = Ring(native, self._files.memory, self._files.note)
            self._files.note(self._now([]))

    def latest(self, most: int) -> m.Timeline:
        count, entries, timeline = self.ring.count, self.ring.latest(most), self._now([])
        seen, room, kept = set[int](), ROOM_FOR_CALLS, 0
        for number in reversed(entries["call"].tolist()):
            if number not in seen and (call := self.ring.calls.get(number)) is not None:
                room -= sum(map(len, (call.lane, call.site, *call.signature.values())))
                if room < 0 or len(seen) == MOST_CALLS:
                    break
                seen.add(number)
                timeline.calls.append(call)
            kept += 1
        timeline.entries, timeline.earlier = entries[len(entries) - kept :].tobytes(), max(0, count - kept)
        return timeline

    def note_reading(self, reading: m.Reading) -> None:
        best = self._best_reading()
        self._readings.append(reading)
        if self._files is not None and self._best_reading() is not best:
            self._files.note(self._best_reading())

    def note_waiting(self, waiting: list[m.Step]) -> None:
        """So that the trace of a rank that is killed shows what it was in."""
        if self._files is not None:
            self._files.note(self._now(waiting))

    def close(self) -> None:
        """Once the core has stopped."""
        self.note_waiting([])
        if self._files is not None:
            self._files.trim()

    def _best_reading(self) -> m.Reading:
        return min(self._readings, key=lambda reading: reading.error)

    def _now(self, waiting: list[m.Step]) -> m.Timeline:
        readings = [self._best_reading()]
        return dataclasses.replace(
            self._blank, now=time.monotonic(), readings=readings, calls=[], waiting=waiting
        )


def _open_files() -> trace_files.Writer | None:
    folder = os.environ.get(trace_files.FOLDER_VARIABLE)
    try:
        return trace_files.Writer(Path(folder)) if folder else None
    except OSError as error:
        log.warning("this rank will be missing from the trace: %s", error)
        return None


@functools.cache
def _clock_name() -> str:
    """The same for processes that read one monotonic clock."""
    try:
        boot, namespace = (
            Path("/proc/sys/kernel/random/boot_id").read_text().strip(),
            Path("/proc/self/ns/time"),
        )
        return f"{boot} {namespace.readlink() if namespace.is_symlink() else ''}"
    except OSError:
        return os.urandom(8).hex()
