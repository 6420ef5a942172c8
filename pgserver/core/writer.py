"""Gathers the jobs' changes into batches of a bounded size, so that no job waits for another's large ones."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from pgserver.core.agenda import Agenda
from pgserver.core.context import Context
from pgserver.core.journal import Batch, Changes
from pgserver.core.records import Layout, Slice


@dataclass(slots=True, eq=False)
class Ticket:
    """What output waits for: one transaction becoming durable."""

    passed: bool = False
    waiting: dict[Callable[[], object], None] = field(default_factory=dict)

    def let_through(self) -> None:
        self.passed = True
        for action in self.waiting:
            action()


@dataclass(slots=True, eq=False)
class Transaction:
    agenda: Agenda
    ticket: Ticket
    urgent: bool
    changes: Changes
    slices: Iterator[Slice]


class Writer:
    """A job has one transaction at a time. Call `next_batch`, commit that, and call `written`."""

    def __init__(self, context: Context, batch_size: int) -> None:
        self.layout = Layout(batch_size, lambda: next(context.serials))
        self.opening: Iterator[Slice] | None = None  # what must be written before any job's changes
        self.on_work: Callable[[], object] = lambda: None
        self._context = context
        self._open: dict[Agenda, Transaction] = {}
        self._wanted: dict[Agenda, Ticket] = {}  # for its next one
        self._new: deque[Transaction] = deque()  # these go first
        self._long: deque[Transaction] = deque()
        self._in_batch: list[tuple[Transaction, Slice]] = []

    @property
    def awaited(self) -> bool:
        return bool(self._wanted or self._open)

    def ticket(self, agenda: Agenda) -> Ticket | None:
        """For all the job's urgent changes until now, or None if they are durable."""
        if agenda.journal.urgent:
            return self.want(agenda)
        last = self._open.get(agenda)
        return last.ticket if last is not None and last.urgent and not last.ticket.passed else None

    def want(self, agenda: Agenda) -> Ticket:
        """Ask for the job's next transaction, even if that is empty."""
        if (ticket := self._wanted.get(agenda)) is None:
            ticket = self._wanted[agenda] = Ticket()
            self.on_work()
        return ticket

    def want_all(self) -> None:
        for agenda in self._context.agendas.unsaved:
            self.want(agenda)

    def next_batch(self) -> Batch | None:
        """None if there is nothing to do. An empty batch still has to be committed."""
        if self.opening is not None:
            if first := next(self.opening, None):
                return first.batch
            self.opening = None
        for agenda in list(self._wanted):
            self._begin(agenda)
        batch: Batch = {}
        size = 0
        while self._new and size < self.layout.batch_size:
            size += self._add(self._new.popleft(), batch)
        while self._long and size < self.layout.batch_size:
            size += self._add(self._long.popleft(), batch)
        if self._in_batch:
            return batch
        return self.next_batch() if any(map(self._can_begin, self._wanted)) else None

    def written(self) -> None:
        in_batch, self._in_batch = self._in_batch, []
        for transaction, written in in_batch:
            if written.last:
                self._end(transaction)
            else:
                self._long.append(transaction)
            if written.commits:
                self._context.disk.release(transaction.changes.size)
                for action in transaction.changes.when_durable:
                    action()
                transaction.ticket.let_through()

    def _can_begin(self, agenda: Agenda) -> bool:
        return agenda in self._wanted and agenda not in self._open and not agenda.tasks

    def _begin(self, agenda: Agenda) -> None:
        if self._can_begin(agenda):
            self._context.agendas.unsaved.pop(agenda, None)
            urgent, changes = agenda.journal.urgent, agenda.journal.take()
            ticket, slices = self._wanted.pop(agenda), self.layout.write(changes)
            self._open[agenda] = Transaction(agenda, ticket, urgent, changes, slices)
            self._new.append(self._open[agenda])
        elif agenda.tasks:  # it may be busy whenever a batch is made, so catch the moment between

            def begin_now() -> None:
                self._begin(agenda)
                self.on_work()

            agenda.on_idle = begin_now

    def _add(self, transaction: Transaction, batch: Batch) -> int:
        if (piece := next(transaction.slices, None)) is None:
            self._end(transaction)
            return 0
        batch |= piece.batch
        self._in_batch.append((transaction, piece))
        return piece.size

    def _end(self, transaction: Transaction) -> None:
        del self._open[transaction.agenda]
        for action in transaction.changes.when_written:
            action()
