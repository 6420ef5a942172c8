"""How changes of any size reach storage in small batches, and still count all at once or not at all.

key                              record
("part", blob, number)           bytes of a large record, whose own key holds only the blob and its length
("staged", transaction, number)  some of a large transaction's records, as a map
("transaction", transaction)     the stores that it erases

Parts and staged records are written ahead, and mean nothing until their record or transaction is there.
After that the staged records are moved to their own keys. `Layout.read` finishes what a crash cut short.
"""

import heapq
import itertools
import struct
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple, TypeVar

import msgpack

from pgproto import messages as m
from pgproto.framing import LARGE, pack_in_pieces
from pgproto.schema import to_fields
from pgserver.core.journal import Batch, Changes

K = TypeVar("K")
T = TypeVar("T")

PART = 2**18
MOST_FREED = 2**26  # bytes of parts, deleted in the batch that commits
MOST_RECORDS = 2048  # in one batch
BALLAST: bytes = msgpack.packb(["ballast"])  # the key under which the committer tries whether there is room

_REFERENCE = struct.Struct(">2sQQ")  # as msgpack, an extension of 16 bytes. Every other record is an array
_REFERENCE_MARK = b"\xd8\x01"
_PART, _STAGED, _TRANSACTION = b"\x93\xa4part", b"\x93\xa6staged", b"\x92\xabtransaction"


class Slice(NamedTuple):
    batch: Batch
    size: int = 0
    commits: bool = False  # whether the transaction is durable with it
    last: bool = False


class Blob(NamedTuple):
    id: int
    parts: int

    def part_keys(self) -> Iterator[bytes]:
        return (msgpack.packb(("part", self.id, number)) for number in range(self.parts))


class _Filling:
    """A batch that is full at about `limit` bytes, or at its share of them in small records."""

    def __init__(self, limit: int) -> None:
        self.batch: Batch = {}
        self.size = 0
        self._limit = limit

    def add(self, key: bytes, value: bytes | None, size: int = 0) -> bool:
        """Returns whether it is full now."""
        self.batch[key] = value
        self.size += max(size, len(key) + len(value or b""), self._limit // MOST_RECORDS)
        return self.size >= self._limit

    def take(self) -> Slice:
        taken, self.batch, self.size = Slice(self.batch, self.size), {}, 0
        return taken


class Layout:
    def __init__(self, batch_size: int, new_id: Callable[[], int]) -> None:
        self.batch_size = batch_size
        self._new_id = new_id
        self._blobs: dict[bytes, Blob] = {}  # by the key of their record

    def write(self, changes: Changes) -> Iterator[Slice]:
        """The batches, each of which is made only when it is asked for."""
        pack = msgpack.Packer(default=to_fields).pack
        transaction, ahead, records = self._new_id(), _Filling(self.batch_size), _Filling(self.batch_size)
        staged: list[Batch] = []
        unused: list[Blob] = []
        written: dict[bytes, Blob] = {}  # kept apart until the discarded records have given up theirs

        def encode_key(key: object) -> bytes:
            packed: bytes = pack(key)
            if blob := self._blobs.pop(packed, None):
                unused.append(blob)
            return packed

        def stage() -> None:
            staged.append(dict(sorted(records.take().batch.items(), reverse=True)))
            ahead.add(pack(("staged", transaction, len(staged) - 1)), pack(staged[-1]), self.batch_size)

        previous = value = None
        for key, record in _draining_map(changes.records):
            packed_key = encode_key(key)
            if record is None:
                previous = value = None
            elif record is not previous:  # all the ranks at a barrier keep one reply
                previous, pieces = record, _encode(record, pack)
                value = pieces[0]
                if len(pieces) > 1 or len(value) > PART:
                    blob = Blob(self._new_id(), 0)
                    for part in _parts(pieces):
                        if ahead.add(pack(("part", *blob)), part):
                            yield ahead.take()
                        blob = Blob(blob.id, blob.parts + 1)
                    written[packed_key] = blob
                    previous, value = None, _REFERENCE.pack(_REFERENCE_MARK, *blob)
            if records.add(packed_key, value):
                stage()
                yield ahead.take()

        discarded = map(encode_key, _draining(changes.discarded))
        if not staged and len(changes.discarded) <= MOST_RECORDS:
            batch = ahead.batch | dict.fromkeys(discarded) | records.batch
            self._blobs |= written
            if sum(blob.parts for blob in unused) * PART <= MOST_FREED:  # so the reply finds the room made
                batch |= {key: None for blob in _draining(unused) for key in blob.part_keys()}
            yield Slice(batch, ahead.size + records.size, commits=True, last=not unused)
        else:
            stage()
            ahead.add(pack(("transaction", transaction)), pack(changes.erased_stores))
            yield ahead.take()._replace(commits=True)
            yield from self._finish(transaction, discarded, staged)
            self._blobs |= written
        yield from self.delete((key for blob in unused for key in blob.part_keys()), PART)

    def read(self, stored: Mapping[bytes, bytes]) -> tuple[dict[bytes, bytes], Iterator[Slice]]:
        """The records, and the batches that must be written before any other."""
        records, parts = dict(stored), {}
        staged: defaultdict[int, dict[int, Batch]] = defaultdict(dict)
        transactions = {}
        for key in [key for key in records if key.startswith((_PART, _STAGED, _TRANSACTION))]:
            value, (kind, number, *rest) = records.pop(key), msgpack.unpackb(key)
            if kind == "part":
                parts[key] = value
            elif kind == "staged":
                staged[number][rest[0]] = msgpack.unpackb(value)
            else:
                transactions[number] = msgpack.unpackb(value)

        repairs = []
        for number, erased_stores in transactions.items():
            starts = tuple(start for path in erased_stores for start in _starts_of_contents(path))
            erased = [key for key in records if key.startswith(starts)]
            batches = list(staged.pop(number).values())
            for key, change in itertools.chain(dict.fromkeys(erased).items(), *map(dict.items, batches)):
                if change is None:
                    records.pop(key, None)
                else:
                    records[key] = change
            repairs.append(self._finish(number, iter(erased), batches))

        for key in [key for key, value in records.items() if value.startswith(_REFERENCE_MARK)]:
            if key != BALLAST:
                blob = self._blobs[key] = Blob(*_REFERENCE.unpack(records[key])[1:])
                records[key] = b"".join(map(parts.pop, blob.part_keys()))
        unused = [msgpack.packb(("staged", number, at)) for number in staged for at in staged[number]]
        unused += [*parts, *([BALLAST] if records.pop(BALLAST, None) else [])]
        return records, itertools.chain(*repairs, self.delete(unused, PART))

    def _finish(self, transaction: int, discarded: Iterator[bytes], staged: list[Batch]) -> Iterator[Slice]:
        """In the order of the keys, which spares storage most of its work. Doing it twice does no harm."""
        runs = []
        while run := sorted(itertools.islice(discarded, 2 * MOST_RECORDS), reverse=True):
            runs.append(_draining(run))
            yield Slice({}, self.batch_size)  # a pause
        yield from self.delete(heapq.merge(*runs))
        # From here on it erases nothing: these may be the keys of a new store with the same name.
        marker, records = msgpack.packb(("transaction", transaction)), _Filling(self.batch_size)
        records.add(marker, msgpack.packb([]))
        for key, value in heapq.merge(*(_draining_map(batch) for batch in staged)):
            if records.add(key, value):
                yield records.take()
        records.add(marker, None)
        yield records.take()
        pieces = (msgpack.packb(("staged", transaction, number)) for number in range(len(staged)))
        yield from self.delete(pieces, self.batch_size // 4)

    def delete(self, keys: Iterable[bytes], size_of_each: int = 0) -> Iterator[Slice]:
        deletions = _Filling(self.batch_size)
        for key in keys:
            if deletions.add(key, None, size_of_each):
                yield deletions.take()
        if deletions.batch:
            yield deletions.take()


def _draining(backwards: list[T]) -> Iterator[T]:
    """Lets go of each item: freeing a million at once would be a pause."""
    while backwards:
        yield backwards.pop()


def _draining_map(backwards: dict[K, T]) -> Iterator[tuple[K, T]]:
    while backwards:
        yield backwards.popitem()


def _encode(record: object, pack: Callable[[object], bytes]) -> list[bytes]:
    """In pieces if it holds a large value, which is then not copied."""
    if isinstance(record, m.Message):
        large = type(record) is m.Item and len(record.value) >= LARGE
        record = record.kind, record
    else:
        large = type(record) is tuple and any(type(each) is bytes and len(each) >= LARGE for each in record)
    return list(pack_in_pieces(record)) if large else [pack(record)]


def _parts(pieces: list[bytes]) -> Iterator[bytes]:
    part = b""
    for piece in pieces:
        taken = 0
        while taken < len(piece):
            more = piece[taken : taken + PART - len(part)]
            part, taken = part + more, taken + len(more)
            if len(part) == PART:
                yield part
                part = b""
    if part:
        yield part


def _starts_of_contents(path: object) -> tuple[bytes, bytes]:
    """What the keys of a store's values and of its queue items begin with."""
    return msgpack.packb(("key", path, None))[:-1], msgpack.packb(("item", path, None, None))[:-2]
