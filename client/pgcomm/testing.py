"""For tests of distributed code: several ranks in this process, with a daemon of their own."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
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
    starting = asyncio.ensure_future(asyncio.to_thread(own_daemon.start, "--exit-when-unused"))
    try:
        _, address = await asyncio.shield(starting)
        # It goes when its last client has, so it does not outlive a process that is killed.
        async with connect(str(address), job="pgcomm.testing", token=""):
            yield str(address)
    finally:
        process, _ = await starting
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
    ranks: list[asyncio.Task[T]] = []
    launch = os.urandom(8).hex()

    @contextlib.contextmanager
    def noting(rank: int) -> Iterator[None]:
        try:
            yield
        except BaseException as error:  # pytest's outcomes are no Exception
            if isinstance(error, asyncio.CancelledError):
                if ranks[rank].cancelling():
                    raise
                with noting(rank):  # a task group would take it for a success
                    raise RuntimeError("something that this rank awaited was cancelled") from error
            if not errors:
                error.add_note(f"Raised on rank {rank} of {size}.")
                errors.append(error)
            raise

    async def be_rank(url: str, rank: int) -> T:
        joining = join(url, job="test", rank=rank, size=size, run_id=launch, token="", timeout=timeout)
        with noting(rank):
            async with joining as g:
                with noting(rank):  # before the peers hear of it
                    return await body(g)

    async with daemon() as url:
        try:
            async with asyncio.TaskGroup() as tasks:
                ranks += [tasks.create_task(be_rank(url, rank)) for rank in range(size)]
        except BaseExceptionGroup as group:
            errors.append(group.exceptions[0])
        else:
            return [rank.result() for rank in ranks]
    raise errors[0]


def run_blocking(size: int, body: Callable[[blocking.Group], T], *, timeout: float = 30.0) -> list[T]:
    """The same for code that uses `pgcomm.blocking`. Each rank is a thread, and all are waited for."""

    def call(g: Group) -> T:
        try:
            return body(blocking.Group(g))
        except StopIteration as error:  # which a future cannot hold
            raise RuntimeError("the body raised StopIteration") from error

    def in_thread(g: Group) -> Awaitable[T]:
        return asyncio.wrap_future(threads.submit(call, g))

    with ThreadPoolExecutor(max(1, integer(size, "size")), "pgcomm rank") as threads:
        return asyncio.run(run(size, in_thread, timeout=timeout))
