"""A timeline in two files, which are whole at every moment and so outlive a rank that is killed.

One is the ring itself, mapped into memory. The other has notes, one after another, on what its entries mean.
"""

import contextlib
import mmap
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import msgpack

from pgcomm._runtime import ring
from pgproto import messages as m
from pgproto.errors import ProtocolError
from pgproto.schema import from_fields, to_fields

FOLDER_VARIABLE = "PGCOMM_TRACE_FOLDER"
CAPACITY = 2**19


class Writer:
    def __init__(self, folder: Path) -> None:
        """Raises OSError. The room is taken now, since a full disk would later kill the process."""
        descriptor, name = tempfile.mkstemp(".ring", dir=folder)
        self._ring, self._notes = Path(name), Path(name).with_suffix(".notes")
        try:
            os.posix_fallocate(descriptor, 0, ring.size_for(CAPACITY))
            self.memory = mmap.mmap(descriptor, 0)
        except OSError:
            self._ring.unlink()
            raise
        finally:
            os.close(descriptor)

    def note(self, note: m.Timeline | m.Call | m.Reading) -> None:
        """From any thread. A trace is not worth an operation's failure."""
        with contextlib.suppress(OSError), self._notes.open("ab", buffering=0) as file:
            file.write(msgpack.packb((type(note).__name__, note), default=to_fields))

    def trim(self) -> None:
        """Give back the room that was not used. Nothing may be recorded after this."""
        with contextlib.suppress(OSError):
            os.truncate(self._ring, ring.size_for(min(CAPACITY, ring.count_in(self.memory) + 1)))


def read_all(folder: Path) -> Iterator[m.Timeline]:
    for path in folder.glob("*.notes"):
        timeline, calls, readings = None, [], []
        # A full disk may have cut a note short.
        with path.open("rb") as file, contextlib.suppress(ValueError, TypeError, ProtocolError):
            for kind, fields in msgpack.Unpacker(file):
                if kind == "Timeline":
                    timeline = from_fields(m.Timeline, fields)
                elif kind == "Call":
                    calls.append(from_fields(m.Call, fields))
                else:
                    readings.append(from_fields(m.Reading, fields))
        if timeline is not None:
            memory = path.with_suffix(".ring").read_bytes()
            entries = ring.entries_in(memory, CAPACITY)
            timeline.entries, timeline.earlier = entries.tobytes(), ring.count_in(memory) - len(entries)
            timeline.calls, timeline.readings = calls, [*readings, *timeline.readings]
            yield timeline
