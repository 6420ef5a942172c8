"""How a `pgserver` is started for one job: by a launcher, by torch's rank 0, or for a test."""

import contextlib
import os
import selectors
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator

from pgcomm._base.settings import Target
from pgcomm.errors import ServerError
from pgproto.address import Address, parse_address
from pgproto.text import printable

COMMAND = (sys.executable, "-P", "-m", "pgserver", "--private", "--listen", "127.0.0.1:0")
START_TIMEOUT = 60.0

_GREETING = b"pgserver listening on "


class PrivateTarget(Target):
    """A daemon that listened before its clients heard of it, and that nobody starts again."""

    __slots__ = ()


def start(*flags: str) -> tuple[subprocess.Popen[bytes], Address]:
    """Blocks until it listens, which is on loopback unless `flags` say otherwise.

    The caller must wait for the process. It heeds no signal but SIGKILL, and outlives the caller unless it
    has `--exit-when-unused`.
    """
    with tempfile.TemporaryFile() as log:
        with shielded():
            daemon = subprocess.Popen(
                [*COMMAND, *flags],
                env=environment(),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=log,
                # If this process is a rank that dies, the daemon has to tell the others.
                start_new_session=True,
            )
        address = None
        try:
            assert daemon.stdout is not None
            with daemon.stdout, selectors.PollSelector() as selector:
                selector.register(daemon.stdout, selectors.EVENT_READ)
                if selector.select(START_TIMEOUT):
                    address = address_in(daemon.stdout.readline())
        finally:
            if address is None:
                daemon.kill()
                daemon.wait()
        if address is None:
            log.seek(0)
            last_words = log.read().decode(errors="replace").strip().rpartition("\n")[2]
            raise ServerError(f"the private daemon did not start: {printable(last_words) or 'it is silent'}")
    return daemon, address


def environment() -> dict[str, str]:
    """Settings meant for the site's daemon, such as its state file, are not for this one."""
    return {name: value for name, value in os.environ.items() if not name.startswith("PGSERVER_")}


@contextlib.contextmanager
def shielded() -> Iterator[None]:
    """A daemon that is started inside has every warning signal blocked, from its first instruction.

    A scheduler warns all the processes of a job, and the ranks then need the daemon to save their work.
    """
    before = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - {signal.SIGCHLD})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def address_in(output: bytes) -> Address | None:
    """Where it listens, if this part of its standard output says so."""
    _, greeting, rest = output.partition(_GREETING)
    return parse_address(rest.split()[0].decode()) if greeting else None
