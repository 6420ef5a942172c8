"""Runs commands as a user would, and fails the test if they leave a process behind."""

import contextlib
import os
import secrets
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil

PGCOMM = [sys.executable, "-m", "pgcomm"]
REPOSITORY = Path(__file__).parents[3]
DEADLINE = 100
_LAUNCH_VARIABLES = ("SLURM_", "PMI", "OMPI_", "OMP_NUM_THREADS")


def write_script(folder, source, name="script.py"):
    path = folder / name
    path.write_text(textwrap.dedent(source))
    return path


def wait_until(condition, what):
    deadline = time.monotonic() + DEADLINE / 2
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting until {what}"
        time.sleep(0.02)


class Command(subprocess.Popen):
    """Use it in a `with`. Its descendants are known by a variable that they inherit."""

    def __init__(self, *arguments, env=None, **options):
        self._mark = secrets.token_hex(8)
        clean = {name: value for name, value in os.environ.items() if not name.startswith(_LAUNCH_VARIABLES)}
        defaults = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        super().__init__(
            [str(argument) for argument in arguments],
            env=clean | (env or {}) | {"STARTED_BY_TEST": self._mark},
            **{"text": True, **defaults, **options},
        )

    def processes(self):
        everything = psutil.process_iter(["environ"])
        return [p for p in everything if (p.info["environ"] or {}).get("STARTED_BY_TEST") == self._mark]

    def read_until(self, text, times=1):
        lines = []
        while sum(text in line for line in lines) < times:
            lines.append(self.stdout.readline())
            assert lines[-1], f"the output ended without {text!r}:\n{''.join(lines)}{self.stderr.read()}"
        return lines

    def finish(self, input=None):
        stdout, stderr = self.communicate(input, timeout=DEADLINE)
        return subprocess.CompletedProcess(self.args, self.returncode, stdout, stderr)

    def __exit__(self, kind, *details):
        left = self.processes()
        for process in left:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        super().__exit__(kind, *details)
        assert kind or not left, f"left behind: {left}"


def run(*arguments, status=0, **options):
    with Command(*arguments, **options) as command:
        result = command.finish()
    assert result.returncode == status, f"status {result.returncode}\n{result.stdout}{result.stderr}"
    return result
