"""Compacting drops the history of every key in etcd, not only ours. So it is done only when asked for."""

import logging
from time import monotonic

from pgserver.persistence.etcd.gateway import Compacted, Gateway, Unavailable
from pgserver.persistence.storage import StorageFull

log = logging.getLogger("pgserver")

PERIOD = 300.0
VOLUME = 2**26  # of log, which also ends a period


async def compact(gateway: Gateway, revision: int) -> None:
    try:
        await gateway.call("kv/compaction", {"revision": str(revision)})
    except Compacted:
        pass
    except (Unavailable, StorageFull) as error:
        log.warning("cannot compact etcd's history: %s", error)


class Compactor:
    """At the end of each period, it drops the history from before that period."""

    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._began = monotonic()
        self._revision: int | None = None
        self._offset = 0

    async def after_commit(self, revision: int, offset: int) -> None:
        if self._revision is not None:
            if monotonic() - self._began < PERIOD and offset - self._offset < VOLUME:
                return
            await compact(self._gateway, self._revision)
        self._began, self._revision, self._offset = monotonic(), revision, offset
