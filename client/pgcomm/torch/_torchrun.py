"""`torchrun --rdzv-backend=pgcomm`: the launchers of a job are an elastic group."""

import contextlib
import os
import socket
import threading
from datetime import timedelta
from time import monotonic

from torch.distributed.elastic import rendezvous

from pgcomm._api.channel import scope_of
from pgcomm._api.group import Group
from pgcomm._api.join import join
from pgcomm._base import settings
from pgcomm._base.log import log
from pgcomm._control.store import Store, connect
from pgcomm._runtime.work import Work, abandon, finished, when_done
from pgcomm.errors import Error, GroupError, GroupTimeout
from pgcomm.torch._store import Adapter
from pgproto.address import is_loopback

# Counters in the job's store. Only their changes count, so what an earlier launch left does no harm.
KNOCKS = "torchrun/knocks"  # a launcher that waits to be admitted keeps adding to it
CLOSINGS = "torchrun/closings"
KNOCK_EVERY = 0.5
SETTLE = 5.0
FAREWELL = 10.0  # how long a launcher that is done waits for the daemon


class Handler(rendezvous.RendezvousHandler):
    def __init__(self, parameters: rendezvous.RendezvousParameters) -> None:
        self._parameters = parameters
        self._url = parameters.endpoint or None
        self._job = parameters.run_id if parameters.run_id != "none" else os.environ.get("PGCOMM_JOB")
        if not self._job:
            raise ValueError("this job has no name: pass --rdzv-id, or set PGCOMM_JOB")
        self._target = settings.target(
            self._url, self._job, None, self._seconds(settings.LIVENESS, "liveness")
        )
        self._timeout = self._seconds(settings.JOIN_TIMEOUT, "join_timeout", "timeout")
        self._settle = self._seconds(SETTLE, "last_call_timeout")
        self._counters: Store | None = None
        self._group: Group | None = None
        self._round: Adapter | None = None
        self._closings = 0
        self._knocks: bytes | None = None
        self._listening: Work[bytes | None] = finished(None)

    def get_backend(self) -> str:
        return "pgcomm"

    def get_run_id(self) -> str:
        return self._target.job

    def next_rendezvous(self) -> rendezvous.RendezvousInfo:
        deadline = monotonic() + self._timeout
        while True:
            try:
                return self._begin_round(self._next_group(deadline))
            except GroupTimeout as error:
                raise rendezvous.RendezvousTimeoutError(str(error)) from None
            except GroupError as error:
                log.warning("the launchers meet again: %s", error)
            except Error as error:
                if self._group is None:
                    raise rendezvous.RendezvousConnectionError(str(error)) from None
                log.warning("this launcher joins afresh: %s", error)
                self._disconnect()

    def num_nodes_waiting(self) -> int:
        """1 if there is a reason for a new round. It never blocks, so workers outlast a daemon's restart."""
        if self._group is None or self._counters is None:
            return 0
        if reason := scope_of(self._group).unusable():
            log.warning("the workers restart: %s", reason)
            return 1
        if self._group.size == self._parameters.max_nodes or not self._listening.done():
            return 0
        with contextlib.suppress(Error):
            if self._listening.wait() != self._knocks:
                return 1
        self._listening = self._counters.peek(KNOCKS)
        return 0

    def is_closed(self) -> bool:
        return self._counters is not None and self._count(CLOSINGS) != self._closings

    def set_closed(self) -> None:
        if self._counters is not None:
            self._counters.add(CLOSINGS, timeout=FAREWELL).wait()

    def shutdown(self) -> bool:
        """As with torch's own back ends, the first member to finish, or to give up, ends the job."""
        try:
            if self._round and self._counters and self._count(CLOSINGS, FAREWELL) == self._closings:
                self.set_closed()
        except Error as error:
            log.warning("could not tell the other launchers that the job is over: %s", error)
            return False
        finally:
            self._disconnect()
        return True

    def _next_group(self, deadline: float) -> Group:
        limit = max(0.0, deadline - monotonic())
        if self._counters is None:
            self._counters = connect(self._url, job=self._job, timeout=limit).wait()
            self._closings = self._count(CLOSINGS)
        if self._group is None:
            forming: Work[Group] = join(
                self._url,
                job=self._job,
                name="torchrun",
                min_size=self._parameters.min_nodes,
                max_size=self._parameters.max_nodes,
                settle=self._settle,
                join_timeout=limit,
                liveness=self._target.liveness,
            )
        else:
            forming = self._group.regroup(timeout=limit)
        formed = threading.Event()
        when_done(forming, formed.set)
        try:
            while not formed.wait(KNOCK_EVERY):
                self._require_open()
                if self._group is None:
                    self._counters.add(KNOCKS).wait()
        except BaseException as error:
            abandon(forming, error)
            raise
        self._group = forming.wait()
        self._require_open()
        return self._group

    def _begin_round(self, group: Group) -> rendezvous.RendezvousInfo:
        assert self._counters is not None
        # Worker 0 hosts a new TCPStore there, so no round sees the keys of another.
        master = (self._own_address(group), _free_port()) if group.rank == 0 else None
        host, port = group.broadcast_object(master, label="MASTER_ADDR", timeout=self._timeout).wait()
        self._knocks = self._counters.peek(KNOCKS).wait()  # all who were admitted have stopped knocking
        self._listening = finished(self._knocks)
        if self._round is not None:
            self._round.close()
        self._round = Adapter(group.store, lambda: finished(None), timedelta(seconds=self._timeout))
        # The workers inherit these, and so find the same daemon and job.
        os.environ.setdefault("PGCOMM_URL", ",".join(map(str, self._target.addresses)))
        os.environ.setdefault("PGCOMM_JOB", self._target.job)
        master_info = rendezvous.RendezvousStoreInfo(host, port)
        return rendezvous.RendezvousInfo(self._round, group.rank, group.size, master_info)

    def _require_open(self) -> None:
        if not self.is_closed():
            return
        if self._round is None:
            raise rendezvous.RendezvousGracefulExitError(f"job {self._job!r} ended without needing this node")
        raise rendezvous.RendezvousClosedError(f"another launcher has ended job {self._job!r}")

    def _own_address(self, group: Group) -> str:
        if self._parameters.local_addr:
            return str(self._parameters.local_addr)
        address = scope_of(group).generation.endpoint.address
        others_are_far = len({member.host for member in group.members().wait()}) > 1
        return socket.getfqdn() if others_are_far and is_loopback(address) else address

    def _count(self, key: str, timeout: float | None = None) -> int:
        assert self._counters is not None
        return int(self._counters.peek(key, timeout=timeout).wait() or 0)

    def _disconnect(self) -> None:
        for resource in (self._group, self._counters):
            if resource is not None:
                with contextlib.suppress(Error):
                    resource.close().wait()
        self._group = self._counters = None

    def _seconds(self, default: float, *names: str) -> float:
        for name in names:
            if (value := self._parameters.get(name)) is not None:
                try:
                    return settings.seconds(float(value), name)
                except ValueError:
                    raise ValueError(
                        f"--rdzv-conf {name} must be a number of seconds, not {value!r}"
                    ) from None
        return default


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("", 0))
        return int(probe.getsockname()[1])
