"""A client inside the daemon, through which other protocols act on the core."""

import itertools
from collections.abc import Callable
from typing import Protocol

from pgproto import messages as m
from pgproto.framing import Frame
from pgserver.core.access import Rights
from pgserver.core.daemon import Daemon


class Core(Protocol):
    """How a protocol reaches the core."""

    @property
    def daemon(self) -> Daemon:
        """It is replaced whenever the state is loaded."""

    def now(self) -> float: ...

    def flush(self) -> None:
        """Carry out what the core has put on the jobs' agendas."""


class LocalSession:
    """Replies come before their state is durable; `Connection.write` is what holds them back."""

    def __init__(self, core: Core, job: str, rights: Rights, on_end: Callable[[], object]) -> None:
        """Job "" is for asking about the daemon. `on_end` runs if the job is deleted. Raises Refusal."""
        self._core = core
        self._ids = itertools.count(1)
        self._waiting: dict[int, Callable[[m.Message], object]] = {}
        self._on_end = on_end
        self.daemon = core.daemon
        self.job = self.daemon.open_local(self, job, rights, core.now())

    def send(self, message: m.Message, then: Callable[[m.Message], object]) -> None:
        """Start a request. `then` gets the reply, later."""
        request_id = next(self._ids)
        self._waiting[request_id] = then
        self.daemon.receive(self, Frame(request_id, message), self._core.now())

    def close(self) -> None:
        """Withdraw all waits. No callback runs after this."""
        self._waiting.clear()
        self._on_end = lambda: None
        self.daemon.disconnected(self, self._core.now())

    def deliver(self, request_id: int, message: m.Message | None) -> None:
        if message is None:
            self._on_end()
        elif then := self._waiting.pop(request_id, None):
            then(message)
