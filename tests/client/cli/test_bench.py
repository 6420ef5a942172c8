"""The benchmarks work and check their results. No test here looks at how fast anything is."""

import json
import sys

import numpy as np
import pytest

from pgcomm._cli.bench.workloads import DTYPES, OPERATIONS, Workload, WrongResult
from tests.client.cli.commands import PGCOMM, REPOSITORY, Command, run

BENCH = [*PGCOMM, "bench", "--seconds", 0]


def test_every_operation_is_reported_with_the_bandwidths_of_nccl_tests():
    report = json.loads(run(*BENCH, "-n", 3, "--op", "all", "--sizes", "12,768K", "--json").stdout)
    assert (report["ranks"], report["hosts"], report["dtype"]) == (3, 1, "float32")
    results = report["results"]
    assert [(r["op"], r["bytes"]) for r in results] == [(op, n) for op in OPERATIONS for n in (12, 768 << 10)]
    factors = {"all_reduce": 4 / 3, "reduce": 1, "broadcast": 1, "send_recv": 1, "exchange": 1}
    for r in results:
        assert r["algbw_gb_per_s"] == pytest.approx(r["bytes"] / r["time_us"] / 1000)
        assert r["busbw_gb_per_s"] == pytest.approx(r["algbw_gb_per_s"] * factors.get(r["op"], 2 / 3))


def test_under_a_launcher_it_is_one_rank_and_prints_one_table(url, job):
    def rank(number):
        variables = {"RANK": str(number), "WORLD_SIZE": "2"}
        arguments = ["--url", url, "--job", job, "--dtype", "bfloat16", "--sizes", "1K..8KiB"]
        return Command(*BENCH, *arguments, env=variables)

    with rank(0) as first, rank(1) as second:
        table, nothing = first.finish(), second.finish()
    assert (table.returncode, nothing.returncode, nothing.stdout) == (0, 0, "")
    rows = [line.split()[:3] for line in table.stdout.splitlines()[2:-1]]
    assert rows == [["all_reduce", size, "KiB"] for size in "148"]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("size", [2, 3, 8])
def test_the_check_accepts_a_sum_by_numpy_and_notices_a_lost_call(dtype, size):
    ranks = [Workload("all_reduce", 1000, dtype, rank, size) for rank in range(size)]
    calls = ranks[0].most_calls()
    for _ in range(calls):
        with pytest.raises(WrongResult):
            ranks[0].check(calls, "numpy")
        total = sum((w.x for w in ranks[1:]), start=ranks[0].x)
        for w in ranks:
            w.x[:] = total
    assert np.isfinite(ranks[0].x.astype(np.float64)).all()
    ranks[0].check(calls, "numpy")


def test_the_check_notices_one_wrong_element_and_a_stale_result():
    ranks = [Workload("all_gather", 1 << 20, "float32", rank, 2) for rank in range(2)]
    w = ranks[0]
    w.out[:] = [each.x for each in ranks]
    w.check(1, "numpy")
    w.out[1, 100_000] += 1
    with pytest.raises(WrongResult, match="element 100000 of row 1"):
        w.check(1, "numpy")
    w.reset()
    with pytest.raises(WrongResult, match="element 0 of row 0"):
        w.check(1, "numpy")


def test_the_comparison_with_gloo_and_mpich_runs(tmp_path):
    arguments = [
        "--ranks",
        2,
        "--op",
        "all",
        "--sizes",
        "4K",
        "--seconds",
        0,
        "--plot",
        tmp_path / "times.png",
    ]
    result = run(sys.executable, REPOSITORY / "benchmarks/collectives.py", *arguments)
    header, _, *rows = (line for line in result.stdout.splitlines() if line.startswith("|"))
    assert "pgcomm / gloo" in header
    assert "pgcomm / MPICH" in header
    assert len(rows) == 6
    assert "n/a" not in result.stdout
    assert (tmp_path / "times.png").read_bytes().startswith(b"\x89PNG")


def test_the_footprint_benchmark_runs():
    arguments = ["--size", "1M", "--largest", "2M", "--seconds", 0.1]
    result = run(sys.executable, REPOSITORY / "benchmarks/footprint.py", *arguments)
    for figure in ("during a join", "CPU of an idle rank", "in-place all_reduce of 2 MiB"):
        assert figure in result.stdout
