"""What one group's ranks are doing, from their latest reports, and a verdict in words.

The loops here run once for each rank while the daemon serves nobody, so they do little.
"""

import enum
from collections.abc import Collection

from pgproto.errors import Cause
from pgproto.text import duration, name_ranks
from pgserver.core import cohorts, endings, verdicts
from pgserver.core.cohorts import Cohort, State
from pgserver.core.generation import Generation
from pgserver.core.group import Group
from pgserver.core.member import Member

STALE = 5.0  # a report this old no longer says what a running rank did last
MOST_COHORTS = 24  # the rest are told apart by their state only
IDLE = 2.0  # a shorter time without operations is not worth a word


class Phase(enum.StrEnum):
    FORMING = "forming"
    LIVE = "live"
    REGROUPING = "regrouping"
    # No member is connected. The daemon keeps their places until their liveness has run out.
    ENDED = "ended"
    STOPPED = "stopped"


class Activity:
    def __init__(self, group: Group, now: float, silent: Collection[Member] = ()) -> None:
        """`silent` are the members that were just asked for a report, and gave none."""
        self.phase = _phase(group)
        self.generation = group.generation if group.seated else None
        self.members = self.generation.members if self.generation else []
        self.gone = self.generation.gone if self.generation else {}
        self.stragglers = self.generation.pacing.stragglers if self.generation else []
        self.ranks: dict[State, list[int]] = {state: [] for state in State}
        self.waits: list[Cohort] = []  # the longest first; a rank may be in several
        self._fates = endings.fates(self.generation) if self.generation else []
        self._group = group
        self._now = now
        for cohort in self._fates:
            self.ranks[cohort.state] += cohort.ranks
        if self.generation is None:
            self._sort_arrivals()
        elif self.phase is Phase.LIVE:
            self._sort_workers(silent)
        else:
            self._sort_survivors(self.generation, silent)

    @property
    def size(self) -> int:
        return sum(map(len, self.ranks.values()))

    @property
    def idle(self) -> float | None:
        """For how long no rank has been in an operation, if that is known to be long."""
        if self.generation is None or self.phase is not Phase.LIVE or self.waits:
            return None
        pacing = self.generation.pacing
        if pacing.active is None or self._now - pacing.active < IDLE + pacing.interval:
            return None
        return self._now - pacing.active

    def cohorts(self) -> list[Cohort]:
        """Each rank is in exactly one."""
        found: list[Cohort] = []
        for state, ranks in self.ranks.items():
            if state is State.WAITING:
                alike = cohorts.alike(self.members, state, ranks, lambda each: each.waiting[:1], self._now)
            elif state in (State.LATE, State.RUNNING) and self.phase is Phase.LIVE:
                fresh = [rank for rank in ranks if self.members[rank].reported > self._now - STALE]
                alike = cohorts.alike(self.members, state, fresh, lambda each: each.history[-1:], self._now)
            else:
                alike = [cohort for cohort in self._fates if cohort.state is state]
            del alike[max(0, MOST_COHORTS - len(found)) :]
            found += alike
            if rest := set(ranks).difference(*(cohort.ranks for cohort in alike)):
                found.append(Cohort(state, ranks=sorted(rest)))
        return found

    def verdict(self) -> str:
        """One line for each thing that holds the group up."""
        generation = self.generation
        if generation is None:
            return f"waiting to form: {self._group.holdup()[1]}"
        slow = [straggler.message for straggler in self.stragglers[: verdicts.SHOWN]]
        if len(self.stragglers) > verdicts.SHOWN:
            slow.append(f"also slow: {name_ranks(each.rank for each in self.stragglers[verdicts.SHOWN :])}")
        if self.phase is Phase.LIVE:
            return (
                "\n".join([*self._holdups(), *slow])
                or f"no rank {'has waited long' if self.waits else 'is waiting'}"
            )
        if generation.record is None:
            return "\n".join([(generation.stop or endings.vanished(generation)).message, *slow])
        lines = [f"generation {generation.number} ended: {generation.record.message}", *slow]
        if self.phase is Phase.REGROUPING:
            lines.append(f"waiting to form again: {self._group.holdup()[1]}")
        return "\n".join(lines)

    def _holdups(self) -> list[str]:
        long_waits = [wait for wait in self.waits if wait.age >= cohorts.LONG_WAIT]
        long_waits.sort(key=lambda wait: not wait.held_up)
        lines = [self._describe_wait(wait) for wait in long_waits[: verdicts.SHOWN]]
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
        if (idle := self.idle) is not None:
            lines.append(f"nothing has happened for {duration(idle)}: no rank is in an operation")
        if self._group.newcomers:
            lines.append(f"{len(self._group.newcomers)} waiting to be admitted at the next regroup")
        return lines

    def _sort_arrivals(self) -> None:
        """A group that has yet to form has ranks only if its size is fixed."""
        terms = self._group.terms
        if terms is not None and terms.rank is not None:
            arrived = {member.rank for member in self._group.newcomers if member.rank is not None}
            self.ranks[State.JOINING] = sorted(arrived)
            self.ranks[State.MISSING] = [rank for rank in range(terms.max_size) if rank not in arrived]

    def _sort_survivors(self, generation: Generation, silent: Collection[Member]) -> None:
        if self.phase is Phase.STOPPED:
            self.ranks[State.STOPPED] += [rank for rank in range(len(self.members)) if rank not in self.gone]
            return
        blamed = endings.at_fault(generation)
        for rank in self._set_aside_unreachable(silent):
            if self.members[rank].request is not None:
                self.ranks[State.JOINING].append(rank)
            else:
                self.ranks[State.BLAMED if rank in blamed else State.RUNNING].append(rank)

    def _sort_workers(self, silent: Collection[Member]) -> None:
        waiting: list[int] = []
        idle: list[int] = []
        for rank in self._set_aside_unreachable(silent):
            (waiting if cohorts.is_waiting(self.members[rank], self._now) else idle).append(rank)
        self.waits = cohorts.waits_of(self.members, waiting, self._now)
        held_up = [wait for wait in self.waits if wait.held_up] if idle else []
        awaited = {rank for wait in held_up for rank in cohorts.absent_from(self.members, wait)}
        self.ranks[State.WAITING] = waiting
        self.ranks[State.LATE] = [rank for rank in idle if rank in awaited]
        self.ranks[State.RUNNING] = [rank for rank in idle if rank not in awaited]

    def _set_aside_unreachable(self, silent: Collection[Member]) -> list[int]:
        """Returns the other ranks that are not gone."""
        reachable = []
        for rank, member in enumerate(self.members):
            session = member.session
            if rank in self.gone:
                continue
            if session.connection is None:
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

    def _describe_wait(self, wait: Cohort) -> str:
        assert wait.step is not None
        absent = cohorts.absent_from(self.members, wait)
        who = f"{name_ranks(wait.ranks)} {'has' if len(set(wait.ranks)) == 1 else 'have'}"
        waited = f"{who} waited {duration(wait.age)} in {verdicts.title(wait.step)}"
        if wait.step.patient:
            return f"{waited}, with no deadline" + (f", for {name_ranks(absent)}" if absent else "")
        # What these last reported may be long out of date.
        late = set(self.ranks[State.LATE]).intersection(absent[: verdicts.SHOWN])
        excuses = {
            rank: "has not got there"
            for rank in late
            if self._now - self.members[rank].reported > STALE or not _is_at_rest(self.members[rank])
        }
        silent = set(self.ranks[State.SILENT]).intersection(absent[: verdicts.SHOWN])
        excuses |= {rank: verdicts.silence(self.members[rank], self._now) for rank in silent} | self.gone
        reason = verdicts.whereabouts(self.members, absent, excuses) if absent else "every rank has arrived"
        return f"{waited}; {reason}"


def _is_at_rest(member: Member) -> bool:
    """Whether its report says what it finished last."""
    return not member.report.waiting and bool(member.report.history or member.report.inquiry)


def _phase(group: Group) -> Phase:
    if group.generation is None or not group.seated:
        return Phase.FORMING
    record = group.generation.record
    # After a restart of the daemon, they have yet to find it.
    if any(member.session.connected or member.session.restored for member in group.seated):
        return Phase.LIVE if record is None else Phase.REGROUPING
    if record is not None and group.newcomers:
        return Phase.REGROUPING
    return Phase.STOPPED if record is None or record.cause == Cause.STOPPED else Phase.ENDED
