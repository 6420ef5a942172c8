"""What jobs, groups and ranks are doing, as plain data with a verdict in words.

A status costs a few passes over the ranks and no more: ranks that do the same thing are described
together, and only a bounded number are asked for a new report or described one by one.
"""

import enum
import itertools
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import pgproto
from pgproto import messages as m
from pgproto.text import name_ranks, parse_ranges, printable, ranges
from pgserver.core import verdicts
from pgserver.core.clock import Clock
from pgserver.core.generation import Generation
from pgserver.core.group import Group
from pgserver.core.job import Ending, Job
from pgserver.core.member import Member, inquire

T = TypeVar("T")

PATIENCE = 0.5  # a rank that takes longer to answer is shown as silent
FRESH = 0.5  # a report this young is not asked for again
STALE = 5.0  # a report this old no longer says what a running rank did last
MOST_ASKED = 256  # ranks, for one status
MOST_COHORTS = 24  # for one group; the rest are told apart by their state only
RECENT_ENDINGS = 3  # for each job, when all jobs are shown
MOST_STEPS = 32
LONGEST_STACKS = 32 * 1024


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


_URGENCY = {state: index for index, state in enumerate(State)}


def collect(
    clock: Clock, jobs: Callable[[], Iterable[Job]], query: m.Status, then: Callable[[dict[str, Any]], object]
) -> None:
    """Give `then` the status of `jobs()`, once the ranks that matter most have said what they are doing."""
    detailed = query.job is not None
    groups = [group for job in jobs() for group in job.groups.values()]
    chosen = _choose(groups, clock.now, getattr(query, "ranks", ""))
    asked = [member for member in chosen if detailed or clock.now - member.reported > FRESH]

    def reply(silent: list[Member]) -> None:
        survey = _Survey(clock.now, set(silent), set(chosen) if detailed else None, query.stacks)
        then({"version": pgproto.__version__, "now": clock.now, "jobs": list(map(survey.job, jobs()))})

    inquire(clock, filter(_is_reachable, asked), PATIENCE, reply, detailed and query.stacks)


def explain(clock: Clock, group: Group, then: Callable[[str], object]) -> None:
    """Give `then` the group's verdict alone."""

    def reply(silent: list[Member]) -> None:
        then(_verdict(group, _states(group, clock.now, set(silent)), clock.now))

    stale = [member for member in _choose([group], clock.now) if clock.now - member.reported > FRESH]
    inquire(clock, filter(_is_reachable, stale), PATIENCE, reply)


def phase(group: Group) -> str:
    return "live" if group.live else "regrouping" if group.seated else "forming"


def _is_reachable(member: Member) -> bool:
    return member.session.connected and member.fate is None


def _occupied(group: Group) -> Generation | None:
    """The latest generation, if any of its members is still here."""
    return group.generation if group.seated else None


def _choose(groups: Iterable[Group], now: float, wanted: str = "") -> list[Member]:
    """The `wanted` ranks, or else those most worth asking. Groups and states take turns."""
    queues: list[list[Member]] = []
    for group in groups:
        if (generation := _occupied(group)) is None:
            continue
        members = generation.members
        if wanted:
            queues.append([members[rank] for rank in parse_ranges(wanted, len(members))[:MOST_ASKED]])
            continue
        by_state: dict[State, list[Member]] = {}
        for member, state in zip(members, _states(group, now, ()), strict=True):
            by_state.setdefault(state, []).append(member)
        queues.extend(by_state.values())
    queues.sort(key=len)  # the odd ones out come first
    return list(itertools.islice(_in_turns(queues), MOST_ASKED))


def _in_turns(queues: list[list[T]]) -> Iterable[T]:
    for turn in itertools.count():
        queues = [queue for queue in queues if turn < len(queue)]
        if not queues:
            return
        yield from (queue[turn] for queue in queues)


def _states(group: Group, now: float, silent: Collection[Member]) -> list[State]:
    """Each rank's state. A group that has yet to form has ranks only if its size is fixed."""
    generation = _occupied(group)
    if generation is None:
        terms = group.terms
        arrived = {member.rank for member in group.newcomers}
        size = 0 if terms is None or terms.rank is None else terms.max_size
        return [State.JOINING if rank in arrived else State.MISSING for rank in range(size)]

    members, ending = generation.members, generation.ending
    blamed = set(parse_ranges(ending.ranks, len(members))) if ending else set()
    awaited = set() if ending else _awaited(generation)
    states = []
    for rank, member in enumerate(members):
        session = member.session
        if rank in generation.gone:
            state = State.DEAD if member.fate else State.BLAMED if rank in blamed else State.LEFT
        elif session.connection is None:
            state = State.DISCONNECTED
        elif member in silent or now - session.heard > session.liveness / 2:
            state = State.SILENT
        elif ending:
            state = State.JOINING if member.request else State.BLAMED if rank in blamed else State.RUNNING
        elif member.report.waiting:
            state = State.WAITING
        else:
            state = State.LATE if rank in awaited else State.RUNNING
        states.append(state)
    return states


def _awaited(generation: Generation) -> set[int]:
    """The ranks that have not got to an operation in which another waits."""
    waits = {
        (step.lane, step.seq, step.ranks): step
        for member in generation.present()
        for step in member.report.waiting[:1]
    }
    return {rank for step in waits.values() for rank in verdicts.absent_from(generation.members, step)}


def _verdict(group: Group, states: Sequence[State], now: float) -> str:
    generation = _occupied(group)
    if generation is None:
        return f"waiting to form: {group.holdup()[1]}"
    if generation.ending is not None:
        ended = f"generation {generation.number} ended: {generation.ending.message}"
        return f"{ended}\nwaiting to form again: {group.holdup()[1]}"

    members = generation.members
    silent = [rank for rank, state in enumerate(states) if state is State.SILENT]
    cut_off = [rank for rank, state in enumerate(states) if state is State.DISCONNECTED]
    sentences = verdicts.waits(members, dict.fromkeys(silent, "does not answer") | generation.gone, now)
    for ranks, one, many in (
        (silent, "does not answer", "do not answer"),
        (cut_off, "is not connected to the daemon", "are not connected to the daemon"),
    ):
        if len(ranks) > 1:
            sentences.append(f"{name_ranks(ranks)} {many}")
        elif ranks and not any(f"{members[ranks[0]]} {one}" in sentence for sentence in sentences):
            sentences.append(f"{members[ranks[0]]} {one}")
    if group.newcomers:
        sentences.append(f"{len(group.newcomers)} waiting to be admitted at the next regroup")
    return "\n".join(sentences) or "no rank is waiting"


@dataclass(slots=True)
class _Cohort:
    """Ranks in one state that wait in the same operation or, if they do not wait, finished it last."""

    state: State
    step: m.Step | None = None
    ranks: list[int] = field(default_factory=list)
    age: float = 0.0  # the oldest's


@dataclass(slots=True)
class _Survey:
    now: float
    silent: set[Member]
    singled_out: set[Member] | None  # those to describe one by one, if one job was asked for
    stacks: bool

    def job(self, job: Job) -> dict[str, Any]:
        endings = list(job.endings)[-RECENT_ENDINGS if self.singled_out is None else 0 :]
        return {
            "name": job.name,
            "clients": sum(session.connected for session in job.sessions),
            "keys": len(job.store.entries),
            "groups": [self._group(group) for group in job.groups.values()],
            "endings": [_describe_ending(ending) for ending in endings],
        }

    def _group(self, group: Group) -> dict[str, Any]:
        generation = _occupied(group)
        members = generation.members if generation else []
        states = _states(group, self.now, self.silent)
        described = {
            "name": group.name,
            "state": phase(group),
            "generation": generation.number if generation else None,
            "size": len(states),
            "commits": group.commits,
            "newcomers": len(group.newcomers),
            "verdict": _verdict(group, states, self.now),
            "cohorts": [_describe_cohort(each, members) for each in self._cohorts(group, members, states)],
        }
        if self.singled_out is not None:
            described["ranks"] = [
                self._member(member, rank, states[rank], generation.gone.get(rank))
                for rank, member in enumerate(members)
                if generation and member in self.singled_out
            ]
        return described

    def _cohorts(self, group: Group, members: Sequence[Member], states: Sequence[State]) -> list[_Cohort]:
        cohorts: dict[object, _Cohort] = {}
        live = group.live is not None
        for rank, state in enumerate(states):
            step = self._telling_step(members[rank], state) if live else None
            key = step and (state, step.lane, step.seq, *map(step.signature.get, ("operation", "tag")))
            cohort = cohorts.get(key or state)
            if cohort is None:
                cohort = cohorts[key or state] = _Cohort(state, step)
            cohort.ranks.append(rank)
            if step:
                cohort.age = max(cohort.age, step.age + self.now - members[rank].reported)

        ordered = sorted(cohorts.values(), key=lambda cohort: (_URGENCY[cohort.state], -cohort.age))
        rest: dict[State, _Cohort] = {}
        for cohort in ordered[MOST_COHORTS:]:
            rest.setdefault(cohort.state, _Cohort(cohort.state)).ranks.extend(cohort.ranks)
        return [*ordered[:MOST_COHORTS], *rest.values()]

    def _telling_step(self, member: Member, state: State) -> m.Step | None:
        report = member.report
        if state is State.WAITING:
            return report.waiting[0]
        if state in (State.LATE, State.RUNNING) and report.history and self.now - member.reported < STALE:
            return report.history[-1]
        return None

    def _member(self, member: Member, rank: int, state: State, fate: str | None) -> dict[str, Any]:
        report, since = member.report, self.now - member.reported
        has_stacks = self.stacks and member not in self.silent and _is_reachable(member)
        return _whereabouts(member, rank) | {
            "state": state.value,
            "fate": fate,
            "waiting": [_describe_step(step, step.age + since) for step in report.waiting[:MOST_STEPS]],
            "history": [_describe_step(step, step.age + since) for step in report.history[-MOST_STEPS:]],
            "stacks": report.stacks[:LONGEST_STACKS] if has_stacks and report.stacks else None,
        }


def _whereabouts(member: Member, rank: int) -> dict[str, Any]:
    return {"rank": rank, "host": printable(member.join.endpoint.host, 100), "pid": member.join.endpoint.pid}


def _describe_cohort(cohort: _Cohort, members: Sequence[Member]) -> dict[str, Any]:
    first = min(cohort.ranks)
    return {
        "state": cohort.state.value,
        "ranks": ranges(cohort.ranks),
        "count": len(cohort.ranks),
        "first": _whereabouts(members[first], first) if members else None,
        "operation": cohort.step and _describe_step(cohort.step, cohort.age),
    }


def _describe_step(step: m.Step, age: float) -> dict[str, Any]:
    arguments = itertools.islice(step.signature.items(), 16)
    return {
        "title": verdicts.title(step),
        "seq": step.seq,
        "arguments": {printable(name, 40): printable(value, 200) for name, value in arguments},
        "site": printable(step.site, 200),
        "age": round(min(age, 1e9), 3),  # JSON has no infinity
    }


def _describe_ending(ending: Ending) -> dict[str, Any]:
    reason = ending.reason
    return {
        "group": ending.group,
        "generation": reason.generation,
        "size": ending.size,
        "at": ending.at,
        "cause": reason.cause,
        "ranks": reason.ranks,
        "host": reason.host,
        "pid": reason.pid,
        "message": reason.message,
    }


# Until core/daemon.py calls `collect` and `explain`.


def refresh(
    clock: Clock, groups: Iterable[Group], then: Callable[[], object], everyone: bool, stacks: bool = False
) -> None:
    inquire(clock, filter(_is_reachable, _choose(groups, clock.now)), PATIENCE, lambda _: then(), stacks)


def verdict(group: Group, now: float) -> str:
    return _verdict(group, _states(group, now, ()), now)


def describe_job(job: Job, now: float, detailed: bool) -> dict[str, Any]:
    return _Survey(now, set(), set(_choose(job.groups.values(), now)) if detailed else None, True).job(job)
