"""The answer to a status request, as plain data.

Its cost is bounded by a few passes over the ranks: those that do the same thing are described together,
and only some are asked for a new report or described one by one.
"""

import dataclasses
import heapq
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pgproto
from pgproto import messages as m
from pgproto.limits import MAX_TRACED
from pgproto.text import parse_ranges, printable, ranges
from pgserver.core import verdicts
from pgserver.core.activity import Activity, Phase
from pgserver.core.clock import Timers
from pgserver.core.cohorts import Cohort, State, is_waiting
from pgserver.core.endings import Ending
from pgserver.core.generation import Generation
from pgserver.core.group import Group
from pgserver.core.job import Job
from pgserver.core.member import Member, inquire

REPORT_TIMEOUT = 0.5  # a rank that takes longer to answer is shown as silent
TIMELINE_TIMEOUT = 2.0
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
    asked = [member for member in chosen if detailed or _is_stale(member, clock.now)]

    def reply(silent: list[Member]) -> None:
        survey = _Survey(clock.now, set(silent), set(chosen) if detailed else None, query.stacks)
        then({"version": pgproto.__version__, "now": clock.now, "jobs": list(map(survey.job, jobs()))})

    question = m.Inquire(0, stacks=detailed and query.stacks)
    inquire(clock, (each for each in asked if each.reachable), REPORT_TIMEOUT, reply, question)


def explain(clock: Timers, group: Group, then: Callable[[str], object]) -> None:
    """Give `then` the group's verdict alone."""

    def reply(silent: list[Member]) -> None:
        then(Activity(group, clock.now, set(silent)).verdict())

    stale = [member for member in _choose([group], clock.now) if _is_stale(member, clock.now)]
    inquire(clock, (each for each in stale if each.reachable), REPORT_TIMEOUT, reply)


def trace(
    clock: Timers, generation: Generation, query: m.Trace, then: Callable[[dict[str, Any]], object]
) -> None:
    """Give `then` the timelines of some ranks. They pass through, and are not kept."""
    wanted = parse_ranges(query.ranks, len(generation.members))[:MAX_TRACED]
    rank_of = {generation.members[rank]: rank for rank in wanted}
    timelines: dict[int, m.Timeline] = {}

    def keep(member: Member, report: m.Report) -> None:
        if report.timeline is not None and report.generation == generation.number:
            timelines[rank_of[member]] = dataclasses.replace(report.timeline, rank=rank_of[member])

    def reply(_: list[Member]) -> None:
        found = [timelines[rank] for rank in sorted(timelines)]
        shares = [generation.members[each.rank].waiting_share for each in found]
        then(
            {"timelines": found, "waiting_shares": shares, "missing": ranges(set(wanted) - timelines.keys())}
        )

    question = m.Inquire(0, timeline=max(1, query.most))
    inquire(clock, (each for each in rank_of if each.reachable), TIMELINE_TIMEOUT, reply, question, keep)


def _is_stale(member: Member, now: float) -> bool:
    """A report that nobody asked for has only the rank's waits."""
    return now - member.reported > FRESH or not (member.report.inquiry or member.report.waiting)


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
            queues.append([members[each.rank] for each in group.generation.pacing.stragglers])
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
            "earlier_endings": len(job.endings) - len(endings),
        }

    def _group(self, group: Group) -> dict[str, Any]:
        activity = Activity(group, self.now, self.silent)
        members, cohorts = activity.members, activity.cohorts()
        described = {
            "name": group.name,
            "state": activity.phase.value,
            "generation": activity.generation and activity.generation.number,
            "size": activity.size,
            "commits": group.commits,
            "newcomers": len(group.newcomers),
            "verdict": activity.verdict(),
            "idle": activity.idle,
            "stragglers": list(map(dataclasses.asdict, activity.stragglers)),
            "time": _describe_time(members) if activity.phase is Phase.LIVE else None,
            "cohorts": [_describe_cohort(cohort, members) for cohort in cohorts],
        }
        if self.singled_out is not None:
            cohort_of = {rank: cohort for cohort in cohorts for rank in cohort.ranks}
            described["ranks"] = [
                self._member(member, rank, cohort_of[rank].state, cohort_of[rank].fate)
                for rank, member in enumerate(members)
                if member in self.singled_out
            ]
        return described

    def _member(self, member: Member, rank: int, state: State, fate: str | None) -> dict[str, Any]:
        report, since = member.report, self.now - member.reported
        waiting = report.waiting[:MOST_STEPS] if fate is None and is_waiting(member, self.now) else []
        has_stacks = self.stacks and member not in self.silent and member.reachable
        return _whereabouts(member, rank) | {
            "state": state.value,
            "fate": fate,
            "waiting_share": member.waiting_share and round(member.waiting_share, 4),
            "waiting": [_describe_step(step, step.age + since) for step in waiting],
            "history": [_describe_step(step, step.age + since) for step in report.history[-MOST_STEPS:]],
            "stacks": report.stacks if has_stacks else None,
        }


def _whereabouts(member: Member, rank: int) -> dict[str, Any]:
    return {"rank": rank, "host": printable(member.join.endpoint.host, 100), "pid": member.join.endpoint.pid}


def _describe_time(members: Sequence[Member]) -> dict[str, Any] | None:
    """Shares of the ranks' recent time: in operations on average, and without a core on the worst host."""
    shares = [member.waiting_share for member in members if member.waiting_share is not None]
    if not shares:
        return None
    starved = max(members, key=operator.attrgetter("starved_share"))
    return {
        "waiting": round(sum(shares) / len(shares), 4),
        "starved": round(starved.starved_share, 4),
        "starved_host": printable(starved.join.endpoint.host, 100),
    }


def _describe_cohort(cohort: Cohort, members: Sequence[Member]) -> dict[str, Any]:
    first = cohort.ranks[0]
    return {
        "state": cohort.state.value,
        "ranks": ranges(cohort.ranks),
        "count": len(cohort.ranks),
        "first": _whereabouts(members[first], first) if members else None,
        "operation": cohort.step and _describe_step(cohort.step, cohort.age),
        "fate": cohort.fate,
    }


def _describe_step(step: m.Step, age: float) -> dict[str, Any]:
    arguments = itertools.islice(step.signature.items(), 16)
    return {
        "title": verdicts.title(step),
        "seq": step.seq,
        "arguments": {printable(name, 40): printable(value, 200) for name, value in arguments},
        "site": printable(step.site, 200),
        "age": round(min(age, 1e9), 3),  # JSON has no infinity
        "patient": step.patient,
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
        "stragglers": list(map(dataclasses.asdict, ending.stragglers)),
        "fates": list(map(dataclasses.asdict, ending.fates)),
    }
