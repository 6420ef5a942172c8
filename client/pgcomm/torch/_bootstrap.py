"""Gets from torch's store to a pgcomm group.

torch's store may hold the keys of an earlier attempt, so nothing is read under a fixed name. Each rank draws
a number from a counter, and rank 0 answers that number with a fresh id, under which all else is exchanged.
"""

import contextlib
import json
import os
import secrets
import socket
import time
from dataclasses import asdict, astuple, dataclass
from datetime import timedelta

import torch.distributed as dist

from pgcomm._api.group import Group
from pgcomm._api.join import join_on
from pgcomm._base import launchers, settings
from pgcomm._base.log import log
from pgcomm._control import own_daemon
from pgcomm._membership.membership import PROGRESS_EVERY, Terms
from pgcomm._runtime import sockets
from pgcomm._transport.listener import _machine
from pgcomm.errors import Error, GroupTimeout
from pgcomm.torch import _private_daemon
from pgcomm.torch._store import Adapter
from pgproto.address import is_loopback
from pgproto.text import duration, name_ranks, printable

POLL_PAUSES = (0.001, 0.1)  # rank 0's, while ranks arrive: the first and the longest


@dataclass
class Invitation:
    """What rank 0 tells the others: where to meet, or why there will be no meeting."""

    job: str = ""
    url: str = ""
    token: str | None = None  # a private daemon's; each rank has its own for a shared one
    private: bool = False
    failure: str | None = None
    absent: list[int] | None = None


def join_through(store: dist.Store, rank: int, size: int, timeout: float, liveness: float) -> Group:
    shared = _shared_daemon(store)
    if rank == 0:
        attempt = secrets.token_hex(8)
        invitation = _invite(store, attempt, size, timeout, shared)
    else:
        attempt, invitation = _be_invited(store, rank, timeout)
    if invitation.failure is not None:
        raise GroupTimeout(printable(invitation.failure), invitation.absent or [])
    url, token = (invitation.url, invitation.token) if invitation.private or not shared else shared
    name = f"torch-{attempt}"
    target = settings.target(url, invitation.job, token, liveness)
    if invitation.private:
        target = own_daemon.PrivateTarget(*astuple(target))
    terms = Terms(name, rank, size, size, run_id=name, settle=0.0, timeout=timeout, join_timeout=timeout)
    group = join_on(target, terms).wait()
    if rank == 0:
        with contextlib.suppress(dist.DistError, NotImplementedError):  # its host may be gone by now
            store.delete_key(f"{attempt}/invitation")
    return group


def _invite(
    store: dist.Store, attempt: str, size: int, timeout: float, shared: tuple[str, str | None] | None
) -> Invitation:
    invitation = Invitation(job=_job_name(store, attempt))
    try:
        machines = _gather_machines(store, attempt, size, timeout)
        if shared is None:
            alone = machines <= {_this_machine()}
            invitation.url, invitation.token = _private_daemon.start(None if alone else _own_address(store))
            invitation.private = True
        else:
            invitation.url = shared[0]
    except Error as error:
        failure = Invitation(failure=str(error), absent=getattr(error, "ranks", [0]))
        store.set(f"{attempt}/invitation", json.dumps(asdict(failure)))
        raise
    store.set(f"{attempt}/invitation", json.dumps(asdict(invitation)))
    return invitation


def _gather_machines(store: dist.Store, attempt: str, size: int, timeout: float) -> set[str]:
    """Answer arrivals until every other rank has said where it runs."""
    keys = {rank: f"{attempt}/machine/{rank}" for rank in range(1, size)}
    started, pause, report_after = time.monotonic(), POLL_PAUSES[0], PROGRESS_EVERY[0]
    answered = store.add("answered", 0)  # by earlier attempts
    while keys and not store.check(list(keys.values())):
        for number in range(answered + 1, store.add("arrivals", 0) + 1):
            store.set(f"arrival/{number}", attempt)
            answered, pause = store.add("answered", 1), POLL_PAUSES[0]
        waited = time.monotonic() - started
        if waited >= min(timeout, report_after):
            absent = [rank for rank, key in keys.items() if not store.check([key])]
            holdup = f"after {duration(waited)}, {name_ranks(absent)} of {size} never arrived"
            if absent and waited >= timeout:
                raise GroupTimeout(f"could not make the process group: {holdup}", absent)
            if absent:
                log.warning("the process group waits: %s", holdup)
            report_after += PROGRESS_EVERY[1]
        time.sleep(pause)
        pause = min(2 * pause, POLL_PAUSES[1])
    return {machine.decode() for machine in store.multi_get(list(keys.values()))} if keys else set()


def _be_invited(store: dist.Store, rank: int, timeout: float) -> tuple[str, Invitation]:
    def from_rank_0(key: str, limit: float, complaint: str) -> str:
        try:
            store.wait([key], timedelta(seconds=limit))
        except RuntimeError as error:
            # A FileStore's timeout has no class of its own.
            if not isinstance(error, dist.DistStoreError) and "timeout" not in str(error):
                raise
            raise GroupTimeout(f"could not make the process group: rank 0 {complaint}", [0]) from None
        return str(store.get(key).decode())

    number = store.add("arrivals", 1)
    attempt = from_rank_0(f"arrival/{number}", timeout, f"did not arrive in {duration(timeout)}")
    store.set(f"{attempt}/machine/{rank}", _this_machine())
    limit = timeout + own_daemon.START_TIMEOUT  # longer than rank 0's, which can name the absent
    invitation = from_rank_0(f"{attempt}/invitation", limit, "arrived, and then fell silent")
    return attempt, Invitation(**json.loads(invitation))


def _innermost(store: dist.Store) -> dist.Store:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store


def _shared_daemon(store: dist.Store) -> tuple[str, str | None] | None:
    """The URL and token of the daemon that the user named, if any."""
    if isinstance(ours := _innermost(store), Adapter):
        return ",".join(map(str, ours.target.addresses)), ours.target.token
    return (url, None) if (url := os.environ.get("PGCOMM_URL")) else None


def _job_name(store: dist.Store, attempt: str) -> str:
    if isinstance(ours := _innermost(store), Adapter):
        return str(ours.target.job)
    try:
        return launchers.job_name(None)
    except ValueError:
        return f"torch-{attempt}"


def _this_machine() -> str:
    return f"{socket.gethostname()} {_machine()}"


def _own_address(store: dist.Store) -> str:
    """Where other hosts reach this one: by the route to torch's store, since they all reach that."""
    if advertised := settings.advertised_address():
        return advertised
    tcp = _innermost(store)
    if not isinstance(tcp, dist.TCPStore):
        return socket.gethostname()
    for address in sockets.own_ends(tcp.host, tcp.port):
        if not is_loopback(address):
            return address
    # The store is on this host, under a name that means loopback here.
    return socket.gethostname() if tcp.host == "localhost" or is_loopback(tcp.host) else str(tcp.host)
