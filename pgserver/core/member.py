"""A process at a group, and how the daemon asks it what it is doing."""

from __future__ import annotations  # else each closure pays for its annotations

from collections.abc import Callable, Iterable

from pgproto import messages as m
from pgproto.schema import NO_RANKS
from pgproto.text import printable
from pgserver.core.clock import Timers
from pgserver.core.session import Request, Session

MEMBER_WEIGHT = 2048  # roughly what the objects behind a member, a step, and an entry of a map take
STEP_WEIGHT = 400
ENTRY_WEIGHT = 160
GROUP_STEPS = 50_000  # kept of one group's histories, and of its waits: a verdict is a pass over them
FEWEST_STEPS = 16  # kept of each member's, however large the group
LONGEST_STACKS = 32 * 1024
LONGEST_LANE = 2**14  # of the names that outlast a report: as closed, or in a verdict on stragglers

_PLAIN = m.Inquire(0)


class Outline(m.Step):
    """What is kept of a step when the job has no room for its reports."""

    __slots__ = ()


class Member:
    __slots__ = (
        "_asked",
        "_holders",
        "_listeners",
        "_report_weight",
        "exited",
        "fate",
        "join",
        "progress",
        "rank",
        "report",
        "reported",
        "request",
        "session",
        "starved_share",
        "stopping",
        "waiting_share",
        "weight",
    )

    def __init__(self, session: Session, join: m.Join) -> None:
        self.session = session
        self.join = join
        self.rank = join.rank
        self.request: Request | None = None  # its join or regroup, while that waits
        self.fate: m.Ended | None = None  # set once it is expelled
        self.report = m.Report()
        self.progress: dict[str, int] = {}  # the last collective that it has reported in each lane
        self.reported = 0.0
        self.waiting_share: float | None = None  # of its recent time, once it has said
        self.starved_share = 0.0
        self.stopping = self.exited = False  # as its launcher has said
        self.weight = _weigh(join)
        self._report_weight = self._holders = self._asked = 0
        self._listeners: dict[int, tuple[m.Inquire, Callable[[m.Report], object]]] = {}

    def __str__(self) -> str:
        where = f"{printable(self.join.endpoint.host, 100)}, pid {self.join.endpoint.pid}"
        return f"a newcomer ({where})" if self.rank is None else f"rank {self.rank} ({where})"

    @property
    def reachable(self) -> bool:
        return self.session.connection is not None and self.fate is None

    def ask(self, then: Callable[[m.Report], object], question: m.Inquire) -> int:
        """Call `then` once it has sent a report that it wrote after this moment: proof that it lives."""
        self._asked += 1
        self._listeners[self._asked] = (
            m.Inquire(self._asked, question.stacks, question.waits, question.timeline),
            then,
        )
        self.ask_again()
        return self._asked

    def ask_again(self) -> None:
        if self._listeners:
            self.session.send(next(reversed(self._listeners.values()))[0])

    def stop_asking(self, inquiry: int) -> None:
        self._listeners.pop(inquiry, None)

    def hold(self) -> None:
        """It counts against the job's quota for as long as its session or a generation holds it."""
        self._holders += 1
        if self._holders == 1:
            self.session.quota.reports += self.weight

    def release(self) -> None:
        self._holders -= 1
        if not self._holders:
            self.forget_report()
            self.session.quota.reports -= self.weight

    def forget_report(self) -> None:
        self.session.quota.reports -= self._report_weight
        self.report, self.progress, self._report_weight = m.Report(), {}, 0

    def keep_report(self, report: m.Report, size: int, group_size: int) -> None:
        """A report is never refused, since it shows that its sender lives. One without room is cut short."""
        quota, most = self.session.quota, max(FEWEST_STEPS, GROUP_STEPS // group_size)
        stacks = (report.stacks or self.report.stacks or "")[:LONGEST_STACKS]
        waited = self.report.waiting[:FEWEST_STEPS]  # a report that these have ended need not list them
        self.forget_report()
        waiting, history, progress = report.waiting[:most], report.history[-most:], self.progress
        for step in (*waited, *report.history, *report.waiting):
            if step.seq is not None and step.seq >= progress.get(step.lane, step.seq):
                progress[step.lane] = step.seq
        entries = len(progress) + sum(len(step.signature) for step in (*waiting, *history))
        size += sum(len(step.lane) for step in waited) - _passing_bytes(report)
        weight = size + len(stacks) + STEP_WEIGHT * (len(waiting) + len(history)) + ENTRY_WEIGHT * entries
        if not quota.has_room_for_reports(weight):  # what is left fits the member's own weight
            waiting, history = list(map(_outline, waiting[:1])), list(map(_outline, history[-1:]))
            self.progress = {step.lane: step.seq for step in history + waiting if step.seq is not None}
            weight, stacks = 0, ""
        self.report = m.Report(report.generation, waiting, history, [], report.inquiry, stacks or None)
        self._report_weight = weight
        quota.reports += weight

    def note_answer(self, report: m.Report, now: float) -> None:
        self.reported = now
        self._asked = max(self._asked, min(report.inquiry, 2**62))  # it may have been asked before a restart
        for inquiry in [each for each in self._listeners if each <= report.inquiry]:
            if listener := self._listeners.pop(inquiry, None):
                listener[1](report)


def _passing_bytes(report: m.Report) -> int:
    """Of the parts that go to whoever asked for them, and are not kept."""
    entries = report.timeline.entries if report.timeline else b""
    return len(entries) + sum(len(each.totals) for each in report.waits)


def _weigh(join: m.Join) -> int:
    where = join.endpoint
    texts = join.name, join.run_id or "", where.host, where.listener, where.address, where.machine or ""
    size = sum(map(len, (*texts, *join.settings, *join.settings.values())))
    return MEMBER_WEIGHT + size + ENTRY_WEIGHT * len(join.settings)


def _outline(step: m.Step) -> m.Step:
    """Of a bounded size. Its signature is no longer whole, so no mismatch is read from it."""
    ranks = step.ranks if len(step.ranks) <= 200 else NO_RANKS
    signature = {"operation": step.signature.get("operation", "an operation")[:100]}
    return Outline(step.lane[:200], step.seq, signature, step.site[:200], step.age, ranks, step.patient)


def inquire(
    clock: Timers,
    members: Iterable[Member],
    timeout: float,
    then: Callable[[list[Member]], object],
    question: m.Inquire = _PLAIN,
    each: Callable[[Member, m.Report], object] = lambda member, report: None,
) -> None:
    """Ask `members` for reports. `then` gets those that stayed silent, at the latest after `timeout`.

    `each` gets the reports whole, with the parts that are not kept.
    """
    silent = dict.fromkeys(members, 0)  # -> the number of its inquiry
    if not silent:
        then([])
        return

    def give_up() -> None:
        for member, inquiry in silent.items():
            member.stop_asking(inquiry)
        then(list(silent))

    timer = clock.after(timeout, give_up)

    def listener(member: Member) -> Callable[[m.Report], None]:
        def heard(report: m.Report) -> None:
            each(member, report)
            del silent[member]
            if not silent:
                timer.cancel()
                then([])

        return heard

    for member in list(silent):
        silent[member] = member.ask(listener(member), question)
