"""Runs the distributed tests that ship in the torch wheel against the pgcomm back end.

They choose by the back end's name whether to run and what to expect, and know no pgcomm. So its name is made
to pass for "gloo", and in the tests that this skips for "mpi".
Each test gets new processes, forked from one that has imported torch.
"""

import argparse
import multiprocessing
import os
import re
import sys
import tempfile
import time
import unittest
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.connection import wait
from pathlib import Path

POSES = ("gloo", "mpi")
# Tests of gloo's own ways, each with how it is expected to fail. Any other failure fails the run.
EXPECTED = {
    r"test_barrier_timeout_\w+ .* does not match \"barrier #": "it times out, but not in gloo's words",
    r"test_monitored_barrier_\w+ .* does not match \"barrier #": "it times out, but not in gloo's words",
    r"test_monitored_barrier_.*(only implemented for GLOO|No backend type)": "it needs torch 2.14",
    r"test_monitored_barrier_gloo_rank_0_timeout .*barrier timeout": "a timeout of 0 means the group's",
    r"test_ddp_logging_data_cpu .* 'custom' != 'pgcomm'": "torch 2.14 logs the back end as 'custom'",
}
FORK = multiprocessing.get_context("fork")


class Posing(str):
    """A back end's name that also equals another."""

    pose = None
    __hash__ = str.__hash__

    def __eq__(self, other):
        return other in (str(self), self.pose)

    def __ne__(self, other):
        return not self == other


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression for the tests' names")
    parser.add_argument("--backend", default="pgcomm")
    parser.add_argument("--ranks", type=int, default=3)
    parser.add_argument("--timeout", type=float, default=120, help="seconds for each test")
    parser.add_argument("--verbose", action="store_true", help="show the whole output of tests that fail")
    options = parser.parse_args()
    os.environ.update(WORLD_SIZE=str(options.ranks), OMP_NUM_THREADS="1", INIT_METHOD="file://")
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    import torch.testing._internal.common_distributed  # noqa: F401

    outcomes = {}
    for pose in POSES:
        settled = {name for name, (verdict, _) in outcomes.items() if verdict != "skipped"}
        if outcomes and len(settled) == len(outcomes):
            break
        with ProcessPoolExecutor(1, FORK) as pool:
            for name, outcome in pool.submit(run_as, pose, settled, options).result().items():
                if name not in outcomes or outcome[0] != "skipped":
                    outcomes[name] = outcome

    for (verdict, reason), count in Counter(outcomes.values()).most_common():
        if verdict in ("skipped", "xfailed"):
            print(f"{verdict} {count:3}: {reason}")
    totals = Counter(verdict for verdict, _ in outcomes.values())
    print(", ".join(f"{totals[verdict]} {verdict}" for verdict in ("passed", "failed", "xfailed", "skipped")))
    return 1 if totals["failed"] or not totals["passed"] else 0


def run_as(pose, settled, options):
    os.environ["BACKEND"] = pose
    import torch.distributed as dist

    dist.is_mpi_available = lambda: True
    from torch.testing._internal.distributed import distributed_test

    distributed_test.BACKEND, Posing.pose = Posing(options.backend), pose
    os.environ["BACKEND"] = "mpi"  # or the tests of subgroups would want 8 ranks

    class Suite(distributed_test.TestDistBackend, distributed_test.DistributedTest._DistTestBase):
        pass

    outcomes = {}
    for name in unittest.TestLoader().getTestCaseNames(Suite):
        if name in settled or not re.search(options.pattern, name):
            continue
        test = getattr(Suite, name)
        if getattr(test, "__unittest_skip__", False):
            outcomes[name] = "skipped", test.__unittest_skip_why__
        else:
            outcomes[name] = verdict, detail = run_test(Suite, name, options)
            if verdict != "skipped":
                print(f"{verdict} {name} {detail}", flush=True)
    return outcomes


def run_test(suite, name, options):
    from torch.testing._internal.common_distributed import TEST_SKIPS

    with tempfile.TemporaryDirectory() as directory:
        os.environ["TEMP_DIR"] = directory
        for part in ("barrier", "test_dir"):
            Path(directory, part).mkdir()
        ranks = [
            FORK.Process(target=run_rank, args=(suite, name, rank, directory))
            for rank in range(options.ranks)
        ]
        for process in ranks:
            process.start()
        first = first_to_stop_short(ranks, time.monotonic() + options.timeout)
        code = None if first is None else ranks[first].exitcode
        for process in ranks:
            process.kill()
            process.join()
        if first is None:
            return "passed", ""
        for skip in TEST_SKIPS.values():
            if code == skip.exit_code:
                return "skipped", skip.message
        output = Path(directory, f"output-{first}").read_text(errors="replace").strip()
        errors = re.findall(r"^[\w.]*(?:Error|Exception|Timeout)\b.*", output, re.MULTILINE)
        summary = "it hangs" if code is None else errors[-1][:300] if errors else f"exit status {code}"
        for pattern, reason in EXPECTED.items():
            if re.match(pattern, f"{name} {summary}"):
                return "xfailed", reason
        return "failed", f"(rank {first}: {summary})" + (f"\n{output}" if options.verbose else "")


def first_to_stop_short(ranks, deadline):
    """The first rank that exits with a status other than 0, or that is still running at the deadline."""
    running = {process.sentinel: rank for rank, process in enumerate(ranks)}
    while running:
        ended = wait(running, max(0.0, deadline - time.monotonic()))
        if not ended:
            return min(running.values())
        for rank in map(running.pop, ended):
            ranks[rank].join()
            if ranks[rank].exitcode:
                return rank
    return None


def run_rank(suite, name, rank, directory):
    with open(Path(directory, f"output-{rank}"), "w") as output:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(output.fileno(), stream.fileno())
    sys.modules[suite.__base__.__module__].INIT_METHOD = f"file://{directory}/second-store"
    ours, theirs = FORK.Pipe()
    try:
        suite._run(rank, name, str(Path(directory, "store")), theirs)
    except SystemExit as stop:
        if stop.code == suite.TEST_ERROR_EXIT_CODE:
            print(ours.recv(), flush=True)  # the traceback
        raise


if __name__ == "__main__":
    sys.exit(main())
