"""Measures what pgcomm costs the program that hosts it: loop delay, CPU while idle, and memory.

    python benchmarks/footprint.py

Each figure is that of the worst rank. The largest array needs its size in free memory for each rank.
"""

import argparse
import asyncio
import contextlib
import sys
import time
from collections.abc import AsyncIterator, Awaitable
from pathlib import Path

import numpy as np

import pgcomm
from pgcomm._cli.bench.workloads import Workload
from pgcomm._cli.launcher.supervisor import Launch, supervise, unique_job_name
from pgcomm._cli.options import at_least, byte_size, format_size, seconds

TICK = 0.001
REPEATS = 5


@contextlib.asynccontextmanager
async def ticker(delays: list[float]) -> AsyncIterator[None]:
    """Record by how much each 1 ms sleep on this loop overruns."""
    running = True

    async def tick() -> None:
        while running:
            start = time.perf_counter()
            await asyncio.sleep(TICK)
            delays.append(time.perf_counter() - start - TICK)

    task = asyncio.create_task(tick())
    await asyncio.sleep(0)
    try:
        yield
    finally:
        running = False
        await task  # not cancelled: the last tick may be the late one


async def cpu_share(work: Awaitable[object]) -> float:
    """The share of one core that all threads of this process use meanwhile."""
    cpu, wall = time.process_time(), time.perf_counter()
    await work
    return (time.process_time() - cpu) / (time.perf_counter() - wall)


def memory(field: str) -> int:
    (line,) = (line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(field))
    return int(line.split()[1]) * 1024


async def report(g: pgcomm.Group, what: str, template: str, *figures: float) -> None:
    worst = np.array(figures, np.float64)
    await g.all_reduce(worst, op="max")
    if g.rank == 0:
        print(f"| {what} | {template.format(*worst)} |", flush=True)


async def report_delays(g: pgcomm.Group, when: str, delays: list[float]) -> None:
    template = "{:.1f} ms at the 99th percentile, {:.1f} ms at most"
    late = np.array(delays) * 1000
    await report(g, f"lateness of a 1 ms ticker {when}", template, np.percentile(late, 99), late.max())


async def measure_loop_delay(g: pgcomm.Group, nbytes: int) -> None:
    w = Workload("all_reduce", nbytes, "float32", g.rank, g.size)
    delays: list[float] = []
    for _ in range(REPEATS):
        w.reset()
        await g.barrier()
        async with ticker(delays):
            await g.all_reduce(w.x)
        await g.barrier()
        w.check(1, "pgcomm")
    await report_delays(g, f"during an all_reduce of {format_size(nbytes)}", delays)


async def measure_cpu(g: pgcomm.Group, duration: float) -> None:
    idle = await cpu_share(asyncio.sleep(duration))
    await report(g, "CPU of an idle rank", "{:.2%} of a core", idle)

    x = np.ones(1024, np.float32)
    if g.rank == 0:
        await asyncio.sleep(duration)
    share = await cpu_share(g.all_reduce(x))
    await report(g, "CPU of a rank that waits in all_reduce", "{:.2%} of a core", share if g.rank else 0)


async def measure_memory(nbytes: int) -> None:
    """In a new group, so that the buffers that it sets up at first use are counted."""
    before_join = memory("VmRSS")
    async with pgcomm.join(name=f"memory-{nbytes}") as g:
        joined = memory("VmRSS") - before_join
        w = Workload("all_reduce", nbytes, "float32", g.rank, g.size)
        await g.barrier()
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        before, start = memory("VmRSS"), time.perf_counter()
        await g.all_reduce(w.x)
        elapsed, extra = time.perf_counter() - start, memory("VmHWM") - before + joined
        w.check(1, "pgcomm")
        what = f"extra memory for a join and an in-place all_reduce of {format_size(nbytes)}"
        await report(g, what, "{:.1f} MiB; correct, in {:.2f} s", extra / 2**20, elapsed)


async def be_one_rank(args: argparse.Namespace) -> None:
    # No rank may still be importing, and taking a core for that, while another is measured.
    async with pgcomm.connect() as store:
        await store.barrier("started", size=args.ranks)
    control: list[float] = []
    async with ticker(control):
        await asyncio.sleep(args.seconds / 5)

    joining: list[float] = []
    for number in range(REPEATS):
        async with ticker(joining):
            g = await pgcomm.join(name=f"join-{number}")
        await g.close()

    async with pgcomm.join() as g:
        if g.rank == 0:
            print(f"| with {g.size} ranks | worst rank |\n|---|---|")
        await report_delays(g, "with nothing else running", control)
        await report_delays(g, "during a join", joining)
        await measure_loop_delay(g, args.size)
        await measure_cpu(g, args.seconds)
    for nbytes in dict.fromkeys([args.size, args.largest]):
        await measure_memory(nbytes)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--ranks", type=at_least(2), default=2, metavar="N", help="(default: %(default)s)")
    add("--size", type=byte_size, default="256M", help="of the array (default: %(default)s)")
    add("--largest", type=byte_size, default="4200M", help="of the largest array (default: %(default)s)")
    add("--seconds", type=seconds, default=5.0, help="time to idle, and to wait (default: %(default)s)")
    add("--tcp", action="store_true", help="no shared memory")
    add("--as-rank", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.as_rank:
        asyncio.run(be_one_rank(args))
        return 0
    command = [sys.executable, __file__, *sys.argv[1:], "--as-rank"]
    variables = {"PGCOMM_TRANSPORT": "tcp"} if args.tcp else {}
    job = unique_job_name("footprint")
    launch = Launch(command, job, range(args.ranks), args.ranks, variables=variables, plain=True)
    return supervise(launch, "footprint")


if __name__ == "__main__":
    sys.exit(main())
