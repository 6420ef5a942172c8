"""What jobs, groups and ranks are doing, as plain data with a verdict in words."""

from collections.abc import Callable, Iterable
from typing import Any

from pgproto import messages as m
from pgserver.core import verdicts
from pgserver.core.clock import Clock
from pgserver.core.group import Group
from pgserver.core.job import Ending, Job
from pgserver.core.member import Member, inquire

PATIENCE = 0.5
FRESH = 1.0  # a report this young is not asked for again


def refresh(
    clock: Clock, groups: Iterable[Group], then: Callable[[], object], everyone: bool, stacks: bool = False
) -> None:
    """Get new reports: from `everyone`, or only from the ranks that others may be waiting for."""
    members: list[Member] = []
    for group in groups:
        if everyone:
            members.extend(group.seated)
        elif any(member.report.waiting for member in group.seated):
            stale = [member for member in group.seated if clock.now - member.reported > FRESH]
            members.extend(member for member in stale if not member.report.waiting)
    inquire(clock, members, PATIENCE, lambda _: then(), stacks)


def verdict(group: Group, now: float) -> str:
    generation = group.generation
    if generation is not None and generation.ending is None:
        sentences = verdicts.waits(generation.members, generation.gone, now)
        if group.newcomers:
            sentences.append(f"{len(group.newcomers)} waiting to be admitted at the next regroup")
        return ". ".join(sentences) or "no rank is waiting"
    forming = f"waiting to form: {group.holdup()[1]}"
    if generation is not None and generation.ending is not None and group.seated:
        return f"generation {generation.number} ended: {generation.ending.message}. Now {forming}"
    return forming


def describe_job(job: Job, now: float, detailed: bool) -> dict[str, Any]:
    return {
        "name": job.name,
        "clients": sum(session.connected for session in job.sessions),
        "keys": len(job.store.entries),
        "groups": [_describe_group(group, now, detailed) for group in job.groups.values()],
        "endings": [_describe_ending(ending) for ending in job.endings],
    }


def _describe_group(group: Group, now: float, detailed: bool) -> dict[str, Any]:
    generation = group.generation if group.seated else None
    members = generation.members if generation else []
    gone = generation.gone if generation else {}
    return {
        "name": group.name,
        "state": "live" if group.live else "regrouping" if generation else "forming",
        "generation": generation.number if generation else None,
        "size": len(members),
        "commits": group.commits,
        "newcomers": len(group.newcomers),
        "verdict": verdict(group, now),
        "ranks": [
            _describe_member(member, gone.get(rank), now, detailed) for rank, member in enumerate(members)
        ],
    }


def _describe_member(member: Member, gone: str | None, now: float, detailed: bool) -> dict[str, Any]:
    report, since = member.report, now - member.reported
    if gone is not None:
        state = "left" if member.fate is None else "dead"
    elif not member.session.connected:
        state = "disconnected"
    elif member.request is not None:
        state = "regrouping"
    else:
        state = "waiting" if report.waiting else "running"
    described = {
        "rank": member.rank,
        "host": member.join.endpoint.host,
        "pid": member.join.endpoint.pid,
        "state": state,
        "fate": gone,
        "waiting": [_describe_step(step, since) for step in report.waiting],
        "history": [_describe_step(step, since) for step in report.history[0 if detailed else -1 :]],
    }
    return described | {"stacks": report.stacks} if detailed else described


def _describe_step(step: m.Step, since: float) -> dict[str, Any]:
    return {
        "title": verdicts.title(step),
        "seq": step.seq,
        "arguments": step.signature,
        "site": step.site,
        "age": round(step.age + since, 3),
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
