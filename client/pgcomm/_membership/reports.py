"""What a rank tells the daemon of its operations: when it is asked, and unasked when one waits long."""

import asyncio
import heapq
from collections import deque
from collections.abc import Callable, Collection
from time import monotonic

from pgcomm._control.session import Session
from pgcomm._membership.pace import recent_waits
from pgcomm._membership.timeline import Timeline
from pgcomm._runtime.engine import AnyOperation, Engine
from pgcomm._runtime.operation import Lane
from pgproto import messages as m

BELIEVED = 0.1  # the daemon takes a wait of this length to go on until it is told otherwise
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
        timeline: Timeline,
        on_post: Callable[[list[AnyOperation]], None],
        interval: float,
    ) -> None:
        self._session = session
        self._generation = generation
        self._engine = engine
        self._lanes = lanes
        self._timeline = timeline
        self._on_post = on_post
        self._interval = min(POST_AGAIN, interval)
        self._closed: deque[str] = deque(maxlen=MOST_LANES)
        self._timer: asyncio.TimerHandle | None = None

    def answer(self, question: m.Inquire) -> m.Report:
        pending, lanes, ring = self._engine.pending(), list(self._lanes), self._timeline.ring
        # The ring before what is pending, or an operation that ends meanwhile would be in both.
        timeline = self._timeline.latest(question.timeline) if question.timeline > 0 else None
        report = self._report(pending, lanes)
        report.closed, report.timeline = list(self._closed), timeline
        if timeline is not None:
            timeline.now, timeline.waiting = monotonic(), report.waiting
        if question.waits:
            report.waits = recent_waits(ring.latest(), ring.calls, lanes)
        if self._timer is None and any(step.age >= BELIEVED for step in report.waiting):
            # It may end before the core has found it slow, and the daemon must hear of that all the same.
            aged = [each for each in pending if each.begun and monotonic() - each.started >= BELIEVED]
            self._timer = self._session.background.loop.call_later(2 * BELIEVED, self.post_waiting, aged)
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
        report = self._report(slow, [])
        self._session.notify(report)
        self._timeline.note_waiting(report.waiting)
        self._on_post(slow)
        if slow:
            self._timer = self._session.background.loop.call_later(self._interval, self.post_waiting, slow)

    def stop(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def _report(self, pending: list[AnyOperation], lanes: list[Lane]) -> m.Report:
        begun = [operation for operation in pending if operation.begun and not operation.done()]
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
