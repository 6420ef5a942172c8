"""Times pgcomm on GPUs beside raw CuPy NCCL calls and torch's NCCL back end, and prints a Markdown table.

    python benchmarks/gpu.py
    python benchmarks/gpu.py --ranks 8 --op all --sizes 1M..1G
    python benchmarks/gpu.py --host-cost

All three live in the same processes and work on the same arrays. They take turns in a rotating order; a turn
is a batch of calls queued back to back and timed to its end on the slowest rank, and its result is checked.
The figures are medians over the turns. "Host" is the time that the calling thread spends in one call, on rank
0. The last two columns are pgcomm's time for one operation: back to back, and with each awaited in turn.

With more ranks than GPUs the ranks share them, and NCCL goes through sockets: that checks results, but only
the host times mean anything.

--host-cost needs no GPU. It runs two ranks on the tests' stand-ins for CUDA and NCCL, with a launch that does
nothing, and gives the CPU time of all threads for a repeated all-reduce: its call, its verification and its
await, beside CuPy's bare call. Each figure is the median over the turns, on the rank where that is larger.
With torch's CUDA build it then times `dist.all_reduce` on pgcomm's back end and on torch's NCCL one.
"""

import argparse
import asyncio
import collections
import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

import pgcomm
from pgcomm._backends.gpu import driver, library
from pgcomm._cli.bench.timing import Contender, measure, pgcomm_contender
from pgcomm._cli.bench.workloads import ROOT, Workload
from pgcomm._cli.launcher.supervisor import Launch, supervise, unique_job_name
from pgcomm._cli.options import at_least, byte_sizes, format_size, names_from, seconds

OPS = ("all_reduce", "broadcast", "all_gather", "reduce_scatter")
TARGET, TARGET_FROM = 0.95, 4 << 20
TURNS, CALLS_IN_A_TURN, CALLS_BEFORE_AN_AWAIT = 9, 10_000, 1000

Call = Callable[[], Any]


def pgcomm_call(g: pgcomm.Group, w: Workload) -> Call:
    method = getattr(g, w.op)
    return partial(method, w.x) if w.operation.in_place else partial(method, w.x, out=w.out)


def raw_call(communicator: Any, w: Workload) -> Call:
    nccl, x, out = library.load_nccl(), w.x.data.ptr, w.out.data.ptr
    float32, add = nccl.NCCL_FLOAT32, nccl.NCCL_SUM
    return {
        "all_reduce": partial(communicator.allReduce, x, x, w.x.size, float32, add, 0),
        "broadcast": partial(communicator.broadcast, x, x, w.x.size, float32, ROOT, 0),
        "all_gather": partial(communicator.allGather, x, out, w.x.size, float32, 0),
        "reduce_scatter": partial(communicator.reduceScatter, x, out, w.out.size, float32, add, 0),
    }[w.op]


def torch_call(w: Workload) -> Call:
    import torch
    import torch.distributed as dist

    x, out = (torch.from_dlpack(array).reshape(-1) for array in (w.x, w.out))
    return {
        "all_reduce": partial(dist.all_reduce, x),
        "broadcast": partial(dist.broadcast, x, ROOT),
        "all_gather": partial(dist.all_gather_into_tensor, out, x),
        "reduce_scatter": partial(dist.reduce_scatter_tensor, out, x),
    }[w.op]


async def start_torch(g: pgcomm.Group, device: int, folder: str) -> bool:
    """False if there is no torch with NCCL."""
    if find_spec("torch") is None:
        return False
    import torch
    import torch.distributed as dist

    if not dist.is_nccl_available():
        return False
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", f"file://{folder}/torch", rank=g.rank, world_size=g.size)
    return True


async def measure_row(
    g: pgcomm.Group, w: Workload, peers: dict[str, Call], args: argparse.Namespace
) -> list[str]:
    cupy = library.load_cupy()
    host_times: dict[str, list[float]] = collections.defaultdict(list)

    def back_to_back(name: str, call: Call, finish: Callable[[list[Any]], Awaitable[None]]) -> Contender:
        async def repeat(calls: int) -> None:
            start = time.perf_counter()
            works = [call() for _ in range(calls)]
            host_times[name].append((time.perf_counter() - start) / calls)
            await finish(works)

        return Contender(name, repeat, partial(g.all_reduce, np.zeros(1, np.float32)))

    async def await_all(works: list[Any]) -> None:
        for work in reversed(works):
            await work

    async def synchronize(_: list[Any]) -> None:
        cupy.cuda.Device().synchronize()

    contenders = [
        back_to_back("pgcomm", pgcomm_call(g, w), await_all),
        replace(pgcomm_contender(g, w), name="awaited"),
        *(back_to_back(name, call, synchronize) for name, call in peers.items()),
    ]
    times = await measure(g, w, contenders, args.seconds, args.batch_seconds)
    share = times["NCCL"] / times["pgcomm"]
    bus_bytes = w.nbytes * w.operation.bus_factor(g.size)
    names = ["pgcomm", *peers]
    return [
        w.op,
        format_size(w.nbytes),
        *(f"{bus_bytes / times[name] / 1e9:,.2f}" for name in names),
        f"{share:.0%}{' (under the target)' if w.nbytes >= TARGET_FROM and share < TARGET else ''}",
        *(f"{statistics.median(host_times[name]) * 1e6:,.1f}" for name in names),
        *(f"{times[name] * 1e6:,.0f}" for name in ("pgcomm", "awaited")),
    ]


async def be_one_rank(args: argparse.Namespace) -> None:
    gpus, rank = driver.device_count(), int(os.environ["RANK"])
    shared = args.ranks > gpus
    if shared:  # NCCL lets ranks share a GPU if it takes them to be on different hosts
        os.environ.update(NCCL_HOSTID=f"benchmark-{rank}", NCCL_SOCKET_IFNAME="lo")
    cupy, nccl = library.load_cupy(), library.load_nccl()
    device = cupy.cuda.Device(rank % gpus).use().id

    def show(*lines: str) -> None:
        if rank == 0:
            print(*lines, sep="\n", flush=True)

    def row(cells: list[str]) -> str:
        return f"| {' | '.join(cells)} |"

    async with pgcomm.join() as g:
        unique_id = await g.broadcast_object(None if rank else nccl.get_unique_id())
        communicator = nccl.NcclCommunicator(g.size, unique_id, rank)
        with_torch = await start_torch(g, device, args.as_rank)
        names = ["pgcomm", "NCCL", *(["torch"] if with_torch else [])]
        header = ["operation", "size", *(f"{name} (GB/s)" for name in names), "pgcomm / NCCL"]
        header += [*(f"{name} host (µs)" for name in names), "pgcomm (µs)", "pgcomm awaited (µs)"]
        show(
            f"Bus bandwidth, float32, {g.size} ranks on {min(gpus, g.size)} x {driver.device_name(device)}. "
            f"CuPy {cupy.__version__}, NCCL {library.nccl_version_text(nccl.get_version())}, "
            f"torch {sys.modules['torch'].__version__ if with_torch else 'with NCCL is not installed'}.",
            *(["The ranks share GPUs, so only the host times mean anything."] if shared else []),
            "",
            row(header),
            row(["---", *["---:"] * (len(header) - 1)]),
        )
        for op in args.op:
            for nbytes in args.sizes:
                w = Workload(op, nbytes, "float32", rank, g.size, cupy)
                peers = {"NCCL": raw_call(communicator, w)} | ({"torch": torch_call(w)} if with_torch else {})
                show(row(await measure_row(g, w, peers, args)))
        communicator.destroy()
        if with_torch:
            sys.modules["torch"].distributed.destroy_process_group()


def load_standin() -> Any:
    sys.path.insert(0, str(Path(__file__).parents[1]))
    return import_module("tests.gpu.standin")


Turn = tuple[int, Callable[[], Awaitable[None]]]  # how many calls it makes, and what makes them


async def cpu_times(g: pgcomm.Group, contenders: dict[str, Turn]) -> dict[str, float]:
    costs = collections.defaultdict(list)
    for _ in range(TURNS):
        for name, (calls, turn) in contenders.items():
            await g.barrier()
            start = time.process_time()
            await turn()
            costs[name].append((time.process_time() - start) / calls * 1e6)
    medians = await g.all_reduce(np.array([statistics.median(each) for each in costs.values()]), "max")
    return dict(zip(costs, medians.round(2).tolist(), strict=True))


def torch_on_the_standins(rank: int) -> dict[str, Turn]:
    """A contender for each back end, or none without torch's CUDA build."""
    build = load_standin().torch_build
    if not build.is_installed():
        return {}
    build.replace_kernels()
    import torch
    import torch.distributed as dist

    import_module("pgcomm.torch")
    dist.init_process_group("pgcomm", "pgcomm://")
    x = torch.zeros(1024, device=f"cuda:{rank}")

    async def turn(group: Any) -> None:
        for _ in range(CALLS_BEFORE_AN_AWAIT):
            dist.all_reduce(x, group=group)
        dist.barrier()

    groups = {"torch_pgcomm_us": None, "torch_nccl_us": dist.new_group(backend="nccl")}
    return {name: (CALLS_BEFORE_AN_AWAIT, partial(turn, group)) for name, group in groups.items()}


async def measure_host_cost() -> None:
    standin = load_standin()
    standin.install()
    cupy, nccl = library.load_cupy(), library.load_nccl()
    async with pgcomm.join() as g:
        cupy.cuda.Device(g.rank).use()
        unique_id = await g.broadcast_object(None if g.rank else nccl.get_unique_id())
        communicator, x = nccl.NcclCommunicator(g.size, unique_id, g.rank), cupy.zeros(1024, "float32")
        await g.all_reduce(x)
        standin.make_launches_do_nothing()

        async def bare() -> None:
            address = x.data.ptr
            for _ in range(CALLS_IN_A_TURN):
                communicator.allReduce(address, address, 1024, nccl.NCCL_FLOAT32, nccl.NCCL_SUM, 0)

        async def in_bursts(calls: int, burst: int) -> None:
            for _ in range(calls // burst):
                for work in [g.all_reduce(x) for _ in range(burst)]:
                    await work

        few = CALLS_IN_A_TURN // 20
        contenders: dict[str, Turn] = {
            "pgcomm_us": (CALLS_IN_A_TURN, partial(in_bursts, CALLS_IN_A_TURN, CALLS_BEFORE_AN_AWAIT)),
            "cupy_us": (CALLS_IN_A_TURN, bare),
            "pgcomm_awaited_us": (few, partial(in_bursts, few, 1)),
        }
        costs = await cpu_times(g, contenders)
        communicator.destroy()
        if through_torch := torch_on_the_standins(g.rank):
            costs |= await cpu_times(g, through_torch)
            sys.modules["torch"].distributed.destroy_process_group()
        if g.rank == 0:
            ours, theirs, awaited, *of_torch = costs.values()
            print(f"CPU time for a repeated all-reduce on two ranks, in µs. CuPy's bare call: {theirs:.2f}.")
            print(f"pgcomm: {ours:.2f} in bursts of {CALLS_BEFORE_AN_AWAIT}, {awaited:.0f} one by one.")
            if of_torch:
                print("Through torch: {:.1f} on pgcomm's back end, {:.1f} on its NCCL one.".format(*of_torch))
            print(json.dumps(costs))


def ranks_for_this_machine(wanted: int | None) -> int:
    try:
        driver.device_name(0)
        library.load_nccl()
        return wanted or max(driver.device_count(), 2)
    except (driver.DriverError, library.Unusable) as error:
        sys.exit(f"this benchmark needs a GPU, CuPy and NCCL, or else --host-cost: {error}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--ranks", type=at_least(2), metavar="N", help="(default: one for each GPU, and at least 2)")
    add(
        "--op", type=names_from(OPS), default="all_reduce", metavar="OP,...", help=f"{', '.join(OPS)}, or all"
    )
    add("--sizes", type=byte_sizes, default="8,4K,1M,64M,256M", help="(default: %(default)s), or like 1M..1G")
    add("--seconds", type=seconds, default=2.0, help="time for each row, at least (default: %(default)s)")
    add("--batch-seconds", type=seconds, default=0.1, help="the length of a turn (default: %(default)s)")
    add("--host-cost", action="store_true", help="time the host's side alone, without a GPU")
    add("--as-rank", help=argparse.SUPPRESS)  # the folder that the ranks share
    args = parser.parse_args()
    if args.as_rank:
        asyncio.run(measure_host_cost() if args.host_cost else be_one_rank(args))
        return
    with tempfile.TemporaryDirectory() as folder:
        if args.host_cost:
            standin = load_standin()
            standin.build(Path(folder))
            os.environ.update(standin.environment(folder))
        ranks = 2 if args.host_cost else ranks_for_this_machine(args.ranks)
        command = [sys.executable, __file__, *sys.argv[1:], f"--ranks={ranks}", f"--as-rank={folder}"]
        sys.exit(supervise(Launch(command, unique_job_name("gpu"), range(ranks), ranks, plain=True), "gpu"))


if __name__ == "__main__":
    main()
