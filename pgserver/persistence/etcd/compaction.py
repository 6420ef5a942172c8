"""etcd keeps every old value until somebody compacts its history, and by default nobody does."""

import logging
from time import monotonic

from pgserver.persistence.etcd.gateway import Gateway, Unavailable
from pgserver.persistence.storage import StorageFull

log = logging.getLogger("pgserver")

PERIOD = 300.0
VOLUME = 2**26  # of log, which also ends a period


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
            try:
                await self._gateway.call("kv/compaction", {"revision": str(self._revision)})
            except (Unavailable, StorageFull) as error:
                if "has been compacted" not in str(error):
                    log.warning("cannot compact etcd's history: %s", error)
        self._began, self._revision, self._offset = monotonic(), revision, offset
