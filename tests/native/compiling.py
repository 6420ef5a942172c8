"""Where the core's sources are, and how to compile them."""

import subprocess
from pathlib import Path

NATIVE = Path(__file__).parents[2] / "client/pgcomm/_native"
PLAIN_SOURCES = sorted(NATIVE.glob("src/*.c"))
# As in setup.py, but for the level of optimisation.
FLAGS = ["-std=gnu11", "-D_GNU_SOURCE=1", "-ffp-contract=off", "-fno-trapping-math"]
STRICT = ["-Wall", "-Wextra", "-Werror"]


def run_compiler(command, folder):
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
