"""Waiting and tasks on the background thread."""

import asyncio
import contextlib
import math
from collections.abc import Callable, Coroutine, Iterable
from typing import Any


class Signal:
    """Whoever changes something calls `notify`, and whoever needs something waits for its condition."""

    def __init__(self) -> None:
        self._waiting: dict[asyncio.Future[None], Callable[[], object]] = {}

    def notify(self) -> None:
        for future, condition in self._waiting.items():
            if not future.done() and condition():
                future.set_result(None)

    async def until(self, condition: Callable[[], object], timeout: float = math.inf) -> bool:
        """False if the time ran out."""
        if not condition():
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(None if math.isinf(timeout) else max(timeout, 0)):
                    while not condition():
                        self._waiting[future := asyncio.get_running_loop().create_future()] = condition
                        try:
                            await future
                        finally:
                            del self._waiting[future]
        return bool(condition())


class Tasks:
    """Owns tasks until they end."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[Any]] = set()

    def start(self, coroutine: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        self._tasks.add(task := asyncio.create_task(coroutine))
        task.add_done_callback(self._tasks.discard)
        return task

    def __bool__(self) -> bool:
        return not all(task.done() for task in self._tasks)

    async def wait(self) -> None:
        await wait_shielded(*self._tasks)

    async def stop(self) -> None:
        while pending := [task for task in self._tasks if not task.done()]:
            await stop(pending)


def cancel(task: asyncio.Task[Any]) -> None:
    """Only once, so that it can clean up."""
    if not task.cancelling():
        task.cancel()


async def stop(tasks: Iterable[asyncio.Task[Any]]) -> None:
    stopping = list(tasks)
    for task in stopping:
        cancel(task)
    await wait_shielded(*stopping)


async def wait_shielded(*tasks: asyncio.Task[Any]) -> None:
    """Wait for their end. A cancellation meanwhile is raised only then."""
    cancelled = None
    while not all(task.done() for task in tasks):
        try:
            await asyncio.wait(tasks)
        except asyncio.CancelledError as error:
            cancelled = error
    if cancelled is not None:
        raise cancelled
