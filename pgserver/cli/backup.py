"""Export and import. A backup is an ordinary state file, so `--state` can also use it as it is."""

import argparse
import asyncio
import contextlib
import os
import tempfile
from collections.abc import AsyncIterator, Mapping
from pathlib import Path

from pgserver.errors import StartError
from pgserver.persistence.sqlite import SqliteStorage
from pgserver.persistence.storage import Storage, StorageFull, Superseded

TURN_PATIENCE = 15.0  # enough for the lease of a daemon that was killed to run out


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("backups").add_mutually_exclusive_group().add_argument
    add("--export", metavar="FILE", help="copy the state of --state or --etcd to a new file, and exit")
    add("--import", metavar="FILE", dest="import_", help="fill an empty --state or --etcd from it, and exit")


def wanted(options: argparse.Namespace) -> bool:
    return options.export is not None or options.import_ is not None


async def run(options: argparse.Namespace, storage: Storage | None) -> None:
    """Raises StartError."""
    if storage is None:
        raise StartError("--export and --import need --state or --etcd")
    async with _closing(storage):
        if options.export is not None:
            await _export(storage, Path(options.export))
            print(f"exported {storage} to {options.export}")
        else:
            async with _closing(SqliteStorage(options.import_)) as backup:
                records = await _read(backup)
            await _write(storage, records)
            if await storage.snapshot() != records:
                raise StartError(f"what was imported does not read back from {storage}")
            print(f"imported {options.import_} into {storage}")


async def _export(storage: Storage, path: Path) -> None:
    """The file appears only once it is on the disk and has been read back."""
    if os.path.lexists(path):
        raise StartError(f"cannot export to {path}: it exists")
    records = await _read(storage)
    try:
        if (log := Path(f"{path}-wal")).exists() and log.stat().st_size:
            raise StartError(f"{log} is left from an earlier file, and would be taken for part of this one")
        with tempfile.TemporaryDirectory(prefix=".pgserver-", dir=path.parent) as folder:
            async with _closing(SqliteStorage(f"{folder}/state.db")) as backup:
                await _write(backup, records)
            # SQLite moves its log into the file as it closes, and does not say if that fails. The new name
            # parts the file from any log that is left.
            alone = Path(folder, "state.db").rename(Path(folder, "backup.db"))
            _flush(alone)
            if not await _holds(alone, records):
                raise StartError("the copy does not read back whole. It needs room for twice the state")
            alone.rename(path)
        _flush(path.parent)
    except OSError as error:
        raise StartError(f"cannot export to {path}: {error.strerror}") from None
    except StartError as error:
        raise StartError(f"cannot export to {path}: {error}") from None


async def _holds(path: Path, records: Mapping[bytes, bytes]) -> bool:
    async with _closing(SqliteStorage(str(path))) as backup:
        with contextlib.suppress(StartError):
            return await backup.snapshot() == records
    return False


def _flush(path: Path) -> None:
    """Write it to the disk, and have the next read come from there."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
    finally:
        os.close(descriptor)


async def _read(source: Storage) -> Mapping[bytes, bytes]:
    if not (records := await source.snapshot()):
        raise StartError(f"{source} holds no state")
    return records


async def _write(target: Storage, records: Mapping[bytes, bytes]) -> None:
    if (target.shared and await target.snapshot()) or await _open(target):
        raise StartError(f"{target} holds state already: import into a new file or prefix")
    try:
        await target.commit(records)
    except (StorageFull, Superseded) as error:
        raise StartError(f"cannot write to {target}: {error}") from None


async def _open(storage: Storage) -> Mapping[bytes, bytes]:
    causes = ["no answer"]
    storage.on_waiting = causes.append
    try:
        async with asyncio.timeout(TURN_PATIENCE):
            return await storage.open(lambda cause: None)
    except TimeoutError:
        raise StartError(f"cannot write to {storage}: {causes[-1]}") from None


@contextlib.asynccontextmanager
async def _closing(storage: Storage) -> AsyncIterator[Storage]:
    try:
        yield storage
    finally:
        await storage.close()
