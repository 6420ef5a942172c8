"""An etcd lease, renewed from a thread: a daemon that is busy, say with loading, is not a dead one."""

import asyncio
import contextlib
import functools
import threading
from collections.abc import Callable
from time import monotonic

from pgserver.persistence.etcd.gateway import Gateway, Unavailable
from pgserver.persistence.etcd.settings import Settings
from pgserver.persistence.storage import StorageFull

RENEWALS = 6  # in a lease's lifetime
RETRY = 0.1


class Lease:
    """It only decides when another daemon may take over. Safety rests on the fence, and on no clock."""

    def __init__(self, settings: Settings, number: int, seconds: int, lost: Callable[[str], None]) -> None:
        self.number = number
        self._settings = settings
        self._seconds = seconds
        self._lost = lost
        self._loop = asyncio.get_running_loop()
        self._abandoned = False
        self._cancel: Callable[[], object] = lambda: None
        self._trouble: str | None = None
        threading.Thread(target=lambda: asyncio.run(self._keep()), name="pgserver-lease", daemon=True).start()

    def abandon(self) -> None:
        self._abandoned = True
        with contextlib.suppress(RuntimeError):  # its loop has ended
            self._cancel()

    def _report(self, cause: str) -> None:
        if not self._abandoned:
            self._lost(cause)

    async def _keep(self) -> None:
        cause = "its lease in etcd has expired"
        task = asyncio.current_task()
        assert task is not None
        self._cancel = functools.partial(task.get_loop().call_soon_threadsafe, task.cancel)
        try:
            async with Gateway(self._settings) as gateway, asyncio.timeout(self._seconds) as lifetime:
                while not self._abandoned and await self._renew(gateway, lifetime):
                    lifetime.reschedule(monotonic() + self._seconds)
                    await asyncio.sleep(self._seconds / RENEWALS)
        except TimeoutError:
            cause = self._trouble or f"it has not renewed its lease in etcd for {self._seconds} s"
        except asyncio.CancelledError:
            pass  # it was abandoned
        finally:
            with contextlib.suppress(RuntimeError):  # the daemon is exiting
                self._loop.call_soon_threadsafe(self._report, cause)

    async def _renew(self, gateway: Gateway, lifetime: asyncio.Timeout) -> bool:
        while not self._abandoned:
            try:
                reply = await gateway.call("lease/keepalive", {"ID": str(self.number)})
            except (Unavailable, StorageFull) as error:
                self._trouble = str(error)
                if lifetime.expired():  # it cancels only once, and the request may have swallowed that
                    raise TimeoutError from None
                await asyncio.sleep(RETRY)
            else:
                self._trouble = None
                return int(reply.get("TTL", 0)) > 0
        return False
