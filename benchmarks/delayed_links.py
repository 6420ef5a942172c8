"""Times each algorithm that a collective could use, and pgcomm's own choice, over links with added delay.

    python benchmarks/delayed_links.py
    python benchmarks/delayed_links.py --hosts 4 --ranks-each 3 --op all_reduce --sizes 16K..4M

Needs root, iproute2 and /dev/net/tun. The ranks are real processes in network namespaces, joined by the
user-space switch of tests/support/delay.py. The default network is 10 Gbit/s with 50 µs of delay, slowed
down 40 times so that the links are the limit, and not the processors that all the hosts share.

Every candidate runs through the public call, in place of the method that would choose. A time runs from
the last rank's start to the last rank's end, and is the least of `--calls` calls after one that opens the
links. Every result is checked. A size is that of the largest array that a rank passes or gets.
"""

import argparse
import contextlib
import signal
import sys
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

import pgcomm
from pgcomm._backends.host import algorithms
from pgcomm._backends.host.collectives import Collectives
from pgcomm._backends.host.reductions import Reduction
from pgcomm._backends.host.schedule import NOTHING, Schedule, Span, copy, receive, send
from pgcomm._backends.host.topology import Team, Tree
from pgcomm._cli.options import at_least, byte_sizes, format_size, names_from

sys.path.insert(0, str(Path(__file__).parent.parent))
from tests.support import delay
from tests.support.daemon import Daemon
from tests.support.ranks import Process, Ranks

CHOICE = "pgcomm"
ROOT = 0

Method = Callable[..., None]  # with the arguments of the method of `Collectives` that it replaces


# The candidates


def doubling_all_reduce(run: Collectives, s: Schedule, source: Span, target: Span, how: Reduction) -> None:
    algorithms.doubling_all_reduce(s, run.topology.everyone, source, target, how.kernel)


def halving_all_reduce(run: Collectives, s: Schedule, source: Span, target: Span, how: Reduction) -> None:
    algorithms.halving_reduce_scatter(s, run.topology.everyone, target, how.kernel)
    algorithms.doubling_all_gather(s, run.topology.everyone, target)


def ring_all_reduce(run: Collectives, s: Schedule, source: Span, target: Span, how: Reduction) -> None:
    team = run.topology.everyone
    blocks = target.split(team.size)
    algorithms.ring_reduce_scatter(s, team, blocks, blocks[team.index], how)
    algorithms.ring_all_gather(s, team, blocks)


def doubling_reduce_scatter(run: Collectives, s: Schedule, rows: Span, target: Span, how: Reduction) -> None:
    sums = s.scratch(rows.length, rows.number)
    doubling_all_reduce(run, s, rows, sums, how)
    s.in_turn(copy(sums.split(run.size)[run.rank], target))


def halving_reduce_scatter(run: Collectives, s: Schedule, rows: Span, target: Span, how: Reduction) -> None:
    algorithms.halving_reduce_rows(s, run.topology.in_rank_order, rows, target, how)


def ring_reduce_scatter(run: Collectives, s: Schedule, rows: Span, target: Span, how: Reduction) -> None:
    algorithms.ring_reduce_scatter(s, run.topology.in_rank_order, rows.split(run.size), target, how)


def bruck_all_gather(run: Collectives, s: Schedule, source: Span, rows: Span) -> None:
    algorithms.bruck_all_gather(s, run.topology.in_rank_order, source, rows)


def ring_all_gather(run: Collectives, s: Schedule, source: Span, rows: Span) -> None:
    blocks = rows.split(run.size)
    s.in_turn(copy(source, blocks[run.rank]))
    algorithms.ring_all_gather(s, run.topology.in_rank_order, blocks)


def bruck_all_to_all(run: Collectives, s: Schedule, sources: Span, targets: Span) -> None:
    algorithms.bruck_all_to_all(s, run.topology.in_rank_order, sources, targets)


def direct_all_to_all(run: Collectives, s: Schedule, sources: Span, targets: Span) -> None:
    team = run.topology.in_rank_order
    algorithms.direct_all_to_all(s, team, sources.split(run.size), targets.split(run.size))


def broadcast_down(tree: Callable[[Team, int], Tree]) -> Method:
    def broadcast(run: Collectives, s: Schedule, arrays: list[Span], root: int) -> None:
        algorithms.report_up(s, run.topology.everyone.binomial_tree(root))
        algorithms.tree_broadcast(s, tree(run.topology.everyone, root), *arrays)

    return broadcast


def reduce_up(tree: Callable[[Team, int], Tree]) -> Method:
    def reduce(run: Collectives, s: Schedule, source: Span, target: Span, how: Reduction, root: int) -> None:
        team = run.topology.everyone
        for piece in s.pieces(source.length, algorithms.CHUNK // source.number.size):
            out = target.cut(*piece) if run.rank == root else s.scratch(piece.length, source.number)
            algorithms.tree_reduce(s, tree(team, root), source.cut(*piece), out, how.kernel)
        algorithms.tree_broadcast(s, team.binomial_tree(root), NOTHING)

    return reduce


def bruck_gather(run: Collectives, s: Schedule, source: Span, rows: Span, root: int) -> None:
    bruck_all_gather(run, s, source, rows if run.rank == root else s.scratch(rows.length))


def direct_gather(run: Collectives, s: Schedule, source: Span, rows: Span, root: int) -> None:
    if run.rank == root:
        for peer, row in enumerate(rows.split(run.size)):
            s.in_turn(copy(source, row) if peer == root else receive(peer, row))
    else:
        s.in_turn(send(root, source))
    algorithms.tree_broadcast(s, run.topology.everyone.binomial_tree(root), NOTHING)


def broadcast_scatter(run: Collectives, s: Schedule, rows: Span, target: Span, root: int) -> None:
    rows = rows if run.rank == root else s.scratch(rows.length)
    broadcast_down(Team.binomial_tree)(run, s, [rows], root)
    s.in_turn(copy(rows.split(run.size)[run.rank], target))


def direct_scatter(run: Collectives, s: Schedule, rows: Span, target: Span, root: int) -> None:
    algorithms.report_up(s, run.topology.everyone.binomial_tree(root))
    if run.rank == root:
        for peer, row in enumerate(rows.split(run.size)):
            s.in_turn(copy(row, target) if peer == root else send(peer, row))
    else:
        s.in_turn(receive(root, target))


TREES = {"binomial": Team.binomial_tree, "binary": Team.binary_tree, "chain": Team.chain}
CANDIDATES: dict[str, dict[str, Method]] = {
    "all_reduce": {"doubling": doubling_all_reduce, "halving": halving_all_reduce, "ring": ring_all_reduce},
    "reduce_scatter": {
        "doubling": doubling_reduce_scatter,
        "halving": halving_reduce_scatter,
        "ring": ring_reduce_scatter,
    },
    "all_gather": {"Bruck": bruck_all_gather, "ring": ring_all_gather},
    "all_to_all": {"Bruck": bruck_all_to_all, "direct": direct_all_to_all},
    "broadcast": {name: broadcast_down(tree) for name, tree in TREES.items()},
    "reduce": {name: reduce_up(tree) for name, tree in TREES.items()},
    "gather": {"Bruck": bruck_gather, "direct": direct_gather},
    "scatter": {"broadcast": broadcast_scatter, "direct": direct_scatter},
}
# On both sides of each threshold, for the default number of ranks. Those of the last three need over 32.
SIZES = {
    "all_reduce": "4K,64K,128K,1M,2M",
    "reduce_scatter": "4K,128K,1M,2M",
    "all_gather": "64K,128K,1M,2M",
    "broadcast": "256K,513K,1M,2M",
    "reduce": "256K,513K,1M,2M",
    "all_to_all": "4K,64K,128K",
    "gather": "4K,256K",
    "scatter": "4K,256K",
}


# The ranks


def workload(g: Any, op: str, nbytes: int) -> tuple[Callable[[], Any], Any]:
    """A call on fresh arrays, and what it should give on this rank; None if that is nothing."""
    rows = np.arange(max(nbytes // (4 * g.size), 1) * g.size, dtype=np.float32).reshape(g.size, -1) % 1021
    ranks = np.arange(g.size, dtype=np.float32)[:, None]
    ours, sums, is_root = rows + g.rank, rows * g.size + ranks.sum(), g.rank == ROOT
    return {
        "all_reduce": (lambda: g.all_reduce(ours), sums),
        "reduce_scatter": (lambda: g.reduce_scatter(ours), sums[g.rank]),
        "all_gather": (lambda: g.all_gather(ours[0]), rows[0] + ranks),
        "all_to_all": (lambda: g.all_to_all(ours), rows[g.rank] + ranks),
        "broadcast": (lambda: g.broadcast(ours, ROOT), rows + ROOT),
        "reduce": (lambda: g.reduce(ours, ROOT), sums if is_root else None),
        "gather": (lambda: g.gather(ours[0], ROOT), rows[0] + ranks if is_root else None),
        "scatter": (lambda: g.scatter(ours if is_root else None, ROOT, ours[0].copy()), rows[g.rank] + ROOT),
    }[op]


def time_candidates(join: dict[str, Any], op: str, nbytes: int, calls: int) -> dict[str, list[Any]]:
    """When each call began and ended. The namespaces share one clock."""
    times: dict[str, list[Any]] = {}
    for name, method in (CANDIDATES[op] | {CHOICE: getattr(Collectives, op)}).items():
        # A group keeps the schedules that it has written, so each candidate gets its own.
        with mock.patch.object(Collectives, op, method), pgcomm.blocking.join(**join, name=name) as g:
            times[name] = []
            for _ in range(1 + calls):
                call, expected = workload(g, op, nbytes)
                g.barrier()
                start = time.monotonic()
                result = call()
                times[name].append((start, time.monotonic()))
                g.barrier()
                if expected is not None and not np.array_equal(result, expected):
                    raise AssertionError(f"{op} by {name} gave rank {g.rank} a wrong result")
    return times


# The command


def measure(ranks: Ranks, op: str, nbytes: int, calls: int) -> dict[str, float]:
    join = {"url": ranks.url, "job": uuid.uuid4().hex, "size": len(ranks)}
    for rank, process in enumerate(ranks):
        process.start(time_candidates, join | {"rank": rank}, op, nbytes, calls)
    by_rank = [process.result() for process in ranks]
    seconds = {}
    for name in by_rank[0]:
        starts, ends = np.max([times[name] for times in by_rank], axis=0).T
        seconds[name] = (ends - starts)[1:].min()
    return seconds


def row(op: str, nbytes: int, seconds: dict[str, float]) -> str:
    best = min(CANDIDATES[op], key=seconds.__getitem__)
    candidates = ", ".join(
        f"{'**' * (name == best)}{name} {seconds[name] * 1e3:.1f}{'**' * (name == best)}"
        for name in CANDIDATES[op]
    )
    ours = seconds[CHOICE]
    return f"| {op} | {format_size(nbytes)} | {candidates} | {ours * 1e3:.1f} | {ours / seconds[best]:.2f} |"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--hosts", type=at_least(2), default=12, help="(default: %(default)s)")
    add("--ranks-each", type=at_least(1), default=1, help="on each host (default: %(default)s)")
    add("--delay", type=float, default=2.0, metavar="MS", help="one way (default: %(default)s)")
    add("--rate", type=at_least(1), default=250, metavar="MBIT", help="a second (default: %(default)s)")
    add("--op", type=names_from(CANDIDATES), default="all", metavar="OP,...", help=", ".join(CANDIDATES))
    add("--sizes", type=byte_sizes, help="like 4K,1M or 4K..1M (default: around each threshold)")
    add("--calls", type=at_least(1), default=3, help="timed, of each candidate (default: %(default)s)")
    args = parser.parse_args()
    if not delay.available():
        sys.exit("this needs root, iproute2 and /dev/net/tun")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the namespaces are removed

    with contextlib.ExitStack() as stack:
        # The daemon has a host of its own, so that a barrier lets all ranks go at the same time.
        network = delay.delayed_network(args.hosts + 1, args.delay / 1e3, args.rate * 1e6 / 8)
        *hosts, spare = stack.enter_context(network)
        flags = ("--allow-anonymous", "--log-level", "warning")
        daemon = stack.enter_context(Daemon(*flags, listen=f"{spare.address}:0", prefix=spare.prefix))
        places = [host.namespace for host in hosts for _ in range(args.ranks_each)]
        ranks = Ranks(daemon.url, [stack.enter_context(Process(namespace=place)) for place in places])
        print(f"{len(ranks)} ranks on {args.hosts} hosts, {args.delay:g} ms one way, {args.rate} Mbit/s.\n")
        print(f"| operation | size | candidates (ms) | {CHOICE} (ms) | {CHOICE} / best |")
        print("|---|---:|---|---:|---:|")
        for op in args.op:
            for nbytes in args.sizes or byte_sizes(SIZES[op]):
                print(row(op, nbytes, measure(ranks, op, nbytes, args.calls)), flush=True)


if __name__ == "__main__":
    main()
