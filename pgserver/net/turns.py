"""Shares the daemon's time among jobs. One that asks for little is served at once, and the rest in turn."""

import asyncio
from collections import deque
from collections.abc import Callable
from functools import partial
from time import monotonic

from pgserver.core.agenda import Agenda, Steps

TURN = 0.004  # how long one job may keep the others waiting
ROUND = 0.02  # after this much of turns, sockets are read again
# A step that cannot be split, such as copying a large value, overruns its turn. A rest then lets the
# others get through the several passes of the loop that one durable request takes.
LONG_STEP = 0.025
REST = 0.025


class Turns:
    def __init__(self, after_turn: Callable[[], object]) -> None:
        self._after_turn = after_turn
        self.lines: dict[Agenda, deque[Callable[[], object]]] = {}  # a job that is here waits for its turn
        self._ready: deque[Agenda] = deque()
        self._round_due = False
        self._loop = asyncio.get_running_loop()

    def wait(self, agenda: Agenda, action: Callable[[], object]) -> None:
        """Call `action` in the job's turn, after its tasks and its earlier actions."""
        self._line(agenda).append(action)

    def charge(self, agenda: Agenda, seconds: float) -> None:
        agenda.used += seconds
        if agenda.used > TURN:
            self._line(agenda)

    def carry_out(self, agenda: Agenda) -> None:
        """Deliver its output and do its tasks, as far as its turn allows."""
        if agenda not in self.lines:
            self._work_off(agenda)
        if timers := agenda.take_due_timers():
            # Behind the job's requests that wait, since those may be the answers that a timeout is for.
            self.wait(agenda, partial(self._run, agenda, timers))

    def clear(self) -> None:
        self.lines.clear()
        self._ready.clear()

    def _run(self, agenda: Agenda, task: Steps[None]) -> None:
        started = monotonic()
        agenda.run(task)
        self.charge(agenda, monotonic() - started)
        self.carry_out(agenda)

    def _work_off(self, agenda: Agenda) -> None:
        outbox, tasks, started = agenda.outbox, agenda.tasks, monotonic()
        ends, now = started + TURN, started
        try:
            while now < ends and (outbox or tasks):
                if outbox:
                    peer, request_id, message = outbox.popleft()
                    peer.deliver(request_id, message)
                else:
                    agenda.advance()
                now = monotonic()
        finally:
            agenda.used += now - started
            if outbox or tasks or agenda.used > TURN:
                self._line(agenda)

    def _line(self, agenda: Agenda) -> deque[Callable[[], object]]:
        if (line := self.lines.get(agenda)) is None:
            line = self.lines[agenda] = deque()
            self._enter(agenda)
        return line

    def _enter(self, agenda: Agenda) -> None:
        self._ready.append(agenda)
        if not self._round_due:
            self._round_due = True
            self._loop.call_soon(self._round)

    def _round(self) -> None:
        ends, left = monotonic() + ROUND, len(self._ready)
        try:
            while left and self._ready and monotonic() < ends:
                left -= 1
                self._turn(self._ready.popleft())
        finally:
            self._round_due = bool(self._ready)
            if self._round_due:
                self._loop.call_soon(self._round)

    def _turn(self, agenda: Agenda) -> None:
        used, agenda.used = agenda.used, 0.0
        if agenda not in self.lines:  # cleared while it rested
            return
        if used > LONG_STEP:
            self._loop.call_later(REST, self._enter, agenda)
            return
        line = self.lines.pop(agenda)
        try:
            self._work_off(agenda)
            while line and agenda not in self.lines:
                line.popleft()()
        finally:
            if line:
                line += self._line(agenda)
                self.lines[agenda] = line
            self._after_turn()
