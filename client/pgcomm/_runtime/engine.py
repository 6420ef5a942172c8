"""Decides which thread steps the operations of one generation, and when.

A hop between threads costs more than a small collective, so the caller's thread drives: briefly at the
call, and then while it waits. The background thread takes over what is left, and sleeps on the links'
descriptors when nothing can move. One thread drives at a time, and nobody ever waits for that right:
what cannot be done at once goes into the inbox.
"""

import asyncio
import contextvars
import ctypes
import functools
import math
import operator
from collections import deque
from collections.abc import Callable
from time import monotonic
from typing import Any, TypeVar

import numpy as np

from pgcomm._base.errors import Error
from pgcomm._base.signature import Signature, Site
from pgcomm._runtime import fork
from pgcomm._runtime.background import Background
from pgcomm._runtime.operation import Lane, Operation
from pgcomm._runtime.stepper import AnyOperation, Stepper, Supervisor
from pgcomm._runtime.steps import ENDED, STEP, Steps, raising
from pgcomm._runtime.work import TURN, Unseen, Work, finished
from pgcomm._transport.link import CHUNK, Link

T = TypeVar("T")

# How often a driver polls with nothing moving before it sleeps. Polls are counted, not timed: with more
# ranks than cores, the time goes to the peers that it waits for.
SPIN = 250
EAGER_POLLS = 1  # of those, the ones before it begins to give its core away
TICK = 0.001  # how soon the background thread notices work that nobody drives
ALERT = 0.02  # how long it ticks that fast after the last call
SLOWEST_TICK = 0.2

_give_way = ctypes.CDLL(None).sched_yield  # unlike os.sched_yield in Python 3.11, this frees the GIL
_stuck_on_links = operator.attrgetter("stuck")


class Engine(Stepper):
    def __init__(self, background: Background, supervisor: Supervisor) -> None:
        super().__init__(supervisor)
        self._background = background
        self._driver: dict[None, object] = {}  # a lock that Ctrl-C cannot leave taken
        self._inbox: deque[tuple[Callable[[Any], object], Any]] = deque()
        self._called_at = self._driven_at = 0.0
        self._alert = self._out_of_time = False
        self._idle_polls = 0
        self._watched: list[Link] = []
        self._timer: asyncio.TimerHandle | None = None
        self._pause = TICK
        # Overflow in a reduction must not warn or raise on one rank only, whatever the caller has set.
        self._context = contextvars.Context()
        self._context.run(np.seterr, all="ignore")
        fork.tell_in_child(self)

    # From any thread

    def submit(self, operation: AnyOperation) -> None:
        try:
            self._pending[operation] = None
            self._called_at = operation.started
            if self._inbox or not self._exclusively(self._admit, operation):
                self._post(self._admit, operation)
            elif operation.bulky:
                self.wake()
            elif self._running:
                self._be_alert()
        except BaseException as error:  # Ctrl-C: the caller will never get this operation
            self.interrupt(operation, f"was interrupted by {type(error).__name__}")
            raise

    def perform(
        self, lane: Lane, signature: Signature, steps: Steps[Any], site: Site, timeout: float, result: T
    ) -> Work[T] | None:
        """Run a small collective that only uses links, if nothing else is going on. None if something is.

        One that ends within the call needs no `Operation`, which would cost as much as a small exchange.
        """
        try:
            if self._driver.setdefault(None, steps) is not steps:
                return None
            if self._pending or self._inbox or self.failure is not None:
                return None
            seq = lane.next_seq
            lane.wire.stamp = signature.digest + seq
            self._driven_at = started = monotonic()
            rest, run = steps, self._context.run
            try:
                while (state := run(next, steps, ENDED)) is None and monotonic() < started + STEP:
                    pass
            except Exception as error:
                rest, state = raising(error), None
            if state is ENDED:
                lane.next_seq = seq + 1
                lane.history.append((seq, signature, site, started))
                return finished(result)
            operation: Operation[T] = Operation(lane, signature, rest, site, timeout, result)
            self._pending[operation] = None
            self._called_at = started
            self._enqueue(operation)
            self._idle_polls = 0
            self._be_alert()
            return operation
        except BaseException as error:  # Ctrl-C, perhaps with a message half sent
            if self._driver.get(None) is steps:
                self._give_up(None, f"was interrupted by {type(error).__name__}")
            raise
        finally:
            if self._driver.get(None) is steps:
                del self._driver[None]

    def drive(self, operation: AnyOperation, until: float) -> bool:
        """True if only the time ran out. The caller then drives again soon, or calls `wake`."""
        drove = not operation.bulky and self._exclusively(self._drive, (operation, until, SPIN))
        if drove and self._out_of_time and self._alert:
            return True
        if not operation._done or self._inbox or (self._running and not self._alert):
            self.wake()
        return False

    def interrupt(self, operation: AnyOperation, deed: str) -> None:
        self._post(self._cancel, (operation, deed))

    def take_back(self, operation: AnyOperation) -> Work[None]:
        taken_back: Work[None] = Work()

        def act(_: None) -> None:
            if operation.withdraw is not None and not operation.withdraw():
                self._give_up(operation, "cancelled")
            taken_back._succeed(None)

        self._post(act, None)
        return taken_back

    def fail(self, error: Error) -> None:
        """End every operation, now and later, with `error`. The first failure stands."""
        self.failure = self.failure or error
        self._post(self._finish_what_can_and_fail, None)

    def give_up(self, deed: str) -> None:
        """End the generation with this rank at fault, unless a cancel was asked for earlier."""
        self._post(functools.partial(self._give_up, None), deed)

    def fail_in_turn(self, error: Error) -> None:
        """Like `fail`, but a cancel that was asked for earlier stays the cause."""
        self._post(self.fail, error)

    def when_quiet(self, action: Callable[[], object]) -> None:
        """Run `action` on the background thread, after all that was posted, with no link being watched."""

        def unwatched() -> None:
            self._unwatch()
            action()
            self._attend(0)

        self._post(self._background.call, unwatched)

    def wake(self) -> None:
        self._background.call(self._attend, SPIN)

    def forked(self) -> None:
        self.failure = Error(fork.MESSAGE)
        self.failed = True
        self.unseen = Unseen(self.failure)
        self.unseen.error = None
        self._context = contextvars.Context()  # another thread may have been inside the old one
        for state in (self._driver, self._inbox, self._pending, self._running):
            state.clear()

    def _be_alert(self) -> None:
        """Have the background thread look soon whether anybody drives."""
        if not self._alert:
            self._alert = True
            self._background.call(self._schedule, TICK)

    def _post(self, action: Callable[[Any], object], argument: Any) -> None:
        self._inbox.append((action, argument))
        self._exclusively(self._empty_inbox, None)
        if self._inbox or self._running:
            self.wake()

    def _exclusively(self, action: Callable[[Any], object], argument: Any) -> bool:
        """Run `action` as the driver, unless there is one."""
        claim: list[None] = []
        try:
            if self._driver.setdefault(None, claim) is not claim:
                return False
            self._context.run(action, argument)
        except BaseException as error:  # Ctrl-C, say, somewhere in the middle of a step
            if self._driver.get(None) is claim:
                self._give_up(None, f"was interrupted by {type(error).__name__}")
            raise
        finally:
            if self._driver.get(None) is claim:
                del self._driver[None]
        return True

    # As the driver

    def _empty_inbox(self, _: None = None) -> None:
        while self._inbox:
            action, argument = self._inbox.popleft()
            action(argument)

    def _admit(self, operation: AnyOperation) -> None:
        if operation._done:
            return
        if self.failure is not None:
            self._end(operation, self.failure)
            return
        if not self._enqueue(operation):
            return
        self._idle_polls = 0
        # A burst of calls must not copy much, since the loop gets no turn between them.
        if operation.nbytes <= CHUNK:
            while self._step(operation) and not operation._done and operation.stuck is None:
                if monotonic() > operation.started + STEP:
                    break
        elif operation.peers is not None:
            self._step(operation)  # fixes its order among the messages
        if not operation._done:
            self._driven_at = operation.started  # an await may follow at once: leave it to that

    def _drive(self, job: tuple[AnyOperation | None, float, int]) -> None:
        """Step all that can run, until `awaited` ends, the time is up, or `spin` polls have moved nothing."""
        awaited, until, spin = job
        running = self._running
        self._out_of_time = False
        while True:
            if self._inbox:
                self._empty_inbox()
            moved = self._step(running[0]) if len(running) == 1 else self._pass()
            self._idle_polls = idle_polls = 0 if moved else self._idle_polls + 1
            if not running or (awaited is not None and awaited._done):
                return
            now = self._driven_at = monotonic()
            if now >= self._review_at:
                self._review(now)
            if idle_polls > spin:
                return
            if now >= until:
                self._out_of_time = True
                return
            if idle_polls > EAGER_POLLS:
                if not any(map(_stuck_on_links, running)):
                    return  # they wait for the background thread, and spinning would only delay it
                _give_way()

    # On the background thread

    def _attend(self, spin: int) -> None:
        self._unwatch()
        if spin:
            self._pause = TICK
        if not self._exclusively(self._drive_and_park, spin):
            self._schedule(TICK)

    def _tick(self) -> None:
        self._timer = None
        if monotonic() - self._driven_at < TICK and not self._watched:
            # Callers are driving, and each tick takes the GIL from them.
            self._timer = self._background.loop.call_later(4 * TICK, self._tick)
        else:
            self._attend(0)

    def _drive_and_park(self, spin: int) -> None:
        loop = self._background.loop
        self._drive((None, monotonic() + TURN, spin))
        busy = self._out_of_time
        self._driven_at = 0.0
        if not busy:
            self._watched = list({link: None for each in self._running for link in each.stuck or () if link})
            for link in self._watched:
                link.watch(loop, self._woken)
        if busy or self._pass() or self._inbox:  # a peer may have acted just before we began to watch
            self._unwatch()
            self._alert = True
            self._background.call(self._attend, SPIN)
            return
        now = monotonic()
        if now >= self._review_at:
            self._review(now)
        if now - self._called_at < ALERT and not self.failed:
            self._schedule(TICK)
            return
        self._alert = False
        if self._pending or self._reviewed_some:
            self._pause = min(2 * self._pause, SLOWEST_TICK)
            deadline = min((operation.deadline for operation in self.pending()), default=math.inf)
            self._schedule(max(TICK, min(self._pause, math.inf if self.failed else deadline - now)))

    def _woken(self) -> None:
        self._attend(SPIN)

    def _unwatch(self) -> None:
        while self._watched:
            self._watched.pop().unwatch(self._background.loop)

    def _schedule(self, delay: float) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._alert = delay <= TICK
        if self._alert:
            self._pause = TICK
        self._timer = self._background.loop.call_later(delay, self._tick)
