"""Puts pgcomm and torch's gloo through the same faults, and prints a Markdown table.

    python benchmarks/faults.py

Four ranks on one host run all-reduces of 1 MiB. A time runs from the fault to the last surviving rank's
exception. gloo's timeout and pgcomm's liveness are both `--patience`.
"""

import argparse
import contextlib
import datetime
import multiprocessing
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

import pgcomm

RANKS, VICTIM, COUNT = 4, 2, 2**18
SIGNALS = {"killed": signal.SIGKILL, "frozen": signal.SIGSTOP, "killed, then regroup": signal.SIGKILL}
MISMATCHES = ("another shape", "another reduction", "another operation")


def work(
    pipe: Connection, fault: str, rank: int, reduce: Callable[..., Any], barrier: Callable[[], Any]
) -> None:
    x = np.zeros(COUNT, np.float32)
    reduce(x, "sum")
    pipe.send(time.monotonic())
    while fault in SIGNALS:
        reduce(x, "sum")
    if rank == VICTIM and fault == "another operation":
        barrier()
    else:
        odd = rank == VICTIM
        reduce(
            x[: COUNT // 2] if odd and fault == "another shape" else x,
            "max" if odd and fault == "another reduction" else "sum",
        )
    pipe.send((time.monotonic(), "no error"))


def pgcomm_rank(pipe: Connection, fault: str, rank: int, place: str, patience: float) -> None:
    url, job = place.split()
    terms = (
        {"min_size": RANKS - 1, "max_size": RANKS} if "regroup" in fault else {"rank": rank, "size": RANKS}
    )
    with pgcomm.blocking.join(url, job=job, liveness=patience, settle=60, **terms) as g:
        try:
            work(pipe, fault, rank, g.all_reduce, g.barrier)
        except pgcomm.GroupError as error:
            if "regroup" in fault:
                g.regroup().all_reduce(np.zeros(COUNT, np.float32))
                pipe.send((time.monotonic(), "goes on"))
            else:
                pipe.send(
                    (time.monotonic(), "names the rank" if error.ranks == [VICTIM] else "names another")
                )
        pipe.recv()  # stays, so that its exit is not what tells the others


def gloo_rank(pipe: Connection, fault: str, rank: int, place: str, patience: float) -> None:
    import torch
    import torch.distributed as dist

    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    timeout = datetime.timedelta(seconds=patience)
    dist.init_process_group("gloo", f"file://{place}", timeout, rank=rank, world_size=RANKS)

    def reduce(x: Any, op: str) -> None:
        dist.all_reduce(torch.from_numpy(x), getattr(dist.ReduceOp, op.upper()))

    try:
        work(pipe, fault, rank, reduce, dist.barrier)
    except RuntimeError as error:
        pipe.send((time.monotonic(), "times out" if "imed out" in str(error) else "names an address"))
    pipe.recv()


def trial(
    context: Any, body: Callable[..., None], fault: str, place: str, patience: float
) -> tuple[float, list[str]]:
    pipes = [context.Pipe() for _ in range(RANKS)]
    processes = [
        context.Process(target=body, args=(pipes[r][1], fault, r, place, patience)) for r in range(RANKS)
    ]
    try:
        for process, (_, theirs) in zip(processes, pipes, strict=True):
            process.start()
            theirs.close()
        listeners = [ours for ours, _ in pipes]
        start = max(pipe.recv() for pipe in listeners)
        if fault in SIGNALS:
            time.sleep(0.05)
            del listeners[VICTIM]
            start = time.monotonic()
            os.kill(processes[VICTIM].pid, SIGNALS[fault])
        endings = [ending(pipe, start + 3 * patience) for pipe in listeners]
        return max(when for when, _ in endings) - start, [how for _, how in endings]
    finally:
        for process in processes:
            process.kill()
            process.join()


def ending(pipe: Connection, deadline: float) -> tuple[float, str]:
    try:
        return pipe.recv() if pipe.poll(max(0, deadline - time.monotonic())) else (deadline, "hangs")
    except EOFError:
        return time.monotonic(), "aborts"


def summary(trials: list[tuple[float, list[str]]]) -> str:
    times = [seconds * 1000 for seconds, _ in trials]
    outcomes = Counter(how for _, hows in trials for how in hows)
    shares = ", ".join(f"{how} ({count / outcomes.total():.0%})" for how, count in outcomes.most_common())
    return f"{statistics.median(times):,.0f} / {max(times):,.0f} | {shares}"


@contextlib.contextmanager
def daemon() -> Iterator[str]:
    command = [sys.executable, "-m", "pgserver", "--listen", "127.0.0.1:0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as process:
        try:
            yield process.stdout.readline().split()[-1]
        finally:
            process.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--trials", type=int, default=20, help="of each fault; a tenth where one takes seconds"
    )
    parser.add_argument("--patience", type=float, default=3.0)
    args = parser.parse_args()
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["pgcomm", "torch.distributed"])
    few = max(1, args.trials // 10)
    print("| one rank of 4 is or has | pgcomm (ms: median / longest) | outcome | gloo (ms) | outcome |")
    print("| --- | ---: | --- | ---: | --- |")
    with daemon() as url, tempfile.TemporaryDirectory() as folder:
        for fault in (*SIGNALS, *MISMATCHES):
            ours = [
                trial(context, pgcomm_rank, fault, f"{url} {uuid.uuid4().hex}", args.patience)
                for _ in range(few if fault == "frozen" else args.trials)
            ]
            theirs = [
                trial(context, gloo_rank, fault, f"{folder}/{uuid.uuid4().hex}", args.patience)
                for _ in range(0 if "regroup" in fault else few)
            ]
            print(f"| {fault} | {summary(ours)} | {summary(theirs) if theirs else ' | cannot'} |", flush=True)


if __name__ == "__main__":
    main()
