"""A small process that runs one command and sees to it that nothing the command started outlives it.

It is a process of its own because a launcher that gets SIGKILL can clean up nothing. It is run as a script,
with the standard library only, to start fast. Its last argument is a socket to the launcher:

- in: the command as a line of JSON (so that `pkill -f train.py` misses this process), then one byte for
  each signal to pass on. The end of the stream means that the launcher is gone.
- out: a line with the command's pid, and later one with its return code. It closes when all is cleaned up.
"""

import contextlib
import ctypes
import json
import math
import os
import select
import signal
import socket
import subprocess
import sys
import time
from collections import defaultdict

PR_SET_PDEATHSIG = 1
PR_SET_CHILD_SUBREAPER = 36

# Between SIGTERM and SIGKILL. Helpers such as multiprocessing's resource tracker need a moment to tidy up.
LEFTOVER_GRACE = 2.0

# A terminal sends these to a whole process group. The warnings are for the command alone, which may need
# its children, such as a data loader's workers, to save its work.
FROM_KEYBOARD = (signal.SIGINT, signal.SIGQUIT)
WARNINGS = (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU)

# A scheduler signals processes one by one. It may reach us this long after the launcher, or before it.
SWEEP_AFTER, SWEEP_BEFORE = 0.2, 1.0


def prctl(option: int, value: int) -> None:
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0))) != 0:
        raise OSError(ctypes.get_errno(), f"prctl({option}) failed")


def descendants(*ancestors: int) -> list[int]:
    children = defaultdict(list)
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{pid}/stat", "rb") as stat:
            parent = stat.read().rpartition(b")")[2].split()[1]
            children[int(parent)].append(int(pid))
    found = [child for ancestor in ancestors for child in children.pop(ancestor, [])]
    for process in found:
        found.extend(children.pop(process, []))
    return found


def signal_descendants(number: int) -> None:
    for pid in descendants(os.getpid()):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)


def reap(return_codes: dict[int, int]) -> bool:
    """Collect the children that have ended. True if others are still running."""
    while True:
        try:
            pid, status = os.waitpid(-1, os.WNOHANG)
        except ChildProcessError:
            return False
        if pid == 0:
            return True
        return_codes[pid] = os.waitstatus_to_exitcode(status)


def end_descendants() -> None:
    if not reap({}):
        return
    signal_descendants(signal.SIGTERM)
    signal_descendants(signal.SIGCONT)
    deadline = time.monotonic() + LEFTOVER_GRACE
    while reap({}):
        if time.monotonic() > deadline:
            signal_descendants(signal.SIGKILL)
        time.sleep(0.02)


def pass_on(number: int, pid: int, heard: dict[int, float]) -> None:
    """A signal that came to us as well went to every process, and the command must not get it twice."""
    if number in (*FROM_KEYBOARD, *WARNINGS):
        if time.monotonic() - heard.get(number, -math.inf) > SWEEP_BEFORE:
            time.sleep(SWEEP_AFTER)
        if time.monotonic() - heard.pop(number, -math.inf) <= SWEEP_BEFORE:
            return
    with contextlib.suppress(ProcessLookupError):
        (os.kill if number in WARNINGS else os.killpg)(pid, number)


def keep(launcher: socket.socket) -> None:
    # Orphans become our children, even those that left the session, so none can hide.
    prctl(PR_SET_CHILD_SUBREAPER, 1)
    signalled, wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(wakeup)
    # A scheduler signals every process of a job, and we have to be the last to go.
    heard: dict[int, float] = {}
    for caught in (signal.SIGCHLD, *FROM_KEYBOARD, *WARNINGS):
        signal.signal(caught, lambda number, _: heard.update({number: time.monotonic()}))

    with launcher.makefile("rb", buffering=0) as lines:  # a buffer would swallow early signals
        request = lines.readline()
    if not request.endswith(b"\n"):
        return
    child = subprocess.Popen(
        json.loads(request), process_group=0, preexec_fn=lambda: prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    )
    launcher.sendall(b"%d\n" % child.pid)

    while True:
        readable, _, _ = select.select([launcher.fileno(), signalled], [], [])
        if signalled in readable:
            os.read(signalled, 4096)
            return_codes: dict[int, int] = {}
            reap(return_codes)
            if child.pid in return_codes:
                launcher.sendall(b"%d\n" % return_codes[child.pid])
                return
        if launcher.fileno() in readable:
            numbers = launcher.recv(64)
            if not numbers:
                return
            for number in numbers:
                pass_on(number, child.pid, heard)


if __name__ == "__main__":
    # The duplicate has a low number, as `select` needs.
    with socket.socket(fileno=int(sys.argv[-1])) as inherited, inherited.dup() as connection:
        try:
            with contextlib.suppress(ConnectionError):
                keep(connection)
        finally:
            end_descendants()
