"""Times pgcomm beside torch's gloo and MPICH, and prints a Markdown table.

    python benchmarks/collectives.py --survey --plot docs/performance.png    # what `make bench` runs
    python benchmarks/collectives.py --ranks 2 --op all --sizes 256K..64M

All three libraries live in the same processes and work on the same arrays. They take turns in a rotating
order; a turn is a batch of calls, timed on the slowest rank, and its result is checked. The figures are
medians over the turns. all_reduce and broadcast are in place, and send_recv is half of a round trip.

"Memory limit" is the time that one process takes to copy as many bytes once and, for a reduction, also to
add them once as float32.
"""

import argparse
import asyncio
import json
import os
import platform
import statistics
import sys
import tempfile
import timeit
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

import pgcomm
from pgcomm._cli.bench.timing import Contender, measure, pgcomm_contender
from pgcomm._cli.bench.workloads import DTYPES, ROOT, Workload
from pgcomm._cli.launcher.supervisor import Launch, supervise, unique_job_name
from pgcomm._cli.options import at_least, byte_sizes, format_size, names_from, seconds

OPS = ("all_reduce", "broadcast", "all_gather", "reduce_scatter", "all_to_all", "send_recv")
PEERS = ("gloo", "MPICH")
LIMIT = "memory limit"
SURVEY = (
    "--ranks 2 --op all",
    "--ranks 4,8",
    "--ranks 2 --op all --sizes 4K,4M,64M --tcp",
    "--ranks 2 --sizes 4M --dtype float16",
    "--ranks 2 --sizes 4M --dtype bfloat16",
)

Call = Callable[[], object]


@dataclass
class Row:
    op: str  # with whatever differs from float32 over shared memory
    ranks: int
    nbytes: int
    seconds: dict[str, float]  # by library


# The ranks


def blocking_contender(name: str, call: Call, tiny_all_reduce: Call) -> Contender:
    async def repeat(calls: int) -> None:
        for _ in range(calls):
            call()

    async def line_up() -> None:
        tiny_all_reduce()

    return Contender(name, repeat, line_up)


def round_trip(w: Workload, send: Call, receive: Call) -> Call:
    if w.partner is None:
        return lambda: None
    first, second = (send, receive) if w.rank < w.partner else (receive, send)
    return lambda: (first(), second())


def gloo_contender(w: Workload) -> Contender:
    import torch
    import torch.distributed as dist

    x, out = (
        torch.from_numpy(a.reshape(-1).view(np.uint8)).view(getattr(torch, w.dtype.name))
        for a in (w.x, w.out)
    )
    calls = {
        "all_reduce": partial(dist.all_reduce, x),
        "broadcast": partial(dist.broadcast, x, ROOT),
        "all_gather": partial(dist.all_gather_single, out, x),
        "reduce_scatter": partial(dist.reduce_scatter_single, out, x),
        "all_to_all": partial(dist.all_to_all_single, out, x),
        "send_recv": round_trip(w, partial(dist.send, x, w.partner), partial(dist.recv, out, w.partner)),
    }
    return blocking_contender("gloo", calls[w.op], partial(dist.all_reduce, torch.zeros(1)))


def mpich_contender(w: Workload) -> Contender | None:
    from mpi4py import MPI

    world, x, out = MPI.COMM_WORLD, w.x, w.out
    if w.is_float and w.dtype.itemsize == 2:
        if w.operation.reduces:
            return None  # the MPI standard has no arithmetic in half precision
        x, out = x.view(np.uint16), out.view(np.uint16)
    calls = {
        "all_reduce": partial(world.Allreduce, MPI.IN_PLACE, x),
        "broadcast": partial(world.Bcast, x, ROOT),
        "all_gather": partial(world.Allgather, x, out),
        "reduce_scatter": partial(world.Reduce_scatter_block, x, out),
        "all_to_all": partial(world.Alltoall, x, out),
        "send_recv": round_trip(w, partial(world.Send, x, w.partner), partial(world.Recv, out, w.partner)),
    }
    return blocking_contender("MPICH", calls[w.op], partial(world.Allreduce, MPI.IN_PLACE, np.zeros(1)))


def memory_limit(w: Workload) -> float:
    source, target = np.ones((2, max(1, w.nbytes // 4)), np.float32)

    def once() -> None:
        np.copyto(target, source)
        if w.operation.reduces:
            np.add(target, source, out=target)

    calls = max(1, min(1000, (4 << 20) // w.nbytes))
    return statistics.median(timeit.repeat(once, number=calls, repeat=9)) / calls


async def be_one_rank(args: argparse.Namespace) -> None:
    from mpi4py import MPI

    rank, size = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
    if "gloo" in args.peers:
        import torch.distributed as dist

        dist.init_process_group("gloo", f"file://{args.as_rank}/gloo", rank=rank, world_size=size)

    rows = []
    async with pgcomm.join(rank=rank, size=size) as g:
        for op in args.op:
            for nbytes in args.sizes:
                w = Workload(op, nbytes, args.dtype, rank, size)
                contenders = [pgcomm_contender(g, w)]
                if "gloo" in args.peers:
                    contenders.append(gloo_contender(w))
                if "MPICH" in args.peers and (mpich := mpich_contender(w)):
                    contenders.append(mpich)
                times = await measure(g, w, contenders, args.seconds)
                if rank == 0:
                    title = op + ", TCP" * args.tcp + f", {args.dtype}" * (args.dtype != "float32")
                    rows.append(Row(title, size, w.nbytes, times | {LIMIT: memory_limit(w)}))
                    print(f"measured {op}, {size} ranks, {format_size(w.nbytes)}", file=sys.stderr)
                await g.barrier()

    if "gloo" in args.peers:
        dist.destroy_process_group()
    if rank == 0:
        (args.as_rank / "rows.json").write_text(json.dumps([asdict(row) for row in rows]))


# The command


def run_ranks(ranks: int, options: list[str], tcp: bool) -> list[Row]:
    mpiexec = Path(sys.executable).with_name("mpiexec").resolve()  # the mpich wheel's
    if not mpiexec.exists():
        sys.exit(f"there is no {mpiexec}: pip install --group bench")
    variables = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    if tcp:
        variables["PGCOMM_TRANSPORT"] = "tcp"
    with tempfile.TemporaryDirectory() as folder:
        # Through mpi4py's runner, an exception in one rank ends them all.
        program = [sys.executable, "-m", "mpi4py", __file__, *options, "--as-rank", folder]
        command = [str(mpiexec), "-iface", "lo", "-n", str(ranks), *program]
        launch = Launch(command, unique_job_name("collectives"), range(1), 1, variables=variables, plain=True)
        if status := supervise(launch, "collectives"):
            sys.exit(status)
        return [Row(**row) for row in json.loads(Path(folder, "rows.json").read_text())]


def describe_setup() -> str:
    models = [
        line for line in Path("/proc/cpuinfo").read_text().splitlines() if line.startswith("model name")
    ]
    processor = models[0].partition(":")[2].strip() if models else platform.machine()
    versions = ", ".join(
        f"{name} {version(name)}" for name in ("pgcomm", "numpy", "torch", "mpich", "mpi4py")
    )
    return (
        f"One host: {processor}, "
        f"{len(os.sched_getaffinity(0))} cores. Python {platform.python_version()}, {versions}."
    )


def microseconds(value: float) -> str:
    return f"{value * 1e6:,.1f}" if value < 1e-4 else f"{value * 1e6:,.0f}"


def ratio(ours: float, theirs: float) -> str:
    return f"1/{theirs / ours:.0f}" if theirs / ours >= 10 else f"{ours / theirs:.2f}"


def table(rows: list[Row], peers: list[str]) -> str:
    timed = ["pgcomm", *peers, LIMIT]
    header = ["operation", "ranks", "size", *(f"{n} (µs)" for n in timed), *(f"pgcomm / {n}" for n in peers)]
    lines = [header, ["---", *["---:"] * (len(header) - 1)]]
    for row in rows:
        times = row.seconds
        lines.append(
            [
                row.op,
                str(row.ranks),
                format_size(row.nbytes),
                *(microseconds(times[name]) if name in times else "n/a" for name in timed),
                *(ratio(times["pgcomm"], times[name]) if name in times else "n/a" for name in peers),
            ]
        )
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def plot(rows: list[Row], path: Path) -> None:
    """Time against size, with a panel for each operation and group size that has enough sizes."""
    from matplotlib.figure import Figure

    styles: dict[str, dict[str, Any]] = {
        "pgcomm": {"color": "#0072b2", "marker": "o", "linewidth": 2.5},
        "gloo": {"color": "#d55e00", "marker": "s"},
        "MPICH": {"color": "#009e73", "marker": "^"},
        LIMIT: {"color": "gray", "linestyle": ":"},
    }
    panels = [panel for panel, sizes in Counter((row.op, row.ranks) for row in rows).items() if sizes > 3]
    panels = panels or list(dict.fromkeys((row.op, row.ranks) for row in rows))
    columns = min(2, len(panels))
    lines = -(-len(panels) // columns)
    figure = Figure(figsize=(5.5 * columns, 3.4 * lines), layout="constrained")
    for number, (op, ranks) in enumerate(panels, start=1):
        axes = figure.add_subplot(lines, columns, number)
        shown = sorted(
            (row for row in rows if (row.op, row.ranks) == (op, ranks)), key=lambda row: row.nbytes
        )
        for name, style in styles.items():
            if points := [(row.nbytes, row.seconds[name] * 1e6) for row in shown if name in row.seconds]:
                axes.loglog(*zip(*points, strict=True), label=name, markersize=4, **style)
        sizes = [row.nbytes for row in shown][:: -(-len(shown) // 7)]
        axes.set_xticks(sizes, [format_size(size) for size in sizes])
        axes.minorticks_off()
        axes.set(title=f"{op}, {ranks} ranks", xlabel="size", ylabel="µs per call (lower is better)")
        axes.grid(alpha=0.3)
        axes.legend()
    figure.savefig(path, dpi=90)


def group_sizes(text: str) -> list[int]:
    return [at_least(2)(item) for item in text.split(",")]


def parse(options: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--ranks", type=group_sizes, default="2,8", metavar="N,...", help="(default: %(default)s)")
    add(
        "--op", type=names_from(OPS), default="all_reduce", metavar="OP,...", help=f"{', '.join(OPS)}, or all"
    )
    add("--sizes", type=byte_sizes, default="8,4K,256K,4M,64M", help="(default: %(default)s), or like 8..64M")
    add("--dtype", choices=DTYPES, default="float32")
    add("--peers", type=names_from(PEERS), default="all", metavar="NAME,...", help=" or ".join(PEERS))
    add("--tcp", action="store_true", help="no shared memory; leaves MPICH out, and gloo never uses any")
    add("--seconds", type=seconds, default=1.5, help="time for each row (default: %(default)s)")
    add("--survey", action="store_true", help="the rows of docs/performance.md, in about four minutes")
    add("--plot", type=Path, metavar="FILE", help="also draw time against size, as .png or .svg")
    add("--as-rank", type=Path, help=argparse.SUPPRESS)  # the folder that the ranks share
    args = parser.parse_args(options)
    if args.tcp:
        args.peers = [name for name in args.peers if name != "MPICH"]
    return args


def main() -> None:
    args = parse(sys.argv[1:])
    if args.as_rank:
        asyncio.run(be_one_rank(args))
        return

    rows = []
    for part in SURVEY if args.survey else [""]:
        options = sys.argv[1:] + part.split()
        chosen = parse(options)
        for ranks in chosen.ranks:
            rows += run_ranks(ranks, options, chosen.tcp)
    print(f"{describe_setup()}\n\n{table(rows, args.peers)}")
    if args.plot:
        plot(rows, args.plot)


if __name__ == "__main__":
    main()
