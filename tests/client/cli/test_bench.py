"""The benchmarks work and check their results. No test here looks at how fast anything is."""

import json
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import pgcomm
from pgcomm._cli.bench import timing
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


class DoublingAlone(Workload):
    """Rank 0 of two that have the same input, so that a sum needs no peer."""

    def __init__(self):
        super().__init__("all_reduce", 8, "float32", 0, 2)

    def pattern(self, rank, row=0):
        return super().pattern(0)


async def test_a_batch_outlasts_a_sum_that_would_overflow_and_is_still_checked(url, job, monkeypatch):
    w, made, batches = DoublingAlone(), [], []
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: len(made) * 1e-6))

    async def line_up():
        batches.append(len(made))

    def contender(statement):
        repeat = timing.loop_over(f"made.append(0); {statement}", made=made, x=w.x)
        return [timing.Contender("numpy", repeat, line_up)]

    async with pgcomm.join(url, job=job, rank=0, size=1) as g:
        assert await timing.measure(g, w, contender("x[:] += x"), 0) == {"numpy": pytest.approx(1e-6)}
        assert batches[-1] - batches[-2] > 9000 > w.most_calls()
        with pytest.raises(WrongResult):
            await timing.measure(g, w, contender("x[:] += x * (len(made) % 100 > 0)"), 0)


def compare(*arguments):
    """The rows of the table, by column."""
    command = [sys.executable, REPOSITORY / "benchmarks/collectives.py", "--seconds", 0, *arguments]
    output = run(*command, env={"RES_OPTIONS": "attempts:0"}).stdout
    assert "Open MPI 5." in output
    header, _, *rows = (
        [cell.strip() for cell in line.split("|")[1:-1]] for line in output.splitlines() if line[:1] == "|"
    )
    return [dict(zip(header, row, strict=True)) for row in rows]


def test_every_operation_is_compared_with_its_peer_and_with_gloo(tmp_path):
    *arrays, objects, barrier = compare(
        "--op", "all", "--sizes", "4K", "--gloo", "--plot", tmp_path / "a.png"
    )
    assert [(row["peer"], bool(row["pgcomm / gloo"])) for row in arrays] == [("Open MPI", True)] * 6
    assert (objects["peer"], barrier["peer"]) == ("Open MPI", "uvloop round trip")
    for row in (*arrays, objects, barrier):
        ratio = float(row["pgcomm (µs)"].replace(",", "")) / float(row["peer (µs)"].replace(",", ""))
        printed = row["pgcomm / peer"]
        assert ratio < 0.11 if "/" in printed else float(printed) == pytest.approx(ratio, rel=0.06)
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


def test_parts_of_the_survey_show_their_targets():
    rows = compare("--survey", "tensor,float16,busy")
    assert [(row["operation"], row["peer"], row["at most"].removesuffix(" (missed)")) for row in rows] == [
        ("all_reduce, torch tensor", "Open MPI", "3"),
        ("all_reduce, float16", "Open MPI, float32", "1.2"),
        ("all_reduce, bfloat16", "Open MPI, float32", "1.2"),
        ("all_reduce, callers busy", "pgcomm, awaited", "4, and under gloo"),
    ]


def test_the_comparison_runs_over_tcp_with_a_rank_that_has_no_partner():
    rows = compare("--op", "send_recv,barrier", "--sizes", 8, "--ranks", 3, "--tcp")
    assert [(row["operation"], row["ranks"]) for row in rows] == [
        ("send_recv, TCP", "3"),
        ("barrier, TCP", "3"),
    ]


def test_the_footprint_benchmark_runs():
    arguments = ["--size", "1M", "--largest", "2M", "--seconds", 0.1]
    result = run(sys.executable, REPOSITORY / "benchmarks/footprint.py", *arguments)
    for figure in ("during a join", "CPU of an idle rank", "in-place all_reduce of 2 MiB"):
        assert figure in result.stdout
