"""The `pgcomm` command.

Each module here whose name has no underscore in front is a command. Its `register(subparsers)` adds a
parser and calls `set_defaults(run=function)`. The function takes the parsed arguments, may be async, and
returns the exit status or None. Every command's module is imported on each start, so slow imports belong
inside the function.
"""

import argparse
import asyncio
import importlib
import inspect
import os
import pkgutil
import signal
import sys
from collections.abc import Sequence
from typing import TypeAlias

from pgcomm._errors import Error
from pgproto import __version__
from pgproto.text import printable

Subparsers: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="pgcomm", description="Run, inspect and measure pgcomm jobs.")
    parser.add_argument("--version", action="version", version=f"pgcomm {__version__}")
    subparsers = parser.add_subparsers(title="commands", dest="command", metavar="COMMAND", required=True)
    for module in pkgutil.iter_modules(__path__):
        if not module.name.startswith("_"):
            importlib.import_module(f"{__name__}.{module.name}").register(subparsers)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    try:
        args = build_parser().parse_args(argv)
        status = asyncio.run(args.run(args)) if inspect.iscoroutinefunction(args.run) else args.run(args)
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
    return int(status or 0)
