"""The NCCL communicators of one generation on one device, from init to destroy or abort."""

import ctypes
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from pgcomm._backends.gpu import library
from pgcomm._backends.gpu.plans import NcclCall

STUCK_AFTER = 0.1  # a call that has connected before takes microseconds


@dataclass(frozen=True, eq=False)
class Route:
    """What it takes to make one communicator, and its name afterwards."""

    size: int
    rank: int
    unique_id: bytes = field(repr=False)  # whoever has it can join


class Aborted(Exception):
    """The communicators are gone, or going."""


class Communicators:
    """One thread at a time is inside them. An abort frees a communicator, so it must wait for that thread."""

    def __init__(self) -> None:
        self._nccl = library.load_nccl()
        self._lock = threading.Lock()  # so that none is added after the abort
        self._open: dict[Route, Any] = {}
        self._aborted = False
        self._inside = threading.Lock()
        self._in_use: Route | None = None

    def connect(self, route: Route) -> None:
        """Make the communicator if it is new. Blocks until all its ranks do the same, which may be never."""
        if self._aborted:
            raise Aborted
        if route in self._open:
            return
        communicator = self._nccl.NcclCommunicator(route.size, route.unique_id, route.rank)
        # CuPy destroys one that is collected. At exit or in a forked child that could block for ever.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(communicator))
        with self._lock:
            if not self._aborted:
                self._open[route] = communicator
                return
        self._abort_together([communicator])
        raise Aborted

    def launch(self, route: Route, calls: Sequence[NcclCall], stream: int) -> None:
        """Queue calls that progress together. The first of an algorithm, or to a peer, waits for peers."""
        with self._inside:
            communicator = self._use(route)
            if len(calls) == 1:
                method, arguments = calls[0]
                getattr(communicator, method)(*arguments, stream)
                return
            try:  # Ctrl-C must not leave the group open: it would hold back all of this thread's launches
                self._nccl.groupStart()
                for method, arguments in calls:
                    getattr(communicator, method)(*arguments, stream)
            finally:
                self._nccl.groupEnd()

    def check(self, route: Route) -> None:
        """Raises NCCL's asynchronous error, if there is one."""
        with self._inside:
            self._use(route).check_async_error()

    def _use(self, route: Route) -> Any:
        self._in_use = route  # first, since `abort` goes the other way round
        if self._aborted:
            raise Aborted
        return self._open[route]

    def abort(self) -> bool:
        """Stop all kernels. Blocks until NCCL has freed the communicators, but for one that a thread is
        stuck inside: that is only revoked, which lets the thread out, and is left for `abort_rest`.
        True if there is no such one."""
        with self._lock:
            self._aborted = True
        if self.abort_rest(STUCK_AFTER):
            return True
        idle = [self._open.pop(route) for route in list(self._open) if route is not self._in_use]
        self._abort_together(idle, revoked=list(self._open.values()))
        return False

    def abort_rest(self, timeout: float) -> bool:
        """False if a thread is still inside after `timeout`."""
        if not self._inside.acquire(timeout=timeout):
            return False
        self._inside.release()  # nobody gets further in from now on
        self._abort_together([self._open.pop(route) for route in list(self._open)])
        return True

    def _abort_together(self, communicators: Sequence[Any], revoked: Sequence[Any] = ()) -> None:
        # Freeing one waits for the whole device, so for the stuck kernels of the others. In a group they are
        # all told to quit before any is freed.
        self._nccl.groupStart()
        try:
            for communicator in revoked:
                library.revoke(communicator)
            for communicator in communicators:
                communicator.abort()
        finally:
            self._nccl.groupEnd()
        for communicator in communicators:
            _allow_collection(communicator)

    def destroy(self) -> None:
        """Free them, idle, in the order in which they were made: that is the same on all ranks, and NCCL may
        wait here for the other ranks of the host."""
        for route in list(self._open):
            communicator = self._open.pop(route)
            communicator.destroy()
            _allow_collection(communicator)


def _allow_collection(communicator: Any) -> None:
    ctypes.pythonapi.Py_DecRef(ctypes.py_object(communicator))
