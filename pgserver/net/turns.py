"""Shares the daemon's time among jobs. One that asks for little is served at once, and the rest in turn."""

import asyncio
from collections import deque
from collections.abc import Callable
from functools import partial
from time import monotonic

from pgserver.core.agenda import Agenda, Steps

TURN = 0.004  # how long a job with a line, or one connection, may keep the others waiting
BURST = 0.025  # the same for requests that come on many connections at once, as at a barrier
ROUND = 0.02  # after this much of turns, sockets are read again
# A step that cannot be split, such as copying a large value, overruns its turn. A rest then lets the
# others get through the several passes of the loop that one durable request takes.
LONG_STEP = 0.025
REST = 0.025


class Turns:
    def __init__(self, after_turn: Callable[[], object]) -> None:
        self.lines: dict[Agenda, deque[Callable[[], object]]] = {}  # a job that is here waits for its turn
        self._after_turn = after_turn
        self._ready: deque[Agenda] = deque()
        self._bursting: set[Agenda] = set()
        self._overrun: set[Agenda] = set()
        self._round_due = False
        self._loop = asyncio.get_running_loop()

    def wait(self, agenda: Agenda, action: Callable[[], object]) -> None:
        """Call `action` in the job's turn, after its tasks and its earlier actions."""
        self._line(agenda).append(action)

    def overdrawn(self, agenda: Agenda, last_step: float) -> None:
        """Call after adding to `agenda.used`, if that is now over `TURN`."""
        if last_step > LONG_STEP:
            self._overrun.add(agenda)
        if agenda.used > BURST:
            self._line(agenda)
        elif agenda not in self._bursting:
            self._bursting.add(agenda)
            self._loop.call_soon(self._end_burst, agenda)

    def carry_out(self, agenda: Agenda) -> None:
        """Deliver its output and do its tasks, as far as its turn allows."""
        if agenda not in self.lines:
            self._work_off(agenda)
        if agenda.due:
            # Behind the job's requests that wait, since those may be the answers that a timeout is for.
            self.wait(agenda, partial(self._fire, agenda, agenda.take_due_timers()))

    def clear(self) -> None:
        self.lines.clear()
        self._ready.clear()
        self._overrun.clear()

    def _end_burst(self, agenda: Agenda) -> None:
        self._bursting.discard(agenda)
        agenda.used = 0.0

    def _fire(self, agenda: Agenda, timers: Steps[None]) -> None:
        agenda.tasks.append(timers)
        self._work_off(agenda)

    def _work_off(self, agenda: Agenda) -> None:
        outbox, tasks, started = agenda.outbox, agenda.tasks, monotonic()
        ends, now = started + TURN, started
        try:
            while now < ends:
                if outbox:
                    peer, request_id, message = outbox.popleft()
                    peer.deliver(request_id, message)
                elif tasks:
                    agenda.advance()
                else:
                    break
                now = monotonic()
        finally:
            if outbox or tasks:
                self._line(agenda)
            agenda.used += now - started
            if agenda.used > TURN:
                self.overdrawn(agenda, now - started)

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
        if agenda not in self.lines:  # cleared while it rested
            return
        if agenda in self._overrun:
            self._overrun.remove(agenda)
            self._loop.call_later(REST, self._enter, agenda)
            return
        line, agenda.used = self.lines.pop(agenda), 0.0
        try:
            self._work_off(agenda)
            while line and agenda not in self.lines and agenda.used <= TURN:
                line.popleft()()
        finally:
            if line:
                line += self._line(agenda)
                self.lines[agenda] = line
            self._after_turn()
