"""A client as the daemon knows it, across any number of connections."""

from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, Protocol

from pgproto.errors import Code
from pgproto.messages import Message, Refused
from pgserver.core.clock import Timer

if TYPE_CHECKING:
    from pgserver.core.access import Rights


class Peer(Protocol):
    """A connection as the core knows it: something to address output to."""

    def deliver(self, request_id: int, message: Message | None) -> None: ...


class Output(NamedTuple):
    """Something for the shell to do: send `message`, or close the connection if there is none."""

    connection: Peer
    id: int
    message: Message | None


class Refusal(Exception):
    """Raised by a handler, before it has changed anything, to answer its request with `reply`."""

    def __init__(self, reply: Message) -> None:
        self.reply = reply


def refusal(code: Code, message: str) -> Refusal:
    return Refusal(Refused(code.value, message))


class Session:
    __slots__ = (
        "_outbox",
        "connection",
        "heard",
        "id",
        "job",
        "lapsed",
        "lease",
        "liveness",
        "local",
        "replies",
        "rights",
        "waits",
    )

    def __init__(
        self, session_id: bytes, job: str, liveness: float, rights: "Rights", outbox: deque[Output]
    ) -> None:
        self.rights = rights
        self.local = False  # inside the daemon: it ends with its connection, and resends nothing
        self.id = session_id
        self.job = job
        self.liveness = liveness
        self.connection: Peer | None = None
        self.heard = 0.0
        self.lapsed = False
        self.lease: Timer | None = None
        self.replies: dict[int, Message] = {}
        self.waits: dict[int, Request] = {}
        self._outbox = outbox

    @property
    def connected(self) -> bool:
        return self.connection is not None

    def send(self, message: Message, request_id: int = 0) -> None:
        if self.connection is not None:
            self._outbox.append(Output(self.connection, request_id, message))

    def detach(self) -> None:
        """Forget the connection and its waits. A client that comes back sends those again."""
        self.connection = None
        while self.waits:
            request = self.waits.popitem()[1]
            request.answered = True
            request.withdraw()


class Request:
    """One request, from its arrival to its answer."""

    __slots__ = ("answered", "id", "once", "session", "withdraw")

    withdraw: Callable[[], Callable[[], Message]]

    def __init__(self, session: Session, request_id: int, once: bool) -> None:
        self.session = session
        self.id = request_id
        self.once = once
        self.answered = False

    def wait(self, withdraw: Callable[[], Callable[[], Message]]) -> None:
        """Leave it unanswered for now.

        `withdraw` takes the wait back, and returns a function that words the reply. Wording can cost
        a pass over a whole group, which a client that has merely disconnected must not cause.
        """
        self.withdraw = withdraw
        self.session.waits[self.id] = self

    def answer(self, reply: Message) -> None:
        if self.answered or not self.id:
            return
        self.answered = True
        if self.session.waits.pop(self.id, None):
            del self.withdraw  # it refers back to this request
        if self.once:
            self.session.replies[self.id] = reply
        self.session.send(reply, self.id)


def withdrawn(message: str, missing: list[str] | None = None) -> Callable[[], Message]:
    return lambda: Refused(Code.WITHDRAWN.value, message, missing or [])
