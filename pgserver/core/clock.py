"""Time as the core sees it: it moves only when the server says so."""

import heapq
import itertools
import math
from collections.abc import Callable


class Timer:
    __slots__ = ("_clock", "action", "when")

    def __init__(self, clock: "Clock", when: float, action: Callable[[], object]) -> None:
        self._clock = clock
        self.when = when
        self.action: Callable[[], object] | None = action

    def cancel(self) -> None:
        if self.action is not None:
            self.action = None
            self._clock.note_cancelled()


Heap = list[tuple[float, int, Timer]]


class Clock:
    def __init__(self, now: float) -> None:
        self.now = now
        # Apart, since each key may have a fixed timer: a pass over those would itself be a pause.
        self._fixed: Heap = []
        self._relative: Heap = []
        self._order = itertools.count()
        self._cancelled = 0

    @property
    def next_deadline(self) -> float:
        heap = self._earliest()
        return heap[0][0] if heap else math.inf

    def at(self, when: float, action: Callable[[], object], fixed: bool = False) -> Timer:
        """A `fixed` timer is for a time of day. The others are timeouts, which `postpone` extends."""
        timer = Timer(self, when, action)
        heapq.heappush(self._fixed if fixed else self._relative, (when, next(self._order), timer))
        return timer

    def after(self, seconds: float, action: Callable[[], object]) -> Timer:
        return self.at(self.now + seconds, action)

    def advance(self, now: float) -> None:
        """Move to `now` and run the timers that are due, in order."""
        self.now = now
        while (heap := self._earliest()) and heap[0][0] <= now:
            timer = heapq.heappop(heap)[2]
            action, timer.action = timer.action, None
            if action is None:
                self._cancelled -= 1
            else:
                action()

    def postpone(self, seconds: float) -> None:
        for _, _, timer in self._relative:
            timer.when += seconds
        self._relative = [(timer.when, order, timer) for _, order, timer in self._relative]
        heapq.heapify(self._relative)

    def note_cancelled(self) -> None:
        self._cancelled += 1
        if self._cancelled > 64 + (len(self._fixed) + len(self._relative)) // 2:
            for heap in (self._fixed, self._relative):
                heap[:] = [entry for entry in heap if entry[2].action is not None]
                heapq.heapify(heap)
            self._cancelled = 0

    def _earliest(self) -> Heap:
        """The heap with the next timer."""
        fixed, relative = self._fixed, self._relative
        return fixed if fixed and (not relative or fixed[0] < relative[0]) else relative


class Alarms:
    """Timers with names, of which each is set once at a time."""

    __slots__ = ("_clock", "_timers")

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._timers: dict[str, Timer] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._timers

    def set(self, name: str, seconds: float, action: Callable[[], object]) -> None:
        """Run `action` later, unless it is due to run already."""

        def run() -> None:
            del self._timers[name]
            action()

        if name not in self._timers:
            self._timers[name] = self._clock.after(seconds, run)

    def cancel(self, name: str, unless_within: float = -math.inf) -> None:
        if name in self._timers and self._timers[name].when > self._clock.now + unless_within:
            self._timers.pop(name).cancel()

    def cancel_all(self) -> None:
        while self._timers:
            self._timers.popitem()[1].cancel()
