"""`pgcomm bench`: latency and bandwidth by size, as nccl-tests reports them."""

import argparse
import asyncio
import json
import os
import sys
from typing import Any

import pgcomm
from pgcomm._backends.gpu import library
from pgcomm._base import launchers
from pgcomm._cli.bench.timing import measure, pgcomm_contender
from pgcomm._cli.bench.workloads import DTYPES, OPERATIONS, Workload, find_dtype
from pgcomm._cli.launcher.supervisor import Launch, supervise, unique_job_name
from pgcomm._cli.options import Subparsers, at_least, byte_sizes, format_size, names_from, seconds
from pgproto import __version__

_DEFAULT_RANKS = 2
_FIGURES = ("time_us", "algbw_gb_per_s", "busbw_gb_per_s")
_ROW = "{:<15}{:>10}{:>14}{:>14}{:>14}"


def register(subparsers: Subparsers) -> None:
    parser = subparsers.add_parser(
        "bench",
        help="measure latency and bandwidth",
        description="Measure latency and bandwidth by size, checking the results. Under a launcher, such as "
        "srun, this is one rank of the measurement; otherwise it starts its own ranks. The columns are "
        "those of nccl-tests. A size is that of the larger of input and output, and a time is the median "
        "over batches of calls, each timed on the slowest rank.",
    )
    add = parser.add_argument
    add("-n", dest="ranks", type=at_least(1), metavar="N", help=f"ranks to start (default: {_DEFAULT_RANKS})")
    add("--url", help="the daemon's address (default: PGCOMM_URL, else start a private daemon)")
    add("--job", metavar="NAME", help="the job's name (default: PGCOMM_JOB, else a new name)")
    add(
        "--op",
        type=names_from(OPERATIONS),
        default="all_reduce",
        metavar="OP,...",
        help=f"{', '.join(OPERATIONS)}, or all (default: %(default)s)",
    )
    add("--dtype", choices=DTYPES, default="float32", help="(default: %(default)s)")
    add(
        "--sizes",
        type=byte_sizes,
        default="8,64..64M",
        metavar="BYTES,...",
        help="such as 8,4K,1M, or 4K..1M for steps of four (default: %(default)s)",
    )
    add("--device", choices=("cpu", "cuda"), default="cpu", help="cuda gives each local rank its own GPU")
    add("--seconds", type=seconds, default=0.3, help="time to spend on each size (default: %(default)s)")
    add("--json", action="store_true", help="print one JSON object in place of the table")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    find_dtype(args.dtype)
    if args.ranks is None and launchers.has_rank():
        asyncio.run(_be_one_rank(args))
        return 0

    ranks = args.ranks or _DEFAULT_RANKS
    if args.device == "cuda" and (gpus := _load_cupy().cuda.runtime.getDeviceCount()) < ranks:
        raise ValueError(f"{ranks} ranks need a GPU each, but this host has {gpus}: pass -n {gpus}")
    options = [
        f"--op={','.join(args.op)}",
        f"--dtype={args.dtype}",
        f"--sizes={','.join(map(str, args.sizes))}",
        f"--device={args.device}",
        f"--seconds={args.seconds}",
        *(["--json"] if args.json else []),
    ]
    launch = Launch(
        command=[sys.executable, "-P", "-u", "-m", "pgcomm", "bench", *options],
        job=args.job or os.environ.get("PGCOMM_JOB") or unique_job_name("bench"),
        ranks=range(ranks),
        size=ranks,
        url=args.url or os.environ.get("PGCOMM_URL") or None,
        plain=True,
    )
    return supervise(launch, "pgcomm bench")


def _load_cupy() -> Any:
    cupy = library.load_cupy()
    try:
        cupy.cuda.runtime.getDeviceCount()
    except RuntimeError as error:
        raise ValueError(f"--device cuda found no usable GPU: {error}") from error
    return cupy


async def _be_one_rank(args: argparse.Namespace) -> None:
    cupy = _load_cupy() if args.device == "cuda" else None
    if cupy:
        library.use_gpu(launchers.local_rank())

    # A name of its own, in case PGCOMM_JOB is also that of a running job.
    async with pgcomm.join(args.url, job=args.job, name="bench") as g:
        hosts = len({member.host for member in await g.members()})
        prints_table = g.rank == 0 and not args.json
        if prints_table:
            print(f"pgcomm {__version__}, ranks: {g.size}, hosts: {hosts}, {args.dtype} on {args.device}")
            print(_ROW.format("operation", "size", "time (us)", "algbw (GB/s)", "busbw (GB/s)"))

        results = []
        for op in args.op:
            if g.size == 1 and op in ("send_recv", "exchange"):
                continue
            for nbytes in args.sizes:
                result = await _measure(
                    g, Workload(op, nbytes, args.dtype, g.rank, g.size, cupy), args.seconds
                )
                results.append(result)
                if prints_table:
                    figures = (f"{result[name]:,.2f}" for name in _FIGURES)
                    print(_ROW.format(op, format_size(result["bytes"]), *figures), flush=True)

        if prints_table:
            print("Times are medians. All results were correct.")
        elif g.rank == 0:
            setup = {"ranks": g.size, "hosts": hosts, "dtype": args.dtype, "device": args.device}
            print(json.dumps({"version": __version__, **setup, "results": results}, indent=2))


async def _measure(g: pgcomm.Group, workload: Workload, duration: float) -> dict[str, Any]:
    (per_call,) = (await measure(g, workload, [pgcomm_contender(g, workload)], duration)).values()
    bandwidth = workload.nbytes / per_call / 1e9
    return {
        "op": workload.op,
        "bytes": workload.nbytes,
        "time_us": per_call * 1e6,
        "algbw_gb_per_s": bandwidth,
        "busbw_gb_per_s": bandwidth * workload.operation.bus_factor(g.size),
    }
