"""Counts the rounds, bytes and links of every host collective, and prints Markdown tables.

    python benchmarks/scale.py
    python benchmarks/scale.py --ranks 300,32x4 --op all_reduce

The real algorithms' schedules run in tests/support/simulator.py. `32x4` is 32 hosts with four ranks each.
A cell is "rounds / bytes / links". Bytes are the most that any rank sends or receives, and in brackets the
most that any host sends to others, as multiples of the largest array. Links are those of the rank that has
most.

small: 8 bytes, or 8 for each rank. medium: 2 MiB. large: 16 MiB, or 1 MiB for each rank if that is more
(16 MiB always for broadcast and reduce).
"""

import argparse
import sys
from pathlib import Path

from pgcomm._cli.options import at_least, names_from

sys.path.insert(0, str(Path(__file__).parent.parent))
from tests.support import simulator

OPS = (*simulator.SYMMETRIC, *simulator.ROOTED)
SCALES = ("small", "medium", "large")
MIB = 2**20
ALWAYS_IN_FULL = 256  # ranks


def bytes_of(op: str, scale: str, size: int) -> int:
    if scale == "small":
        return simulator.smallest(op, size)
    nbytes = 2 * MIB if scale == "medium" else 16 * MIB
    if scale == "large" and op not in ("broadcast", "reduce"):
        nbytes = max(nbytes, size * MIB)
    return nbytes - nbytes % (4 * size)


def can_mirror(op: str, scale: str, hosts: int, ranks_each: int) -> bool:
    """An all-reduce with several ranks on a host has equal blocks only if the counts are powers of two."""
    if op == "all_reduce":
        return scale != "small" and (ranks_each == 1 or (hosts * ranks_each).bit_count() == 1)
    return op in simulator.SYMMETRIC


def cell(op: str, scale: str, hosts: int, ranks_each: int) -> str:
    size = hosts * ranks_each
    nbytes = bytes_of(op, scale, size)
    mirrored = size > ALWAYS_IN_FULL and can_mirror(op, scale, hosts, ranks_each)
    counts = simulator.count(op, simulator.hosts(hosts, ranks_each), nbytes, mirrored=mirrored)
    volume = f"{max(counts.sent, counts.received) / nbytes:.3g}"
    if ranks_each > 1:
        volume += f" ({counts.leaving / nbytes:.3g})"
    return f"{counts.rounds} / {volume} / {counts.links}"


def placements(text: str) -> list[tuple[int, int]]:
    parts = [item.partition("x") for item in text.split(",")]
    return [(at_least(2)(hosts), at_least(1)(each or "1")) for hosts, _, each in parts]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--ranks", type=placements, default="2,7,64,1000,4096,12x8,512x8", help="(default: %(default)s)")
    add("--op", type=names_from(OPS), default="all", metavar="OP,...", help=", ".join(OPS))
    add("--scale", type=names_from(SCALES), default="all", metavar="NAME,...", help=", ".join(SCALES))
    args = parser.parse_args()

    names = [str(hosts) if each == 1 else f"{hosts}x{each}" for hosts, each in args.ranks]
    for scale in args.scale:
        print(f"| {scale} | {' | '.join(names)} |\n|---|{'---|' * len(names)}")
        for op in args.op:
            print(f"| {op} | {' | '.join(cell(op, scale, *each) for each in args.ranks)} |", flush=True)
        print()


if __name__ == "__main__":
    main()
