"""Real jobs under `pgcomm run`, and their traces."""

import contextlib
import json
import signal
from pathlib import Path

from tests.client.cli.commands import PGCOMM, Command

STEPS = Path(__file__).with_name("steps.py")


@contextlib.contextmanager
def launched(url, job, size, *arguments, flags=(), prefix=(), wait=True, **options):
    """Runs steps.py, until it is stopped or the block ends."""
    where = ["--job", job, *(["--url", url] if url else [])]
    with Command(
        *prefix, *PGCOMM, "run", "-n", size, *where, *flags, STEPS, *arguments, **options
    ) as launcher:
        if wait:
            launcher.read_until("under way")
        yield launcher
        if not launcher.stdout.closed:
            launcher.send_signal(signal.SIGTERM)
            launcher.finish()


def operations_in(path):
    """By rank, in the order of their calls. Each must be in a process that has the rank's name."""
    events = json.loads(path.read_text())["traceEvents"]
    names = {each["pid"]: each["args"]["name"] for each in events if each["name"] == "process_name"}
    operations = {}
    for event in sorted((each for each in events if each["ph"] == "X"), key=lambda each: each["ts"]):
        assert names[event["pid"]].startswith(f"rank {event['args']['rank']} (") and event["dur"] >= 0
        operations.setdefault(event["args"]["rank"], []).append(event)
    return operations


def assert_aligned(path):
    """The ranks' slices of an all-reduce overlap, as they cannot if their clocks are apart.

    Not always: the clock is read once for each poll, so an end is early if the rank lost its core in it.
    """
    error = 2e6 * json.loads(path.read_text())["otherData"]["clock_error_seconds"] + 1000
    assert error < 60e6, "the clocks were not read through the daemon"
    steps = {}
    for event in (each for own in operations_in(path).values() for each in own):
        if event["cat"] == "done" and event["args"]["bytes"] == 32:
            steps.setdefault(event["args"]["seq"], []).append((event["ts"], event["ts"] + event["dur"]))
    gaps = [
        max(start for start, _ in each) - min(end for _, end in each) for each in steps.values() if each[1:]
    ]
    assert min(gaps) <= error
