"""Time as the core sees it: it moves only when the server says so."""

import heapq
import itertools
import math
from collections.abc import Callable


class Timer:
    __slots__ = ("action", "clock", "on_due", "when")

    def __init__(
        self, when: float, action: Callable[[], object], on_due: Callable[["Timer"], object]
    ) -> None:
        self.when = when
        self.action: Callable[[], object] | None = action
        self.on_due = on_due
        self.clock: Clock | None = None  # while it is in one's heap

    def cancel(self) -> None:
        if self.action is not None:
            self.action = None
            if self.clock is not None:
                self.clock.note_cancelled()

    def fire(self) -> None:
        action, self.action = self.action, None
        if action is not None:
            action()


Heap = list[tuple[float, int, Timer]]


class Clock:
    def __init__(self, now: float) -> None:
        self.now = now
        self.next_deadline = math.inf
        # Apart, since each job may have a fixed timer: a pass over those would itself be a pause.
        self._fixed: Heap = []
        self._relative: Heap = []
        self._order = itertools.count()
        self._cancelled = 0

    def add(self, timer: Timer, fixed: bool) -> None:
        timer.clock = self
        heapq.heappush(self._fixed if fixed else self._relative, (timer.when, next(self._order), timer))
        self.next_deadline = min(self.next_deadline, timer.when)

    def advance(self, now: float) -> None:
        """Move to `now`, and hand on the timers that are due, in order."""
        self.now = now
        while (heap := self._earliest()) and heap[0][0] <= now:
            timer = heapq.heappop(heap)[2]
            timer.clock = None
            if timer.action is None:
                self._cancelled -= 1
            else:
                timer.on_due(timer)

    def postpone(self, seconds: float) -> None:
        for _, _, timer in self._relative:
            timer.when += seconds
        self._relative = [(timer.when, order, timer) for _, order, timer in self._relative]
        heapq.heapify(self._relative)
        self._earliest()

    def note_cancelled(self) -> None:
        self._cancelled += 1
        if self._cancelled > 64 + (len(self._fixed) + len(self._relative)) // 2:
            for heap in (self._fixed, self._relative):
                heap[:] = [entry for entry in heap if entry[2].action is not None]
                heapq.heapify(heap)
            self._cancelled = 0

    def _earliest(self) -> Heap:
        """The heap with the next timer, whose time is noted."""
        fixed, relative = self._fixed, self._relative
        heap = fixed if fixed and (not relative or fixed[0] < relative[0]) else relative
        self.next_deadline = heap[0][0] if heap else math.inf
        return heap


class Timers:
    """One job's use of the clock. A timer that is due goes to `on_due`, to be fired in the job's turn."""

    __slots__ = ("_clock", "_on_due")

    def __init__(self, clock: Clock, on_due: Callable[[Timer], object]) -> None:
        self._clock = clock
        self._on_due = on_due

    @property
    def now(self) -> float:
        return self._clock.now

    def at(self, when: float, action: Callable[[], object], fixed: bool = False) -> Timer:
        """A `fixed` timer is for a time of day. The others are timeouts, which `Clock.postpone` extends."""
        timer = Timer(when, action, self._on_due)
        self._clock.add(timer, fixed)
        return timer

    def after(self, seconds: float, action: Callable[[], object]) -> Timer:
        return self.at(self.now + seconds, action)


class Alarms:
    """Timers with names, of which each is set once at a time."""

    __slots__ = ("_clock", "_timers")

    def __init__(self, clock: Timers) -> None:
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
