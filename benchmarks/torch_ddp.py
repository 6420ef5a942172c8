"""Times an 8-byte `dist.all_reduce` and a DDP step on the CPU, on pgcomm and on gloo, as a Markdown table.

    python benchmarks/torch_ddp.py
    python benchmarks/torch_ddp.py --ranks 2 --models 8x1024 --batch 64

A model `LxW` is L linear layers of width W. A step is forward, backward and SGD. The same processes train one
copy on each back end, and one without DDP to show the cost of computing alone. The copies take turns in a
rotating order; a turn is timed on the slowest rank, and the figures are medians over the turns. The two DDP
copies must end with the same weights.
"""

import argparse
import copy
import functools
import os
import statistics
import tempfile
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import pgcomm.torch  # noqa: F401

TURN = 0.15  # seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4])
    parser.add_argument("--models", type=model_size, nargs="*", default=[(2, 64), (4, 512), (8, 1024)])
    parser.add_argument("--batch", type=int, default=1, help="samples in a step of each rank")
    parser.add_argument("--turns", type=int, default=7)
    options = parser.parse_args()
    os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")
    print(f"torch {torch.__version__}, {len(os.sched_getaffinity(0))} cores, batch {options.batch}\n")
    print("| ranks | model | gradients | without DDP | gloo | pgcomm | gloo / pgcomm |")
    print("|---:|---|---:|---:|---:|---:|---:|", flush=True)
    for size in options.ranks:
        with tempfile.TemporaryDirectory() as directory:
            torch.multiprocessing.spawn(be_rank, (size, directory, options), size)


def model_size(text):
    layers, width = text.split("x")
    return int(layers), int(width)


def be_rank(rank, size, directory, options):
    dist.init_process_group("gloo", f"file://{directory}/store", rank=rank, world_size=size)
    groups = {"gloo": dist.group.WORLD, "pgcomm": dist.new_group(backend="pgcomm")}
    x = torch.zeros(2)
    calls = {name: functools.partial(dist.all_reduce, x, group=group) for name, group in groups.items()}
    counts = {name: round(TURN / time_steps(call, 200)) for name, call in calls.items()}
    seconds = time_in_turns(calls, counts, options.turns)
    if rank == 0:
        times = " | ".join(f"{1e6 * each:.1f} µs" for each in seconds.values())
        print(
            f"| {size} | `all_reduce` | 8 B | | {times} | {seconds['gloo'] / seconds['pgcomm']:.0f} |",
            flush=True,
        )
    for layers, width in options.models:
        torch.manual_seed(0)
        model = nn.Sequential(*(part for _ in range(layers) for part in (nn.Linear(width, width), nn.Tanh())))
        copies = {"alone": model}
        for name, group in groups.items():
            copies[name] = DistributedDataParallel(copy.deepcopy(model), process_group=group)
        x = torch.randn(options.batch, width, generator=torch.Generator().manual_seed(rank))
        steps = {name: trainer(each, x) for name, each in copies.items()}
        warm = {name: time_steps(step, 3) for name, step in steps.items()}  # DDP rebuilds its buckets once
        seconds = time_in_turns(
            steps, dict.fromkeys(steps, max(3, round(TURN / warm["gloo"]))), options.turns
        )
        torch.testing.assert_close(copies["pgcomm"].state_dict(), copies["gloo"].state_dict())
        if rank == 0:
            mebibytes = sum(parameter.nbytes for parameter in model.parameters()) / 2**20
            times = " | ".join(f"{1000 * each:.2f} ms" for each in seconds.values())
            ratio = seconds["gloo"] / seconds["pgcomm"]
            print(f"| {size} | {layers}x{width} | {mebibytes:.2f} MiB | {times} | {ratio:.2f} |", flush=True)
    dist.destroy_process_group()


def trainer(model, x):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def step():
        optimizer.zero_grad()
        nn.functional.mse_loss(model(x), x).backward()
        optimizer.step()

    return step


def time_in_turns(steps, counts, turns):
    names, samples = list(steps), {name: [] for name in steps}
    for turn in range(turns):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            samples[name].append(time_steps(steps[name], counts[name]))
    return {name: statistics.median(times) for name, times in samples.items()}


def time_steps(step, count):
    dist.barrier()
    started = time.perf_counter()
    for _ in range(count):
        step()
    slowest = torch.tensor((time.perf_counter() - started) / count)
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    return slowest.item()


if __name__ == "__main__":
    main()
