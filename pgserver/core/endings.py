"""What is kept of a generation that has ended: why, and what became of each rank.

The members are told which rank went first, since they have to go on without it. The record asks whose fault
that was, and when a job is stopped from outside, it is nobody's.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from pgproto import messages as m
from pgproto.errors import Cause
from pgproto.schema import Ranks
from pgproto.text import duration, name_ranks, parse_ranges, printable, ranges
from pgserver.core import cohorts, verdicts
from pgserver.core.cohorts import Cohort, State
from pgserver.core.generation import DIED, LEFT, Generation
from pgserver.core.group import Group
from pgserver.core.member import ENTRY_WEIGHT, Member
from pgserver.core.pacing import Straggler

MOST_FATES = 16  # the rest are told apart by their state only


@dataclass(slots=True)
class Fate:
    state: str
    text: str | None
    ranks: Ranks


@dataclass(slots=True)
class Ending:
    """Kept for `pgcomm status` after the processes are gone."""

    group: str
    size: int
    at: float
    reason: m.Ended
    stragglers: list[Straggler] = field(default_factory=list)
    fates: list[Fate] = field(default_factory=list)

    def weight(self) -> int:
        reason = self.reason
        texts = [self.group, reason.message, reason.text or "", reason.host or "", reason.differing or ""]
        texts += [*reason.values, *reason.values.values(), *(each.message for each in self.stragglers)]
        texts += [text for fate in self.fates for text in (fate.text or "", fate.ranks)]
        return sum(ENTRY_WEIGHT + len(text) for text in texts)


def hear_launcher(notice: m.Stop, on_its_host: Mapping[Member, Group], now: float) -> set[Group]:
    """Returns the groups whose last ending it has told more of."""
    by_pid: dict[int, list[tuple[Group, Member]]] = {}
    for member, group in on_its_host.items():
        by_pid.setdefault(member.join.endpoint.pid, []).append((group, member))
    changed, reason, stopping = set(), printable(notice.reason, 200), set(notice.stopping)
    for group, member in (each for pid in stopping for each in by_pid.get(pid, ())):
        member.stopping = True
        if member in group.seated and group.live is not None and group.live.stop is None:
            group.live.stop = _stopped(group.live, reason, now)
    for exit in notice.exits:
        for group, member in by_pid.pop(exit.pid, ()):
            if member.session.connected:  # containers can share a host name and pids
                continue
            member.exited, how = True, printable(exit.how, 200)
            group.expel(member, how)
            generation, rank = group.generation, member.rank or 0
            if (
                generation is None
                or generation.gone.get(rank) != DIED
                or generation.members[rank] is not member
            ):
                continue
            generation.gone[rank] = how
            if exit.pid in stopping and _ended_by_death_of(generation, rank):
                generation.record = _stopped(generation, reason, now)
            changed.add(group)
    return changed


def _ended_by_death_of(generation: Generation, rank: int) -> bool:
    """A scheduler signals all of a job's processes, so a rank may be missed before its launcher speaks."""
    record = generation.record
    return record is not None and (record.cause, record.ranks, record.text) == (Cause.PEER, str(rank), None)


def for_the_record(generation: Generation, now: float) -> m.Ended:
    """Its ending, or that it was stopped."""
    ending, members = generation.ending, generation.members
    assert ending is not None
    blamed = [members[rank] for rank in parse_ranges(ending.ranks, len(members))]
    if generation.stop is not None and (
        ending.cause == Cause.FINISHED or (ending.cause == Cause.PEER and blamed[0].stopping)
    ):
        return generation.stop
    unexplained = ending.cause == Cause.PEER and blamed[0].fate and not blamed[0].exited
    if unexplained and (len(members) == 1 or _all_lost(generation.present(), now)):
        return vanished(generation)
    return ending


def vanished(generation: Generation) -> m.Ended:
    """No rank is left to tell the daemon more."""
    last_heard = max(member.session.heard for member in generation.members)
    return _stopped(
        generation, "all its ranks went at once: they were killed, or cut off from the daemon", last_heard
    )


def _stopped(generation: Generation, why: str, now: float) -> m.Ended:
    """With those who were holding it up, as its `ranks`."""
    members, lines, holders = generation.members, [f"stopped: {why}"], set[int]()
    waiting = {rank for rank, member in enumerate(members) if cohorts.is_waiting(member, now)}
    waits = cohorts.waits_of(members, waiting, now)
    for wait in [each for each in waits if each.held_up][: verdicts.SHOWN]:
        assert wait.step is not None
        absent = cohorts.absent_from(members, wait)
        holders.update(rank for rank in absent if rank not in waiting)
        whom = "" if not absent else f" for {members[absent[0]] if len(absent) == 1 else name_ranks(absent)}"
        lines.append(
            f"{name_ranks(wait.ranks)} had waited {duration(wait.age)} in {verdicts.title(wait.step)}{whom}"
        )
    return m.Ended(Cause.STOPPED.value, "\n".join(lines), generation.number, Ranks(ranges(holders)))


def fates(generation: Generation) -> list[Cohort]:
    """Of the ranks that are gone."""
    blamed = at_fault(generation)
    found: dict[tuple[State, str | None], list[int]] = {}
    for rank in sorted(generation.gone, key=lambda rank: (rank not in blamed, rank)):
        state, text = _fate(generation, rank, blamed)
        described = (state, text) in found or len(found) < MOST_FATES
        found.setdefault((state, text if described else None), []).append(rank)
    return [Cohort(state, ranks=sorted(ranks), fate=text) for (state, text), ranks in found.items()]


def at_fault(generation: Generation) -> set[int]:
    record = generation.record
    if record is None or record.cause == Cause.STOPPED:
        return set()
    return set(parse_ranges(record.ranks, len(generation.members)))


def _fate(generation: Generation, rank: int, blamed: Collection[int]) -> tuple[State, str]:
    member, text = generation.members[rank], generation.gone[rank]
    was_stopped = generation.record is not None and generation.record.cause == Cause.STOPPED
    if member.fate and rank not in blamed and (member.stopping or was_stopped):
        return State.STOPPED, text if member.exited else "went without a word"
    if member.fate:
        return State.DEAD, text
    if rank in blamed:
        return State.BLAMED, text
    if text == LEFT:
        return State.LEFT, text
    return State.STOPPED if member.stopping and was_stopped else State.FAILED, text


def _all_lost(members: list[Member], now: float) -> bool:
    sessions = [member.session for member in members]
    return bool(sessions) and all(
        not session.connected or now - session.heard > session.liveness / 2 for session in sessions
    )
