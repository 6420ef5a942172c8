"""What the daemon has yet to do for one job. Jobs take turns, so that none can keep the others waiting."""

import weakref
from collections import deque
from collections.abc import Callable, Generator
from typing import Protocol, TypeVar

from pgproto.messages import Message
from pgserver.core.clock import Clock, Timer, Timers
from pgserver.core.journal import Journal

T = TypeVar("T")

Steps = Generator[int, None, T]
"""Work that may be long. It yields what it has spent, in units of about a microsecond."""

SLICE = 1000  # units, between two looks at the time
ACTION_COST = 20


class Peer(Protocol):
    """A connection as the core knows it: something to address output to."""

    def deliver(self, request_id: int, message: Message | None) -> None: ...


Output = tuple[Peer, int, Message | None]
"""Something for the server to do: send a message with an id, or close the connection if there is none."""


class Agenda:
    """While it has tasks, the job's state is between two valid ones.

    So its requests, its timers and its journal all wait for them, and each task seems to take one moment.
    """

    __slots__ = (
        "__weakref__",
        "_all",
        "active",
        "due",
        "journal",
        "on_idle",
        "outbox",
        "tasks",
        "timers",
        "used",
    )

    def __init__(self, agendas: "Agendas") -> None:
        self.tasks: deque[Steps[None]] = deque()
        self.outbox: deque[Output] = deque()
        self.journal = Journal(agendas.durable, self._note_unsaved)
        self.timers = Timers(agendas.clock, self._note_due)
        self.on_idle: Callable[[], object] | None = None  # called once, when the last task has ended
        self.used = 0.0  # seconds of its present turn, which the server counts
        self.active = agendas.active
        self._all = agendas
        self.due: list[Timer] = []  # timers

    def send(self, peer: Peer, request_id: int, message: Message | None) -> None:
        self.outbox.append((peer, request_id, message))
        self.active[self] = None

    def run(self, task: Steps[None]) -> None:
        """Start it now, unless earlier tasks are left. A short one ends before this returns."""
        self.tasks.append(task)
        if len(self.tasks) == 1:
            self.advance()
        if self.tasks:
            self.active[self] = None

    def call(self, action: Callable[[], object]) -> None:
        """The same for a function."""
        self.run(_calling([action]))

    def advance(self) -> None:
        """Do one slice of the tasks."""
        tasks, left = self.tasks, SLICE
        while tasks:
            try:
                for cost in tasks[0]:
                    left -= cost
                    if left <= 0:
                        return
            except BaseException:
                tasks.popleft()
                raise
            tasks.popleft()
        if self.on_idle is not None:
            action, self.on_idle = self.on_idle, None
            action()

    def take_due_timers(self) -> Steps[None]:
        """A task that fires them."""
        due, self.due = self.due, []
        return _calling([timer.fire for timer in due])

    def _note_due(self, timer: Timer) -> None:
        self.due.append(timer)
        self.active[self] = None

    def _note_unsaved(self) -> None:
        self._all.unsaved[self] = None


class Agendas:
    """One for each job's name. It outlives the job, so that a later job of that name queues behind it."""

    def __init__(self, clock: Clock, durable: bool) -> None:
        self.clock = clock
        self.durable = durable
        self.active: dict[Agenda, None] = {}  # those with new tasks, output or due timers
        self.unsaved: dict[Agenda, None] = {}  # those whose journal has changes
        self._by_name: weakref.WeakValueDictionary[str, Agenda] = weakref.WeakValueDictionary()

    def of(self, job: str) -> Agenda:
        if (agenda := self._by_name.get(job)) is None:
            agenda = self._by_name[job] = Agenda(self)
        return agenda

    def record_changes(self, durable: bool) -> None:
        self.durable = durable
        for agenda in self._by_name.values():
            agenda.journal.enabled = durable


def _calling(actions: list[Callable[[], object]]) -> Steps[None]:
    for action in actions:
        action()
        yield ACTION_COST
