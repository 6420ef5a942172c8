"""A client inside the daemon, through which other protocols act on the core."""

import itertools
from collections.abc import Callable

from pgproto import messages as m
from pgproto.framing import Frame
from pgserver.core.access import Rights
from pgserver.core.store import Store
from pgserver.server import Server


class LocalSession:
    """Replies come before their state is durable; `Connection.write` is what holds them back.

    Requests made in one turn of the loop are atomic and durable together.
    """

    def __init__(
        self, server: Server, job: str, rights: Rights, on_end: Callable[[], object] = lambda: None
    ) -> None:
        """Job "" is for asking about the daemon. `on_end` runs if the job is deleted. Raises Refusal."""
        self._server = server
        self._daemon = server.daemon
        self._ids = itertools.count(1)
        self._waiting: dict[int, Callable[[m.Message], object]] = {}
        self._on_end = on_end
        self.store: Store = self._daemon.open_local(self, job, rights, server.now()).store
        """For reading. Change it only through requests."""

    def call(self, message: m.Message) -> m.Message:
        """The reply, at once. A request that would wait is withdrawn, and its reply says so."""
        reply = self._daemon.call(self, message, self._server.now())
        self._server.flush_soon()
        return reply

    def send(self, message: m.Message, then: Callable[[m.Message], object]) -> int:
        """Start a request that may wait, and return its id. `then` gets the reply, later."""
        request_id = next(self._ids)
        self._waiting[request_id] = then
        self._tell(request_id, message)
        return request_id

    def withdraw(self, request_id: int) -> None:
        """Have the request answered now, unless it has been."""
        self._tell(0, m.Withdraw(request_id))

    def close(self) -> None:
        """Withdraw all waits. No callback runs after this."""
        self._waiting.clear()
        self._on_end = lambda: None
        self._daemon.disconnected(self, self._server.now())
        self._server.flush_soon()

    def deliver(self, request_id: int, message: m.Message | None) -> None:
        if message is None:
            self._on_end()
        elif then := self._waiting.pop(request_id, None):
            then(message)

    def _tell(self, request_id: int, message: m.Message) -> None:
        if self._daemon.greeted(self):
            self._daemon.receive(self, Frame(request_id, message), self._server.now())
            self._server.flush_soon()
