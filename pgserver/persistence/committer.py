"""Commits the core's batches, and says when output may leave.

The core runs ahead of storage. So when a commit fails, the core and its unsent output are thrown away
and it is loaded afresh: to clients that is a restart, which they ride out.
"""

import asyncio
import contextlib
import logging
import os
from time import monotonic
from typing import Protocol

from pgserver.core.agenda import Agenda
from pgserver.core.counters import Counters
from pgserver.core.daemon import Daemon
from pgserver.core.journal import Batch
from pgserver.core.records import BALLAST
from pgserver.core.restore import Unreadable, restore
from pgserver.core.writer import Ticket
from pgserver.errors import StartError
from pgserver.persistence.storage import Storage, StorageFull, Superseded

log = logging.getLogger("pgserver")

LAZY = 1.0  # how long changes that no output waits for may wait for a commit
RETRY = 2.0  # between attempts to write to full storage
BALLAST_SIZE = 2**18  # what must fit before writes are taken again


class Host(Protocol):
    """What the committer needs from the server."""

    daemon: Daemon
    counters: Counters

    def new_core(self, batch_size: int) -> Daemon: ...

    def withdraw_core(self, why: str) -> None: ...

    def flush(self) -> None: ...


class Committer:
    def __init__(self, host: Host, storage: Storage) -> None:
        self.loaded = asyncio.Event()
        self._host = host
        self._storage = storage
        self._confirmation: Ticket | None = None  # for reads, while storage is full
        self._wake = asyncio.Event()
        self._superseded: str | None = None
        storage.on_waiting = self._explain_wait

    def ticket(self, agenda: Agenda) -> Ticket | None:
        """What the job's output must wait for, if anything."""
        daemon = self._host.daemon
        if daemon.unavailable is not None:
            return None
        if daemon.read_only is None:
            return daemon.writer.ticket(agenda) if self._storage.certain else daemon.writer.want(agenda)
        if self._storage.certain:
            return None
        self._confirmation = self._confirmation or Ticket()
        self._wake.set()
        return self._confirmation

    async def run(self) -> None:
        """Ends only by cancellation or StartError."""
        full: StorageFull | None = None
        while True:
            daemon = await self._load()
            try:
                if full is not None:
                    await self._wait_for_room(daemon, full)
                await self._keep_up(daemon)
            except StorageFull as error:
                log.error(
                    "cannot write to %s: %s. Writes are refused until there is room", self._storage, error
                )
                full = error
                self._host.withdraw_core("it is loading its state again")
            except Superseded as error:
                full = None
                self._step_down(str(error))

    async def _load(self) -> Daemon:
        while True:
            self._superseded = None
            records = await self._storage.open(self._step_down)
            if self._superseded is None:
                break
        daemon = self._host.new_core(self._storage.batch_size)
        try:
            restore(daemon, records)
        except Unreadable as error:
            raise StartError(f"cannot use {self._storage}: {error}") from None
        daemon.writer.on_work = self._wake.set
        self._host.daemon = daemon
        self.loaded.set()
        log.info("loaded %s: %d jobs, %d clients", self._storage, len(daemon.jobs), len(daemon.sessions))
        return daemon

    def _explain_wait(self, why: str) -> None:
        self._host.daemon.unavailable = why

    def _step_down(self, cause: str) -> None:
        if self._superseded is None:
            log.warning("no longer the active daemon: %s", cause)
            self._superseded = cause
            self._host.withdraw_core("it is standing by")
            self._wake.set()

    async def _keep_up(self, daemon: Daemon) -> None:
        writer, disk, lazy_at = daemon.writer, daemon.context.disk, monotonic() + LAZY
        while True:
            if monotonic() >= lazy_at:
                lazy_at = monotonic() + LAZY
                writer.want_all()
                await self._storage.measure_room()
                self._check_standing()
            disk.room, disk.why_full = self._storage.room, self._storage.why_full
            self._wake.clear()
            if (batch := writer.next_batch()) is None:
                await self._nap(lazy_at - monotonic())
            else:
                await self._commit(batch)
                writer.written()
                self._host.flush()

    async def _wait_for_room(self, daemon: Daemon, full: StorageFull) -> None:
        """Serve reads, and try deletions. What else changes, such as who is connected, waits for room."""
        daemon.read_only = f"it cannot write its state ({full}), so it takes no writes until there is room"
        writer, batch, retry_at = daemon.writer, None, monotonic() + RETRY
        while True:
            if self._confirmation is None:
                await self._nap(retry_at - monotonic())
            await self._confirm()
            if retries := monotonic() >= retry_at:
                retry_at = monotonic() + RETRY
                writer.want_all()
            self._wake.clear()
            with contextlib.suppress(StorageFull):
                while (retries or writer.awaited) and (batch := batch or writer.next_batch()) is not None:
                    await self._commit(batch)
                    batch = None
                    writer.written()
                    self._host.flush()
                if retries:
                    await self._commit({BALLAST: os.urandom(BALLAST_SIZE)})
                    await self._commit({BALLAST: None})
                    break
        daemon.read_only = None
        log.info("%s has room again", self._storage)
        await self._confirm()

    async def _confirm(self) -> None:
        ticket, self._confirmation = self._confirmation, None
        if ticket is not None:
            await self._commit({})
            ticket.let_through()

    async def _nap(self, seconds: float) -> None:
        if self._superseded is None:
            alarm = asyncio.get_running_loop().call_later(seconds, self._wake.set)
            await self._wake.wait()
            alarm.cancel()
        self._check_standing()

    async def _commit(self, batch: Batch) -> None:
        counters, started = self._host.counters, monotonic()
        try:
            await self._storage.commit(batch)
        except (StorageFull, Superseded):
            counters.failed_commits += 1
            raise
        finally:
            counters.commit_seconds += monotonic() - started
        self._check_standing()
        counters.commits += 1

    def _check_standing(self) -> None:
        if self._superseded is not None:
            raise Superseded(self._superseded)
