"""One group's GPU collectives, from their call until they are known to have finished on every rank."""

import collections
from collections.abc import Callable
from typing import Any

from pgcomm._backends.gpu.control import Control
from pgcomm._backends.gpu.operation import GpuOperation
from pgcomm._runtime.operation import Lane
from pgcomm._runtime.steps import ELSEWHERE, Awaited, Steps

Weak = Callable[[], GpuOperation[Any] | None]


class Ledger:
    """An aborted NCCL kernel skips its copies but goes through its steps, so a peer's kernel can end with
    garbage and no error. A result is therefore good only once every rank says that its own kernel was.

    The ranks say so in rounds. A rank joins the next round when it has finished more than is confirmed, and
    the least of their counts is then confirmed. So one round does for any number of collectives.
    """

    def __init__(self, lane: Lane, control: Control) -> None:
        self.lane = lane
        self.running: collections.deque[GpuOperation[Any]] = collections.deque()  # callers append to it
        self.confirmed = 0
        self.latest: Weak = lambda: None
        self.latest_at_call: Weak = lambda: None  # of those that were ordered at the call
        self._finished: collections.deque[GpuOperation[Any]] = collections.deque()  # here, and agreed
        self._control, self._tag = control, control.tag_of(lane)
        self._round: Steps[int] | None = None

    def oldest(self) -> GpuOperation[Any] | None:
        return self._finished[0] if self._finished else self.running[0] if self.running else None

    def called_before(self, number: int) -> int:
        """How many were called before this rank's GPU collective `number`, or are confirmed."""
        return self.confirmed + sum(each.number < number for each in (*self._finished, *list(self.running)))

    def step(self, before: float) -> Awaited:
        """Get on with those whose numbers are less than `before`."""
        running, finished = self.running, self._finished
        while True:
            while running and (first := running[0]).launches[0].sound and first.number < before:
                if not (first.left_lane or finished):
                    first.watch()  # its leaving then wakes the engine
                if not first.left_lane:
                    break
                finished.append(running.popleft())
            if not finished:
                return ELSEWHERE
            count = self.confirmed + len(finished)
            self._round = self._round or self._control.largest(
                finished[0], self._tag, self.lane.ranks, -count
            )
            try:
                return next(self._round)
            except StopIteration as stop:
                least, self._round = -stop.value, None
            for _ in range(least - self.confirmed):
                finished.popleft().succeed()
            self.confirmed = least

    def clear(self) -> None:
        """After a failure."""
        self._round = None
        self._finished.clear()
        self.running.clear()
