"""The life of an operation: its turn in its lane, its steps, and how it ends. It knows no threads."""

import asyncio
import functools
import math
from time import monotonic
from typing import Any, Protocol

from pgcomm._base.errors import Error, ExpelledError, GroupError, restate
from pgcomm._runtime.operation import Operation
from pgcomm._runtime.steps import ELSEWHERE, STEP, Disagreement, LinkFailure, Nap, Signal
from pgcomm._runtime.work import TURN, Unseen
from pgcomm._transport.loans import Seal

REVIEW = 0.05  # how often deadlines are looked at

AnyOperation = Operation[Any]


class Supervisor(Protocol):
    """Decides what trouble means. Called by whichever thread drives, so it must not block."""

    def trouble(self, operation: AnyOperation, cause: Disagreement | LinkFailure | TimeoutError) -> None:
        """The operation cannot go on. It stays pending until `Engine.fail` brings the verdict."""

    def gave_up(self, operation: AnyOperation | None, deed: str) -> Error:
        """This rank ends the generation. Returns the error for its other operations."""

    def waiting(self, operations: list[AnyOperation], now: float) -> None:
        """These have started and not ended. Called every so often, and once more when there are none."""


class Stepper:
    """Its private methods are for one driver at a time."""

    def __init__(self, supervisor: Supervisor) -> None:
        self.failure: Error | None = None
        self.failed = False  # and what could still finish has had its chance
        self.unseen: Unseen | None = None
        self.seal = Seal()
        self._supervisor = supervisor
        self._pending: dict[AnyOperation, None] = {}
        self._running: list[AnyOperation] = []
        self._review_at = 0.0
        self._reviewed_some = False

    def pending(self) -> list[AnyOperation]:
        return list(self._pending)

    def started(self) -> list[AnyOperation]:
        """The pending operations that do not queue behind another."""
        return [operation for operation in self.pending() if operation.begun]

    def _enqueue(self, operation: AnyOperation) -> bool:
        """True if it need not wait for another."""
        if operation.peers is None:
            lane = operation.lane
            operation.seq = lane.next_seq
            lane.next_seq += 1
            lane.queue.append(operation)
            if len(lane.queue) > 1:
                return False
        self._start(operation)
        return True

    def _start(self, operation: AnyOperation) -> None:
        if operation.seq is not None:
            operation.lane.wire.stamp = operation.signature.digest + operation.seq
        operation.begun = True
        self._running.append(operation)

    def _pass(self) -> bool:
        """Step each operation once. If that takes long, the next pass begins with those left out."""
        running, moved, until = self._running, False, monotonic() + STEP
        for operation in running.copy():
            if not operation._done and self._step(operation):
                moved = True
                if monotonic() > until:
                    if operation in running:
                        after = running.index(operation) + 1
                        running[:] = running[after:] + running[:after]
                    break
        return moved

    def _step(self, operation: AnyOperation) -> bool:
        try:
            state = next(operation.steps)
        except StopIteration as stop:
            self._end(operation, None, stop.value)
            return True
        except (Disagreement, LinkFailure) as cause:
            # Its traceback holds the body's arrays, which a peer may be reading until they are recalled.
            operation.shielded, operation.cause = False, cause
            self._hold(operation, cause)
            return True
        except Exception as error:
            if isinstance(error, GroupError | ExpelledError):  # a verdict that the body has learned
                self.failure = self.failure or error
            self._end(operation, error)
            self._give_up(operation, f"raised {type(error).__name__}: {error}")
            return True
        if state is operation.stuck:
            return state is None
        if type(state) is Nap:
            self._running.remove(operation)
            operation.stuck = ELSEWHERE
            state.end = functools.partial(self._resume, operation)
        elif state is Signal.SHIELD:
            operation.shielded = True
        elif state is Signal.DETACH:
            self._leave_lane(operation)
        else:
            operation.stuck = state
        return True

    def _resume(self, operation: AnyOperation) -> None:
        if not operation._done:
            self._running.append(operation)

    def _leave_lane(self, operation: AnyOperation) -> None:
        queue = operation.lane.queue
        if queue and queue[0] is operation:
            queue.popleft()
            if queue and not self.failed:
                self._start(queue[0])

    def _end(self, operation: AnyOperation, error: BaseException | None, value: Any = None) -> None:
        if error is None and not operation.cancelled:
            past = (operation.seq, operation.signature, operation.site, operation.started)
            operation.lane.history.append(past)
            operation._succeed(operation._value if value is None else value)
        else:
            self._spoil(operation, error)
        self._pending.pop(operation, None)
        if operation in self._running:
            self._running.remove(operation)
        self._leave_lane(operation)

    def _spoil(self, operation: AnyOperation, error: BaseException | None) -> None:
        """`error` is None only for a cancellation that harms nobody."""
        if error is not None:
            self.seal.recall()
        if not operation.steps.gi_running:  # type: ignore[attr-defined]
            operation.steps.close()
        operation._value = operation.cause = None
        if operation.cancelled or error is None:
            operation._fail(asyncio.CancelledError())
            return
        if isinstance(error, Error):
            error = restate(error, "" if operation.title in str(error) else f"{operation.title} failed")
        self.unseen = self.unseen or Unseen(restate(error) if isinstance(error, Error) else error)
        operation._fail(error, self.unseen)

    def _hold(self, operation: AnyOperation, cause: Disagreement | LinkFailure | TimeoutError) -> None:
        if self.failed and not operation.shielded:
            self._end(operation, self.failure)
            return
        self._supervisor.trouble(operation, cause)
        operation.deadline = math.inf
        if not operation.shielded and operation in self._running:
            operation.stuck = ELSEWHERE
            self._running.remove(operation)

    def _cancel(self, request: tuple[AnyOperation, str]) -> None:
        operation, deed = request
        if operation._done:
            return
        operation.cancelled = True
        if operation.withdraw is not None and operation.withdraw():
            self._end(operation, None)
        else:
            self._give_up(operation, deed)

    def _give_up(self, operation: AnyOperation | None, deed: str) -> None:
        if self.failure is None:
            self.failure = self._supervisor.gave_up(operation, deed)
        self._fail_all()

    def _finish_what_can_and_fail(self, _: None) -> None:
        # What has arrived is sound. An operation that needs no more ends as it did on the other ranks.
        until = monotonic() + TURN
        while self._running and not self.failed and self._pass() and monotonic() < until:
            pass
        self._fail_all()

    def _fail_all(self) -> None:
        self.failed = True
        self.seal.recall()
        for operation in self.pending():
            alive = operation.steps.gi_frame is not None  # type: ignore[attr-defined]
            if operation._done:
                self._pending.pop(operation, None)
            elif not (operation.shielded and alive):
                self._end(operation, self.failure)
        self._running[:] = [operation for operation in self._running if not operation._done]

    def _review(self, now: float) -> None:
        self._review_at = now + REVIEW
        for operation in self.pending() if not self.failed else ():
            if operation.deadline > now:
                self._review_at = min(self._review_at, operation.deadline)
            elif operation.peers is not None or operation.seq is not None:  # else it is in the inbox
                self._hold(operation, TimeoutError())
        started = self.started()
        if started or self._reviewed_some:
            self._supervisor.waiting(started, now)
        self._reviewed_some = bool(started)
