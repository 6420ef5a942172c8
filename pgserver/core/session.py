"""A client as the daemon knows it, across any number of connections."""

from collections.abc import Callable, Iterable

from pgproto.messages import Item, Message, Refused
from pgserver.core.access import Rights
from pgserver.core.agenda import Agenda, Peer, Steps
from pgserver.core.clock import Timer
from pgserver.core.journal import Journal
from pgserver.core.quota import Quota

REPLY_WEIGHT = 128  # roughly what the objects behind a kept reply and a waiting request take
WAIT_WEIGHT = 1024


class Session:
    __slots__ = (
        "_journal",
        "agenda",
        "connection",
        "heard",
        "id",
        "job",
        "lapsed",
        "lease",
        "liveness",
        "local",
        "parting",
        "pulsed",
        "quota",
        "replies",
        "restored",
        "rights",
        "token",
        "waits",
    )

    rights: Rights

    def __init__(
        self,
        session_id: bytes,
        job: str,
        liveness: float,
        quota: Quota,
        agenda: Agenda,
    ) -> None:
        self.id = session_id
        self.job = job
        self.liveness = liveness
        self.quota = quota
        self.token: bytes | None = None  # its fingerprint
        self.local = False  # inside the daemon: it ends with its connection, and resends nothing
        self.restored = False  # read from storage, and not heard from since
        self.connection: Peer | None = None
        self.heard = 0.0
        self.pulsed = -1.0  # equal to `heard` if a pulse was its last sign of life
        self.lapsed = False
        self.parting: str | None = None  # why it said goodbye, if not in good order
        self.lease: Timer | None = None
        self.replies: dict[int, Message] = {}
        self.waits: dict[int, Request] = {}
        self.agenda = agenda
        self._journal = agenda.journal

    @property
    def connected(self) -> bool:
        return self.connection is not None

    def send(self, message: Message, request_id: int = 0) -> None:
        if self.connection is not None:
            self.agenda.send(self.connection, request_id, message)

    def save(self) -> None:
        self._journal.put(("session", self.id), (self.job, self.liveness, self.lapsed))

    def keep_reply(self, request_id: int, reply: Message, journal: Journal) -> None:
        """It is stored with the change that it reports, which may be in another job's `journal`."""
        self.replies[request_id] = reply
        self.quota.pending += _weight(reply)
        journal.put(("reply", self.id, request_id), reply)

    def forget_reply(self, request_id: int) -> None:
        if (reply := self.replies.pop(request_id, None)) is not None:
            self.quota.pending -= _weight(reply)
            self._journal.discard(("reply", self.id, request_id))

    def detach(self) -> None:
        """Forget the connection and its waits. A client that comes back sends those again."""
        self.connection = None
        while self.waits:
            request = self.waits.popitem()[1]
            request.answered = True
            self.quota.pending -= request.weight
            request.withdraw()
            del request.withdraw

    def end(self) -> Steps[None]:
        for request_id in list(self.replies):
            self.forget_reply(request_id)
            yield 1
        if not self.local:
            self._journal.put(("session", self.id), None)


class Request:
    """One request, from its arrival to its answer."""

    __slots__ = ("answered", "id", "once", "session", "size", "weight", "withdraw")

    withdraw: Callable[[], Callable[[], Message]]

    def __init__(self, session: Session, request_id: int, once: bool, size: int = 0) -> None:
        self.session = session
        self.id = request_id
        self.once = once
        self.size = size
        self.weight = WAIT_WEIGHT + size
        self.answered = False

    def wait(self, withdraw: Callable[[], Callable[[], Message]]) -> None:
        """Leave it unanswered for now.

        `withdraw` takes the wait back, and returns a function that words the reply. Wording can cost
        a pass over a whole group, which a client that has merely disconnected must not cause.
        """
        self.withdraw = withdraw
        session = self.session
        if self.id not in session.waits:
            session.waits[self.id] = self
            session.quota.pending += self.weight

    def answer(self, reply: Message) -> None:
        answer_all((self,), reply)


def answer_all(requests: Iterable[Request], reply: Message) -> None:
    """One loop with no calls in it, since a barrier's last arrival waits for all of it."""
    keeps, weight = type(reply) is not Refused, _weight(reply)  # a refusal changed nothing: ask again
    for request in requests:
        session, request_id = request.session, request.id
        if request.answered or not request_id:
            continue
        request.answered = True
        agenda, quota = session.agenda, session.quota
        if session.waits.pop(request_id, None):
            quota.pending -= request.weight
            del request.withdraw  # it may refer back to this request
        if request.once and keeps:
            session.replies[request_id] = reply
            quota.pending += weight
            if agenda.journal.enabled:
                agenda.journal.put(("reply", session.id, request_id), reply)
        if session.connection is not None:
            agenda.outbox.append((session.connection, request_id, reply))
            agenda.active[agenda] = None


def _weight(reply: Message) -> int:
    return REPLY_WEIGHT + len(reply.value) if type(reply) is Item else REPLY_WEIGHT
