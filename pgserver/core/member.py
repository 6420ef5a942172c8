"""A process at a group, and how the daemon asks it what it is doing."""

from __future__ import annotations  # else each closure pays for its annotations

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
        self._listeners: dict[int, tuple[m.Inquire, Callable[[], object]]] = {}

    def __str__(self) -> str:
        where = f"{printable(self.join.endpoint.host, 100)}, pid {self.join.endpoint.pid}"
        return f"a newcomer ({where})" if self.rank is None else f"rank {self.rank} ({where})"

    def ask(self, then: Callable[[], object], stacks: bool = False) -> int:
        """Call `then` once it has sent a report that it wrote after this moment: proof that it lives."""
        self._asked += 1
        self._listeners[self._asked] = m.Inquire(self._asked, stacks), then
        self.ask_again()
        return self._asked

    def ask_again(self) -> None:
        if self._listeners:
            self.session.send(next(reversed(self._listeners.values()))[0])

    def stop_asking(self, inquiry: int) -> None:
        self._listeners.pop(inquiry, None)

    def receive(self, report: m.Report, now: float) -> None:
        report.stacks = report.stacks or self.report.stacks
        self.report, self.reported = report, now
        self._asked = max(self._asked, min(report.inquiry, 2**62))  # it may have been asked before a restart
        for inquiry in [each for each in self._listeners if each <= report.inquiry]:
            if listener := self._listeners.pop(inquiry, None):
                listener[1]()


def inquire(
    clock: Clock,
    members: Iterable[Member],
    timeout: float,
    then: Callable[[list[Member]], object],
    stacks: bool = False,
) -> None:
    """Ask `members` for reports. `then` gets those that stayed silent, at the latest after `timeout`."""
    silent = dict.fromkeys(members, 0)  # -> the number of its inquiry
    if not silent:
        then([])
        return

    def give_up() -> None:
        for member, inquiry in silent.items():
            member.stop_asking(inquiry)
        then(list(silent))

    timer = clock.after(timeout, give_up)

    def listener(member: Member) -> Callable[[], None]:
        def heard() -> None:
            del silent[member]
            if not silent:
                timer.cancel()
                then([])

        return heard

    for member in list(silent):
        silent[member] = member.ask(listener(member), stacks)
