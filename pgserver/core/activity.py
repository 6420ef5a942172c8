"""What one group's ranks are doing, from their latest reports, and a verdict in words.

The loops here run once for each rank while the daemon serves nobody, so they do little.
"""

import dataclasses
import enum
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from pgproto import messages as m
from pgproto.schema import Ranks
from pgproto.text import duration, name_ranks, parse_ranges, ranges
from pgserver.core import verdicts
from pgserver.core.group import Group
from pgserver.core.member import Member

STALE = 5.0  # a report this old no longer says what a running rank did last
MOST_COHORTS = 24  # the rest are told apart by their state only


class Phase(enum.StrEnum):
    FORMING = "forming"
    LIVE = "live"
    REGROUPING = "regrouping"


class State(enum.StrEnum):
    """What a rank is doing. The ones that deserve a look come first."""

    DEAD = "dead"
    BLAMED = "blamed"
    SILENT = "silent"
    DISCONNECTED = "disconnected"
    LATE = "late"
    MISSING = "missing"
    WAITING = "waiting"
    JOINING = "joining"
    RUNNING = "running"
    LEFT = "left"


@dataclass(slots=True)
class Cohort:
    """Ranks in one state that wait in the same operation or, if they do not wait, finished it last."""

    state: State
    step: m.Step | None = None
    ranks: list[int] = field(default_factory=list)
    age: float = 0.0  # the oldest's


class Activity:
    def __init__(self, group: Group, now: float, silent: Collection[Member] = ()) -> None:
        """`silent` are the members that were just asked for a report, and gave none."""
        self.phase = Phase.LIVE if group.live else Phase.REGROUPING if group.seated else Phase.FORMING
        self.generation = group.generation if group.seated else None
        self.members = self.generation.members if self.generation else []
        self.gone = self.generation.gone if self.generation else {}
        self.ranks: dict[State, list[int]] = {state: [] for state in State}
        self.waits: list[Cohort] = []  # the longest first; a rank may be in several
        self._group = group
        self._now = now
        if self.generation is None:
            self._sort_arrivals()
        elif self.generation.ending is not None:
            self._sort_survivors(self.generation.ending, silent)
        else:
            self._sort_workers(silent)

    @property
    def size(self) -> int:
        return sum(map(len, self.ranks.values()))

    def cohorts(self) -> list[Cohort]:
        """Each rank is in exactly one."""
        cohorts: list[Cohort] = []
        for state, ranks in self.ranks.items():
            if state is State.WAITING:
                alike = self._alike(state, ranks, lambda report: report.waiting[:1])
            elif state in (State.LATE, State.RUNNING) and self.phase is Phase.LIVE:
                horizon = self._now - STALE
                fresh = [rank for rank in ranks if self.members[rank].reported > horizon]
                alike = self._alike(state, fresh, lambda report: report.history[-1:])
            else:
                alike = []
            del alike[max(0, MOST_COHORTS - len(cohorts)) :]
            cohorts += alike
            if rest := set(ranks).difference(*(cohort.ranks for cohort in alike)):
                cohorts.append(Cohort(state, ranks=sorted(rest)))
        return cohorts

    def verdict(self) -> str:
        """One line for each thing that holds the group up."""
        if self.generation is None:
            return f"waiting to form: {self._group.holdup()[1]}"
        if self.generation.ending is not None:
            ended = f"generation {self.generation.number} ended: {self.generation.ending.message}"
            return f"{ended}\nwaiting to form again: {self._group.holdup()[1]}"

        lines = [self._describe_wait(wait) for wait in self.waits[: verdicts.SHOWN]]
        silent = self.ranks[State.SILENT]
        for ranks, one, many in (
            (silent, verdicts.silence(self.members[silent[0]], self._now) if silent else "", "do not answer"),
            (
                self.ranks[State.DISCONNECTED],
                "is not connected to the daemon",
                "are not connected to the daemon",
            ),
        ):
            if len(ranks) > 1:
                lines.append(f"{name_ranks(ranks)} {many}")
            elif ranks and not any(f"{self.members[ranks[0]]} {one}" in line for line in lines):
                lines.append(f"{self.members[ranks[0]]} {one}")
        if self._group.newcomers:
            lines.append(f"{len(self._group.newcomers)} waiting to be admitted at the next regroup")
        return "\n".join(lines) or "no rank is waiting"

    def _sort_arrivals(self) -> None:
        """A group that has yet to form has ranks only if its size is fixed."""
        terms = self._group.terms
        if terms is not None and terms.rank is not None:
            arrived = {member.rank for member in self._group.newcomers if member.rank is not None}
            self.ranks[State.JOINING] = sorted(arrived)
            self.ranks[State.MISSING] = [rank for rank in range(terms.max_size) if rank not in arrived]

    def _sort_survivors(self, ending: m.Ended, silent: Collection[Member]) -> None:
        blamed = set(parse_ranges(ending.ranks, len(self.members)))
        for rank in self._set_aside_unreachable(silent, blamed):
            if self.members[rank].request is not None:
                self.ranks[State.JOINING].append(rank)
            else:
                self.ranks[State.BLAMED if rank in blamed else State.RUNNING].append(rank)

    def _sort_workers(self, silent: Collection[Member]) -> None:
        waiting: list[int] = []
        idle: list[int] = []
        for rank in self._set_aside_unreachable(silent):
            (waiting if self.members[rank].report.waiting else idle).append(rank)
        self.waits = self._alike(State.WAITING, waiting, lambda report: report.waiting[: verdicts.SHOWN])
        awaited = {rank for wait in self.waits for rank in self._absent_from(wait)} if idle else set()
        self.ranks[State.WAITING] = waiting
        self.ranks[State.LATE] = [rank for rank in idle if rank in awaited]
        self.ranks[State.RUNNING] = [rank for rank in idle if rank not in awaited]

    def _set_aside_unreachable(self, silent: Collection[Member], blamed: Collection[int] = ()) -> list[int]:
        """Returns the other ranks."""
        reachable = []
        for rank, member in enumerate(self.members):
            session = member.session
            if rank in self.gone:
                state = State.DEAD if member.fate else State.BLAMED if rank in blamed else State.LEFT
                self.ranks[state].append(rank)
            elif session.connection is None:
                self.ranks[State.DISCONNECTED].append(rank)
            elif (
                member in silent
                or session.pulsed >= session.heard
                or self._now - session.heard > session.liveness / 2
            ):
                self.ranks[State.SILENT].append(rank)
            else:
                reachable.append(rank)
        return reachable

    def _alike(
        self, state: State, ranks: list[int], steps: Callable[[m.Report], list[m.Step]]
    ) -> list[Cohort]:
        """A cohort for each operation among `steps` of these ranks' reports, the oldest first."""
        cohorts: dict[object, Cohort] = {}
        for rank in ranks:
            member = self.members[rank]
            for step in steps(member.report):
                key = (step.lane, step.seq) if step.seq is not None else _message_key(step)
                cohort = cohorts.get(key)
                if cohort is None:
                    cohort = cohorts[key] = Cohort(state, step)
                cohort.ranks.append(rank)
                if (age := step.age + self._now - member.reported) > cohort.age:
                    cohort.age = age
        return sorted(cohorts.values(), key=lambda cohort: -cohort.age)

    def _absent_from(self, wait: Cohort) -> list[int]:
        step = wait.step
        assert step is not None
        if step.seq is not None:  # those who wait in it need no search of their histories
            others = set(parse_ranges(step.ranks, len(self.members))).difference(wait.ranks)
            step = dataclasses.replace(step, ranks=Ranks(ranges(others)))
        return verdicts.absent_from(self.members, step)

    def _describe_wait(self, wait: Cohort) -> str:
        assert wait.step is not None
        absent = self._absent_from(wait)
        # What these last reported may be long out of date.
        late = set(self.ranks[State.LATE]).intersection(absent[: verdicts.SHOWN])
        excuses = {
            rank: "has not got there" for rank in late if self._now - self.members[rank].reported > STALE
        }
        silent = set(self.ranks[State.SILENT]).intersection(absent[: verdicts.SHOWN])
        excuses |= {rank: verdicts.silence(self.members[rank], self._now) for rank in silent} | self.gone
        reason = verdicts.whereabouts(self.members, absent, excuses) if absent else "every rank has arrived"
        who = f"{name_ranks(wait.ranks)} {'has' if len(set(wait.ranks)) == 1 else 'have'}"
        return f"{who} waited {duration(wait.age)} in {verdicts.title(wait.step)}; {reason}"


def _message_key(step: m.Step) -> object:
    """Sends and receives have no sequence number."""
    return step.lane, step.signature.get("operation"), step.signature.get("tag"), step.ranks
