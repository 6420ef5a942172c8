"""The thread that launches one generation's work on one device and sees it finish, and its watchdog."""

import collections
import functools
import threading
import time
from collections.abc import Callable
from queue import Empty, Queue
from typing import Any, NamedTuple, TypeVar

import cupy

from pgcomm._backends.gpu import driver
from pgcomm._backends.gpu.communicators import Aborted, Communicators, Route
from pgcomm._backends.gpu.library import last_nccl_message, load_nccl
from pgcomm._backends.gpu.plans import Plan
from pgcomm._backends.gpu.staging import Staging
from pgcomm._backends.gpu.streams import Event
from pgcomm._runtime.work import Promise, until_done

T = TypeVar("T")

SHORTEST_PAUSE, LONGEST_PAUSE = 20e-6, 0.02  # between two looks at a running kernel

# CuPy's memory pool keeps freed blocks by stream, for ever. So a later generation takes an earlier one's
# stream.
_spare_streams: dict[int, list[Any]] = collections.defaultdict(list)


class Launch:
    """What one operation, or one message of an exchange, does on one device."""

    def __init__(self, device: int, after: list[Event]) -> None:
        self.device = device
        self.after = after
        self.submitted = False
        self.queued: Promise[Event] = Promise()
        """Gives an event that follows its last kernel. It never ends if the launch fails or does not
        happen."""
        self.released: Promise[bool] = Promise()
        """Ends when the GPU is done with its buffers. True if it ran to its end, with no fault and no
        abort."""


class _Running(NamedTuple):
    launch: Launch
    route: Route | None
    end: Event
    buffers: object


class Owner:
    """Once a peer is dead, any call into CUDA or NCCL may block for ever, so callers and the engine leave
    them to this thread. If one does stay stuck, the thread is left behind, and the watchdog cleans up around
    it."""

    def __init__(self, device: int, on_error: Callable[[Launch | None, str], None]) -> None:
        self._device, self._on_error = device, on_error
        self._communicators = Communicators()
        # Not a SimpleQueue: in Python 3.11 its `get` can miss a very short timeout, and then waits for ever.
        self._tasks: Queue[Callable[[], None] | None] = Queue()
        self._lock = threading.Lock()
        self._waiting: set[Launch] = set()  # their buffers are untouched so far
        self._running: collections.deque[_Running] = collections.deque()
        self._culprit: Launch | None = None  # if the present call fails
        self._moved_at = 0.0
        self._aborted = self._closed = False
        self._ending = threading.Event()
        self.freed: Promise[None] = Promise()
        """Ends when the communicators are freed, but for one that a stuck call is inside."""
        threading.Thread(target=self._own, name=f"pgcomm-gpu{device}", daemon=True).start()
        threading.Thread(target=self._watch, name=f"pgcomm-gpu{device}-watchdog", daemon=True).start()

    # For other threads. None of these blocks.

    async def call(self, function: Callable[[], T]) -> T:
        """If it raises, that is reported like any other error, and this waits until it is cancelled."""
        work: Promise[T] = Promise()
        self._tasks.put(lambda: work.succeed(function()))
        await until_done(work)
        return work.wait()

    def submit(self, launch: Launch, route: Route | None, plan: Plan) -> None:
        launch.submitted = True
        with self._lock:
            if not self._aborted:
                self._waiting.add(launch)
                self._tasks.put(functools.partial(self._launch, launch, route, plan))
                return
        launch.released.succeed(False)

    def close(self) -> None:
        """Destroy the communicators. Nothing may be pending. It is too late for an abort after this."""
        with self._lock:
            self._closed = not self._aborted
        self._tasks.put(None)

    def abort(self) -> None:
        with self._lock:
            if self._closed:
                return
            self._aborted = True
            untouched, self._waiting = self._waiting, set()
        self._ending.set()
        self._tasks.put(None)
        for launch in untouched:
            launch.released.succeed(False)

    # The owner's thread

    def _own(self) -> None:
        stream = None
        try:
            cupy.cuda.Device(self._device).use()
            stream = _take_stream(self._device).use()
            self._stream: int = stream.ptr
            while self._do_next_task():
                self._release_finished()
            if self._closed:
                self._communicators.destroy()
        except Aborted:
            pass
        except Exception as error:
            # A failed call may leave this thread inside an NCCL group, so it makes no more.
            if not self._aborted:
                self._on_error(self._culprit, self._describe(error))
            self.abort()
        self._release_aborted()
        if stream is not None:
            _spare_streams[self._device].append(stream)
        self._ending.set()

    def _do_next_task(self) -> bool:
        self._culprit = None
        try:
            task = self._tasks.get(timeout=self._pause() if self._running else None)
        except Empty:
            return True
        if task is None or self._aborted:
            return False
        task()
        return True

    def _pause(self) -> float:
        """In proportion to the wait so far: that adds little to a short wait, and costs little in a long
        one."""
        return min(max((time.monotonic() - self._moved_at) / 16, SHORTEST_PAUSE), LONGEST_PAUSE)

    def _launch(self, launch: Launch, route: Route | None, plan: Plan) -> None:
        self._culprit = launch
        if route is not None:
            self._communicators.connect(route)
        with self._lock:
            if self._aborted:
                raise Aborted
            self._waiting.remove(launch)
        staging = Staging(self._stream)
        try:
            for event in launch.after:
                event.precede(self._stream)
            calls = plan(staging)
            if route is not None and calls:
                self._communicators.launch(route, calls, self._stream)
            staging.unpack()
        finally:  # after a failure half way, some of its kernels may be queued
            end = self._track(launch, route, (plan, staging))
        launch.queued.succeed(end)

    def _track(self, launch: Launch, route: Route | None, buffers: object) -> Event:
        try:
            end = Event(self._device, self._stream)
        except cupy.cuda.runtime.CUDARuntimeError:  # the device has faulted, and runs nothing more
            launch.released.succeed(False)
            raise
        if not self._running:
            self._moved_at = time.monotonic()
        self._running.append(_Running(launch, route, end, buffers))
        return end

    def _release_finished(self) -> None:
        while oldest := self._oldest():
            self._culprit = oldest.launch
            # An event also completes after a network error or an abort, so those are looked at after it.
            done = oldest.end.done()
            if oldest.route is not None:
                self._communicators.check(oldest.route)
            if not done:
                return
            self._release(oldest)

    def _describe(self, error: Exception) -> str:
        text = f"{type(error).__name__} on GPU {self._device}: {error}"
        # CuPy's binding raises KeyError for the status codes that are newer than it is.
        if isinstance(error, load_nccl().NcclError | KeyError) and (message := last_nccl_message()):
            text += f". NCCL's last message: {message}"
        return text

    # The watchdog's thread

    def _watch(self) -> None:
        self._ending.wait()
        try:
            if self._aborted:
                with driver.on_device(self._device):
                    self._communicators.abort()
        finally:
            self.freed.succeed(None)
            self._release_aborted()

    # On either, since either may be stuck

    def _oldest(self) -> _Running | None:
        with self._lock:
            return self._running[0] if self._running else None

    def _release(self, running: _Running) -> None:
        with self._lock:
            if not self._running or self._running[0] is not running:
                return
            self._running.popleft()
            sound = not self._aborted
        self._moved_at = time.monotonic()
        running.launch.released.succeed(sound)

    def _release_aborted(self) -> None:
        while oldest := self._oldest():
            try:
                done = oldest.end.done()
            except driver.DriverError:  # the device has faulted, and runs nothing more
                done = True
            if done:
                self._release(oldest)
            else:
                time.sleep(self._pause())


def _take_stream(device: int) -> Any:
    try:
        return _spare_streams[device].pop()
    except IndexError:
        return cupy.cuda.Stream(non_blocking=True)
