"""Measures weight sync, with the weights of a real model.

    python benchmarks/weight_sync.py
    python benchmarks/weight_sync.py --only speed --ranks 3 --model sentence-transformers/all-MiniLM-L6-v2

speed: rank 0 sends to the others. The contenders take turns in the same processes, a turn is timed on the
slowest rank, and afterwards each contender's result is checked.

keep: how long a push holds the trainer, beside one copy; and how long a kept version takes to reach a
subscriber, whole and as a delta, for several shares of changed weights.

delay: how late a sleep of 1 ms ends on each side's event loop during pushes, also with 36,000 small tensors.

weight_sync_hosts.py counts the bytes between hosts.
"""

import argparse
import asyncio
import gc
import statistics
import time
from collections.abc import Callable

import model_bench
import numpy as np
import torch
import torch.distributed as dist

import pgcomm

State = dict[str, torch.Tensor]

ONE = "one broadcast of the same bytes"
GLOO = "a gloo broadcast for each array"
SHARES = [0.002, 0.01, 0.02, 0.05, 0.2, 1.0]


def load_state(model: str) -> State:
    from transformers import AutoModel

    # Clones, because the loaded tensors may be mapped from the file.
    weights = AutoModel.from_pretrained(model, dtype=torch.float32).state_dict()
    return {name: tensor.clone() for name, tensor in weights.items()}


def measure_speed(g: pgcomm.blocking.Group, args: argparse.Namespace) -> None:
    model_bench.start_gloo(g, args.as_rank)
    wanted = load_state(args.model)
    state = {name: tensor.clone() for name, tensor in wanted.items()}
    flat = torch.cat([tensor.flatten() for tensor in state.values()])

    def gloo_loop() -> State:
        for tensor in state.values():
            dist.broadcast(tensor, 0)
        return state

    with pgcomm.blocking.subscribe(like=flat) if g.rank else pgcomm.blocking.publish() as end:
        g.barrier()

        def push(source: Callable[[], object], into: State | None) -> Callable[[], object]:
            return lambda: next(end).receive(into) if g.rank else end.push(source())

        senders = {
            "`push`, received in place": push(lambda: state, state),
            "`push` of a stream, received in place": push(lambda: iter(state.items()), state),
            "`push`, received as new arrays": push(lambda: state, None),
            "`broadcast_state`, in place": lambda: pgcomm.blocking.broadcast_state(g, state),
            GLOO: gloo_loop,
        }
        times = model_bench.take_turns(g, {ONE: lambda: g.broadcast(flat), **senders}, args.turns)
        for send in senders.values():
            for tensor in state.values() if g.rank else ():
                tensor.zero_()
            got = send()
            assert g.rank == 0 or all(torch.equal(got[name], wanted[name]) for name in wanted)
    dist.destroy_process_group()

    if g.rank == 0:
        print(f"{len(state)} arrays, {flat.nbytes / 1e6:.0f} MB, receivers: {g.size - 1}\n")
        model_bench.print_table(
            ["", "ms", "GB/s", "of one broadcast", "speed / gloo's"],
            (
                [
                    name,
                    f"{1e3 * t:.1f}",
                    f"{flat.nbytes / t / 1e9:.1f}",
                    f"{times[ONE] / t:.0%}",
                    f"{times[GLOO] / t:.1f}",
                ]
                for name, t in times.items()
            ),
        )
        print()


def timed(action: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    action(*arguments)
    return time.perf_counter() - start


def measure_keep(g: pgcomm.blocking.Group, args: argparse.Namespace) -> None:
    state = {name: tensor.bfloat16() for name, tensor in load_state(args.model).items()}
    other = {name: tensor.clone() for name, tensor in state.items()}
    flips = torch.rand(max(tensor.numel() for tensor in state.values()), generator=torch.manual_seed(0))

    def copy() -> None:
        for name, tensor in state.items():
            other[name].copy_(tensor)

    def change(mask: torch.Tensor) -> None:
        for tensor in state.values():
            tensor.view(torch.int16).view(-1).bitwise_xor_(mask[: tensor.numel()])

    copies, pushes, rows = [], [], []
    with pgcomm.blocking.subscribe() if g.rank else pgcomm.blocking.publish(keep=1) as end:
        for share in SHARES:
            mask, times = (flips < share).to(torch.int16), []
            for turn in range(3 * args.turns):
                # The third turn's arrays hold a version that is gone, and so the first's do too.
                into = other if turn % 3 == 2 else state
                if g.rank == 0:
                    change(mask)
                    copies.append(timed(copy))
                    change(mask), change(mask)  # as for the copy, the cache has just seen the weights
                    pushes.append(timed(end.push, state))
                g.barrier()
                if g.rank:
                    times.append(timed(lambda into=into: next(end).receive(into)))
                g.barrier()
            delta, whole = (statistics.median(times[at::3] or [0]) for at in (1, 2))
            rows.append(
                [f"{share:.1%}", f"{1e3 * whole:.1f}", f"{1e3 * delta:.1f}", f"{delta / (whole or 1):.2f}"]
            )
    sums = g.all_gather_object(
        [each.view(torch.int16).sum().item() for each in (other if g.rank else state).values()]
    )
    assert sums[0] == sums[1]
    rows = g.broadcast_object(rows, root=1)
    if g.rank == 0:
        copy_time, push_time = statistics.median(copies), statistics.median(pushes)
        print(f"{sum(tensor.nbytes for tensor in state.values()) / 1e6:.0f} MB of bfloat16")
        print(f"one copy: {1e3 * copy_time:.1f} ms; push: {push_time / copy_time:.2f} times that\n")
        model_bench.print_table(["changed", "whole (ms)", "with deltas (ms)", "ratio"], rows)
        print()


async def lateness(rank: int, state: State, keep: int, pushes: int) -> list[float]:
    async def tick() -> None:
        while True:
            start = time.perf_counter()
            await asyncio.sleep(0.001)
            late.append(time.perf_counter() - start - 0.001)

    late, name = [], f"{len(state)} {keep}"
    async with pgcomm.subscribe(name=name) if rank else pgcomm.publish(name=name, keep=keep) as end:
        ticking = asyncio.create_task(tick())
        for version in range(pushes):
            if rank:
                await (await anext(end)).receive(state)
            else:
                await end.subscribers(1)
                await end.push(state, version)
                await end.subscribers(version=version) if version < pushes - 1 else None
        ticking.cancel()
    return late


def measure_delay(g: pgcomm.blocking.Group, args: argparse.Namespace) -> None:
    states = [
        load_state(args.model),
        {f"experts.{number}.weight": torch.ones(32, 32) for number in range(36_000)},
    ]
    rows = []
    gc.freeze()  # as a server should: a full collection over all that transformers has loaded takes 0.1 s
    for state, pushes in zip(states, (15, 4), strict=True):
        for keep in (0, 1):
            late = 1e3 * np.array(asyncio.run(lateness(g.rank, state, keep, pushes)))
            both = g.all_gather_object(
                ", ".join(f"{each:.1f}" for each in np.percentile(late, [50, 99, 100]))
            )
            rows.append([str(len(state)), str(keep), *both])
    if g.rank == 0:
        print("median, 99th percentile and longest, in ms\n")
        model_bench.print_table(["tensors", "keep", "the trainer's loop", "the server's loop"], rows)


if __name__ == "__main__":
    parts = {"speed": measure_speed, "keep": measure_keep, "delay": measure_delay}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--ranks", type=int, default=2, help="for speed: the sender and its receivers")
    parser.add_argument("--turns", type=int, default=9)
    parser.add_argument("--as-rank", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.as_rank:
        with pgcomm.blocking.join() as group:
            parts[arguments.only](group, arguments)
    else:
        for part in [arguments.only] if arguments.only else parts:
            model_bench.launch(arguments.ranks if part == "speed" else 2, "--only", part)
