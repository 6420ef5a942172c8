"""The ranks of a subscriber among themselves. A lone process is a replica of one.

They vote through their group's store, whose watchers all see its changes in one order. So every rank reaches
the same decision, also one that was late or frozen, and giving up on an update does not end the group.
"""

import contextlib
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

from pgcomm._api.group import Group
from pgcomm._runtime import objects
from pgcomm._sync.procedure import settle
from pgcomm._sync.weights.tasks import Signal, Tasks
from pgcomm.errors import Error

# The questions about one update, in their order. A rank that has failed is BACK once its caller knows.
NEXT, READY, DONE, BACK = "next", "ready", "done", "back"
_OBJECTION, _CLOSED = "objection", "closed"


class Objection(NamedTuple):
    rank: int
    text: str
    declines: bool  # it would object to that version again


class Ballot:
    """On one update. An objection counts unless all were DONE before it, and then no later vote does."""

    def __init__(self) -> None:
        self.votes: dict[str, dict[int, Any]] = defaultdict(dict)
        self.objection: Objection | None = None


class Replica:
    def __init__(self, group: Group | None, changed: Signal) -> None:
        self.group = group
        self.rank, self.size = (0, 1) if group is None else (group.rank, group.size)
        self.failure: Error | None = None
        self.ended = False  # one of its ranks has closed
        self.on_offer: Callable[[Any], Any] = lambda value: value  # sees each of the first rank's NEXT
        self._changed = changed
        self._ballots: dict[int, Ballot] = defaultdict(Ballot)
        self._prefix = ""
        self._tasks = Tasks()

    def open(self, prefix: str) -> None:
        if self.group is not None and self.size > 1:
            self._prefix = prefix
            self._tasks.start(self._count(self.group.store.watch(prefix)))

    def ballot(self, number: int) -> Ballot:
        self._ballots.pop(number - 2, None)
        return self._ballots[number]

    def all_voted(self, ballot: Ballot, question: str) -> bool:
        return len(ballot.votes[question]) == self.size

    def vote(self, number: int, question: str, value: Any = None) -> None:
        if self.group is None or self.size == 1:
            self._enter(0, number, question, value)
        else:
            self._tasks.start(self._post(self.group, question, objects.encode([number, question, value])))

    def object(self, number: int, text: str, declines: bool) -> None:
        self.vote(number, _OBJECTION, [text, declines])

    async def close(self, grace: float) -> None:
        if self._prefix and not self.ended:
            self.vote(0, _CLOSED)
            await self._changed.until(lambda: self.ended or self.failure, grace)
        await self._tasks.stop()

    async def _post(self, group: Group, question: str, value: bytes) -> None:
        # A key for each question, or a watcher that has to reconnect could miss a vote.
        posting = group.store.set(f"{self._prefix}{question}/{self.rank}", value)
        try:
            await posting
        except Error as error:
            self._fail(error)
        finally:
            await settle([posting])

    async def _count(self, watch: Any) -> None:
        try:
            async with contextlib.aclosing(watch):
                async for key, value in watch:
                    if value is not None:
                        self._enter(int(key.rpartition("/")[2]), *objects.decode(value))
        except Error as error:
            self._fail(error)
        else:
            self.ended = True  # its group was closed
            self._changed.notify()

    def _fail(self, error: Error) -> None:
        self.failure = self.failure or error
        self._changed.notify()

    def _enter(self, rank: int, number: int, question: str, value: Any) -> None:
        ballot = self._ballots[number]
        if question == _CLOSED:
            self.ended = True
            for each in self._ballots.values():
                self._object(each, Objection(rank, "it has unsubscribed", False))
        elif question == _OBJECTION:
            self._object(ballot, Objection(rank, *value))
        elif question == NEXT:
            ballot.votes[NEXT][rank] = self.on_offer(value) if rank == 0 else None
        elif question == BACK or ballot.objection is None:
            ballot.votes[question][rank] = value
        self._changed.notify()

    def _object(self, ballot: Ballot, objection: Objection) -> None:
        if ballot.objection is None and not self.all_voted(ballot, DONE):
            ballot.objection = objection
