"""Keeps Python's cycle collector from pausing the daemon when one job holds millions of objects."""

import asyncio
import gc
from collections.abc import Callable
from time import thread_time

REVIEW = 5.0
SLOW = 0.03  # seconds that one collection spends on what survives
FREEING = 2e-6  # seconds for one object, at most


class Collector:
    """What survives a slow collection is left out of later ones, until the jobs hold half as much.

    Meanwhile those objects are still freed by their reference counts. Only cycles among them wait.
    """

    def __init__(self, held: Callable[[], int]) -> None:
        self._held = held
        self._started = 0.0
        self._frozen = False

    async def run(self) -> None:
        gc.set_threshold(50_000, 3, 3)  # a barrier's requests live until its end: looking at them is waste
        gc.callbacks.append(self._observe)
        most_held = 0
        while True:
            await asyncio.sleep(REVIEW)
            if self._frozen:
                most_held = max(most_held, held := self._held())
                if held <= most_held / 2:
                    self._frozen, most_held = False, 0
                    gc.unfreeze()

    def _observe(self, phase: str, details: dict[str, int]) -> None:
        if phase == "start":
            self._started = thread_time()
        elif thread_time() - self._started - FREEING * details["collected"] > SLOW:
            self._frozen = True
            gc.freeze()
