"""Ranks that do the same thing, and whom they wait for."""

import dataclasses
import enum
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from pgproto import messages as m
from pgproto.schema import Ranks
from pgproto.text import parse_ranges, ranges
from pgserver.core import verdicts
from pgserver.core.member import Member

POSTED = 0.1  # a rank reports a wait of this length by itself, and also its end
GLIMPSE = 0.25  # for how long a shorter one is believed, since nobody will say that it has ended
# Reports are of different moments. In a shorter wait, a rank that has arrived could be taken for late.
LONG_WAIT = 0.5


class State(enum.StrEnum):
    """What a rank is doing, or what became of it. The ones that deserve a look come first."""

    DEAD = "dead"
    BLAMED = "blamed"
    SILENT = "silent"
    DISCONNECTED = "disconnected"
    LATE = "late"
    MISSING = "missing"
    FAILED = "failed"
    WAITING = "waiting"
    JOINING = "joining"
    RUNNING = "running"
    STOPPED = "stopped"
    LEFT = "left"


@dataclass(slots=True)
class Cohort:
    """Ranks in one state that wait in the same operation or, if they do not wait, finished it last."""

    state: State
    step: m.Step | None = None
    ranks: list[int] = field(default_factory=list)
    age: float = 0.0  # the oldest's
    fate: str | None = None  # of ranks that are gone

    @property
    def held_up(self) -> bool:
        """A wait without a deadline is meant to be long."""
        return self.age >= LONG_WAIT and self.step is not None and not self.step.patient


def is_waiting(member: Member, now: float) -> bool:
    waiting = member.report.waiting
    return bool(waiting) and (waiting[0].age >= POSTED or now - member.reported <= GLIMPSE)


def waits_of(members: Sequence[Member], ranks: Iterable[int], now: float) -> list[Cohort]:
    """A rank may be in several."""
    return alike(members, State.WAITING, ranks, lambda report: report.waiting[: verdicts.SHOWN], now)


def alike(
    members: Sequence[Member],
    state: State,
    ranks: Iterable[int],
    steps: Callable[[m.Report], list[m.Step]],
    now: float,
) -> list[Cohort]:
    """A cohort for each operation among `steps` of these ranks' reports, the oldest first."""
    cohorts: dict[object, Cohort] = {}
    for rank in ranks:
        member = members[rank]
        for step in steps(member.report):
            key = (step.lane, step.seq) if step.seq is not None else _message_key(step)
            cohort = cohorts.get(key)
            if cohort is None:
                cohort = cohorts[key] = Cohort(state, step)
            cohort.ranks.append(rank)
            if (age := step.age + now - member.reported) > cohort.age:
                cohort.age = age
    return sorted(cohorts.values(), key=lambda cohort: -cohort.age)


def absent_from(members: Sequence[Member], wait: Cohort) -> list[int]:
    step = wait.step
    assert step is not None
    if step.seq is not None:  # those who wait in it need no search of their histories
        others = set(parse_ranges(step.ranks, len(members))).difference(wait.ranks)
        step = dataclasses.replace(step, ranks=Ranks(ranges(others)))
    return verdicts.absent_from(members, step)


def _message_key(step: m.Step) -> object:
    """Sends and receives have no sequence number."""
    return step.lane, step.signature.get("operation"), step.signature.get("tag"), step.ranks
