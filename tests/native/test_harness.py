"""The core alone, without Python: under sanitizers, and on an emulated Arm processor.

harness/ has the scenarios. A failure names its seed and the command that repeats it.
"""

import fcntl
import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.native.compiling import FLAGS, NATIVE, PLAIN_SOURCES, run_compiler

# For a longer run than the suite's, as in `SEEDS_TIMES=100 pytest --timeout 0 tests/native/test_harness.py`.
TIMES = int(os.environ.get("SEEDS_TIMES", 1))


class Build(NamedTuple):
    compiler: list[str]
    runner: list[str]
    seeds: dict[str, int]  # of each scenario


BUILDS = {
    "address": Build(
        ["gcc", "-O1", "-g", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"],
        [],
        {
            "collectives": 9,
            "messages": 12,
            "flood": 2,
            "halting": 24,
            "copies": 500,
            "fuzz-tcp": 600,
            "fuzz-shared-memory": 600,
            "fuzz-schedules": 10_000,
        },
    ),
    "thread": Build(
        ["gcc", "-O1", "-g", "-fsanitize=thread"],
        ["env", "TSAN_OPTIONS=halt_on_error=1"],
        {"collectives": 3, "messages": 9, "flood": 2, "halting": 8},
    ),
    "aarch64": Build(
        ["aarch64-linux-gnu-gcc", "-O3", "-static"],
        ["qemu-aarch64"],
        {"collectives": 3, "messages": 3, "halting": 6, "copies": 100},
    ),
}

GROUPS = {"success", "shared memory", "TCP", "a caller that drives", "a caller that does not"}
FUZZED = {"success", "a mismatch", "a garbled link", "a closed link"}
# What a scenario must have come across, or it has lost its point.
CASES = {
    "collectives": GROUPS,
    "messages": GROUPS | {"a receive withdrawn", "a message put back"},
    "flood": {"success", "shared memory", "TCP"},
    "halting": {"halt", "trouble"},
    "copies": {"no elements", "one tile", "several tiles"},
    "fuzz-tcp": FUZZED,
    "fuzz-shared-memory": FUZZED | {"a loan"},
    "fuzz-schedules": {"success", "a refusal"},
}


@pytest.fixture
def harness(build, tmp_path_factory):
    """The command that runs it. The workers of xdist share one build."""
    compiler, runner, _ = BUILDS[build]
    for tool in (compiler[0], *runner[:1]):
        if not shutil.which(tool):
            pytest.skip(f"{tool} is not installed")
    folder = tmp_path_factory.getbasetemp()
    program = (folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder) / f"harness-{build}"
    with program.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not program.exists():
            sources = [each for each in PLAIN_SOURCES if each.name != "pulse.c"]
            sources += Path(__file__).with_name("harness").glob("*.c")
            linking = ["-pthread", "-lm", "-Wl,--wrap=mmap,--wrap=munmap", "-o", program]
            run_compiler([*compiler, *FLAGS, f"-I{NATIVE}/src", *sources, *linking], folder)
    return [*runner, str(program)]


@pytest.mark.parametrize(
    ("build", "scenario"), [(name, scenario) for name, build in BUILDS.items() for scenario in build.seeds]
)
def test_scenario(harness, build, scenario):
    seeds = BUILDS[build].seeds[scenario] * TIMES
    done = subprocess.run([*harness, scenario, "0", str(seeds)], capture_output=True, text=True)
    seed = re.findall(r"^seed (\d+)$", done.stdout, re.MULTILINE) or ["0"]
    again = shlex.join([*harness, scenario, seed[-1], "1"])
    assert done.returncode == 0 and not done.stderr, f"{again}\n{done.stderr}"
    assert set(re.findall(r"^saw (.*):", done.stdout, re.MULTILINE)) >= CASES[scenario]
