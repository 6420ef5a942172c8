"""Times sending the weights of all-MiniLM-L6-v2, and what that does to a server that receives them.

    python benchmarks/weight_sync.py
    python benchmarks/weight_sync.py --only speed --ranks 3

Speed: rank 0 sends to the others. The contenders take turns in the same processes, a turn is timed on the
slowest rank, and afterwards each contender's result is checked.

Delay: one client sends request after request to examples/embedding_server.py. A trainer pushes, with pauses
between. Requests that overlap a push are compared with those that do not. /similarity runs the
model, and so competes with the transfer for cores; /version shows what the event loop alone suffers.
"""

import argparse
import http.client
import json
import subprocess
import sys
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
PAUSE = 0.1  # between pushes, for the requests that overlap none
THINK = 0.002  # between requests
PATHS = ["/similarity?a=how+do+I+reset+my+password&b=I+cannot+log+in", "/version"]


def load_state() -> State:
    from transformers import AutoModel

    # Clones, because the loaded tensors may be mapped from the file.
    weights = AutoModel.from_pretrained(model_bench.MODEL).state_dict()
    return {f"encoder.{name}": tensor.clone() for name, tensor in weights.items()}


def measure_speed(g: pgcomm.blocking.Group, args: argparse.Namespace) -> None:
    model_bench.start_gloo(g, args.as_rank)
    wanted = load_state()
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


def push_with_pauses(g: pgcomm.blocking.Group, pushes: int) -> list[tuple[float, float]]:
    state, spans = load_state(), []
    with pgcomm.blocking.publish(job="embedding", name="embedder") as publisher:
        publisher.subscribers(at_least=1)
        g.barrier()
        for _ in range(pushes):
            time.sleep(PAUSE)
            start = time.monotonic()
            assert publisher.push(state).delivered
            spans.append((start, time.monotonic()))
    return spans


def keep_requesting(g: pgcomm.blocking.Group, pushes: int) -> list[tuple[float, float, int]]:
    """Each path in turn, for `pushes` versions. A request that fails ends the benchmark."""
    command = [sys.executable, model_bench.EXAMPLES / "embedding_server.py", "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            connection = http.client.HTTPConnection(server.stdout.readline().strip().partition("//")[2])

            def request(path: str) -> int:
                connection.request("GET", path)
                response = connection.getresponse()
                assert response.status == 200
                return json.load(response)["version"]

            for path in 20 * PATHS:
                request(path)
            g.barrier()
            spans, served = [], 0
            while (kind := served // pushes) < len(PATHS):
                time.sleep(THINK)
                start, served = time.monotonic(), request(PATHS[kind])
                spans.append((start, time.monotonic(), kind))
            return spans
        finally:
            server.terminate()


def measure_delay(g: pgcomm.blocking.Group, args: argparse.Namespace) -> None:
    spans = keep_requesting(g, args.pushes) if g.rank else push_with_pauses(g, len(PATHS) * args.pushes)
    pushes, requests = map(np.array, g.all_gather_object(spans))
    overlaps = ((requests[:, :1] < pushes[:, 1]) & (requests[:, 1:2] > pushes[:, 0])).any(axis=1)
    took = 1e3 * (requests[:, 1] - requests[:, 0])
    cases = {
        f"`{path.partition('?')[0]}` {when}": took[(requests[:, 2] == kind) & chosen]
        for kind, path in enumerate(PATHS)
        for when, chosen in (("between pushes", ~overlaps), ("during a push", overlaps))
    }
    if g.rank == 0:
        push = 1e3 * np.median(pushes[:, 1] - pushes[:, 0])
        print(f"{len(pushes)} pushes of {push:.0f} ms, no request failed\n")
        model_bench.print_table(
            ["requests", "count", "median (ms)", "99th percentile (ms)", "longest (ms)"],
            (
                [name, str(len(times)), *(f"{each:.1f}" for each in np.percentile(times, [50, 99, 100]))]
                for name, times in cases.items()
            ),
        )


if __name__ == "__main__":
    parts = {"speed": measure_speed, "delay": measure_delay}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--ranks", type=int, default=2, help="for speed: the sender and its receivers")
    parser.add_argument("--turns", type=int, default=21)
    parser.add_argument("--pushes", type=int, default=80, help="for delay: with each kind of request")
    parser.add_argument("--as-rank", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.as_rank:
        with pgcomm.blocking.join() as group:
            parts[arguments.only](group, arguments)
    else:
        for part in [arguments.only] if arguments.only else parts:
            model_bench.launch(arguments.ranks if part == "speed" else 2, "--only", part)
