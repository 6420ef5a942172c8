"""What the core leaves to Python in one generation: the bodies of operations, and what follows a failure.

The caller's thread steps a body at the call and while it waits. The background thread takes the core's
events, steps the bodies that nobody waits for, and ends operations after a failure.
"""

import asyncio
import threading
from collections.abc import Callable
from time import monotonic
from typing import Any, Protocol

from pgcomm._native import core
from pgcomm._runtime import fork
from pgcomm._runtime.background import Background
from pgcomm._runtime.operation import Operation
from pgcomm._runtime.steps import Disagreement, LinkFailure
from pgcomm._runtime.work import TURN, Unseen, abandon, advance, hand_over, this_thread, when_done
from pgcomm.errors import Error, ExpelledError, GroupError, restate

AnyOperation = Operation[Any]
Trouble = Disagreement | LinkFailure | TimeoutError

POLL = 0.05  # how often a shielded body is stepped anyway, since it watches the clock itself


class Supervisor(Protocol):
    """Decides what trouble means. None of these may block."""

    def explain(self, operation: AnyOperation, *trouble: Any) -> Trouble:
        """The trouble that the core has met."""

    def trouble(self, operation: AnyOperation, cause: Trouble) -> None:
        """The operation cannot go on. It stays pending until `Engine.fail` brings the verdict."""

    def gave_up(self, operation: AnyOperation | None, reason: str) -> Error:
        """This rank ends the generation. Returns the error for its other operations."""

    def waiting(self, operations: list[AnyOperation]) -> None:
        """These have waited long. Called when that changes."""

    def open_link(self, lane: int, messages: bool, peer: int) -> None: ...


class Engine:
    def __init__(self, background: Background, supervisor: Supervisor, native: core.Engine) -> None:
        """On the background thread."""
        self.core = native
        self.failed = False  # and what could still finish has had its chance
        self.unseen: Unseen | None = None
        self._background = background
        self._supervisor = supervisor
        self._failures: list[Error] = []
        self._stepper: dict[None, object] = {}  # a lock that Ctrl-C cannot leave taken
        self._bodies: dict[AnyOperation, None] = {}  # that the background thread looks after
        self._timer: asyncio.TimerHandle | None = None
        self._on_stop: Callable[[], object] | None = None
        background.loop.add_reader(native.fileno(), self.attend)
        fork.tell_in_child(self)

    # From any thread

    @property
    def failure(self) -> Error | None:
        return self._failures[0] if self._failures else None

    def pending(self) -> list[AnyOperation]:
        return [operation for operation in self.core.pending() if not operation.quiet]

    def wake(self) -> None:
        """Have the bodies stepped."""
        self.core.announce()

    def fail(self, error: Error) -> None:
        """End every operation, now and later, with `error`. The first failure stands."""
        if not self._failures:
            self._failures.append(error)
        self.core.halt()
        self.wake()

    def give_up(self, reason: str, operation: AnyOperation | None = None) -> None:
        """End the generation with this rank at fault, unless it has ended."""
        self.fail(self.failure or self._supervisor.gave_up(operation, reason))

    def abandon_since(self, time: float, error: BaseException) -> None:
        """Cancel what this thread has started since then, because `error` has interrupted it."""
        for operation in self.pending():
            if (
                operation.thread == threading.get_ident()
                and operation.started >= time
                and not operation.stands_in
            ):
                abandon(operation, error)

    def refuse(self, operation: AnyOperation, failure: Error | None = None) -> None:
        """End it with `failure`, or else with the generation's."""
        if self.failure is None:
            operation.spoil(Error("this group is closed"), None)
        else:
            self._spoil(operation, failure or self.failure)
        operation.forget_body()
        operation.tell_waiters()

    def advance(self, operation: AnyOperation, until: float) -> bool:
        """True if only the time ran out. Otherwise it has ended, or goes on by itself."""
        if self._background.inherited:
            raise Error(fork.MESSAGE)
        while not operation.drive(until):
            if operation.done():
                return False
            if not (operation.paused and self.step(operation)):
                break
            if operation.done():
                return False
            if (awaited := operation.awaited) is None:
                if monotonic() >= until:
                    return True
            elif not awaited:
                break
            elif awaited[0] is not operation:
                if advance(awaited[0], until):
                    return True
                if not awaited[0].done():
                    break
        else:
            return True
        hand_over(operation)
        return False

    def step(self, operation: AnyOperation) -> bool:
        """Step its body once, unless it has none or a thread is stepping one already."""
        return operation.body is not None and self._exclusively(self._step, operation)

    def forked(self) -> None:
        self._failures = [Error(fork.MESSAGE)]
        self.failed = True
        self.unseen = Unseen(self._failures[0])
        self.unseen.error = None

    def _exclusively(self, action: Callable[[Any], object], argument: Any) -> bool:
        claim: list[None] = []
        outer = this_thread.stepping
        try:
            this_thread.stepping = True
            if self._stepper.setdefault(None, claim) is not claim:
                return False
            action(argument)
            del self._stepper[None]
        except BaseException as error:  # Ctrl-C, say, somewhere in the middle of a step
            if self._stepper.get(None) is claim:
                try:
                    self.give_up(f"was interrupted by {type(error).__name__}")
                finally:
                    del self._stepper[None]
            raise
        finally:
            this_thread.stepping = outer  # no call comes before it, since Ctrl-C can follow any
        return True

    def _step(self, operation: AnyOperation) -> None:
        body: Any = operation.body
        if body is None or operation.done() or not operation.begun:
            return
        if body.gi_frame is None:  # it raised, and now waits for the verdict like any other
            operation.shielded, operation.awaited = False, ()
            return
        try:
            operation.awaited = next(body)
        except StopIteration as stop:
            if operation.cancelled:
                self._spoil(operation, asyncio.CancelledError())
            else:
                operation.finish(stop.value)
            if operation.awaited:  # it may refer to itself
                operation.forget_body()
        except (Disagreement, LinkFailure) as cause:
            operation.shielded, operation.awaited = False, ()
            self._hold(operation, cause)
        except Exception as error:
            if isinstance(error, GroupError | ExpelledError):  # a verdict that the body has learned
                self.fail(error)
            self.give_up(f"raised {type(error).__name__}: {error}", operation)
            self._spoil(operation, error)

    def _hold(self, operation: AnyOperation, cause: Trouble) -> None:
        if not operation.troubled and self.failure is None:
            operation.troubled = True
            self._supervisor.trouble(operation, cause)

    def _spoil(self, operation: AnyOperation, error: BaseException) -> None:
        if operation.cancelled or operation.quiet:
            operation.spoil(asyncio.CancelledError(), None)
            return
        if isinstance(error, Error):
            error = restate(error, "" if operation.title in str(error) else f"{operation.title} failed")
        self.unseen = self.unseen or Unseen(restate(error) if isinstance(error, Error) else error)
        operation.lane.unseen = self.unseen
        operation.spoil(error, self.unseen)

    # On the background thread

    def stop(self, then: Callable[[], object]) -> None:
        """After `fail`: free the core once nothing is pending."""
        self._on_stop = then
        self.wake()

    def attend(self) -> None:
        for operation in self.core.events():
            self._take(operation)
        while wanted := self.core.next_wanted():
            self._supervisor.open_link(*wanted)
        if (slow := self.core.slow()) is not None:
            self._supervisor.waiting(slow)
        if self._timer is not None:
            self._timer.cancel()
        if not self._exclusively(self._step_all, None):
            self._timer = self._background.loop.call_later(TURN, self.attend)
        elif any(operation.shielded for operation in self._bodies):
            self._timer = self._background.loop.call_later(POLL, self.attend)
        elif self._on_stop is not None and self.core.idle():
            self._background.loop.remove_reader(self.core.fileno())
            self.core.stop()
            self._on_stop()

    def _take(self, operation: AnyOperation) -> None:
        if operation.done():
            self._bodies.pop(operation, None)
            operation.forget_body()
            operation.tell_waiters()
            return
        if (trouble := operation.trouble) is not None:
            parent = operation.parent and operation.parent()
            self._hold(parent or operation, self._supervisor.explain(operation, *trouble))
        if operation.body is None and operation.doubtful_origins:
            operation.resume_to_compare_tasks()
        if operation.body is not None:
            operation.watch()
            self._bodies[operation] = None

    def _step_all(self, _: None) -> None:
        failure = self.failure
        if failure is not None:
            self.core.halt()
            self._bodies.update((each, None) for each in self.core.pending() if each.body and each.begun)
        for operation in list(self._bodies):
            self._step(operation)
            if operation.done():
                del self._bodies[operation]
            elif operation.awaited is None:
                self.wake()
            elif operation.awaited is not operation.registered:
                operation.registered = operation.awaited
                for work in operation.awaited:
                    when_done(work, self.wake)
                self.core.hand_over()
        if failure is not None:
            if not self.failed:
                self.failed = True
                self.wake()  # for the shielded bodies to see it
            for operation in self.core.pending():
                if not (operation.shielded or operation.guarded):
                    self._spoil(operation, failure)
                    operation.forget_body()
