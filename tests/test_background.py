import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize("name", ["INT", "QUIT", "HUP"])
def test_a_child_heeds(name):
    assert subprocess.run(["sh", "-c", f"ulimit -c 0; kill -{name} $$"]).returncode < 0


def test_that_holds_when_the_tests_start_with_those_signals_ignored():
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        f"{__file__}::test_a_child_heeds",
    ]
    ignoring = ["sh", "-c", 'trap "" INT QUIT HUP; exec "$@"', "sh"]
    subprocess.run([*ignoring, *command], cwd=Path(__file__).parents[1], check=True, timeout=100)
