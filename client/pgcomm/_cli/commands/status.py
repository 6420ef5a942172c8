"""`pgcomm status`: what the daemon's jobs are doing, and whom they wait for."""

import argparse
import asyncio
import json
import shutil
import sys
import time

from pgcomm._base.settings import daemon_target, text
from pgcomm._cli.commands.status_text import describe
from pgcomm._cli.daemons import statuses
from pgcomm._cli.options import Subparsers, add_daemon_options, rank_ranges, seconds
from pgcomm.errors import AuthError, ServerError
from pgproto import messages as m
from pgproto.schema import NO_RANKS
from pgproto.text import printable

_CLEAR_SCREEN = "\x1b[H\x1b[2J"


def register(subparsers: Subparsers) -> None:
    parser = subparsers.add_parser(
        "status",
        help="show what jobs are doing, and whom they wait for",
        description="Show jobs, groups and ranks, whom they wait for, and why groups ended.",
    )
    add = parser.add_argument
    add("--job", metavar="NAME", help="show this job alone, with each rank's last operations")
    add("--ranks", type=rank_ranges, help="with --job: the ranks to describe, such as 0-2,7")
    add("--stacks", action="store_true", help="with --job: show the ranks' Python stacks")
    add("--json", action="store_true", help="print JSON, one line for each status")
    add(
        "--watch",
        type=seconds,
        nargs="?",
        const=1.0,
        metavar="SECONDS",
        help="show it again every second, or every SECONDS, until interrupted",
    )
    add_daemon_options(parser, finds_private=True)
    parser.set_defaults(run=run)


async def run(args: argparse.Namespace) -> None:
    if args.job is None and (args.stacks or args.ranks):
        raise ValueError(f"{'--stacks' if args.stacks else '--ranks'} needs --job")
    usual = daemon_target(args.url, None).addresses
    query = m.Status(args.job and text(args.job, "--job"), args.stacks, args.ranks or NO_RANKS)

    async def look() -> list[str]:
        answers = await statuses(args.url, query, args.timeout)
        jobs = [
            job if target.addresses == usual else job | {"daemon": str(target.addresses[0])}
            for target, status in answers
            for job in status["jobs"]
        ]
        status = answers[-1][1] | {"jobs": jobs}
        if args.job is not None and not status["jobs"]:
            raise ValueError(f"the daemon has no job {args.job!r}: `pgcomm status` lists them")
        return [json.dumps(status)] if args.json else describe(status)

    if args.watch is None:
        print(*await look(), sep="\n")
        return
    while True:
        try:
            lines = await look()
        except AuthError:
            raise
        except (ServerError, ValueError) as error:  # the daemon may come back, and the job may yet start
            lines = [json.dumps({"error": str(error)}) if args.json else printable(str(error))]
        print(lines[0] if args.json else _frame(lines), flush=True)
        await asyncio.sleep(args.watch)


def _frame(lines: list[str]) -> str:
    """One showing of `--watch`. On a terminal it replaces the last, and keeps its top in view."""
    lines = [time.strftime("%Y-%m-%d %H:%M:%S"), *lines]
    if not sys.stdout.isatty():
        return "\n".join([*lines, ""])
    columns, rows = shutil.get_terminal_size()
    room = max(rows - 2, 1)
    shown: list[str] = []
    for line in lines:
        room -= max(1, -(-len(line) // columns))
        if room < 0:
            shown.append(f"... {len(lines) - len(shown)} more lines")
            break
        shown.append(line)
    return _CLEAR_SCREEN + "\n".join(shown)
