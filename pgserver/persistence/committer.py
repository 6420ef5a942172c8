"""Commits the core's journal in batches, and says when output may leave.

The core runs ahead of storage. So when a commit fails, the core and its unsent output are thrown away
and it is loaded afresh: to clients that is a restart, which they ride out.
"""

import asyncio
import contextlib
import logging
import math
import os
from collections.abc import Callable
from time import monotonic
from typing import Protocol

from pgserver.core.counters import Counters
from pgserver.core.daemon import Daemon
from pgserver.core.journal import Batch
from pgserver.core.restore import Unreadable, restore
from pgserver.errors import StartError
from pgserver.persistence.storage import Storage, StorageFull, Superseded

log = logging.getLogger("pgserver")

LAZY = 1.0  # how long changes that are not urgent may wait for a commit
RETRY = 2.0  # between attempts to write to full storage
BALLAST = 2**18  # what must fit before writes are taken again


class Host(Protocol):
    """What the committer needs from the server."""

    daemon: Daemon
    counters: Counters

    def new_core(self, durable: bool) -> Daemon: ...

    def withdraw_core(self, why: str) -> None: ...

    def flush(self) -> None: ...


class Committer:
    """Batches are numbered from 1. Output waits for its ticket: the batch with all changes before it."""

    def __init__(self, host: Host, storage: Storage) -> None:
        self.committed = 0
        self.committing_since = math.inf
        self.loaded = asyncio.Event()
        self._host = host
        self._storage = storage
        self._taken = 0
        self._awaited = 0  # the last batch that output has to wait for
        self._held: dict[Callable[[], object], None] = {}
        self._wake = asyncio.Event()
        self._superseded: str | None = None
        storage.on_waiting = self._explain_wait

    def ticket(self) -> int:
        daemon = self._host.daemon
        urgent = daemon.journal.urgent and daemon.read_only is None
        if daemon.unavailable is None and (urgent or not self._storage.certain):
            self._awaited = self._taken + 1
            self._wake.set()
        return self._awaited

    def hold(self, send: Callable[[], object]) -> None:
        """Call `send` after the next commit."""
        self._held[send] = None

    async def run(self) -> None:
        """Ends only by cancellation or StartError."""
        full: StorageFull | None = None
        while True:
            daemon = await self._load()
            try:
                if full is not None:
                    await self._wait_for_room(daemon, full)
                while True:
                    await self._commit_next(daemon)
            except StorageFull as error:
                log.error(
                    "cannot write to %s: %s. Writes are refused until there is room", self._storage, error
                )
                full = error
                self._unload("it is loading its state again")
            except Superseded as error:
                full = None
                self._step_down(str(error))

    async def _load(self) -> Daemon:
        while True:
            self._superseded = None
            records = await self._storage.open(self._step_down)
            if self._superseded is None:
                break
        daemon = self._host.new_core(durable=True)
        try:
            restore(daemon, records)
        except Unreadable as error:
            raise StartError(f"cannot use {self._storage}: {error}") from None
        daemon.journal.put(("ballast",), None)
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
            self._unload("it is standing by")
            self._wake.set()

    def _unload(self, why: str) -> None:
        self._host.withdraw_core(why)
        self._held.clear()
        self._awaited = self.committed = self._taken

    async def _commit_next(self, daemon: Daemon) -> None:
        if not daemon.journal.urgent and self._awaited <= self._taken:
            await self._nap(LAZY)
        if daemon.journal.urgent:
            self._awaited = self._taken + 1
        if self._awaited > self._taken or not daemon.journal.empty:
            await self._commit(daemon.journal.take())

    async def _wait_for_room(self, daemon: Daemon, full: StorageFull) -> None:
        """Serve reads. What changes even so, such as who is connected, is written once there is room."""
        daemon.read_only = f"it cannot write its state ({full}), so it takes no writes until there is room"
        unsaved: Batch = {}
        retry_at = monotonic() + RETRY
        while True:
            await self._nap(retry_at - monotonic())
            if self._awaited > self._taken:
                await self._commit({})
            if monotonic() >= retry_at:
                daemon.journal.put(("ballast",), os.urandom(BALLAST))
                unsaved |= daemon.journal.take()
                with contextlib.suppress(StorageFull):
                    await self._commit(unsaved)
                    break
                retry_at = monotonic() + RETRY
        daemon.journal.put(("ballast",), None)
        daemon.resume_writes()
        self._host.flush()
        log.info("%s has room again", self._storage)

    async def _nap(self, seconds: float) -> None:
        if self._superseded is None and self._awaited <= self._taken:
            self._wake.clear()
            alarm = asyncio.get_running_loop().call_later(seconds, self._wake.set)
            await self._wake.wait()
            alarm.cancel()
        self._check_standing()

    async def _commit(self, batch: Batch) -> None:
        counters = self._host.counters
        self._taken += 1
        self.committing_since = monotonic()
        try:
            await self._storage.commit(batch)
        except (StorageFull, Superseded):
            counters.failed_commits += 1
            if self._superseded is None and self._awaited >= self._taken:
                self._awaited = self._taken + 1
            raise
        finally:
            counters.commit_seconds += monotonic() - self.committing_since
            self.committing_since = math.inf
        self._check_standing()
        counters.commits += 1
        self.committed = self._taken
        held, self._held = self._held, {}
        for send in held:
            send()

    def _check_standing(self) -> None:
        if self._superseded is not None:
            raise Superseded(self._superseded)
