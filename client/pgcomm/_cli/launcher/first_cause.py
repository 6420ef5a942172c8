"""Finds and describes the failure that set off the others."""

import asyncio
import signal
import socket
from collections.abc import Collection

from pgcomm._base.settings import daemon_target
from pgcomm._cli.launcher.process import Process
from pgcomm._control.ask import ask_daemon
from pgcomm.errors import Error
from pgproto.messages import Status

_STATUS_TIMEOUT = 2.0
_TRACEBACK = b"Traceback (most recent call last):"
_TRACEBACK_LINES = 60
_OTHER_LINES = 10


async def find_first_cause(ranks: Collection[Process], url: str, job: str, grace: float) -> Process:
    """The first rank to fail is often only a witness: the one at fault may still be printing its error."""
    first = min((process for process in ranks if process.failed), key=lambda process: process.exit_time)
    if len(ranks) == 1 or first.exited.result() < 0:  # an exception from a peer is never a signal
        return first
    by_pid = {process.pid: process for process in ranks}
    for pid in await _pids_at_fault(url, job):
        if suspect := by_pid.get(pid):
            await asyncio.wait([suspect.exited], timeout=grace)
            if suspect.failed:
                return suspect
    return first


async def _pids_at_fault(url: str, job: str) -> list[int]:
    """The processes of this host that the daemon blames for failures not yet recovered from, oldest first."""
    try:
        status = await ask_daemon(daemon_target(url, None, job), Status(job), _STATUS_TIMEOUT)
    except Error:
        return []
    pids: list[int] = []
    for described in status["jobs"]:
        live = {group["name"] for group in described["groups"] if group["state"] == "live"}
        endings = described["endings"]
        latest = {ending["group"]: ending for ending in endings if ending["group"] not in live}
        for ending in sorted(latest.values(), key=lambda ending: ending["at"]):
            if ending["host"] == socket.gethostname():
                pids.append(ending["pid"])
    return pids


def describe_exit(process: Process) -> str:
    return f"{process.name} (pid {process.pid}) {how_it_exited(process)}"


def how_it_exited(process: Process) -> str:
    return_code = process.exited.result()
    if return_code >= 0:
        return f"exited with status {return_code}"
    try:
        return f"was killed by {signal.Signals(-return_code).name}"
    except ValueError:  # real-time signals have no names
        return f"was killed by signal {-return_code}"


def exit_status(process: Process) -> int:
    """What a shell would report for this process, but never success."""
    return_code = process.exited.result()
    return 128 - return_code if return_code < 0 else return_code or 1


def last_words(process: Process) -> bytes:
    """The process's last traceback, or else the end of its standard error."""
    lines = process.stderr_tail.strip().splitlines()[-_TRACEBACK_LINES:]
    starts = [number for number, line in enumerate(lines) if line == _TRACEBACK]
    if starts:
        lines = lines[starts[-1] :]
    elif not any(line.lstrip(b" |").startswith(b'File "') for line in lines):
        lines = lines[-_OTHER_LINES:]
    return b"".join(line + b"\n" for line in lines)
