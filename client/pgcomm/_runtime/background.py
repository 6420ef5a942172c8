"""The library's one thread. It talks to the daemon, opens links, and drives work that no caller drives.

It has a loop of its own, so a caller whose loop is busy, or who has none, still sends heartbeats.
It runs only while something uses it.
"""

import asyncio
import atexit
import contextlib
import os
import sys
import threading
from collections.abc import Callable, Coroutine, Iterator
from types import TracebackType
from typing import Any, Generic, Protocol, TypeVar

import uvloop

from pgcomm._runtime import fork
from pgcomm._runtime.work import Unseen, Work
from pgcomm.errors import Error

T = TypeVar("T")


class Background:
    _lock = threading.RLock()
    _current: "Background | None" = None

    def __init__(self) -> None:
        self.loop = uvloop.new_event_loop()
        self.inherited = False
        self.at_exit: dict[Callable[[], Coroutine[Any, Any, None]], None] = {}
        self._users = 0
        self._tasks: set[asyncio.Task[Any]] = set()
        self._last_act: Callable[[], object] | None = None
        fork.tell_in_child(self)
        threading.Thread(target=self._run, name="pgcomm", daemon=True).start()

    @classmethod
    def acquire(cls) -> "Background":
        with cls._lock:
            if cls._current is None:
                cls._current = cls()
            cls._current._users += 1
            return cls._current

    def release(self, then: Callable[[], object] = lambda: None) -> None:
        """Call on this thread. If that ends it, `then` runs once its descriptors are closed."""
        with self._lock:
            self._users -= 1
            if not self._users:
                Background._current, self._last_act = None, then
                self.loop.stop()
                return
        then()

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Call on this thread, to keep it from ending meanwhile."""
        with self._lock:
            self._users += 1
        try:
            yield
        finally:
            self.release()

    def call(self, action: Callable[..., object], *arguments: Any) -> None:
        """Run `action` on this thread, unless that has ended."""
        if not self.inherited:
            with contextlib.suppress(RuntimeError):
                self.loop.call_soon_threadsafe(action, *arguments)

    def spawn(self, coroutine: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Call on this thread. The task is kept until it ends, and cancelled if the thread ends first."""
        task = self.loop.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def forked(self) -> None:
        self.inherited = True

    def _run(self) -> None:
        self.loop.run_forever()
        for task in self._tasks:
            task.cancel()
        self.loop.run_until_complete(self._drain())
        self.loop.close()
        assert self._last_act is not None
        self._last_act()

    async def _drain(self) -> None:
        await asyncio.gather(*self._tasks, return_exceptions=True)


class Task(Work[T]):
    """A coroutine that runs on the background thread. Cancelling the work cancels the coroutine."""

    __slots__ = ("_background", "_task", "_undo")

    def __init__(
        self, coroutine: Coroutine[Any, Any, T], undo: Callable[[T], Work[Any]] | None = None
    ) -> None:
        super().__init__()
        self._undo = undo
        self._background = Background.acquire()
        self._background.call(self._start, coroutine)

    def _start(self, coroutine: Coroutine[Any, Any, T]) -> None:
        self._task = self._background.spawn(coroutine)
        self._task.add_done_callback(lambda _: self._background.release(then=self._settle))

    def _settle(self) -> None:
        task = self._task
        del self._task
        if task.cancelled():
            self._fail(asyncio.CancelledError())
        elif error := task.exception():
            self._fail(error.with_traceback(None) if isinstance(error, Error) else error, Unseen(error))
        else:
            self._succeed(task.result())

    def _interrupt(self, reason: str) -> None:
        # One turn later, so that the coroutine has begun and its clean-up runs.
        self._background.call(self._background.loop.call_soon, self._cancel_task)

    def _cancel_task(self) -> None:
        if (task := getattr(self, "_task", None)) and not task.cancelling():
            task.cancel()

    def _take_back(self) -> Work[Any] | None:
        return None if self._undo is None else self._undo(self._value)


class Resource(Protocol):
    def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> Work[None]: ...


R = TypeVar("R", bound=Resource)


class Opening(Task[R], Generic[R]):
    """Work that opens something. Await it, or use it in `async with` to have that closed as well."""

    __slots__ = ()

    def __init__(self, coroutine: Coroutine[Any, Any, R]) -> None:
        super().__init__(
            coroutine, undo=lambda opened: opened.__aexit__(None, asyncio.CancelledError(), None)
        )

    async def __aenter__(self) -> R:
        return await self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        await self._value.__aexit__(None, error, None)


class _AtExit:
    """Closes what is open after the last `atexit` hook, since any of them may still use it.

    Python drops its hooks when it has run them all, and before it stops threads.
    """

    _exiting = False  # a forked child may drop them without running them

    def __call__(self) -> None:
        self._exiting = True
        if uncaught_error() is not None:  # the peers must hear of it, and not pair with a hook's collective
            close_all()

    def __del__(self) -> None:
        if self._exiting:
            close_all()


def uncaught_error() -> BaseException | None:
    """At exit: the exception that ended the program."""
    return None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)


def close_all() -> None:
    """Close every group, store, publisher and subscription that this process has open.

    It is for a notebook that has lost the handle of one.
    """

    async def close_each(background: Background) -> None:
        await asyncio.gather(*(close() for close in list(background.at_exit)), return_exceptions=True)

    if (background := Background._current) and background.at_exit:
        Task(close_each(background)).wait()


def _start_afresh() -> None:
    # The parent's loop stays referenced: closing it here would unregister the parent's descriptors.
    _inherited.append(Background._current)
    Background._current, Background._lock = None, threading.RLock()


_inherited: list[Background | None] = []
atexit.register(_AtExit())
os.register_at_fork(after_in_child=_start_afresh)
