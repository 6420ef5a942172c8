"""`--device cuda` in `pgcomm bench` and in the digits example."""

import json
import os
import re

import pytest

from pgcomm._cli.bench.workloads import OPERATIONS
from tests.client.cli.commands import PGCOMM, REPOSITORY, run, write_script
from tests.gpu.conftest import real_gpus


def test_bench_runs_every_operation_on_gpu_arrays(rig, tmp_path):
    ranks, variables = min(2, real_gpus()) if rig.real else 2, {}
    if not rig.real:
        write_script(tmp_path, "from tests.gpu import standin; standin.install()", "sitecustomize.py")
        variables = rig.environment | {"PYTHONPATH": os.pathsep.join([str(tmp_path), str(REPOSITORY)])}
    arguments = ["--device", "cuda", "--op", "all", "--sizes", "4K", "--seconds", 0, "--json"]
    report = json.loads(
        run(*PGCOMM, "bench", "-n", ranks, "--url", rig.url, *arguments, env=variables).stdout
    )
    assert report["device"] == "cuda"
    left_out = set(OPERATIONS) - {result["op"] for result in report["results"]}
    assert left_out == (set() if ranks > 1 else {"send_recv", "exchange"})


@pytest.mark.gpu
def test_the_digits_example_trains_on_gpus(real_rig):
    """The stand-ins run no kernels, so only a real GPU can."""
    example = REPOSITORY / "examples/train_digits.py"
    result = run(*PGCOMM, "run", "-n", min(2, real_gpus()), example, "--device", "cuda")
    assert float(re.search(r"final accuracy .*: ([\d.]+)%", result.stdout)[1]) > 95
