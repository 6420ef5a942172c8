"""Keeps the daemon from filling etcd, which would stop the writes of everybody who shares it.

etcd holds on to every value until its history is compacted. An offset in the log counts all the bytes ever
written, so the daemon takes up what lies between the log's end and its start at the oldest revision still
there. Finding that needs no right beyond reading the prefix, and nothing has to be remembered.
"""

import logging
import math
from time import monotonic

from pgserver.persistence.etcd import gateway as etcd
from pgserver.persistence.etcd.compaction import compact
from pgserver.persistence.etcd.gateway import Compacted, Gateway
from pgserver.persistence.etcd.layout import Head, Unusable
from pgserver.persistence.etcd.settings import Settings
from pgserver.persistence.etcd.term import Term
from pgserver.persistence.storage import StorageFull

log = logging.getLogger("pgserver")

DEFAULT_QUOTA = 2**31  # etcd's own, for one whose metrics are out of reach
SHARE = 0.5  # of the space that others leave. Beyond it, clients' writes are refused
HARD_SHARE = 0.625  # beyond this everything is, even barriers and deletions
STRIDE = 2**22  # bytes that may be written before etcd is looked at again
PAUSE = 30.0  # and seconds, while there is plenty of room

_QUOTA, _IN_USE = "etcd_server_quota_backend_bytes", "etcd_mvcc_db_total_size_in_use_in_bytes"
_REMEDY = (
    "start etcd with --auto-compaction-retention or a larger --quota-backend-bytes, compact it now, "
    "or delete jobs. On an etcd of its own, pgserver can compact: give --etcd-compaction, and root's role "
    "if there are users"
)


class Room:
    def __init__(self, gateway: Gateway, settings: Settings, term: Term) -> None:
        self._gateway = gateway
        self._settings = settings
        self._term = term
        self._oldest = 1  # no earlier revision is left
        self._latest = 1
        self._quota: float = DEFAULT_QUOTA
        self._used = 0  # bytes of this daemon's
        self._others = 0.0
        self._credit = 0.0
        self._measured_at = -math.inf
        self._compacted_at = 0  # an offset
        self._warned = False

    def __str__(self) -> str:
        return (
            f"its state and history take {self._used / 2**20:.1f} MiB of etcd's space quota, and it allows "
            f"itself {self._allowed / 2**20:.1f} MiB, half of what others leave; {_REMEDY}"
        )

    @property
    def left(self) -> float:
        """For clients' writes."""
        return max(0.0, self._allowed - self._used)

    @property
    def short(self) -> bool:
        return self._used > self._allowed / 2

    async def take(self, size: int, head: Head) -> None:
        """Raises StorageFull unless `size` more bytes may be written to the log."""
        if size > self._credit:
            await self._review(head)
            fits = HARD_SHARE / SHARE * self._allowed - self._used
            if size > fits:
                raise StorageFull(str(self))
            self._credit = min(size + STRIDE, fits)
        self._credit -= size
        self._used += size

    async def refresh(self, head: Head) -> None:
        """Others may have written or compacted."""
        if self.short or monotonic() - self._measured_at > PAUSE:
            await self._review(head)

    @property
    def _allowed(self) -> float:
        return SHARE * max(0.0, self._quota - self._others)

    async def _review(self, head: Head) -> None:
        await self._measure(head)
        if self._settings.compact and self.short and head.end - self._compacted_at > self._allowed / 8:
            self._compacted_at = head.end
            await compact(self._gateway, self._latest)
            await self._measure(head)
        if self.short and not self._warned:
            log.warning("writes will be refused before etcd fills: %s", self)
        self._warned = self.short

    async def _measure(self, head: Head) -> None:
        oldest = await self._term.insist(self._oldest_head)
        # A later start belongs to an earlier log under this prefix, which somebody has deleted.
        self._used = head.end - (oldest.start if oldest.start <= head.start else 0)
        self._measured_at = monotonic()
        metrics = await self._gateway.metrics(_QUOTA, _IN_USE)
        if _QUOTA in metrics and _IN_USE in metrics:
            self._quota = math.inf if metrics[_QUOTA] < 0 else metrics[_QUOTA] or DEFAULT_QUOTA
            self._others = max(0.0, metrics[_IN_USE] - self._used)

    async def _oldest_head(self) -> Head:
        """etcd does not say how far it has been compacted, so that is found by halving."""
        key = {"key": etcd.encode(self._settings.key("head"))}
        found = await self._gateway.call("kv/range", key)
        self._latest = readable = int(found["header"]["revision"])
        revision = self._oldest
        while self._oldest < readable:
            try:
                found = await self._gateway.call("kv/range", key | {"revision": revision})
                readable = revision
            except Compacted:
                self._oldest = revision + 1
            revision = (self._oldest + readable) // 2
        try:
            return Head.parse(etcd.value_of(found))
        except Unusable:  # another program had the key before
            return Head()
