"""What the benchmarks of gradient sync and weight sync share."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import numpy as np
import torch.distributed as dist

import pgcomm

EXAMPLES = Path(__file__).parents[1] / "examples"
MODEL = "sentence-transformers/all-MiniLM-L6-v2"
WARM_UP = 3
ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "TRANSFORMERS_VERBOSITY": "error",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
}


def launch(ranks: int, *options: str) -> None:
    """Run this program again, as ranks. They get `--as-rank FOLDER`."""
    with tempfile.TemporaryDirectory() as folder:
        program = [*sys.argv, *options, "--as-rank", folder]
        command = [sys.executable, "-m", "pgcomm", "run", "-n", str(ranks), *program]
        done = subprocess.run(command, env=os.environ | ENVIRONMENT, stdout=subprocess.PIPE, text=True)
    print(done.stdout.replace("[0] ", ""), end="")
    if done.returncode:
        sys.exit(done.returncode)


def start_gloo(g: pgcomm.blocking.Group, folder: str) -> None:
    dist.init_process_group("gloo", f"file://{folder}/gloo", rank=g.rank, world_size=g.size)


def take_turns(
    g: pgcomm.blocking.Group, contenders: Mapping[str, Callable[[], object]], turns: int
) -> dict[str, float]:
    """Each contender's median seconds on the slowest rank. They take turns, in a rotating order."""
    names, times = list(contenders), defaultdict(list)
    for turn in range(WARM_UP + turns):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            g.all_reduce(np.zeros(1))
            start = time.perf_counter()
            contenders[name]()
            times[name].append(g.all_reduce(np.array(time.perf_counter() - start), "max").item())
    return {name: statistics.median(times[name][WARM_UP:]) for name in names}


def print_table(header: Iterable[str], rows: Iterable[Iterable[str]]) -> None:
    columns = list(header)
    for cells in [columns, ["---", *["---:"] * (len(columns) - 1)], *rows]:
        print(f"| {' | '.join(cells)} |")
