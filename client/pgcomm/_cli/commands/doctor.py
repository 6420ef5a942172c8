"""`pgcomm doctor`: is this machine, or this job's set of machines, fit to run pgcomm?"""

import argparse
import asyncio
import os
import socket
import sys
from collections.abc import Iterable
from typing import Any

import numpy as np

import pgcomm
from pgcomm._backends.gpu import library
from pgcomm._base import launchers
from pgcomm._base.settings import daemon_target
from pgcomm._cli.bench.timing import measure, pgcomm_contender
from pgcomm._cli.bench.workloads import OPERATIONS, Workload, WrongResult
from pgcomm._cli.commands.diagnosis import Finding, examine
from pgcomm._cli.launcher.supervisor import Launch, supervise, unique_job_name
from pgcomm._cli.options import Subparsers, seconds
from pgproto.text import printable

_BYTES = 1 << 20


def register(subparsers: Subparsers) -> None:
    parser = subparsers.add_parser(
        "doctor",
        help="check this machine's set-up",
        description="Report on Python, CuPy, NCCL, the GPUs, shared memory and the daemon, with a remedy for "
        "each problem. Then run every operation across the GPUs, or under a launcher across all its ranks, "
        "and check the results. The exit status is 1 if there is a problem; having no GPU is not one.",
    )
    add = parser.add_argument
    add("--url", help="the daemon's address (default: PGCOMM_URL, else the local default)")
    add("--job", metavar="NAME", help="under a launcher, the job's name (default: PGCOMM_JOB)")
    add(
        "--timeout",
        type=seconds,
        default=120.0,
        metavar="SECONDS",
        help="for the join and each operation (default: %(default)g)",
    )
    # For the ranks that it starts itself.
    add("--only-operations", action="store_true", help=argparse.SUPPRESS)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    target = daemon_target(args.url, None)
    if args.only_operations:
        return asyncio.run(_be_one_rank(args, [], on_gpu=True))
    is_rank = launchers.has_rank()
    findings, gpus = examine(target, is_rank or bool(args.url or os.environ.get("PGCOMM_URL")))
    if is_rank and not findings[-1].is_problem:  # the last is the daemon
        return asyncio.run(_be_one_rank(args, findings, on_gpu=gpus > 0))
    _show(findings)
    if any(finding.is_problem for finding in findings):
        return 1
    if not gpus:
        print("There is no GPU, so no GPU operation was tried. Nothing is wrong for host arrays.")
        return 0
    command = [
        sys.executable,
        "-P",
        "-u",
        "-m",
        "pgcomm",
        "doctor",
        "--only-operations",
        f"--timeout={args.timeout}",
    ]
    sys.stdout.flush()
    launch = Launch(command, unique_job_name("doctor"), range(gpus), gpus, plain=True)
    return min(supervise(launch, "pgcomm doctor"), 1)


def _show(findings: Iterable[Finding]) -> None:
    for subject, text, remedy, is_problem in findings:
        print(f"{printable(subject):<15}{'PROBLEM: ' if is_problem else ''}{printable(text)}")
        if remedy:
            print(f"{'':<15}-> {printable(remedy)}")


async def _be_one_rank(args: argparse.Namespace, findings: list[Finding], on_gpu: bool) -> int:
    # A name of its own, in case PGCOMM_JOB is also that of a running job.
    joining = pgcomm.join(
        args.url, job=args.job, name="doctor", timeout=args.timeout, join_timeout=args.timeout
    )
    async with joining as g:
        reports = await g.all_gather_object((socket.gethostname(), findings, on_gpu))
        # A scheduler may show each rank other GPUs, so one host can have several reports.
        distinct = dict.fromkeys(
            (host, tuple(Finding(*each) for each in found)) for host, found, _ in reports
        )
        for host, found in distinct if g.rank == 0 else ():
            if found:
                print(f"On {printable(host)}:")
                _show(found)
        if any(finding.is_problem for _, found in distinct for finding in found):
            await g.barrier()  # a launcher stops rank 0 when another fails, so let it print first
            return 1
        cupy = None
        if all(has_gpu for _, _, has_gpu in reports):
            cupy = library.load_cupy()
            library.use_gpu(launchers.local_rank())
        await _try_operations(g, cupy, len({host for host, _ in distinct}))
    return 0


async def _try_operations(g: pgcomm.Group, cupy: Any, hosts: int) -> None:
    def say(text: str) -> None:
        if g.rank == 0:
            print(text, flush=True)

    arrays = "GPU arrays" if cupy else "host arrays, since not every rank has a GPU"
    say(f"Trying each operation on {arrays}. Ranks: {g.size}, hosts: {hosts}.")
    for op in OPERATIONS:
        workload = Workload(op, _BYTES, "float32", g.rank, g.size, cupy)
        await measure(g, workload, [pgcomm_contender(g, workload)], 0)
        say(f"{op:<15}correct")
    values = np.arange(6, dtype=np.float32).reshape(2, 3)
    x = (cupy or np).array(values)
    await g.all_reduce(x.T)
    if (x.get() if cupy else x).tolist() != (values * g.size).tolist():
        raise WrongResult(f"the all_reduce of a strided array is wrong on rank {g.rank}")
    await g.barrier()
    say(f"{'strided array':<15}correct")
    if cupy and g.size == 1:
        say("With one GPU, NCCL only copies: this says little about traffic between GPUs.")
