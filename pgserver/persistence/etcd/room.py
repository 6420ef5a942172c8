"""Keeps the daemon from filling etcd, which would stop the writes of everybody who shares it.

etcd holds on to every value until its history is compacted. An offset in the log counts all the bytes ever
written, so the daemon takes up what lies between the log's end and its start at the oldest revision still
there. Finding that needs no right beyond reading the prefix, and nothing has to be remembered.
"""

import logging
import math

from pgserver.persistence.etcd import gateway as etcd
from pgserver.persistence.etcd.compaction import compact
from pgserver.persistence.etcd.gateway import Compacted, Gateway
from pgserver.persistence.etcd.layout import Head, Unusable
from pgserver.persistence.etcd.settings import Settings
from pgserver.persistence.etcd.term import Term
from pgserver.persistence.storage import StorageFull

log = logging.getLogger("pgserver")

DEFAULT_QUOTA = 2**31  # etcd's own, for one whose metrics are out of reach
SHARE = 0.5  # of the space that others leave
SHARE_TO_SHRINK = 0.625  # a deletion is a write too, and must still fit when nothing else does
STRIDE = 2**22  # bytes that may be written before etcd is looked at again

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
        self._others = 0.0  # bytes that are not this daemon's
        self._credit = 0.0
        self._warned = False

    async def take(self, size: int, head: Head, shrinking: bool) -> None:
        """Raises StorageFull unless `size` more bytes may be written to the log."""
        if size > self._credit:
            share = SHARE_TO_SHRINK if shrinking else SHARE
            used = await self._measure(head)
            if used + size > share * self._space and self._settings.compact:
                await compact(self._gateway, self._latest)
                used = await self._measure(head)
            if used + size > share * self._space:
                raise StorageFull(f"{self._describe(used)}, so {size} more bytes do not fit: {_REMEDY}")
            if used > SHARE * self._space / 2 and not self._warned:
                log.warning("%s. Before writes are refused, %s", self._describe(used), _REMEDY)
                self._warned = True
            self._credit = min(size + STRIDE, SHARE * self._space - used)
        self._credit -= size

    @property
    def _space(self) -> float:
        return max(0.0, self._quota - self._others)

    def _describe(self, used: int) -> str:
        return (
            f"its state and history take {used / 2**20:.1f} MiB in etcd, and it allows itself "
            f"{SHARE * self._space / 2**20:.1f} MiB of etcd's space quota, half of what others leave"
        )

    async def _measure(self, head: Head) -> int:
        oldest = await self._term.insist(self._oldest_head)
        # A later start belongs to an earlier log under this prefix, which somebody has deleted.
        used = head.end - (oldest.start if oldest.start <= head.start else 0)
        metrics = await self._gateway.metrics(_QUOTA, _IN_USE)
        if _QUOTA in metrics and _IN_USE in metrics:
            self._quota = math.inf if metrics[_QUOTA] < 0 else metrics[_QUOTA] or DEFAULT_QUOTA
            self._others = max(0.0, metrics[_IN_USE] - used)
        return used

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
