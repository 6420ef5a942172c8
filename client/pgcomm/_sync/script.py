"""Procedures of several operations, written once for callers that await and callers that block.

A script is a generator that yields what it waits for. It runs on its caller's thread, because current CUDA
streams belong to threads, and so may the iterators and callbacks that the caller hands in.
"""

import asyncio
import contextlib
import inspect
from collections.abc import Awaitable, Coroutine, Generator, Iterable, Iterator
from typing import Any, TypeVar

from pgcomm._api.dispatch import LONGEST_LABEL
from pgcomm._api.group import Group
from pgcomm._base.errors import Error
from pgcomm._runtime.work import Work, finished
from pgproto.text import printable

T = TypeVar("T")
Script = Generator[Awaitable[Any], Any, T]


async def run(script: Script[T], blocking: bool = False) -> T:
    resume: Any = script.send
    outcome: Any = None
    while True:
        try:
            awaited = resume(outcome)
        except StopIteration as stop:
            return stop.value  # type: ignore[no-any-return]
        try:
            resume, outcome = script.send, awaited.wait() if blocking else await awaited
        except GeneratorExit:
            raise
        except BaseException as error:
            resume, outcome = script.throw, error


class Collective(Coroutine[Any, Any, T]):
    """Runs a script in which peers take part. Unlike `run`, it sees a cancel before its first step."""

    def __init__(self, script: Script[T]) -> None:
        self._run = run(script)

    def __await__(self) -> Generator[Any, None, T]:
        return self._run.__await__()

    def send(self, value: Any) -> Any:
        return self._run.send(value)

    def throw(self, kind: Any, value: Any = None, traceback: Any = None) -> Any:
        error = kind if value is None else value
        if inspect.getcoroutinestate(self._run) == inspect.CORO_CREATED:
            try:
                self._run.send(None)  # as far as its first wait, where its handlers are in force
            except (StopIteration, Error):
                raise error from None
        return self._run.throw(error)

    def close(self) -> None:
        self._run.close()


def block(script: Script[T]) -> T:
    """For a script that yields only `Work`. It never awaits, so it needs no loop and ends in one step."""
    try:
        run(script, blocking=True).send(None)
    except StopIteration as stop:
        return stop.value  # type: ignore[no-any-return]
    raise AssertionError("a blocking script awaited")


def wait(awaited: Awaitable[T]) -> Script[T]:
    return (yield awaited)  # type: ignore[no-any-return]


def pause() -> Script[None]:
    """Between steps of computing: gives the caller's loop a turn if one is due."""
    yield finished(None)


def settle(works: Iterable[Work[Any]]) -> Script[None]:
    """Wait until the operations of a failed generation are done with their buffers."""
    interruption: BaseException | None = None
    for work in works:
        if not work.done():
            try:
                yield work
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


def all_or_none(group: Group, title: str, script: Script[T]) -> Script[T]:
    """One rank cannot withdraw from a series of collectives any more than from a single one."""
    try:
        return (yield from script)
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
