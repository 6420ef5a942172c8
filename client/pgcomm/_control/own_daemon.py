"""How a launcher, or torch's rank 0, starts a `pgserver` for one job."""

import contextlib
import os
import signal
import sys
from collections.abc import Iterator

from pgcomm._base.settings import Target
from pgproto.address import Address, parse_address

COMMAND = (sys.executable, "-P", "-m", "pgserver")
ON_LOOPBACK = ("--listen", "127.0.0.1:0")
START_TIMEOUT = 60.0

_GREETING = b"pgserver listening on "


class PrivateTarget(Target):
    """A daemon that listened before its clients heard of it, and that nobody starts again."""

    __slots__ = ()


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
