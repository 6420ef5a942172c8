"""The answer to a status request, as plain data.

Its cost is bounded by a few passes over the ranks: those that do the same thing are described together,
and only some are asked for a new report or described one by one.
"""

import heapq
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pgproto
from pgproto import messages as m
from pgproto.text import parse_ranges, printable, ranges
from pgserver.core import verdicts
from pgserver.core.activity import Activity, Cohort, State
from pgserver.core.clock import Timers
from pgserver.core.group import Group
from pgserver.core.job import Ending, Job
from pgserver.core.member import Member, inquire

REPORT_TIMEOUT = 0.5  # a rank that takes longer to answer is shown as silent
FRESH = 0.5  # a report this young is not asked for again
MOST_ASKED = 256  # ranks, for one status
RECENT_ENDINGS = 3  # for each job, when all jobs are shown
MOST_STEPS = 32


def collect(
    clock: Timers,
    jobs: Callable[[], Iterable[Job]],
    query: m.Status,
    then: Callable[[dict[str, Any]], object],
) -> None:
    """Give `then` the status of `jobs()`, once the ranks that matter most have said what they are doing."""
    detailed = query.job is not None
    chosen = _choose([group for job in jobs() for group in job.groups.values()], clock.now, query.ranks)
    asked = [member for member in chosen if detailed or clock.now - member.reported > FRESH]

    def reply(silent: list[Member]) -> None:
        survey = _Survey(clock.now, set(silent), set(chosen) if detailed else None, query.stacks)
        then({"version": pgproto.__version__, "now": clock.now, "jobs": list(map(survey.job, jobs()))})

    inquire(clock, filter(_is_reachable, asked), REPORT_TIMEOUT, reply, detailed and query.stacks)


def explain(clock: Timers, group: Group, then: Callable[[str], object]) -> None:
    """Give `then` the group's verdict alone."""

    def reply(silent: list[Member]) -> None:
        then(Activity(group, clock.now, set(silent)).verdict())

    stale = [member for member in _choose([group], clock.now) if clock.now - member.reported > FRESH]
    inquire(clock, filter(_is_reachable, stale), REPORT_TIMEOUT, reply)


def _is_reachable(member: Member) -> bool:
    return member.session.connected and member.fate is None


def _choose(groups: Iterable[Group], now: float, wanted: str = "") -> list[Member]:
    """The `wanted` ranks, or else those most worth asking. Groups and states take turns."""
    queues: list[list[Member]] = []
    for group in groups:
        if group.generation is None or not group.seated:
            continue
        members = group.generation.members
        parties = [parse_ranges(wanted, len(members))] if wanted else Activity(group, now).ranks.values()
        queues += [[members[rank] for rank in ranks[:MOST_ASKED]] for ranks in parties if ranks]
        if not wanted:  # a frozen rank looks like any other, but for its missing heartbeats
            queues.append(heapq.nsmallest(verdicts.SHOWN, group.seated, key=lambda each: each.session.heard))
    queues.sort(key=len)  # the odd ones out come first
    chosen: dict[Member, None] = {}
    for member in _in_turns(queues):
        chosen[member] = None
        if len(chosen) == MOST_ASKED:
            break
    return list(chosen)


def _in_turns(queues: list[list[Member]]) -> Iterator[Member]:
    return (member for turn in itertools.zip_longest(*queues) for member in turn if member is not None)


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
            "clients": job.connected,
            "keys": job.quota.keys,
            "groups": [self._group(group) for group in job.groups.values()],
            "endings": [_describe_ending(ending) for ending in endings],
        }

    def _group(self, group: Group) -> dict[str, Any]:
        activity = Activity(group, self.now, self.silent)
        members = activity.members
        described = {
            "name": group.name,
            "state": activity.phase.value,
            "generation": activity.generation and activity.generation.number,
            "size": activity.size,
            "commits": group.commits,
            "newcomers": len(group.newcomers),
            "verdict": activity.verdict(),
            "cohorts": [_describe_cohort(cohort, members) for cohort in activity.cohorts()],
        }
        if self.singled_out is not None:
            states = {rank: state for state, ranks in activity.ranks.items() for rank in ranks}
            described["ranks"] = [
                self._member(member, rank, states[rank], activity.gone.get(rank))
                for rank, member in enumerate(members)
                if member in self.singled_out
            ]
        return described

    def _member(self, member: Member, rank: int, state: State, fate: str | None) -> dict[str, Any]:
        report, since = member.report, self.now - member.reported
        has_stacks = self.stacks and member not in self.silent and _is_reachable(member)
        return _whereabouts(member, rank) | {
            "state": state.value,
            "fate": fate,
            "waiting": [_describe_step(step, step.age + since) for step in report.waiting[:MOST_STEPS]],
            "history": [_describe_step(step, step.age + since) for step in report.history[-MOST_STEPS:]],
            "stacks": report.stacks if has_stacks else None,
        }


def _whereabouts(member: Member, rank: int) -> dict[str, Any]:
    return {"rank": rank, "host": printable(member.join.endpoint.host, 100), "pid": member.join.endpoint.pid}


def _describe_cohort(cohort: Cohort, members: Sequence[Member]) -> dict[str, Any]:
    first = cohort.ranks[0]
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
