"""`Work`: something that has started, and can be awaited or waited for from any thread."""

import asyncio
import contextlib
import math
import threading
import types
from collections.abc import Callable, Coroutine, Generator
from time import monotonic, thread_time
from typing import Any, Generic, TypeVar

from pgcomm._base.log import log
from pgcomm._native import core
from pgcomm.errors import Error

T = TypeVar("T")

TURN = 0.001  # how long awaits may keep the caller's loop to themselves
LITTLE_ELSE = TURN / 8


class _Turn(threading.local):
    """The share of the running loop that all awaits of one thread draw on, and what the thread is at."""

    ends = 0.0
    taken = False  # and the loop has not come round since
    blocking = False  # inside `block`
    stepping = False  # inside an operation's body, which nothing else can finish meanwhile

    def take(self) -> None:
        self.ends, self.taken = monotonic() + TURN, True
        core.end_turn_at(self.ends)
        if loop := asyncio._get_running_loop():  # a forked child that unwinds its parent's stack has none
            loop.call_soon(setattr, self, "taken", False)


this_thread = _Turn()


class Unseen:
    """Logs an error when it is dropped, unless somebody has seen it."""

    __slots__ = ("error",)

    def __init__(self, error: BaseException) -> None:
        self.error: BaseException | None = error

    def report(self) -> None:
        error, self.error = self.error, None
        if error is not None:
            log.error("work that nobody awaited failed: %s: %s", type(error).__name__, error)

    __del__ = report

    def raise_if_unseen(self) -> None:
        error, self.error = self.error, None
        if error is not None:
            raise error


class Work(Coroutine[Any, Any, T], Generic[T]):
    """An operation that has started. It advances whether or not it is awaited.

    Await it, as often as you like, for its result. It is a coroutine to asyncio, so `create_task`,
    `TaskGroup`, `gather` and `wait_for` accept it. Cancelling a task that awaits it cancels the work,
    and that await ends once the library is done with the buffers.
    """

    _done = _delivered = False
    _value: T
    _error: BaseException | None = None
    _unseen: Unseen | None = None

    def done(self) -> bool:
        """Whether it has ended, by result, error or cancellation."""
        return self._done

    def cancel(self) -> bool:
        """Ask it to stop, and return at once. False if it had ended already.

        The method that started it says what that does. Await it to know that the buffers are free.
        """
        if self._done:
            return False
        self._interrupt("cancelled")
        return True

    def wait(self) -> T:
        """Block this thread until it has ended, and return its result. Ctrl-C cancels it."""
        if this_thread.stepping and not self._done:
            raise Error("a signal handler cannot wait here: it interrupted one of pgcomm's operations")
        try:
            self._block()
        except BaseException as error:
            self._abandon(error)
            raise
        return self._deliver()

    def queued(self, stream: Any = None) -> "Work[T]":
        """Ends once `stream` (default: the current one) is ordered after this work, which can still fail.

        On host arrays that is when the work is finished. Cancelling it cancels the work.
        """
        return self

    # What subclasses provide

    def _advance(self, until: float) -> bool | None:
        """Use the waiting thread to get on, at most `until` then.

        True asks for another call soon, or else `_hand_over`. Otherwise what is left goes on by itself.
        """

    def _hand_over(self) -> None:
        pass

    def _interrupt(self, reason: str) -> None:
        """Make it end soon."""

    def _take_back(self) -> "Work[Any] | None":
        """Undo a success that a cancellation keeps from its caller, if it would otherwise be lost."""
        return None

    # Ending, from any thread

    def _succeed(self, value: T) -> None:
        self._value = value
        self._done = True
        self._notify()

    def _fail(self, error: BaseException, unseen: Unseen | None = None) -> None:
        self._error, self._unseen = error, unseen
        self._done = True
        self._notify()

    def _when_done(self, callback: Callable[[], object]) -> None:
        vars(self).setdefault("_callbacks", []).append(callback)
        if self._done:
            self._notify()

    def _notify(self) -> None:
        if callbacks := vars(self).get("_callbacks"):
            with contextlib.suppress(IndexError):  # two threads may be emptying the list
                while True:
                    callbacks.pop(0)()

    # Waiting

    def __await__(self, primed: bool = False) -> Generator[Any, None, T]:
        try:
            if primed:  # by the core, so that Ctrl-C cannot come before this `try`
                yield
            if this_thread.blocking:
                return self.wait()
            if monotonic() > this_thread.ends:
                yield from self._next_turn()
            if not self._done:
                yield from self._drive()
            if not self._done:
                yield from self._sleep()
        except asyncio.CancelledError:
            yield from self._cancel_and_sleep()
            raise
        except GeneratorExit:
            raise
        except BaseException as error:
            self._abandon(error)
            raise
        return self._deliver()

    def _drive(self) -> Generator[Any, None, None]:
        """While the loop has little else to do, staying on its thread saves two wake-ups."""
        while monotonic() < this_thread.ends:  # or other tasks have used this turn up
            if not self._advance(this_thread.ends):
                return
            used = thread_time()
            yield from self._next_turn()
            if self._done:
                return
            if thread_time() - used > LITTLE_ELSE:
                break
        self._hand_over()

    @staticmethod
    def _next_turn() -> Generator[Any, None, None]:
        spent = this_thread.ends
        if this_thread.taken:
            yield
        if this_thread.ends == spent:  # else another task has taken the next turn
            this_thread.take()

    def _sleep(self) -> Generator[Any, None, None]:
        loop = asyncio.get_running_loop()
        future = loop.create_future()

        def wake() -> None:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(_resolve, future)

        self._when_done(wake)
        yield from future.__await__()

    def _block(self) -> None:
        while not self._done and self._advance(math.inf):
            pass
        if not self._done:
            ended = threading.Lock()
            ended.acquire()
            self._when_done(ended.release)
            ended.acquire()

    def _deliver(self) -> T:
        if self._error is None:
            self._delivered = True
            return self._value
        if self._unseen is not None:
            self._unseen.error = None
        raise self._error

    def _cancel_and_sleep(self) -> Generator[Any, None, None]:
        for work in self._wind_up("cancelled"):
            while not work._done:
                with contextlib.suppress(asyncio.CancelledError):
                    yield from work._sleep()

    def _abandon(self, error: BaseException) -> None:
        for work in self._wind_up(f"was interrupted by {type(error).__name__}"):
            if not this_thread.stepping:
                work._block()

    def _wind_up(self, reason: str) -> Generator["Work[Any]", None, None]:
        """Yields what must end before the interrupted caller may go on."""
        if not self._done:
            self._interrupt(reason)
            yield self
        if self._error is None and not self._delivered and (undo := self._take_back()):
            self._error = asyncio.CancelledError()
            yield undo

    # The coroutine protocol. Several tasks may run one Work, each with an await of its own.

    def send(self, value: Any) -> Any:
        return self._resume(next, self.__await__)

    def throw(self, kind: Any, value: Any = None, traceback: Any = None) -> Any:
        error = value if value is not None else kind() if isinstance(kind, type) else kind

        def cancelled_early() -> Generator[Any, None, T]:
            yield from self._cancel_and_sleep()
            raise error

        if asyncio.current_task() in getattr(self, "_runs", ()):
            return self._resume(lambda run: run.throw(error), cancelled_early)
        return self._resume(next, cancelled_early)

    def close(self) -> None:
        self.cancel()

    def _resume(
        self, step: Callable[[Generator[Any, None, T]], Any], start: Callable[[], Generator[Any, None, T]]
    ) -> Any:
        if not hasattr(self, "_runs"):
            self._runs: dict[object, Generator[Any, None, T]] = {}
        task = asyncio.current_task()
        run = self._runs.pop(task, None) or start()
        waiting_on = step(run)
        self._runs[task] = run
        return waiting_on


def _resolve(future: asyncio.Future[None]) -> None:
    if not future.done():
        future.set_result(None)


def block(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine that awaits only `Work`. Each await blocks this thread, so it needs no loop."""
    outer, this_thread.blocking = this_thread.blocking, True
    try:
        coroutine.send(None)
    except StopIteration as stop:
        return stop.value  # type: ignore[no-any-return]
    finally:
        this_thread.blocking = outer
    raise AssertionError("a blocking coroutine awaited something that is no Work")


class Promise(Work[T]):
    """Work that its maker ends, from any thread."""

    def succeed(self, value: T) -> None:
        self._succeed(value)

    def follow(self, other: Work[T]) -> None:
        """End as `other` has."""
        if other._error is None:
            self._succeed(other._value)
        else:
            self._fail(other._error, other._unseen)


def finished(value: T) -> Work[T]:
    work: Work[T] = Work()
    work._value, work._done = value, True
    return work


def failed(error: BaseException) -> Work[Any]:
    work: Work[Any] = Work()
    work._fail(error)
    return work


# What the library does with work that is not its own. Users see none of it on `Work`.


def when_done(work: Work[Any], callback: Callable[[], object]) -> None:
    """`callback` runs on whichever thread sees the work end, so it must not block."""
    work._when_done(callback)


@types.coroutine
def until_done(work: Work[Any]) -> Generator[Any, None, None]:
    """Await its end, without driving it, cancelling it or seeing its error."""
    if not work._done:
        yield from work._sleep()


async def unlogged(work: Work[T]) -> T:
    """Await it. If that is cancelled just as it fails, the failure is dropped and not logged."""
    try:
        return await work
    finally:
        if work._unseen is not None:
            work._unseen.error = None


def succeeded(work: Work[Any]) -> bool:
    return work._done and work._error is None


def advance(work: Work[Any], until: float) -> bool:
    """Use this thread to get on with it. After True, do so again soon, or call `hand_over`."""
    return bool(work._advance(until))


def hand_over(work: Work[Any]) -> None:
    work._hand_over()


def interrupt(work: Work[Any], reason: str) -> None:
    work._interrupt(reason)


def abandon(work: Work[Any], error: BaseException) -> None:
    """Cancel it because `error` has interrupted its caller, and block until its buffers are free."""
    work._abandon(error)
