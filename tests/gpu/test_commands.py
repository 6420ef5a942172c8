"""`--device cuda` in `pgcomm bench` and in the digits example."""

import json
import re

from pgcomm._cli.bench.workloads import OPERATIONS
from tests.client.cli.commands import PGCOMM, REPOSITORY, run
from tests.gpu import standin
from tests.gpu.conftest import real_gpus


def environment_of(rig):
    return {} if rig.real else standin.command_environment(rig.environment)


def test_two_ranks_train_the_digits_example(rig):
    seats = "sharing" if rig.real and real_gpus() == 1 else "apart"
    rank = [REPOSITORY / "tests/gpu/digits_rank.py", seats, "--device", "cuda"]
    output = run(*PGCOMM, "run", "-n", 2, "--url", rig.url, *rank, env=environment_of(rig)).stdout
    print(output)
    assert float(re.search(r"final accuracy .*: ([\d.]+)%", output)[1]) > 95


def test_bench_runs_every_operation_on_gpu_arrays(rig):
    ranks = min(2, real_gpus()) if rig.real else 2
    arguments = [
        "--url",
        rig.url,
        "--device",
        "cuda",
        "--op",
        "all",
        "--sizes",
        "4K",
        "--seconds",
        0,
        "--json",
    ]
    report = json.loads(run(*PGCOMM, "bench", "-n", ranks, *arguments, env=environment_of(rig)).stdout)
    assert report["device"] == "cuda"
    left_out = set(OPERATIONS) - {result["op"] for result in report["results"]}
    assert left_out == (set() if ranks > 1 else {"send_recv", "exchange"})
