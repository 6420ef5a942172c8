"""The caller's `progress`."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterator

from pgcomm._sync.weights.tasks import Signal

Progress = Callable[[int, int | None], object]


class ProgressMeter:
    """Tells the caller the bytes moved so far, and their total if that is known."""

    def __init__(self, progress: Progress | None) -> None:
        if progress is not None and not callable(progress):
            raise TypeError(f"progress must be a function of (done, total), not {type(progress).__name__}")
        self.wanted = progress is not None
        self.total: int | None = None
        self._done = 0
        self._progress = progress

    def tell(self, done: int) -> None:
        done = done if self.total is None else min(done, self.total)
        if self._progress is not None and done > self._done:
            self._done = done
            self._progress(done, self.total)


class ProgressQueue:
    """Takes the bytes that were sent from the background thread to the caller's. Sending waits meanwhile."""

    def __init__(self, wanted: bool) -> None:
        self.wanted = wanted
        self._changed = Signal()
        self._reports: deque[int] = deque()
        self._taken = self._seen = 0
        self._running = False

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        self._running = True
        try:
            yield
        finally:
            self._running = False
            self._changed.notify()

    async def report(self, done: int) -> None:
        self._reports.append(done)
        number = self._taken + len(self._reports)
        self._changed.notify()
        await self._changed.until(lambda: self._seen >= number)

    async def next(self) -> int | None:
        """None once it is no longer running."""
        self._seen = self._taken
        self._changed.notify()
        await self._changed.until(lambda: self._reports or not self._running)
        if not self._reports:
            return None
        self._taken += 1
        return self._reports.popleft()
