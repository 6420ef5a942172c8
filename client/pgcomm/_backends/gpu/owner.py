"""One generation's work on one device: the thread that launches what may block and sees it all finish."""

import bisect
import collections
import contextlib
import functools
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import cupy
from cupy.cuda import runtime

from pgcomm._backends.gpu import driver
from pgcomm._backends.gpu.communicators import Aborted, Communicators, Route
from pgcomm._backends.gpu.launch import Launch
from pgcomm._backends.gpu.library import last_nccl_message, load_nccl
from pgcomm._backends.gpu.plans import NcclCall
from pgcomm._backends.gpu.staging import Staging
from pgcomm._backends.gpu.streams import Event, borrowed_stream
from pgcomm._runtime.work import Promise, until_done

T = TypeVar("T")

SHORTEST_PAUSE, LONGEST_PAUSE = 20e-6, 0.02  # between two looks at a running kernel
UNHURRIED_PAUSE = 0.005  # while nobody waits for one, since each look takes the GIL from the caller
LINGER = 0.1  # how long it keeps looking when there is nothing, which saves the next call a wake-up
# On one stream. At about a thousand, CUDA makes a launch wait, and the thread would be stuck inside NCCL.
MOST_RUNNING = 256


_NONE: list[Any] = []
_Running = collections.deque[Launch]


class _Queue(NamedTuple):
    stream: Any
    running: _Running


class Owner:
    """Once a peer is dead, a call into CUDA or NCCL that sets something up may block for ever, so callers and
    the engine leave those to this thread. If it stays stuck, its watchdog cleans up around it."""

    def __init__(
        self,
        device: int,
        overlap: bool,
        on_news: Callable[[], None],
        on_error: Callable[[Launch | None, str], None],
    ) -> None:
        """With `overlap` each communicator has a stream of its own. Otherwise they share one."""
        self._device, self._overlap, self._on_news, self._on_error = device, overlap, on_news, on_error
        self._communicators = Communicators()
        self._tasks: collections.deque[Callable[[], bool]] = collections.deque()  # False: not yet
        self._streams = contextlib.ExitStack()
        self._queues: list[_Queue] = []
        self._queue_of: dict[Route | None, _Queue] = {}
        self._awaited: dict[Launch, None] = {}
        self._in_graphs: set[Route] = set()  # their kernels may be running at any time
        self._releasing = threading.Lock()
        self._culprit: Launch | None = None  # if the present call fails
        self._moved_at = 0.0
        self._bell = threading.Lock()  # rung by releasing it
        self._asleep = self._stopped = self._closed = self._has_news = False
        self._ending = threading.Event()
        self.freed: Promise[None] = Promise()
        """Ends when the communicators are freed, but for one that a stuck call is inside."""
        threading.Thread(target=self._own, name=f"pgcomm-gpu{device}", daemon=True).start()
        threading.Thread(target=self._watch, name=f"pgcomm-gpu{device}-watchdog", daemon=True).start()

    # For other threads. None of these blocks.

    def launch(self, launch: Launch, route: Route) -> None:
        """Calls that were made on `route` before. They go out on this thread, unless that could block it."""
        queue = None if self._tasks or type(launch.plan) is not list else self._queue_of.get(route)
        try:
            if queue is not None and len(queue.running) >= MOST_RUNNING:
                with driver.on_device(self._device), driver.ignoring_captures():
                    self._release_finished(queue.running)
            if queue is None or len(queue.running) >= MOST_RUNNING:
                launch.queued = Promise()
                self.submit(launch, route)
            elif runtime.getDevice() == self._device:
                self._launch(launch, route, queue)
            else:
                with driver.on_device(self._device):
                    self._launch(launch, route, queue)
        except Exception as error:
            launch.queued = Promise()
            self._fail(launch, error)
        if self._asleep:
            self._ring()

    def submit(self, launch: Launch, route: Route | None) -> None:
        """To be launched by the owner's thread, after those before it."""
        self._tasks.append(functools.partial(self._launch_if_room, launch, route))
        if len(self._tasks) == 1 or self._asleep:
            self._ring()

    def capture(self, route: Route, calls: list[NcclCall], stream: int) -> None:
        """Add calls that were made on `route` before to the graph that `stream` is capturing."""
        with driver.on_device(self._device):
            self._communicators.launch(route, calls, stream)
        self._in_graphs.add(route)
        self._ring()

    def check_graphs(self) -> Promise[None]:
        """Ends once NCCL has been asked for errors of replays. After a failure it never does."""
        checked: Promise[None] = Promise()

        def task() -> bool:
            self._check_graphs()
            checked.succeed(None)
            return True

        self._tasks.append(task)
        self._ring()
        return checked

    def copy_apart(self, launch: Launch) -> None:
        """For a copy to or from pageable memory, which blocks its thread, and must pass all other work."""
        name = f"pgcomm-gpu{self._device}-copy"
        threading.Thread(target=self._copy, args=(launch,), name=name, daemon=True).start()

    def hurry(self, launch: Launch) -> None:
        """Somebody waits for it."""
        if not launch.sound and launch not in self._awaited:
            self._awaited[launch] = None
            self._moved_at = time.monotonic()
            self._ring()

    async def call(self, function: Callable[[], T]) -> T:
        """If it raises, that is reported like any other error, and this waits until it is cancelled."""
        work: Promise[T] = Promise()

        def task() -> bool:
            work.succeed(function())
            return True

        self._tasks.append(task)
        self._ring()
        await until_done(work)
        return work.wait()

    def close(self) -> None:
        """Destroy the communicators. Nothing may be pending."""
        self._closed = not self._stopped
        self._stop()
        if not self._closed:  # a call has failed
            self._ending.set()

    def abort(self) -> None:
        """From now on a launch that is not `busy` stays so."""
        self._stop()
        self._ending.set()

    def _stop(self) -> None:
        self._stopped = True
        self._ring()

    def _ring(self) -> None:
        with contextlib.suppress(RuntimeError):  # it is ringing
            self._bell.release()

    def _fail(self, launch: Launch | None, error: BaseException) -> None:
        if not self._stopped:
            text = f"{type(error).__name__} on GPU {self._device}: {error}"
            # CuPy's binding raises KeyError for the status codes that are newer than it is.
            if isinstance(error, load_nccl().NcclError | KeyError) and (message := last_nccl_message()):
                text += f". NCCL's last message: {message}"
            self._stop()
            self._on_error(launch, text)

    def _launch(self, launch: Launch, route: Route | None, queue: _Queue) -> None:
        stream, plan, after, launch.route = queue.stream.ptr, launch.plan, launch.after, route
        try:
            launch.busy = True  # before the look at `_stopped`, since `abort` goes the other way round
            queue.running.append(launch)
            if self._stopped:
                launch.busy = False
                raise Aborted
            for event in after:
                event.precede(stream)
            launch.after = launch.plan = _NONE
            if isinstance(plan, list):
                if plan and route is not None:
                    self._communicators.launch(route, plan, stream)
            else:
                staging = Staging(self._device, queue.stream.use())
                launch.buffers = launch.buffers, plan, staging
                if (calls := plan(staging)) and route is not None:
                    self._communicators.launch(route, calls, stream)
                staging.unpack()
            launch.announce(
                after[0].move_to(stream) if launch.gpu == self._device else Event(self._device, stream)
            )
        except BaseException as error:  # some of its kernels may be queued
            if isinstance(error, Exception):
                self._fail(launch, error)
            self._stop()  # after Ctrl-C too, which is no fault of the GPU's and which the caller reports
            try:
                launch.end = Event(self._device, stream) if launch.busy else None
            except runtime.CUDARuntimeError as lasting:
                launch.busy = not driver.is_fatal(lasting)
            raise

    # The owner's thread

    def _own(self) -> None:
        with self._streams:
            try:
                self._adopt_thread()
                while not self._stopped:
                    self._sleep()
                    self._look()
                    self._do_tasks()
                if self._closed:
                    self._communicators.destroy()
            except Exception as error:
                # A failed call may leave this thread inside an NCCL group, so it makes no more.
                self._fail(self._culprit, error)
            self._tasks.clear()
            self._awaited.clear()
            while not self._release_stopped():
                time.sleep(self._pause())
        if self._closed:
            self._ending.set()

    def _adopt_thread(self) -> None:
        cupy.cuda.Device(self._device).use()
        driver.ignore_captures()

    def _sleep(self) -> None:
        if self._awaited:
            pause = self._pause()
        elif self._tasks:
            pause = max(self._pause(), UNHURRIED_PAUSE / 10)
        else:
            self._asleep = time.monotonic() - self._moved_at > LINGER  # first, or a launch could go unseen
            self._asleep &= not (
                self._has_news or self._tasks or any(queue.running for queue in self._queues)
            )
            rest = LINGER if self._in_graphs else -1
            pause = rest if self._asleep else max(self._pause(), UNHURRIED_PAUSE)
        if self._bell.acquire(timeout=pause) and self._asleep:
            self._asleep, self._moved_at = False, time.monotonic()

    def _pause(self) -> float:
        """A share of the wait so far: it adds little to a short wait, and costs little in a long one."""
        return min(max((time.monotonic() - self._moved_at) / 16, SHORTEST_PAUSE), LONGEST_PAUSE)

    def _do_tasks(self) -> None:
        self._culprit = None
        while self._tasks and not self._stopped and self._tasks[0]():
            self._tasks.popleft()  # only now, so that no caller's launch passes it

    def _launch_if_room(self, launch: Launch, route: Route | None) -> bool:
        self._culprit = launch
        if route not in self._queue_of:
            if route is not None:
                self._communicators.connect(route)
            self._queue_of[route] = self._queue_for(route)
        if len(self._queue_of[route].running) >= MOST_RUNNING:
            return False
        self._launch(launch, route, self._queue_of[route])
        return True

    def _queue_for(self, route: Route | None) -> _Queue:
        """Launches without a route only copy. They have their own, because they wait for no peer."""
        shared = [queue for other, queue in self._queue_of.items() if other is not None]
        if shared and route is not None and not self._overlap:
            return shared[0]
        stream = self._streams.enter_context(borrowed_stream(self._device))
        self._queues.append(_Queue(stream, collections.deque()))
        return self._queues[-1]

    def _check_graphs(self) -> None:
        for route in self._in_graphs.copy():
            self._communicators.check(route)

    def _look(self) -> None:
        self._culprit = None
        self._check_graphs()
        for _, running in self._queues:
            with contextlib.suppress(IndexError):  # a caller may empty it
                self._culprit = running[0]
            self._release_finished(running)
        for launch in list(self._awaited):
            if launch.sound:
                del self._awaited[launch]
        if self._has_news:
            self._has_news, self._moved_at = False, time.monotonic()
            self._on_news()

    def _release_finished(self, running: _Running) -> None:
        """Also on a caller's thread."""
        launches = list(running)
        count = len(launches)
        if count and _is_unfinished(launches[-1]):
            slow = count == 1 or _is_unfinished(launches[0])
            count = 0 if slow else bisect.bisect(launches, False, 1, count - 1, key=_is_unfinished)
        # An event also completes after a network error or an abort, so those are looked at after it.
        for route in {launch.route for launch in launches[: count or 1]}:
            if route is not None:
                self._communicators.check(route)
        with self._releasing:
            for launch in [] if self._stopped else launches[:count]:
                if launch.busy:  # or the other thread was quicker
                    launch.sound, launch.busy = True, False
                    running.popleft()
                    self._has_news = True

    # A thread of its own

    def _copy(self, launch: Launch) -> None:
        try:
            self._adopt_thread()
            with borrowed_stream(self._device) as stream:
                try:
                    self._launch(launch, None, _Queue(stream, collections.deque()))
                finally:
                    stream.synchronize()
                    launch.sound, launch.busy = not self._stopped, False
        except Exception as error:
            self._fail(launch, error)
            launch.busy &= not driver.is_fatal(error)
        self._on_news()

    # The watchdog's thread

    def _watch(self) -> None:
        self._ending.wait()
        if self._closed:
            self.freed.succeed(None)
            return
        with driver.on_device(self._device):
            driver.ignore_captures()
            try:
                gone = self._communicators.abort()
            finally:
                self.freed.succeed(None)
            while not (self._release_stopped() and gone):
                time.sleep(self._pause())
                gone = gone or self._communicators.abort_rest(0)

    def _release_stopped(self) -> bool:
        """On either thread, since either may be stuck. True when nothing is left."""
        with self._releasing:
            for _, running in self._queues:
                while running and _has_let_go(running[0]):
                    running.popleft().busy = False
                    self._moved_at = time.monotonic()
                    self._on_news()
            return not any(running for _, running in self._queues)


def _is_unfinished(launch: Launch) -> bool:
    return launch.end is None or not launch.end.done()


def _has_let_go(launch: Launch) -> bool:
    try:
        return not (launch.busy and _is_unfinished(launch))
    except driver.DriverError as error:
        return driver.is_fatal(error)
