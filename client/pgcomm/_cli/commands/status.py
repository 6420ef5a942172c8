"""`pgcomm status`: what the daemon's jobs are doing, and whom they wait for."""

import argparse
import asyncio
import json
import shutil
import sys
import time
from typing import Any

from pgcomm._base.errors import AuthError, ServerError
from pgcomm._base.settings import daemon_target, text
from pgcomm._cli.commands.status_text import describe
from pgcomm._cli.options import Subparsers, add_daemon_options, seconds
from pgcomm._control.ask import ask_daemon
from pgproto import messages as m
from pgproto.schema import NO_RANKS, Ranks
from pgproto.text import is_ranges, printable

_CLEAR_SCREEN = "\x1b[H\x1b[2J"


def register(subparsers: Subparsers) -> None:
    parser = subparsers.add_parser(
        "status",
        help="show what jobs are doing, and whom they wait for",
        description="Show jobs, groups and ranks, whom they wait for, and why groups ended.",
    )
    add = parser.add_argument
    add("--job", metavar="NAME", help="show this job alone, with each rank's last operations")
    add("--ranks", type=_ranks, help="with --job: the ranks to describe, such as 0-2,7")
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
    add_daemon_options(parser)
    parser.set_defaults(run=run)


def _ranks(given: str) -> Ranks:
    runs = given.replace(" ", "").split(",")
    if not all(run and is_ranges(run) for run in runs):
        raise argparse.ArgumentTypeError(f"expected ranks such as 0-2,7, not {given!r}")
    return Ranks(",".join(sorted(runs, key=lambda run: int(run.partition("-")[0]))))


async def run(args: argparse.Namespace) -> None:
    if args.job is None and (args.stacks or args.ranks):
        raise ValueError(f"{'--stacks' if args.stacks else '--ranks'} needs --job")
    target = daemon_target(args.url, None)
    query = m.Status(args.job and text(args.job, "--job"), args.stacks, args.ranks or NO_RANKS)

    async def look() -> list[str]:
        status: dict[str, Any] = await ask_daemon(target, query, args.timeout)
        if args.job is not None and not status["jobs"]:
            raise ValueError(f"the daemon has no job {args.job!r}: `pgcomm jobs list` lists them")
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
