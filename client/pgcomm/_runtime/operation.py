"""An operation of a group, and the lane that fixes its order. The core holds their state."""

import asyncio
import math
import os
import sys
import weakref
import zlib
from collections.abc import Callable, Iterable, Sequence
from time import monotonic
from typing import TYPE_CHECKING, Any, Protocol, Self, TypeVar

import numpy as np

from pgcomm._base import arrays
from pgcomm._base.signature import Signature, Site, describe_site
from pgcomm._native import core
from pgcomm._runtime.steps import ELSEWHERE, Awaited, Steps
from pgcomm._runtime.work import Unseen, Work, finished
from pgproto import messages as m
from pgproto.schema import NO_RANKS, Ranks
from pgproto.text import ranges

T = TypeVar("T")

ANY_PEER = -1
MOMENT = 20e-6


class Driver(Protocol):
    core: core.Engine

    @property
    def failure(self) -> Exception | None: ...

    def advance(self, operation: "Operation[Any]", until: float) -> bool: ...

    def step(self, operation: "Operation[Any]") -> bool: ...

    def give_up(self, reason: str, operation: "Operation[Any] | None" = None) -> None: ...

    def refuse(self, operation: "Operation[Any]") -> None: ...


if TYPE_CHECKING:
    _CoreLane = core.Lane[Work[Any]]
else:
    _CoreLane = core.Lane


class Lane(_CoreLane):
    """A series of collectives that all its ranks call in one order, and their messages.

    A group, each subgroup and each channel has one.
    """

    driver: Driver
    name: str
    ranks: Sequence[int]  # in the joined group
    ranks_text: Ranks
    unseen: Unseen | None = None  # the failure of its work
    # Its user's: for calls that have no plan, and for a collective whose ranks called it from other tasks.
    prepare: Callable[..., Work[Any]]
    prepare_message: Callable[..., Work[Any]]
    refuse: Callable[[Exception, Any], None]  # a call that has a plan, and fails to start all the same
    compare_tasks: Callable[["Operation[Any]"], Steps[None]]

    def __new__(
        cls, driver: Driver, id: int, name: str, ranks: Sequence[int], own: int, timeout: float
    ) -> Self:
        self = super().__new__(cls, driver.core, id, len(ranks), ranks.index(own), timeout)
        self.driver, self.name, self.ranks = driver, name, ranks
        self.ranks_text = Ranks(f"0-{len(ranks) - 1}" if isinstance(ranks, range) else ranges(ranks))
        return self

    def last_start(self) -> float:
        return max((each[0] for each in self.history()), default=0.0)

    def past_steps(self, now: float) -> list[m.Step]:
        """The oldest first."""
        past = sorted(self.history(), key=lambda each: each[:2])
        return [_step(self, *each[1:], max(0.0, now - each[0]), NO_RANKS) for each in past]


class Operation(core.Operation, Work[T]):
    """The core runs it from start to end, unless it has a `body`."""

    body: Steps[T] | None = None
    awaited: Awaited = None  # what the body yielded last
    registered: Awaited = None  # and of that, what will wake the engine
    parent: "weakref.ref[Operation[Any]] | None" = None  # whose body waits for it, if it is quiet
    peers: Iterable[int] | None = None  # of messages that the body moves, as ranks of the lane
    # Its body goes on after a failure, a timeout or a cancel. It ends itself, by returning or raising, when
    # the party that has its buffers or its outcome is done.
    shielded = False
    guarded = False  # after a failure it is left to its back end, which has lent its buffers to a device
    cancelled = troubled = False
    stands_in = False  # for a call that was refused
    # Asked when it is cancelled, in place of `withdraw`. True means that the generation is unharmed.
    undo: Callable[[], bool] | None = None
    lane: Lane

    await_slowly = Work.__await__
    wait_slowly = Work.wait

    def __repr__(self) -> str:
        return f"<Work {self.title}: {'done' if self._done else 'pending'}>"

    @property
    def title(self) -> str:
        number = "" if self.seq < 0 else f" #{self.seq}"
        label = f" {self.signature.fields['label']}" if "label" in self.signature.fields else ""
        lane = f" on {self.lane.name}" if self.lane.name else ""
        return f"{self.signature.fields['operation']}{number}{label}{lane}"

    def as_step(self) -> m.Step:
        lane, ranks = self.lane, self.lane.ranks_text
        if self.seq < 0:
            peers = set(self.waits_for() if self.peers is None else self.peers)
            peers = set(range(lane.size)) - {lane.rank} if ANY_PEER in peers else peers
            ranks = Ranks(ranges(lane.ranks[peer] for peer in peers))
        step = _step(lane, self.seq, self.tag, self.signature, self.site, monotonic() - self.started, ranks)
        step.patient = self.deadline == math.inf
        return step

    def start(self, timeout: float, result: Any, *, ordered: bool, by_task: bool = False) -> Self:
        """Leave what was loaded to the core. `by_task`: the ranks compare the tasks that called it."""
        self._value = result
        self.submit(timeout, ordered, False, False, by_task)
        return self

    def start_body(
        self, body: Steps[T], timeout: float, *, ordered: bool = True, by_task: bool = False
    ) -> Self:
        self.body = body
        self.submit(timeout, ordered, True, False, by_task)
        self.lane.driver.step(self)
        return self

    def run(
        self, schedule: core.Schedule, buffers: tuple[Any, ...], before: Any = (), after: Any = ()
    ) -> Steps[None]:
        """For a body. After a failure it never returns."""
        awaited = (self,) if self.load(schedule, buffers, before, after) else ELSEWHERE
        if not self.paused:
            self.drive(monotonic() + MOMENT)  # a small exchange then ends within the call
        while not (awaited and self.paused):
            yield awaited
        if self.doubtful_origins:
            yield from self.lane.compare_tasks(self)

    def resume_to_compare_tasks(self) -> None:
        def body(result: T) -> Steps[T]:
            yield from self.lane.compare_tasks(self)
            return result

        self.body = body(self._value)

    def spoil(self, error: BaseException, unseen: Unseen | None) -> None:
        if not self._done:
            self._unseen = unseen
            self.fail(error)

    def forget_body(self) -> None:
        """It has ended, and must not keep the caller's memory."""
        self.body = self.awaited = self.registered = None

    def tell_waiters(self) -> None:
        self._notify()

    def refused(self) -> None:
        self.lane.driver.refuse(self)

    def _when_done(self, callback: Callable[[], object]) -> None:
        self.watch()
        super()._when_done(callback)

    def _advance(self, until: float) -> bool:
        return self.lane.driver.advance(self, until)

    def _hand_over(self) -> None:
        self.lane.driver.core.hand_over()
        if self.body is not None:
            self.lane.driver.core.announce()

    def _interrupt(self, reason: str) -> None:
        if not self._done and not self._withdrawn():
            self.cancelled = True
            self.lane.driver.give_up(reason, self)

    def _take_back(self) -> Work[None] | None:
        # A message or a commit that succeeded, and that its caller will never hear of, must not vanish.
        if self.undo is None and not self.receives:
            return None
        if not self._withdrawn():
            self.lane.driver.give_up("cancelled", self)
        return finished(None)

    def _withdrawn(self) -> bool:
        if self.undo is None:
            return self.withdraw(asyncio.CancelledError())
        if (undone := self.undo()) and not self.fail(asyncio.CancelledError()) and self._done:
            self._error = self._error or asyncio.CancelledError()  # it succeeded meanwhile
        return undone


def _step(
    lane: Lane, seq: int, tag: int, signature: Signature, site: Site, age: float, ranks: Ranks
) -> m.Step:
    fields = signature.fields | {"tag": str(tag)} if seq < 0 else signature.fields
    return m.Step(lane.name, None if seq < 0 else seq, fields, describe_site(*site), age, ranks)


def function_of(task: asyncio.Task[Any]) -> str:
    return str(getattr(task.get_coro(), "__qualname__", "a task"))


def origin_of(task: asyncio.Task[Any]) -> int:
    return zlib.crc32(function_of(task).encode(errors="replace")) or 1


def look_past(directory: str) -> None:
    """Code in `directory` calls on a program's behalf, so it is no call site."""
    core.libraries.append(directory + os.sep)


look_past(os.path.dirname(os.path.dirname(__file__)))
# Python 3.11's own `current_task` is interpreted, and would take a tenth of a small collective.
_current_task = (
    asyncio.current_task if sys.version_info >= (3, 12) else vars(asyncio.tasks)["_current_tasks"].get
)
core.configure(Operation, np.ndarray, arrays.describe, asyncio._get_running_loop, _current_task, origin_of)
