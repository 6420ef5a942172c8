"""What a rank tells the daemon of its operations: when it is asked, and unasked when one waits long."""

import asyncio
import heapq
from collections import deque
from collections.abc import Callable, Collection
from time import monotonic

from pgcomm._control.session import Session
from pgcomm._runtime.engine import AnyOperation, Engine
from pgcomm._runtime.operation import Lane
from pgproto import messages as m

POST_AGAIN = 5.0  # in case the daemon has lost it
# A report has a size that does not depend on how many operations and channels there are.
MOST_STEPS = 64
MOST_LANES = 256


class Reports:
    """On the background thread, unless a method says otherwise."""

    def __init__(
        self,
        session: Session,
        generation: int,
        engine: Engine,
        lanes: Collection[Lane],
        on_post: Callable[[list[AnyOperation]], None],
        interval: float,
    ) -> None:
        self._session = session
        self._generation = generation
        self._engine = engine
        self._lanes = lanes
        self._on_post = on_post
        self._interval = min(POST_AGAIN, interval)
        self._closed: deque[str] = deque(maxlen=MOST_LANES)
        self._timer: asyncio.TimerHandle | None = None

    def full(self) -> m.Report:
        report = self._report(self._engine.pending(), list(self._lanes))
        report.closed = list(self._closed)
        return report

    def post_history(self, lane: Lane) -> None:
        """From any thread. Lets the daemon compare a refused call with what the peers did in its place."""
        self._session.background.call(
            lambda: self._session.notify(self._report(self._engine.pending(), [lane]))
        )

    def post_closed(self, lanes: Collection[Lane]) -> None:
        """For a peer that waits in one's barrier."""
        names = {lane.name: lane.size for lane in lanes}
        self._closed.extend(names)
        report = self._report(self._engine.pending(), [])
        report.closed, report.closed_sizes = list(names), names
        self._session.notify(report)

    def post_waiting(self, slow: list[AnyOperation]) -> None:
        self.stop()
        slow = [operation for operation in slow if not operation.done()]
        self._session.notify(self._report(slow, []))
        self._on_post(slow)
        if slow:
            self._timer = self._session.background.loop.call_later(self._interval, self.post_waiting, slow)

    def stop(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def _report(self, pending: list[AnyOperation], lanes: list[Lane]) -> m.Report:
        begun = [operation for operation in pending if operation.begun]
        collectives = [operation for operation in begun if operation.seq >= 0]
        # Many may be running on a GPU. The latest shows how far this rank has got, and is where ranks differ.
        del collectives[MOST_LANES // 2 : -MOST_LANES // 2]
        shown = {*collectives, *[operation for operation in begun if operation.seq < 0][:MOST_STEPS]}
        waiting = [operation.as_step() for operation in begun if operation in shown]
        now = monotonic()
        latest_first = heapq.nlargest(MOST_LANES, lanes, key=Lane.last_start)
        pasts = [lane.past_steps(now) for lane in latest_first]
        # Each lane's last collective comes first in importance: it shows how far this rank has got.
        last = [step for past in pasts for step in [each for each in past if each.seq is not None][-1:]]
        recent = heapq.nsmallest(
            MOST_STEPS, (step for past in pasts for step in past), key=lambda step: step.age
        )
        history = sorted({id(step): step for step in last + recent}.values(), key=lambda step: -step.age)
        return m.Report(self._generation, waiting, history)
