"""A daemon's status as lines of text."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

from pgcomm._cli.commands.readable import count, span, table
from pgproto.text import name_ranks, printable

_WIDEST_RANKS = 32
_ARGUMENTS_IN_TITLE = ("operation", "label", "tag")

Record = dict[str, Any]


def describe(status: Record) -> list[str]:
    lines = []
    for job in status["jobs"]:
        lines += ["", *_job(job, status["now"])]
    return lines[1:] or ["no jobs"]


def _job(job: Record, now: float) -> Iterator[str]:
    yield f"job {printable(job['name'])}: {count(job['clients'], 'client')}, {count(job['keys'], 'key')}"
    if "daemon" in job:
        yield f"  private daemon {job['daemon']}, page {job['daemon'].replace('pgcomm', 'http', 1)}/"
    for group in job["groups"]:
        yield from _group(group)
    shown = {(group["name"], group["generation"]) for group in job["groups"]}
    if earlier := job.get("earlier_endings"):
        yield f"  {count(earlier, 'earlier ending')}: --job shows them"
    for ending in job["endings"]:
        if (ending["group"], ending["generation"]) in shown:
            continue  # it is in that group's verdict
        yield from _ending(ending, now)


def _ending(ending: Record, now: float) -> Iterator[str]:
    """A daemon of an earlier release sends no stragglers or fates."""
    which = f"group {printable(ending['group'])}, generation {ending['generation']}"
    yield f"  {which}, {count(ending['size'], 'rank')}: ended {span(now - ending['at'])} ago"
    yield from _indented(ending["message"], 4)
    for straggler in ending.get("stragglers", []):
        yield from _indented(straggler["message"], 4)
    if ending["cause"] != "finished":
        fates = [
            [_shortened(each["ranks"]), each["state"], each["text"] or ""] for each in ending.get("fates", [])
        ]
        yield from table(fates and [["RANKS", "STATE", "FATE"], *fates], "      ")


def _group(group: Record) -> Iterator[str]:
    facts = [f"group {printable(group['name'])}"]
    if group["generation"] is not None:
        facts.append(f"generation {group['generation']}")
    if group["size"]:
        facts.append(count(group["size"], "rank"))
    if group["commits"]:
        facts.append(count(group["commits"], "commit"))
    yield f"  {', '.join(facts)}: {printable(group['state'])}"
    yield from _indented(group["verdict"], 4)
    if time := group.get("time"):
        starved = f"; on {printable(time['starved_host'])} a rank waits {time['starved']:.0%} for a CPU"
        yield f"    the ranks wait {time['waiting']:.0%} of their time" + starved * (time["starved"] >= 0.1)
    if group["cohorts"]:
        heading = ["RANKS", "STATE", "OPERATION", "AGE", "CALLED AT", "PROCESS"]
        yield from table([heading, *map(_cohort, group["cohorts"])], "      ")
    members = group.get("ranks", [])
    for alike in _alike(members, _course):
        yield from _operations(alike)
    for alike in _alike((member for member in members if member["stacks"]), lambda member: member["stacks"]):
        yield f"    stacks of {_name(alike)}:"
        yield from _indented(alike[0]["stacks"], 6)
    if 0 < len(members) < group["size"]:
        yield f"    described {len(members):,} of {count(group['size'], 'rank')}; --ranks chooses others"


def _cohort(cohort: Record) -> list[str]:
    ranks, step, first = cohort["ranks"], cohort["operation"], cohort["first"]
    if len(ranks) > _WIDEST_RANKS:
        ranks = f"{_shortened(ranks)} ({cohort['count']:,})"
    process = _process(first) if first and cohort["count"] == 1 else ""
    if step is None:
        return [ranks, cohort["state"], cohort.get("fate") or "", "", "", process]
    title = f"{'in' if cohort['state'] == 'waiting' else 'after'} {step['title']}"
    return [ranks, cohort["state"], title, span(step["age"]), step["site"], process]


def _shortened(ranks: str) -> str:
    return ranks if len(ranks) <= _WIDEST_RANKS else f"{ranks[:_WIDEST_RANKS].rpartition(',')[0]},..."


def _operations(alike: list[Record]) -> Iterator[str]:
    """What some ranks have all done. The times are the first one's."""
    member = alike[0]
    rows = [["finished", *_step(step), f"called {span(step['age'])} ago"] for step in member["history"]]
    rows += [["waiting in", *_step(step), f"for {span(step['age'])}"] for step in member["waiting"]]
    state = printable(member["fate"] or member["state"])
    yield f"    {_name(alike)}: {state}{'' if rows else '; no operation reported'}"
    yield from table(rows, "      ")


def _step(step: Record) -> list[str]:
    shown = (
        f"{name}={value}" for name, value in step["arguments"].items() if name not in _ARGUMENTS_IN_TITLE
    )
    return [step["title"], " ".join(shown), step["site"]]


def _course(member: Record) -> Hashable:
    steps = tuple(tuple(_step(step)) for step in member["history"] + member["waiting"])
    return member["state"], member["fate"], len(member["waiting"]), steps


def _alike(members: Iterable[Record], key: Callable[[Record], Hashable]) -> list[list[Record]]:
    """The members that share a key, the odd ones out first."""
    parties: dict[Hashable, list[Record]] = {}
    for member in members:
        parties.setdefault(key(member), []).append(member)
    return sorted(parties.values(), key=len)


def _name(members: list[Record]) -> str:
    name = name_ranks(member["rank"] for member in members)
    return f"{name} ({_process(members[0])})" if len(members) == 1 else name


def _process(member: Record) -> str:
    return f"{printable(member['host'])}, pid {member['pid']}"


def _indented(text: str, spaces: int) -> list[str]:
    return [(" " * spaces + printable(line)).rstrip() for line in text.rstrip().split("\n")]
