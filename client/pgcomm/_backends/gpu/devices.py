"""What one generation holds on this process's GPUs: an owner for each device, and the routes."""

import asyncio
import contextlib
from collections.abc import Sequence
from typing import NamedTuple

from pgcomm._backends.gpu import routes
from pgcomm._backends.gpu.communicators import Route
from pgcomm._backends.gpu.launch import Launch
from pgcomm._backends.gpu.library import kernels_may_overlap
from pgcomm._backends.gpu.owner import Owner
from pgcomm._base.log import log
from pgcomm._control.store import Store
from pgcomm._membership.generation import Generation
from pgcomm._runtime.background import Task
from pgcomm._runtime.steps import LinkFailure, Steps, success_of
from pgcomm._runtime.work import Work, until_done
from pgcomm.errors import Error

FREEING_TIMEOUT = 2.0  # NCCL may wait for the other ranks of the host, who may stay for hours


class Fault(NamedTuple):
    launch: Launch | None
    text: str


class Devices:
    def __init__(self, generation: Generation, store: Store) -> None:
        self.fault: Fault | None = None
        """The first error of any owner."""
        self.overlap = kernels_may_overlap()
        self._generation, self._store = generation, store
        self._owners: dict[int, Owner] = {}
        self._routes: dict[tuple[str, Sequence[int], Sequence[int]], Work[Route | str]] = {}
        self._ended = False
        generation.freeing.append(self._freed)

    def owner(self, device: int) -> Owner:
        """For bodies, which one thread at a time steps."""
        if device not in self._owners:
            self._owners[device] = Owner(device, self.overlap, self._generation.engine.wake, self._report)
            if self._ended:
                self._owners[device].abort()
        return self._owners[device]

    def route(self, user: str, ranks: tuple[int, ...], devices: tuple[int, ...]) -> Steps[Route]:
        """Two groups never share one: if their order differed by rank, NCCL would pair their kernels."""
        key = user, ranks, devices
        if key not in self._routes:
            index = ranks.index(self._generation.formed.rank)
            self._routes[key] = Task(self._set_up(self.owner(devices[index]), *key, index))
        route = yield from success_of(self._routes[key])
        if isinstance(route, str):
            raise LinkFailure(None, route)
        return route

    def check_graphs(self) -> list[Work[None]]:
        return [owner.check_graphs() for owner in self._owners.copy().values()]

    def end(self) -> None:
        """Destroy the communicators if this rank has left in good order, and otherwise abort them."""
        self._ended = True
        for owner in self._owners.values():
            if self._generation.left_in_order:
                owner.close()
            else:
                owner.abort()
        for setting_up in self._routes.values():
            setting_up.cancel()

    async def _set_up(
        self, owner: Owner, user: str, ranks: Sequence[int], devices: Sequence[int], index: int
    ) -> Route | str:
        try:
            return await routes.set_up(self._store, owner, user, ranks, devices, index)
        except (routes.Unfit, Error) as error:
            return str(error)

    def _report(self, launch: Launch | None, text: str) -> None:
        self.fault = self.fault or Fault(launch, text)
        self._generation.engine.wake()

    async def _freed(self) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(FREEING_TIMEOUT):
                for owner in self._owners.values():
                    await until_done(owner.freed)
                return
        log.debug("NCCL has not freed its communicators yet: their thread goes on alone")
