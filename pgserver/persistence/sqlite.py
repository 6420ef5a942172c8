"""Records in a SQLite file, written by a thread of its own.

A commit adds its batch to `batches` as one row. Now and then those are folded into `records`, by when
most kept replies have been deleted again and a busy key needs only its last value.
"""

import argparse
import asyncio
import contextlib
import fcntl
import os
import sqlite3
import stat
import zlib
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Self

import msgpack

from pgserver.core.journal import FORMAT, Batch
from pgserver.errors import StartError
from pgserver.persistence import sqlite_log
from pgserver.persistence.reserve import Reserve
from pgserver.persistence.storage import Storage, StorageFull

APPLICATION_ID = int.from_bytes(b"PGCS")
PAGE = 4096
ROWS = 256  # in one statement. Each statement gives up the GIL, and has to wait to get it back
FOLD_AT = 2**21  # bytes in `batches`
MOST_UNFOLDED = 4096  # records. Each may change a page of its own
SHORT_OF_ROOM = 2**28
LOG_SIZE = 16 * 2**20  # what the write-ahead log is cut back to after a large batch

_SCHEMA = f"""
PRAGMA auto_vacuum = INCREMENTAL;
BEGIN;
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = {FORMAT};
CREATE TABLE records (key BLOB PRIMARY KEY, checksum INTEGER NOT NULL, value BLOB NOT NULL);
CREATE TABLE batches (number INTEGER PRIMARY KEY, checksum INTEGER NOT NULL, batch BLOB NOT NULL);
COMMIT;
"""


class SqliteStorage(Storage):
    def __init__(self, path: str) -> None:
        self._path = Path(path).absolute()
        self._thread = ThreadPoolExecutor(1, "pgserver-state")
        self._lock: int | None = None
        self._writer: sqlite3.Connection | None = None
        self._new = False
        self._unfolded: Batch = {}
        self._unfolded_size = 0
        self._logged = 0  # roughly the bytes in the write-ahead log
        self._stamped = False  # whether that says which file it belongs to
        self._reserve = Reserve(self._path.resolve().parent)

    def __str__(self) -> str:
        return f"the state file {self._path}"

    @staticmethod
    def add_flags(parser: argparse.ArgumentParser) -> None:
        parser.add_argument("--state", metavar="PATH", help="keep all state in this SQLite file")

    @classmethod
    def from_options(cls, options: argparse.Namespace) -> Self | None:
        return cls(options.state) if options.state else None

    async def open(self, superseded: Callable[[str], None]) -> Mapping[bytes, bytes]:
        return await self._load(self._lock_and_read)

    async def snapshot(self) -> Mapping[bytes, bytes]:
        if not self._path.exists():
            raise StartError(f"cannot open {self}: there is no such file")
        # SQLite would make a log beside it even to read. With no log there, the file is all there is.
        sealed = not (os.access(self._path.parent, os.W_OK) or os.path.exists(f"{self._path.resolve()}-wal"))
        return await self._load(lambda: self._read("immutable=1" if sealed else "mode=ro"))

    async def _load(self, read: Callable[[], dict[bytes, bytes]]) -> dict[bytes, bytes]:
        try:
            return await asyncio.wrap_future(self._thread.submit(read))
        except OSError as error:
            raise StartError(f"cannot open {self}: {error.strerror}") from None
        except sqlite3.OperationalError as error:
            raise StartError(f"cannot read {self}: {error}") from None
        except (sqlite3.DatabaseError, UnicodeError) as error:
            raise StartError(f"cannot use {self}: it is damaged, or no state file ({error})") from None

    async def commit(self, batch: Mapping[bytes, bytes | None]) -> None:
        try:
            await asyncio.wrap_future(self._thread.submit(self._write, batch))
        except sqlite3.Error as error:
            raise StorageFull(str(error)) from None

    async def measure_room(self) -> None:
        await asyncio.wrap_future(self._thread.submit(self._tidy))

    async def close(self) -> None:
        await asyncio.wrap_future(self._thread.submit(self._close))
        self._thread.shutdown()

    def _take_lock(self) -> None:
        # It holds the generations' secrets, so it is the owner's alone.
        self._lock = os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_CLOEXEC, 0o600)
        if not stat.S_ISREG(os.fstat(self._lock).st_mode):
            raise StartError(f"cannot use {self}: it is not a regular file")
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise StartError(f"cannot use {self}: another pgserver is using it") from None

    def _lock_and_read(self) -> dict[bytes, bytes]:
        if self._lock is None:
            self._take_lock()
        records = self._read("mode=ro")
        self.batch_size = min(FOLD_AT, self._reserve.size // 4)
        self._measure()
        return records

    def _read(self, how: str) -> dict[bytes, bytes]:
        # Read-only, so that not even a checkpoint touches a file that is then refused.
        with contextlib.closing(sqlite3.connect(f"{self._path.as_uri()}?{how}", uri=True)) as reader:
            reader.execute("BEGIN")  # one moment, even if a daemon is writing
            application, version, tables = reader.execute(
                "SELECT *, (SELECT count(*) FROM sqlite_master) "
                "FROM pragma_application_id, pragma_user_version"
            ).fetchone()
            self._new = not (application or tables)
            if self._new:
                return {}
            if application != APPLICATION_ID:
                raise StartError(f"cannot use {self}: it is another program's database")
            if version > FORMAT:
                raise StartError(
                    f"cannot use {self}: it has format {version}, and this pgserver reads up to {FORMAT}: "
                    "upgrade pgserver"
                )
            if not sqlite_log.belongs(reader, self._path):
                log = f"{self._path.resolve()}-wal"
                raise StartError(
                    f"cannot use {self}: {log} was written for another copy of it. "
                    "If you have put a backup in its place, delete that log"
                )
            if (finding := reader.execute("PRAGMA integrity_check(1)").fetchone()[0]) != "ok":
                raise sqlite3.DatabaseError(" ".join(finding.split()))
            return self._read_records(reader)

    def _read_records(self, reader: sqlite3.Connection) -> dict[bytes, bytes]:
        records: Batch = {}
        for key, checksum, value in reader.execute("SELECT key, checksum, value FROM records"):
            _verify(checksum, key, value)
            records[key] = value
        self._unfolded, self._unfolded_size = {}, 0
        for checksum, batch in reader.execute("SELECT checksum, batch FROM batches ORDER BY number"):
            _verify(checksum, b"", batch)
            self._unfolded |= msgpack.unpackb(batch)
            self._unfolded_size += len(batch)
        return {key: value for key, value in (records | self._unfolded).items() if value is not None}

    def _connect(self) -> sqlite3.Connection:
        writer = sqlite3.connect(self._path, isolation_level=None, cached_statements=16)
        try:
            if self._new:
                # No rollback journal: one left by a kill could not be undone by the read-only check.
                writer.executescript("PRAGMA journal_mode = MEMORY;" + _SCHEMA)
                self._new = False
            writer.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL")
            writer.executescript(f"PRAGMA journal_size_limit = {LOG_SIZE}; PRAGMA wal_autocheckpoint = 0")
            # Or a deletion would write as much as it frees, which takes long and needs room.
            writer.executescript("PRAGMA secure_delete = FAST")
        except sqlite3.Error:
            writer.close()
            raise
        return writer

    def _write(self, batch: Mapping[bytes, bytes | None]) -> None:
        if not batch:
            return
        size = sum(map(len, batch)) + sum(map(len, filter(None, batch.values())))
        if (
            self._unfolded_size + size >= self.batch_size
            or len(self._unfolded) + len(batch) > MOST_UNFOLDED
            or (self.room < SHORT_OF_ROOM and None in batch.values())  # only folding frees what is deleted
        ):
            self._fold(batch)
        else:
            packed = msgpack.packb(batch)
            row = _checksum(b"", packed), packed
            self._transact(lambda writer: writer.execute("INSERT INTO batches VALUES (NULL, ?, ?)", row))
            self._unfolded.update(batch)
            self._unfolded_size += len(packed)
            self._logged += len(packed) + 2 * PAGE
            self.room = max(0, self.room - len(packed))
        if self._logged >= self.batch_size:
            self._move_log()

    def _fold(self, batch: Mapping[bytes, bytes | None]) -> None:
        changes = {**self._unfolded, **batch}
        puts = [(key, _checksum(key, value), value) for key, value in changes.items() if value is not None]
        deletes = [(key,) for key, value in changes.items() if value is None]

        def fold(writer: sqlite3.Connection) -> None:
            writer.execute("DELETE FROM batches")
            _for_rows(writer, "DELETE FROM records WHERE key IN ({})", "?", deletes)
            _for_rows(writer, "REPLACE INTO records VALUES {}", "(?, ?, ?)", puts)

        self._transact(fold, several=True)
        self._unfolded, self._unfolded_size = {}, 0
        self._logged += self.batch_size

    def _tidy(self) -> None:
        """Give the disk some of the free pages back, and see what room there is."""
        if self._writer is not None:
            with contextlib.suppress(sqlite3.Error):  # the next commit says what is wrong
                if None in self._unfolded.values():
                    self._fold({})
                if self._free_bytes() > self.batch_size:
                    self._shrink(self._writer, self.batch_size)
        if self._logged >= self.batch_size:
            self._move_log()
        self._measure()

    def _shrink(self, writer: sqlite3.Connection, size: int) -> None:
        self._transact(lambda _: None)  # the stamp comes first, and a script cannot be part of a transaction
        writer.executescript(f"PRAGMA incremental_vacuum({size // PAGE})")
        self._logged += size

    def _transact(self, change: Callable[[sqlite3.Connection], object], several: bool = False) -> None:
        def attempt() -> None:
            writer = self._writer or self._begin_writing()
            with writer:  # commits, or rolls back
                if several or not self._stamped:
                    writer.execute("BEGIN")
                if not self._stamped:
                    sqlite_log.stamp(writer, FORMAT)
                change(writer)
            self._stamped = True

        self._with_reserve(attempt)

    def _with_reserve(self, write: Callable[[], None]) -> None:
        try:
            write()
        except sqlite3.OperationalError:
            if not self._reserve.release():
                raise
            self.room = 0
            write()

    def _move_log(self) -> None:
        with contextlib.suppress(sqlite3.Error):  # it is durable in the log
            self._with_reserve(self._checkpoint)
        self._measure()

    def _measure(self) -> None:
        with contextlib.suppress(sqlite3.Error):
            self.room = max(0, self._reserve.room() + self._free_bytes())

    def _free_bytes(self) -> int:
        return PAGE * int(self._writer.execute("PRAGMA freelist_count").fetchone()[0]) if self._writer else 0

    def _begin_writing(self) -> sqlite3.Connection:
        """The file gets a stamp of this run, so that a copy from before is told from it."""
        writer = self._writer = self._connect()
        self._stamped = True  # a log that a crash left goes on until it can be moved
        self._checkpoint()
        if not self._stamped:
            with writer:
                writer.execute("BEGIN")
                sqlite_log.stamp(writer, FORMAT)
                writer.execute("PRAGMA auto_vacuum = INCREMENTAL")  # format 1 had FULL
            self._stamped = True
            self._checkpoint()
        return writer

    def _checkpoint(self) -> None:
        """Move the log into the file. While an export reads, that is done only in part."""
        assert self._writer is not None
        busy, frames, moved = self._writer.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchone()
        if not busy and frames == moved:
            self._logged, self._stamped = 0, False

    def _close(self) -> None:
        self._reserve.release()
        if self._writer is not None:
            with contextlib.suppress(sqlite3.Error):
                self._shrink(self._writer, LOG_SIZE)
            self._writer.close()
        if self._lock is not None:
            os.close(self._lock)


def _for_rows(
    writer: sqlite3.Connection, statement: str, row: str, rows: Sequence[tuple[object, ...]]
) -> None:
    for start in range(0, len(rows), ROWS):
        some = rows[start : start + ROWS]
        writer.execute(
            statement.format(",".join([row] * len(some))), [cell for each in some for cell in each]
        )


def _checksum(key: bytes, value: bytes) -> int:
    return zlib.crc32(value, zlib.crc32(key))


def _verify(checksum: object, key: object, value: object) -> None:
    if type(key) is not bytes or type(value) is not bytes or checksum != _checksum(key, value):
        raise sqlite3.DatabaseError("a record does not match its checksum")
