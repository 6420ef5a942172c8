"""The NCCL communicators of one generation on one device, from init to destroy or abort."""

import contextlib
import ctypes
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from pgcomm._backends.gpu.library import load_nccl


@dataclass(frozen=True, eq=False)
class Route:
    """What it takes to make one communicator, and its name afterwards."""

    size: int
    rank: int
    unique_id: bytes = field(repr=False)  # whoever has it can join


class Aborted(Exception):
    """The communicators are gone, or going."""


class Communicators:
    """One thread makes and uses them. Another may abort them: NCCL forbids that while a call is in progress,
    so the communicator that is in use then is aborted by its user, on the way out."""

    def __init__(self) -> None:
        self._nccl = load_nccl()
        self._lock = threading.Lock()
        self._open: dict[Route, Any] = {}
        self._in_use: Route | None = None
        self._aborted = False

    def connect(self, route: Route) -> None:
        """Make the communicator if it is new. Blocks until all its ranks do the same, which may be never."""
        with self._lock:
            if self._aborted:
                raise Aborted
            if route in self._open:
                return
        communicator = self._nccl.NcclCommunicator(route.size, route.unique_id, route.rank)
        # CuPy destroys a communicator that is collected. At exit or in a forked child that could block for
        # ever.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(communicator))
        with self._lock:
            self._open[route] = communicator
            self._in_use = route
        self._step_out(route)

    def launch(self, route: Route, calls: Sequence[tuple[str, tuple[int, ...]]], stream: int) -> None:
        """Queue calls that progress together. The first to a peer blocks until that peer makes its own."""
        with self._using(route) as communicator, self._grouped():
            for method, arguments in calls:
                getattr(communicator, method)(*arguments, stream)

    def check(self, route: Route) -> None:
        """Raises NCCL's asynchronous error, if there is one."""
        with self._using(route) as communicator:
            communicator.check_async_error()

    @contextlib.contextmanager
    def _using(self, route: Route) -> Iterator[Any]:
        with self._lock:
            if self._aborted:
                raise Aborted
            self._in_use = route
            communicator = self._open[route]
        try:
            yield communicator
        finally:
            self._step_out(route)

    def _step_out(self, route: Route) -> None:
        with self._lock:
            self._in_use = None
            if not self._aborted:
                return
            communicator = self._open.pop(route)
        self._abort_together([communicator])

    def abort(self) -> None:
        """Abort those that are not in use. Blocks until NCCL has freed them."""
        with self._lock:
            self._aborted = True
            idle = [self._open.pop(route) for route in list(self._open) if route is not self._in_use]
        self._abort_together(idle)

    def _abort_together(self, communicators: Sequence[Any]) -> None:
        # Freeing one waits for the whole device, so for the stuck kernels of the others. In a group they are
        # all told to quit before any is freed.
        with self._grouped():
            for communicator in communicators:
                communicator.abort()
        for communicator in communicators:
            _allow_collection(communicator)

    def destroy(self) -> None:
        """Free them, idle, in the order in which they were made: that is the same on all ranks, and NCCL may
        wait here for the other ranks of the host."""
        while True:
            with self._lock:
                if self._aborted or not self._open:
                    return
                communicator = self._open.pop(next(iter(self._open)))
            communicator.destroy()
            _allow_collection(communicator)

    @contextlib.contextmanager
    def _grouped(self) -> Iterator[None]:
        self._nccl.groupStart()
        try:
            yield
        finally:
            self._nccl.groupEnd()


def _allow_collection(communicator: Any) -> None:
    ctypes.pythonapi.Py_DecRef(ctypes.py_object(communicator))
