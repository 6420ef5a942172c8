"""Time as the core sees it: it moves only when the shell says so."""

import heapq
import itertools
import math
from collections.abc import Callable


class Timer:
    __slots__ = ("_clock", "action", "fixed", "when")

    def __init__(self, clock: "Clock", when: float, action: Callable[[], object], fixed: bool) -> None:
        self.fixed = fixed
        self._clock = clock
        self.when = when
        self.action: Callable[[], object] | None = action

    def cancel(self) -> None:
        if self.action is not None:
            self.action = None
            self._clock.note_cancelled()


class Clock:
    def __init__(self, now: float) -> None:
        self.now = now
        self._heap: list[tuple[float, int, Timer]] = []
        self._order = itertools.count()
        self._cancelled = 0

    @property
    def next_deadline(self) -> float:
        return self._heap[0][0] if self._heap else math.inf

    def at(self, when: float, action: Callable[[], object], fixed: bool = False) -> Timer:
        """A `fixed` timer is for a time of day. The others measure patience, which `postpone` extends."""
        timer = Timer(self, when, action, fixed)
        heapq.heappush(self._heap, (when, next(self._order), timer))
        return timer

    def after(self, seconds: float, action: Callable[[], object]) -> Timer:
        return self.at(self.now + seconds, action)

    def advance(self, now: float) -> None:
        """Move to `now` and run the timers that are due, in order."""
        self.now = now
        while self._heap and self._heap[0][0] <= now:
            timer = heapq.heappop(self._heap)[2]
            action, timer.action = timer.action, None
            if action is None:
                self._cancelled -= 1
            else:
                action()

    def postpone(self, seconds: float) -> None:
        for _, _, timer in self._heap:
            if not timer.fixed:
                timer.when += seconds
        self._heap = sorted((timer.when, order, timer) for _, order, timer in self._heap)

    def note_cancelled(self) -> None:
        self._cancelled += 1
        if self._cancelled > 64 + len(self._heap) // 2:
            self._heap = [entry for entry in self._heap if entry[2].action is not None]
            heapq.heapify(self._heap)
            self._cancelled = 0
