"""Appends batches to the log, and keeps it short.

A batch takes a transaction for each chunk, and counts once the last has moved the head's end. When over
half of the log is out of date, a commit also drops the oldest segments, and writes again what still
counts in them. So there is never a pause to write out the whole state.
"""

import contextlib
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass

from pgserver.core.journal import Batch
from pgserver.persistence.etcd import gateway as etcd
from pgserver.persistence.etcd import layout
from pgserver.persistence.etcd.gateway import Gateway, Json
from pgserver.persistence.etcd.layout import Head
from pgserver.persistence.etcd.room import Room
from pgserver.persistence.etcd.settings import Settings
from pgserver.persistence.etcd.term import Term
from pgserver.persistence.storage import StorageFull

SLACK = 2**20  # by which the log may exceed twice its current records
STEP = 2**17  # of the log, cleaned by a commit besides three times its own size
LONG_STEP = 2**21  # cleaned without a commit, when room is short


@dataclass(slots=True)
class Segment:
    start: int
    end: int
    current: dict[bytes, int]  # the sizes of its records that no later segment changes


class ChangeLog:
    def __init__(self, gateway: Gateway, settings: Settings, term: Term) -> None:
        self.head = Head()
        self.revision = 0  # etcd's, at the last write
        self.room = Room(gateway, settings, term)
        self._gateway = gateway
        self._settings = settings
        self._term = term
        self._stamp: bytes | None = None  # what the key `head` holds
        self._segments: deque[Segment] = deque()
        self._homes: dict[bytes, Segment] = {}
        self._current_size = 0
        self._ragged = True  # whether an unfinished batch may have left chunks beyond the end

    async def load(self) -> dict[bytes, bytes]:
        self._stamp = await self._term.insist(lambda: self._gateway.get(self._settings.key("head")))
        self.head = Head.parse(self._stamp)
        records: Batch = {}
        start = self.head.start
        async for changes, end in layout.read_segments(self._fetch, self._settings, *self.head):
            records |= changes
            self._note(changes, start, end)
            start = end
        return {key: value for key, value in records.items() if value is not None}

    async def append(self, batch: Mapping[bytes, bytes | None]) -> None:
        await self._append(batch, self._to_drop(STEP + 3 * _size(batch)))

    async def tidy(self) -> None:
        """Only commits shorten the log, so deleted state would go on counting while writes are refused."""
        if self.room.short and (dropped := self._to_drop(LONG_STEP)):
            with contextlib.suppress(StorageFull):
                await self._append({}, dropped)

    async def _append(self, batch: Mapping[bytes, bytes | None], dropped: list[Segment]) -> None:
        if self._ragged:
            await self._cut_off_unfinished()
        start = dropped[-1].end if dropped else self.head.start
        segments = list(layout.split({**await self._survivors(dropped, batch), **batch}))
        await self.room.take(sum(_size(each) + layout.OVERHEAD for each in segments), self.head)
        self._ragged = True
        offsets = await self._write_segments(segments, start)
        for changes, begin, end in zip(segments, offsets, offsets[1:], strict=False):
            self._note(changes, begin, end)
        for _ in dropped:
            self._segments.popleft()
        self._ragged = False

    def _to_drop(self, length: int) -> list[Segment]:
        dropped: list[Segment] = []
        if self.head.end - self.head.start > 2 * self._current_size + SLACK:
            goal = self.head.start + length
            for segment in self._segments:
                if segment.start >= goal and segment.current:
                    break
                dropped.append(segment)
        return dropped

    async def _survivors(self, dropped: list[Segment], batch: Mapping[bytes, bytes | None]) -> Batch:
        needed = {each.end: each for each in dropped if any(key not in batch for key in each.current)}
        survivors: Batch = {}
        if needed:
            start, end = needed[min(needed)].start, max(needed)
            segments = layout.read_segments(self._fetch, self._settings, start, end)
            async for changes, its_end in segments:
                if its_end in needed:
                    survivors |= {key: changes[key] for key in needed[its_end].current}
        return survivors

    async def _write_segments(self, segments: list[Batch], start: int) -> list[int]:
        """Returns the offsets at which they begin and end."""
        offsets = [offset := self.head.end]
        waiting: list[Json] = []  # the last chunk goes with the new head
        for segment in segments:
            for stored, following in layout.chunks(segment, offset):
                if waiting:
                    await self._write(self.head, waiting, layout.CHUNK)
                waiting = [etcd.put(self._key(offset), stored)]
                offset = following
            offsets.append(offset)
        if start > self.head.start:
            waiting.append(etcd.delete(self._key(self.head.start), self._key(start)))
        await self._write(Head(start, offset), waiting, len(stored))
        return offsets

    async def _cut_off_unfinished(self) -> None:
        """It puts nothing, since a full etcd takes only deletions."""
        leftovers = etcd.delete(self._key(self.head.end), self._key(layout.ENDLESS))
        await self._term.write(self._settings.key("head"), self._stamp, None, [leftovers], 0)
        self._ragged = False

    async def _write(self, head: Head, changes: list[Json], size: int) -> None:
        stamp = head.stamp()
        self.revision = await self._term.write(self._settings.key("head"), self._stamp, stamp, changes, size)
        self.head, self._stamp = head, stamp

    async def _fetch(self, request: Json, size: int) -> Json:
        return await self._term.insist(lambda: self._gateway.call("kv/range", request, size))

    def _key(self, offset: int) -> bytes:
        return layout.chunk_key(self._settings, offset)

    def _note(self, changes: Batch, start: int, end: int) -> None:
        segment = Segment(start, end, {})
        self._segments.append(segment)
        for key, value in changes.items():
            if (home := self._homes.pop(key, None)) is not None:
                self._current_size -= home.current.pop(key)
            if value is not None:
                segment.current[key] = size = layout.record_size(key, value)
                self._homes[key] = segment
                self._current_size += size


def _size(batch: Mapping[bytes, bytes | None]) -> int:
    return sum(map(layout.record_size, batch, batch.values()))
