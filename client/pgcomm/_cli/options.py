"""Options that commands share, and types for options."""

import argparse
import math
import re
from collections.abc import Callable, Collection
from typing import TypeAlias

from pgproto.schema import Ranks
from pgproto.text import is_ranges

Subparsers: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"


def add_daemon_options(parser: argparse.ArgumentParser, finds_private: bool = False) -> None:
    """For a command that asks a running daemon. There is no --token, which the process list would show."""
    default = "this host's" + (", and the private daemons of your own jobs" if finds_private else "")
    parser.add_argument("--url", help=f"the daemon's address (default: PGCOMM_URL, else {default})")
    parser.add_argument(
        "--timeout",
        type=seconds,
        default=3.0,
        metavar="SECONDS",
        help="how long to wait for the daemon (default: %(default)g)",
    )
    parser.epilog = "If the daemon asks for a token, set PGCOMM_TOKEN."


def at_least(minimum: int) -> Callable[[str], int]:
    def whole_number(text: str) -> int:
        if not (text.isascii() and text.isdigit()) or int(text) < minimum:
            raise argparse.ArgumentTypeError(f"expected a whole number, {minimum} or more, not {text!r}")
        return int(text)

    return whole_number


def rank_ranges(given: str) -> Ranks:
    runs = given.replace(" ", "").split(",")
    if not all(run and is_ranges(run) for run in runs):
        raise argparse.ArgumentTypeError(f"expected ranks such as 0-2,7, not {given!r}")
    return Ranks(",".join(sorted(runs, key=lambda run: int(run.partition("-")[0]))))


def seconds(text: str) -> float:
    value = float(text)
    if not 0 <= value < math.inf:
        raise argparse.ArgumentTypeError(f"expected seconds, 0 or more, not {text!r}")
    return value


_UNITS = {"": 1, "K": 1 << 10, "M": 1 << 20, "G": 1 << 30}


def byte_sizes(text: str) -> list[int]:
    """`8,4K,1M` is three sizes, and `4K..1M` goes from one to the other by factors of four."""
    sizes = []
    for item in text.split(","):
        first, dots, last = item.partition("..")
        size = byte_size(first)
        end = byte_size(last) if dots else size
        if end < size:
            raise argparse.ArgumentTypeError(f"the range {item!r} ends before it starts")
        while size < end:
            sizes.append(size)
            size *= 4
        sizes.append(end)
    return sizes


def byte_size(text: str) -> int:
    match = re.fullmatch(r"([1-9][0-9]*) ?(?:([KMG])I?)?B?", text.strip().upper())
    if match is None:
        raise argparse.ArgumentTypeError(f"expected a size such as 8, 4K, 64M or 1G, not {text!r}")
    return int(match[1]) * _UNITS[match[2] or ""]


def format_size(size: int) -> str:
    """The inverse of `byte_size`, in the largest unit that is exact."""
    unit = max((unit for unit in _UNITS if size % _UNITS[unit] == 0), key=_UNITS.__getitem__)
    return f"{size // _UNITS[unit]} {unit}iB" if unit else f"{size} B"


def names_from(known: Collection[str]) -> Callable[[str], list[str]]:
    def names(text: str) -> list[str]:
        chosen = list(known) if text == "all" else text.split(",")
        for name in chosen:
            if name not in known:
                raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(known)}, or all")
        return chosen

    return names
