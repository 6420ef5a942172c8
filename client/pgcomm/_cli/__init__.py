"""The `pgcomm` command.

Each command has a module, whose `register(subparsers)` adds a parser and calls `set_defaults(run=function)`.
The function takes the parsed arguments, may be async, and returns the exit status or None.
"""

import argparse
import asyncio
import inspect
import os
import signal
import sys
from collections.abc import Sequence

from pgcomm._cli.commands import bench, doctor, jobs, keys, run, status, trace
from pgcomm.errors import Error
from pgproto import __version__
from pgproto.text import printable


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="pgcomm", description="Run, inspect and measure pgcomm jobs.")
    parser.add_argument("--version", action="version", version=f"pgcomm {__version__}")
    subparsers = parser.add_subparsers(title="commands", dest="command", metavar="COMMAND", required=True)
    for command in (run, status, trace, doctor, bench, jobs, keys):
        command.register(subparsers)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    try:
        args = build_parser().parse_args(argv)
        outcome = asyncio.run(args.run(args)) if inspect.iscoroutinefunction(args.run) else args.run(args)
        sys.stdout.flush()
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # Python flushes once more at exit, and would complain then.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except (Error, ValueError, OSError) as error:
        message = " ".join(str(error).splitlines()) or type(error).__name__
        print(f"pgcomm: {printable(message)}", file=sys.stderr)
        return 1
    return int(outcome or 0)
