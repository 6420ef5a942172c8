"""For tests of distributed code: several ranks in this process, with a daemon of their own."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from pgcomm import blocking
from pgcomm._api.group import Group
from pgcomm._api.join import join
from pgcomm._base.settings import integer
from pgcomm._control import own_daemon
from pgcomm._control.store import connect

__all__ = ["daemon", "run", "run_blocking"]

T = TypeVar("T")


@contextlib.asynccontextmanager
async def daemon() -> AsyncIterator[str]:
    """Start a daemon on loopback for the time of an `async with`, which gives its URL."""
    process, address = await asyncio.to_thread(own_daemon.start, "--exit-when-unused")
    try:
        # It goes when its last client has, so it does not outlive a process that is killed.
        async with connect(str(address), job="pgcomm.testing", token=""):
            yield str(address)
    finally:
        process.kill()
        await asyncio.to_thread(process.wait)


async def run(size: int, body: Callable[[Group], Awaitable[T]], *, timeout: float = 30.0) -> list[T]:
    """Await `body(g)` on `size` ranks, each a task of this loop, and return the results by rank.

    If a rank raises, the others are cancelled, and that first exception is raised with a note of its rank.
    `timeout` is each operation's default. The launchers' and pgcomm's variables do not choose the group.
    """
    if integer(size, "size") < 1:
        raise ValueError(f"size must be at least 1, not {size}")
    errors: list[BaseException] = []
    launch = os.urandom(8).hex()

    async def be_rank(url: str, rank: int) -> T:
        async with join(url, job="test", rank=rank, size=size, run_id=launch, token="", timeout=timeout) as g:
            try:
                return await body(g)
            except BaseException as error:  # pytest's outcomes are no Exception
                if not errors:  # noted before the peers hear of it
                    error.add_note(f"Raised on rank {rank} of {size}.")
                    errors.append(error)
                raise

    async with daemon() as url:
        try:
            async with asyncio.TaskGroup() as tasks:
                ranks = [tasks.create_task(be_rank(url, rank)) for rank in range(size)]
        except BaseExceptionGroup as group:
            errors.append(group.exceptions[0])
        else:
            return [rank.result() for rank in ranks]
    raise errors[0]


def run_blocking(size: int, body: Callable[[blocking.Group], T], *, timeout: float = 30.0) -> list[T]:
    """The same for code that uses `pgcomm.blocking`. Each rank is a thread, and all are waited for."""

    def in_thread(g: Group) -> Awaitable[T]:
        return asyncio.wrap_future(threads.submit(body, blocking.Group(g)))

    with ThreadPoolExecutor(max(1, integer(size, "size")), "pgcomm rank") as threads:
        return asyncio.run(run(size, in_thread, timeout=timeout))
