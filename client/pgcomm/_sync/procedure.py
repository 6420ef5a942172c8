"""What the procedures of several operations share.

A procedure is a coroutine that awaits only `Work`, so `pgcomm.blocking` can run it without a loop. It runs on
its caller's thread, because current CUDA streams belong to threads, and so may the iterators and callbacks
that the caller hands in.
"""

import asyncio
import contextlib
import inspect
import time
from collections.abc import Coroutine, Generator, Iterable, Iterator
from typing import Any, TypeVar

from pgcomm._api.dispatch import LONGEST_LABEL
from pgcomm._api.group import Group
from pgcomm._runtime.work import TURN, Work, finished, this_thread
from pgcomm.errors import Error
from pgproto.text import printable

T = TypeVar("T")


class Collective(Coroutine[Any, Any, T]):
    """A coroutine in which peers take part. Unlike a bare one, it sees a cancel before its first step."""

    def __init__(self, coroutine: Coroutine[Any, Any, T]) -> None:
        self._coroutine = coroutine

    def __await__(self) -> Generator[Any, None, T]:
        return self._coroutine.__await__()

    def send(self, value: Any) -> Any:
        return self._coroutine.send(value)

    def throw(self, kind: Any, value: Any = None, traceback: Any = None) -> Any:
        error = kind if value is None else value
        if inspect.getcoroutinestate(self._coroutine) == inspect.CORO_CREATED:
            try:
                self._coroutine.send(None)  # as far as its first wait, where its handlers are in force
            except (StopIteration, Error):
                raise error from None
        return self._coroutine.throw(error)

    def close(self) -> None:
        self._coroutine.close()


def pause() -> Work[None]:
    """Await it between steps of computing: it gives the caller's loop a turn if one is due."""
    return finished(None)


def turn_is_over() -> bool:
    return time.monotonic() > this_thread.ends


class Turns:
    """For a long loop in Python: `if turns.over(): await turns.next()`."""

    def __init__(self) -> None:
        self._ends = time.monotonic() + TURN

    def over(self) -> bool:
        return time.monotonic() > self._ends

    async def next(self) -> None:
        time.sleep(0)  # some 60 µs, in which a thread that waits for the GIL can wake up and take it
        await pause()
        self._ends = time.monotonic() + TURN


async def settle(works: Iterable[Work[Any]]) -> None:
    """Wait until the operations of a failed generation are done with their buffers."""
    interruption: BaseException | None = None
    for work in works:
        if not work.done():
            try:
                await work
            except Error:
                pass
            except (asyncio.CancelledError, KeyboardInterrupt) as error:
                interruption = error
        with contextlib.suppress(Error, asyncio.CancelledError):
            work.wait()  # it has ended, and its error now counts as seen
    if interruption is not None:
        raise interruption


def label(text: str) -> str:
    return printable(text, LONGEST_LABEL)[:LONGEST_LABEL]


def describe(error: BaseException) -> str:
    return printable(f"{type(error).__name__}: {error}".removesuffix(": "))


@contextlib.contextmanager
def all_or_none(group: Group, title: str) -> Iterator[None]:
    """One rank cannot withdraw from a series of collectives any more than from a single one."""
    try:
        yield
    except Error:
        raise
    except BaseException as error:
        group.abort(f"{title} was stopped by {describe(error)}")
        raise


@contextlib.contextmanager
def checking_arguments(group: Group) -> Iterator[None]:
    """A refused procedure uses up a sequence number, as a refused collective does, by making one."""
    try:
        yield
    except (TypeError, ValueError):
        with contextlib.suppress(TypeError):
            group.broadcast_object(object(), root=group.rank)
        raise
