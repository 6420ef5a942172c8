"""How the records lie in etcd: as a log of changes, cut to fit etcd's requests.

key          value
leader       the active daemon's claim, under its lease
head         FORMAT START END NONCE: the log is what lies between those two offsets
log/OFFSET   a checksum and a chunk. The next is at OFFSET + len(chunk) + OVERHEAD

One or more chunks make a segment, a msgpack map of changes. Since keys are offsets, a range of keys has a
bounded size, which etcd's own limit on a range, a count, would not give.
"""

import os
import zlib
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from typing import NamedTuple

import msgpack

from pgserver.core.journal import Batch
from pgserver.persistence.etcd import gateway as etcd
from pgserver.persistence.etcd.gateway import Json
from pgserver.persistence.etcd.settings import Settings

FORMAT = 1
CHUNK = 2**19  # etcd takes 1.5 MiB in a request, and is slow for everybody while it handles that much
OVERHEAD = 512  # roughly what a chunk costs etcd besides its bytes
PAGE = 2**20  # of offsets, read at a time
ENDLESS = 2**64 - 1


class Unusable(Exception):
    """What lies under the prefix is damaged, another program's, or of a newer format."""


class Head(NamedTuple):
    start: int = 0
    end: int = 0

    @classmethod
    def parse(cls, value: bytes | None) -> "Head":
        if value is None:
            return cls()
        try:
            found, *fields = value.split()
            if int(found) > FORMAT:
                raise Unusable(
                    f"it has format {int(found)}, and this pgserver reads up to {FORMAT}: upgrade pgserver"
                )
            start, end, _ = fields
            return cls(int(start), int(end))
        except ValueError:
            raise Unusable("its key `head` is damaged, or another program's: see --etcd-prefix") from None

    def stamp(self) -> bytes:
        return f"{FORMAT} {self.start} {self.end} {os.urandom(8).hex()}".encode()


def chunk_key(settings: Settings, offset: int) -> bytes:
    return settings.key(f"log/{offset:016x}")


def record_size(key: bytes, value: bytes | None) -> int:
    return len(key) + len(value or b"") + 8


def split(batch: Mapping[bytes, bytes | None]) -> Iterator[Batch]:
    """Into segments that fit a chunk, or hold one record."""
    segment: Batch = {}
    size = 0
    for key, value in batch.items():
        size += (more := record_size(key, value))
        if segment and size > CHUNK:
            yield segment
            segment, size = {}, more
        segment[key] = value
    yield segment


def chunks(segment: Batch, offset: int) -> Iterator[tuple[bytes, int]]:
    """Each chunk as it is stored, and the offset of the next."""
    packed = msgpack.packb(segment)
    for start in range(0, len(packed), CHUNK):
        chunk = packed[start : start + CHUNK]
        stored = _checksum(offset, chunk) + chunk
        offset += len(chunk) + OVERHEAD
        yield stored, offset


async def read_segments(
    fetch: Callable[[Json, int], Awaitable[Json]], settings: Settings, start: int, end: int
) -> AsyncIterator[tuple[Batch, int]]:
    """Each segment between two offsets, and the offset of the next. `fetch` gets a range and its size."""
    unpacker = msgpack.Unpacker(max_buffer_size=0)
    offset = finished = start
    while offset < end:
        first, beyond = (chunk_key(settings, each) for each in (offset, min(end, offset + PAGE)))
        page = await fetch({"key": etcd.encode(first), "range_end": etcd.encode(beyond)}, PAGE + CHUNK)
        for key, stored in etcd.entries(page) or [etcd.Entry(b"", b"")]:
            chunk = stored[4:]
            if key != chunk_key(settings, offset) or stored[:4] != _checksum(offset, chunk):
                raise Unusable(f"it is damaged: its key log/{offset:016x} is missing or altered")
            offset += len(chunk) + OVERHEAD
            unpacker.feed(chunk)
            for segment in unpacker:
                finished = offset
                yield segment, offset
    if finished != end:
        raise Unusable("it is damaged: its key `head` does not fit its log")


def _checksum(offset: int, chunk: bytes) -> bytes:
    return zlib.crc32(chunk, zlib.crc32(offset.to_bytes(8))).to_bytes(4)
