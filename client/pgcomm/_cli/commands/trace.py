"""`pgcomm trace`: the latest operations of a running job, as a timeline."""

import argparse
import sys
from typing import Any

from pgcomm._base.settings import Target, text
from pgcomm._cli import chrome_trace
from pgcomm._cli.commands.readable import count
from pgcomm._cli.daemons import statuses
from pgcomm._cli.options import Subparsers, add_daemon_options, rank_ranges
from pgcomm._control.ask import ask_daemon
from pgcomm._runtime.ring import CAPACITY
from pgproto import messages as m
from pgproto.limits import MAX_TRACED
from pgproto.schema import Ranks, from_fields
from pgproto.text import name_ranks, parse_ranges, printable, ranges

ANSWER_TIMEOUT = 3.0  # more than the daemon gives the ranks


def register(subparsers: Subparsers) -> None:
    parser = subparsers.add_parser(
        "trace",
        help="write a timeline of a running job's latest operations",
        description="Write each rank's latest operations in Chrome's trace format, for ui.perfetto.dev.",
    )
    add = parser.add_argument
    add("--job", metavar="NAME", required=True, help="the job, as `pgcomm status` names it")
    add("-o", "--output", metavar="FILE", required=True, help="the file to write")
    add("--ranks", type=rank_ranges, help="such as 0-2,7 (default: up to 256, the odd ones out first)")
    add_daemon_options(parser, finds_private=True)
    parser.set_defaults(run=run)


async def run(args: argparse.Namespace) -> None:
    name = text(args.job, "--job")
    found = [
        (target, job)
        for target, status in await statuses(args.url, m.Status(name), args.timeout)
        for job in status["jobs"]
    ]
    if not found:
        raise ValueError(f"there is no job {name!r}: `pgcomm status` lists them")
    if len(found) > 1:
        urls = " and ".join(str(target.addresses[0]) for target, _ in found)
        raise ValueError(f"{urls} each have a job {name!r}: choose one with --url")
    ((target, job),) = found
    timelines = [each for group in job["groups"] for each in await _timelines(target, name, group, args)]
    if not timelines:
        raise ValueError(
            f"job {name!r} has no {'such ' if args.ranks else ''}rank that runs and answers. "
            "To trace a job to its end, start it with `pgcomm run --trace FILE`"
        )
    with open(args.output, "w") as file:
        operations = chrome_trace.write(file, name, timelines)
    _say(f"wrote {count(operations, 'operation')} of {count(len(timelines), 'rank')} to {args.output}")


async def _timelines(
    target: Target, job: str, group: dict[str, Any], args: argparse.Namespace
) -> list[m.Timeline]:
    if group["generation"] is None:
        return []
    ranks = (
        parse_ranges(args.ranks, group["size"]) if args.ranks else [each["rank"] for each in group["ranks"]]
    )
    if not args.ranks and len(ranks) < group["size"]:
        _say(f"tracing {len(ranks)} of {group['size']:,} ranks of group {group['name']}; see --ranks")
    timelines, missing = [], []
    for start in range(0, len(ranks), MAX_TRACED):
        query = m.Trace(job, group["name"], Ranks(ranges(ranks[start : start + MAX_TRACED])), CAPACITY)
        answer = await ask_daemon(target, query, args.timeout + ANSWER_TIMEOUT)
        timelines += [from_fields(m.Timeline, each) for each in answer["timelines"]]
        missing += parse_ranges(answer["missing"], group["size"])
    if missing:
        _say(f"{name_ranks(missing)} of group {group['name']} sent nothing: gone, frozen, or too old")
    return timelines


def _say(words: str) -> None:
    print(f"pgcomm trace: {printable(words)}", file=sys.stderr)
