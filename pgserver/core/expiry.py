"""When one store's keys expire. They share one timer, however many they are."""

import heapq
from collections.abc import Callable

from pgserver.core.agenda import Agenda, Steps
from pgserver.core.clock import Timer


class Expiry:
    def __init__(self, agenda: Agenda, delete: Callable[[str], Steps[bool]]) -> None:
        self.times: dict[str, float] = {}  # take a key out of here to keep it
        self.on_expired: Callable[[], object] = lambda: None
        self._agenda = agenda
        self._delete = delete
        self._heap: list[tuple[float, str]] = []  # also has times that no longer hold
        self._timer: Timer | None = None
        self._tidying = False

    def add(self, key: str, when: float) -> None:
        self.times[key] = when
        heapq.heappush(self._heap, (when, key))
        if self._timer is None or when < self._timer.when:
            self._set_timer()
        if len(self._heap) > 64 + 2 * len(self.times) and not self._tidying:
            self._tidying = True
            self._agenda.run(self._tidy())

    def close(self) -> None:
        """After `clear`. It leaves no cycle, so the store is freed at once."""
        del self._delete, self.on_expired

    def clear(self) -> Steps[None]:
        while self._heap:
            self._heap.pop()
            yield 1
        self._set_timer()

    def _set_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
        if self._heap:
            when = self._heap[0][0]
            self._timer = self._agenda.timers.at(when, lambda: self._agenda.run(self._expire()), fixed=True)

    def _expire(self) -> Steps[None]:
        if not self._heap:  # the store was cleared, and perhaps closed, after the timer had fired
            return
        now = self._agenda.timers.now
        while self._heap and self._heap[0][0] <= now:
            when, key = heapq.heappop(self._heap)
            yield 3
            if self.times.get(key) == when:
                yield from self._delete(key)
        self._set_timer()
        self.on_expired()

    def _tidy(self) -> Steps[None]:
        yield from self.clear()
        for key, when in self.times.items():
            heapq.heappush(self._heap, (when, key))
            yield 1
        self._set_timer()
        self._tidying = False
