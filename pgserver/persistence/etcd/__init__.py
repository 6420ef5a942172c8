"""Records in an etcd cluster, at which daemons take turns."""

import argparse
import asyncio
import contextlib
import functools
import logging
from collections.abc import AsyncIterator, Callable, Mapping
from typing import Self

from pgproto.text import printable
from pgserver.core.journal import Batch
from pgserver.errors import StartError
from pgserver.persistence.etcd import gateway as etcd
from pgserver.persistence.etcd import layout, settings
from pgserver.persistence.etcd.changelog import ChangeLog
from pgserver.persistence.etcd.compaction import Compactor
from pgserver.persistence.etcd.gateway import Denied, Gateway, Json, Unavailable
from pgserver.persistence.etcd.layout import Head, Unusable
from pgserver.persistence.etcd.settings import Settings
from pgserver.persistence.etcd.term import Term
from pgserver.persistence.storage import Storage, StorageFull, Superseded

log = logging.getLogger("pgserver")

POLL = 0.1  # how often a standby looks. Unlike a watch, that notices a member that has gone silent


class EtcdStorage(Storage):
    shared = True

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._term: Term | None = None
        self._log: ChangeLog | None = None
        self._superseded: Callable[[str], None] | None = None  # from when `open` returns
        self._admitted = False  # whether etcd has ever let this daemon in
        self._waiting_for: str | None = None

    def __str__(self) -> str:
        return f"the prefix {self._settings.prefix} in etcd"

    add_flags = staticmethod(settings.add_flags)

    @classmethod
    def from_options(cls, options: argparse.Namespace) -> Self | None:
        return cls(settings.from_options(options)) if options.etcd else None

    @property
    def certain(self) -> bool:
        """Never. A lease would spare reads the round trip, but a paused virtual machine outlives one."""
        return False

    async def open(self, superseded: Callable[[str], None]) -> Mapping[bytes, bytes]:
        self._superseded = None
        while True:
            try:
                term = await self._get_elected()
                async with term.lasting():
                    records = await self._load(term)
            except Superseded as error:
                self._wait_for(str(error))
            except (Unavailable, StorageFull) as error:
                if isinstance(error, Denied) and not self._admitted:
                    raise StartError(f"cannot use {self}: {error}") from None
                self._wait_for(str(error), logging.WARNING)
                await self._resign()
            except Unusable as error:
                raise StartError(f"cannot use {self}: {error}") from None
            else:
                if term.ended is None:
                    self._superseded, self._waiting_for = superseded, None
                    return records
            await asyncio.sleep(POLL)

    async def commit(self, batch: Mapping[bytes, bytes | None]) -> None:
        async with self._writing() as (term, changes):
            if not batch:
                return await term.confirm()
            await changes.append(batch)
            if self._settings.compact:
                await self._compactor.after_commit(changes.revision, changes.head.end)

    async def measure_room(self) -> None:
        async with self._writing() as (_, changes):
            await changes.tidy()
            await changes.room.refresh(changes.head)

    @contextlib.asynccontextmanager
    async def _writing(self) -> AsyncIterator[tuple[Term, ChangeLog]]:
        assert self._term is not None and self._log is not None
        try:
            async with self._term.lasting():
                yield self._term, self._log
        except (Denied, Unusable) as error:
            raise Superseded(str(error)) from None
        self.room, self.why_full = self._log.room.left, str(self._log.room)

    async def snapshot(self) -> Mapping[bytes, bytes]:
        async def fetch(request: Json, size: int) -> Json:
            return await self._gateway.call("kv/range", request | {"revision": revision}, size)

        records: Batch = {}
        try:
            found = await self._gateway.call("kv/range", {"key": etcd.encode(self._settings.key("head"))})
            head, revision = Head.parse(etcd.value_of(found)), found["header"]["revision"]
            async for changes, _ in layout.read_segments(fetch, self._settings, *head):
                records |= changes
        except (Unavailable, Unusable) as error:
            raise StartError(f"cannot read {self}: {error}") from None
        return {key: value for key, value in records.items() if value is not None}

    async def close(self) -> None:
        await self._resign()
        await self._gateway.close()

    @functools.cached_property
    def _gateway(self) -> Gateway:
        return Gateway(self._settings)

    @functools.cached_property
    def _compactor(self) -> Compactor:
        return Compactor(self._gateway)

    async def _get_elected(self) -> Term:
        """A term that has not ended goes on: a full etcd could not begin another."""
        if self._term is None or self._term.ended is not None:
            await self._resign()
            self._term = Term(self._gateway, self._settings, self._on_end)
            holder = await self._term.begin()
            self._admitted |= holder is not None
            if holder is not None:
                await self._resign()
                raise Superseded(f"the active daemon is on {printable(holder, 200)}")
        return self._term

    async def _load(self, term: Term) -> dict[bytes, bytes]:
        self.on_waiting("it is loading its state")
        self._log = ChangeLog(self._gateway, self._settings, term)
        try:
            records = await self._log.load()
        except Unusable:
            await term.confirm()  # or what is missing was dropped by a later daemon
            raise
        self._admitted = True
        return records

    async def _resign(self) -> None:
        if self._term is not None:
            await self._term.resign()
            self._term = None

    def _on_end(self, cause: str) -> None:
        if self._superseded is not None:
            self._superseded(cause)
            self._wait_for(cause, logging.DEBUG)

    def _wait_for(self, cause: str, level: int = logging.INFO) -> None:
        self.on_waiting(f"it is standing by: {cause}")
        if cause != self._waiting_for:
            log.log(level, "standing by: %s", cause)
            self._waiting_for = cause
