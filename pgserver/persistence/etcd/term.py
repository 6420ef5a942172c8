"""One daemon's time as the active one: for so long, the key `leader` holds its claim."""

import asyncio
import contextlib
import os
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import TypeVar

from pgserver.persistence.etcd import gateway as etcd
from pgserver.persistence.etcd.gateway import Gateway, Json, Unavailable
from pgserver.persistence.etcd.lease import RETRY, Lease
from pgserver.persistence.etcd.settings import Settings
from pgserver.persistence.storage import StorageFull, Superseded

T = TypeVar("T")

TAKEN_OVER = "its lease in etcd is gone, and another daemon may have taken over"


class Term:
    def __init__(self, gateway: Gateway, settings: Settings, on_end: Callable[[str], None]) -> None:
        self.ended: str | None = None  # why
        self._gateway = gateway
        self._settings = settings
        self._on_end = on_end
        self._key = settings.key("leader")
        self._claim = f"{socket.gethostname()} (pid {os.getpid()}) {os.urandom(16).hex()}".encode()
        self._lease: Lease | None = None
        self._interruption: asyncio.Timeout | None = None

    async def begin(self) -> str | None:
        """Try once. Returns who is active instead, if anybody. Raises Unavailable or StorageFull."""
        holder = await self._gateway.get(self._key)
        if holder is None:
            # etcd grants more than was asked if its election timeout is long.
            granted = await self._gateway.call("lease/grant", {"TTL": self._settings.lease})
            self._lease = Lease(self._settings, int(granted["ID"]), int(granted["TTL"]), self._end)
            claim = [etcd.put(self._key, self._claim, self._lease.number), etcd.read(self._key)]
            request = {"compare": [etcd.holds(self._key, None)], "success": claim, "failure": claim[1:]}
            reply = await self._gateway.call("kv/txn", request)
            holder = etcd.value_of(reply["responses"][-1]["response_range"]) or b""
        return None if holder == self._claim else holder.decode(errors="replace").rpartition(" ")[0]

    async def resign(self) -> None:
        """Let another daemon in at once. If etcd does not hear of it, the lease runs out."""
        if (lease := self._lease) is not None:
            lease.abandon()
            with contextlib.suppress(Unavailable, StorageFull, TimeoutError):
                async with asyncio.timeout(self._settings.lease):
                    await self._gateway.call("lease/revoke", {"ID": str(lease.number)})
            self._lease = None

    @contextlib.asynccontextmanager
    async def lasting(self) -> AsyncIterator[None]:
        """What runs inside is cut short by Superseded when the term ends."""
        if self.ended is not None:
            raise Superseded(self.ended)
        try:
            async with asyncio.timeout(None) as self._interruption:
                yield
        except TimeoutError:
            raise Superseded(self.ended) from None
        finally:
            self._interruption = None

    async def confirm(self) -> None:
        """Raises Superseded unless this was still the active daemon at some moment during the call."""
        self._check(await self.insist(lambda: self._gateway.get(self._key)))

    async def write(
        self, key: bytes, old: bytes | None, new: bytes | None, changes: list[Json], size: int
    ) -> int:
        """The fence: make the changes only in this term, and only if `key` holds `old`. Returns the revision.

        `new` is put there, and must never have been before. Then a copy of the request that arrives late
        or twice does nothing.
        """
        request = {
            "compare": [etcd.holds(self._key, self._claim), etcd.holds(key, old)],
            "success": changes if new is None else [*changes, etcd.put(key, new)],
            "failure": [etcd.read(self._key), etcd.read(key)],
        }
        reply = await self.insist(lambda: self._gateway.call("kv/txn", request, size))
        if not reply.get("succeeded"):
            holder, found = (etcd.value_of(each["response_range"]) for each in reply["responses"])
            self._check(holder)
            if new is None or found != new:
                raise Superseded("its state in etcd is not as it left it")
        return int(reply["header"]["revision"])

    async def insist(self, call: Callable[[], Awaitable[T]]) -> T:
        """Repeat the call until etcd answers, or the term has ended. Use it inside `lasting`."""
        while self.ended is None:  # `lasting` cancels only once, and the request may swallow that
            try:
                return await call()
            except etcd.Denied as denial:
                self._end(str(denial))
                raise
            except Unavailable:
                await asyncio.sleep(RETRY)
        raise Superseded(self.ended)

    def _check(self, holder: bytes | None) -> None:
        if holder != self._claim:
            self._end(TAKEN_OVER)
            raise Superseded(TAKEN_OVER)

    def _end(self, cause: str) -> None:
        if self.ended is None:
            self.ended = cause
            self._on_end(cause)
            if self._interruption is not None:
                self._interruption.reschedule(0)
