"""A process at a group, and how the daemon asks it what it is doing."""

from collections.abc import Callable, Iterable

from pgproto import messages as m
from pgproto.text import printable
from pgserver.core.clock import Clock
from pgserver.core.session import Request, Session


class Member:
    __slots__ = ("_asked", "_listeners", "fate", "join", "rank", "report", "reported", "request", "session")

    def __init__(self, session: Session, join: m.Join) -> None:
        self.session = session
        self.join = join
        self.rank = join.rank
        self.request: Request | None = None  # its join or regroup, while that waits
        self.fate: m.Ended | None = None  # set once it is expelled
        self.report = m.Report()
        self.reported = 0.0
        self._asked = 0
        self._listeners: list[tuple[m.Inquire, Callable[[], object]]] = []

    def __str__(self) -> str:
        where = f"{printable(self.join.endpoint.host, 100)}, pid {self.join.endpoint.pid}"
        return f"a newcomer ({where})" if self.rank is None else f"rank {self.rank} ({where})"

    def ask(self, then: Callable[[], object], stacks: bool = False) -> None:
        """Call `then` once it has sent a report that it wrote after this moment: proof that it lives."""
        self._asked += 1
        self._listeners.append((m.Inquire(self._asked, stacks), then))
        self.ask_again()

    def ask_again(self) -> None:
        if self._listeners:
            self.session.send(self._listeners[-1][0])

    def receive(self, report: m.Report, now: float) -> None:
        self.report, self.reported = report, now
        due = [then for asked, then in self._listeners if asked.inquiry <= report.inquiry]
        del self._listeners[: len(due)]
        for then in due:
            then()


def inquire(
    clock: Clock,
    members: Iterable[Member],
    patience: float,
    then: Callable[[list[Member]], object],
    stacks: bool = False,
) -> None:
    """Ask `members` for reports. `then` gets those that stayed silent, at the latest after `patience`."""
    silent = dict.fromkeys(members)
    if not silent:
        then([])
        return
    timer = clock.after(patience, lambda: then(list(silent)))

    def listener(member: Member) -> Callable[[], None]:
        def heard() -> None:
            del silent[member]
            if not silent and timer.action is not None:
                timer.cancel()
                then([])

        return heard

    for member in list(silent):
        member.ask(listener(member), stacks)
