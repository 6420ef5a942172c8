"""The core's one entrance: a message and the time go in, and `outbox` and `journal` fill."""

import itertools
import logging
from collections import deque

import pgproto
from pgproto import messages as m
from pgproto.errors import Code, ProtocolError
from pgproto.framing import Frame
from pgproto.limits import FRAME_OVERHEAD
from pgproto.pulse import pulse_key
from pgproto.text import printable
from pgserver.core import status
from pgserver.core.access import Access, Rights, fingerprint
from pgserver.core.clock import Clock
from pgserver.core.context import Context
from pgserver.core.counters import Counters
from pgserver.core.group import Group
from pgserver.core.job import JOB_REQUESTS, STORE_REQUESTS, Job
from pgserver.core.journal import FORMAT, Journal
from pgserver.core.limits import Limits
from pgserver.core.refusal import Refusal, refusal, withdrawn
from pgserver.core.roster import Roster
from pgserver.core.session import Output, Peer, Request, Session

log = logging.getLogger("pgserver")

ALIVE = m.Ok()  # the reply to a heartbeat: this very object reveals no state

_NOTICES = frozenset({m.Ack, m.Withdraw, m.Report, m.Gone, m.Heartbeat})
_CALL_ID = 2**64  # no request on the wire has it
_SERIALS_PER_RUN = 2**40


class Daemon:
    """Times are seconds since the Unix epoch, on a clock that never goes back."""

    def __init__(
        self,
        now: float,
        seed: bytes,
        public: bool = False,
        limits: Limits | None = None,
        access: Access | None = None,
        counters: Counters | None = None,
        durable: bool = False,
    ) -> None:
        self.limits = limits or Limits()
        self.access = access or Access()
        self.counters = counters or Counters()
        self.clock = Clock(now)
        self.journal = Journal(enabled=durable)
        self.context = Context(self.clock, self.limits, self.counters, self.journal, seed)
        self.outbox: deque[Output] = deque()
        self.roster = Roster(self.context, self.outbox)
        self.jobs = self.roster.jobs
        self.sessions = self.roster.sessions
        self.unavailable: str | None = None  # why it admits nobody
        self.read_only: str | None = None  # why it refuses writes
        self._public = public
        self._connections = self.roster.connections
        self._explaining: dict[Group, list[Request]] = {}
        self._withheld: dict[tuple[Session, int], Peer] = {}  # kept reply -> where it was last asked for
        self.begin_run(self.context.new_secret()[:8].hex(), 0)

    def begin_run(self, instance: str, run: int) -> None:
        """`instance` names the state, and `run` counts the times that it has been loaded."""
        self._instance = instance
        self.context.serials = itertools.count(run * _SERIALS_PER_RUN)
        self.journal.put(("daemon",), (FORMAT, instance, run))

    def greeted(self, connection: Peer) -> bool:
        return connection in self._connections

    def receive(self, connection: Peer, frame: Frame, now: float) -> None:
        """Raises ProtocolError if the connection must be dropped."""
        self.clock.now = now
        request_id, message, size = frame
        session = self._connections.get(connection)
        if session is None:
            self._greet(connection, request_id, message)
            return
        session.heard = now
        if request_id in session.replies:
            if (session, request_id) in self._withheld:
                self._withheld[session, request_id] = connection
            else:
                session.send(session.replies[request_id], request_id)
            return
        if request_id in session.waits:
            raise ProtocolError(f"request id {request_id} is in use")
        if isinstance(message, m.Unknown):
            self._refuse(Request(session, request_id, False), self._unreadable(message))
            return
        if not request_id and type(message) not in _NOTICES:
            raise ProtocolError(f"{message.kind} needs a request id")
        self.counters.requests[message.kind] += 1
        request = Request(session, request_id, message.once and not session.local, size)
        try:
            self._admit(session, message, size)
            if (reply := self._handle(request, message)) is None:
                if request_id in session.waits:
                    self._admit_wait(request, message)
            elif self.read_only is not None and _puts_back(message):
                # Unanswered, the client still has the item, and sends it again if this daemon dies.
                session.keep_reply(request_id, reply)
                self._withheld[session, request_id] = connection
            else:
                request.answer(reply)
        except Refusal as refused:
            self._refuse(request, refused.reply)

    def heard(self, connection: Peer, now: float) -> None:
        """Part of a frame has moved. A client's heartbeats may be stuck behind it."""
        if session := self._connections.get(connection):
            session.heard = now

    def disconnected(self, connection: Peer, now: float) -> None:
        self.clock.now = now
        if session := self._connections.get(connection):
            self.roster.detach(session)
            self.jobs[session.job].disconnected(session)
            if session.local:
                self.roster.end(session)

    def tick(self, now: float) -> None:
        self.clock.advance(now)

    def excuse(self, seconds: float) -> None:
        """The daemon itself was away for that long, so that time counts against nobody."""
        self.clock.postpone(seconds)
        for session in self.sessions.values():
            session.heard += seconds

    def resume_writes(self) -> None:
        """Storage has room again."""
        self.read_only = None
        withheld, self._withheld = self._withheld, {}
        for (session, request_id), connection in withheld.items():
            if session.connection is connection and request_id in session.replies:
                session.send(session.replies[request_id], request_id)

    def review_rights(self) -> None:
        """The tokens have changed: hang up on the clients that they no longer admit."""
        for session in list(self._connections.values()):
            if session.token is not None:
                rights = self.access.rights_of(session.token)
                if rights is None or (session.job and not rights.allows(session.job)):
                    self.roster.hang_up(session)
                    self.jobs[session.job].disconnected(session)
                else:
                    session.rights = rights

    # Clients inside the daemon

    def open_local(self, connection: Peer, job: str, rights: Rights, now: float) -> Job:
        """Raises Refusal."""
        self.clock.now = now
        self._check_entry(job, rights)
        self.roster.check_room(job)
        session = self.roster.add_session(self.context.new_secret(), job, float("inf"))
        session.local, session.rights = True, rights
        self.roster.attach(session, connection)
        return self.jobs[job]

    def call(self, connection: Peer, message: m.Message, now: float) -> m.Message:
        """Answer a local session's request at once, withdrawing it if it would wait."""
        if (session := self._connections.get(connection)) is None:
            return m.Refused(Code.SESSION_LOST.value, "this session is over")
        earlier = len(self.outbox)
        self.receive(connection, Frame(_CALL_ID, message), now)
        if _CALL_ID in session.waits:
            self.receive(connection, Frame(0, m.Withdraw(_CALL_ID)), now)
        for index in reversed(range(earlier, len(self.outbox))):
            peer, request_id, reply = self.outbox[index]
            if peer is connection and request_id == _CALL_ID and reply is not None:
                del self.outbox[index]
                return reply
        return m.Ok()  # it was a notice, or it ended its own session

    # The handshake

    def _greet(self, connection: Peer, request_id: int, message: m.Message | m.Unknown) -> None:
        if not isinstance(message, m.Hello):
            raise ProtocolError("the first message must be hello")
        try:
            session = self._find_session(message)
        except Refusal as refused:
            self._count(refused.reply)
            self.outbox += [(connection, request_id, refused.reply), (connection, 0, None)]
            return
        pending = set(message.pending)
        for answered in [each for each in session.replies if each <= message.issued and each not in pending]:
            session.forget_reply(answered)
        self.roster.attach(session, connection)
        frame_limit, key = self.limits.max_frame, pulse_key(session.id)
        session.send(
            m.Welcome(self._instance, pgproto.__version__, frame_limit, self._public, session.lapsed, key),
            request_id,
        )
        if session.lapsed:
            session.lapsed = False
            session.save()
        self.roster.check_lease(session)
        self.jobs[session.job].reconnected(session)

    def _check_entry(self, job: str, rights: Rights) -> None:
        if self.unavailable is not None:
            raise refusal(Code.UNAVAILABLE, self.unavailable)
        if job:
            rights.require(job)

    def _find_session(self, hello: m.Hello) -> Session:
        rights = self.access.check(hello.token)
        self._check_entry(hello.job, rights)
        if hello.instance not in (None, self._instance):
            raise refusal(
                Code.SESSION_LOST,
                "it was restarted and came back empty: it kept no keys or groups (see pgserver --state)",
            )
        session = self.sessions.get(hello.session)
        if session is None:
            if hello.instance is not None:
                raise self.roster.why_lost(hello.job)
            if not 16 <= len(hello.session) <= 64 or hello.liveness <= 0:
                raise refusal(Code.INVALID, "a session needs an id of 16 to 64 bytes and a positive liveness")
            self.roster.check_room(hello.job)
            session = self.roster.add_session(hello.session, hello.job, hello.liveness)
            session.save()
        elif session.job != hello.job:
            raise refusal(Code.INVALID, "this session belongs to another job")
        session.rights = rights
        session.token = fingerprint(hello.token) if hello.token and self.access.required else None
        return session

    # Requests

    def _unreadable(self, message: m.Unknown) -> m.Refused:
        if message.excess is None:
            unknown = f"this daemon ({pgproto.__version__}) does not know {printable(message.kind, 40)!r}"
            return m.Refused(Code.UNSUPPORTED.value, unknown)
        what = f"the request has too {'many items' if message.excess == 'items' else 'much nesting'}"
        return m.Refused(Code.LIMIT.value, self.limits.exceeded(f"max_{message.excess}", what))

    def _admit(self, session: Session, message: m.Message, size: int) -> None:
        if session.local and (type(message) is m.Watch or getattr(message, "ephemeral", False)):
            raise refusal(Code.UNSUPPORTED, "a local session is not stored, so nothing stored can be its own")
        if size > FRAME_OVERHEAD and type(message) not in STORE_REQUESTS:
            raise refusal(Code.LIMIT, f"{message.kind} has {size} bytes; the limit is {FRAME_OVERHEAD}")
        if message.once and not _puts_back(message):
            if self.read_only is not None and type(message) is not m.Watch:
                raise refusal(Code.LIMIT, self.read_only)
            session.quota.check_pending()

    def _admit_wait(self, request: Request, message: m.Message) -> None:
        # A client's own waits on the store must not shut out those of its group.
        most = self.limits.max_waiters + (0 if type(message) in STORE_REQUESTS else self.limits.max_waiters)
        session = request.session
        try:
            if len(session.waits) > most:
                raise session.quota.over("max_waiters", "this client has too many requests waiting")
            session.quota.check_pending()
        except Refusal:
            request.withdraw()
            raise

    def _refuse(self, request: Request, reply: m.Message) -> None:
        self._count(reply)
        request.answer(reply)

    def _count(self, reply: m.Message) -> None:
        if isinstance(reply, m.Refused):
            self.counters.refusals[reply.code] += 1

    def _handle(self, request: Request, message: m.Message) -> m.Message | None:
        session = request.session
        if type(message) in JOB_REQUESTS:
            return self._job_of(session).handle(request, message)
        match message:
            case m.Heartbeat():
                return ALIVE
            case m.Ack():
                for request_id in message.requests:
                    session.forget_reply(request_id)
            case m.Withdraw():
                if waiting := session.waits.get(message.request):
                    waiting.answer(waiting.withdraw()())
            case m.Goodbye():
                request.answer(m.Ok())
                self.roster.end(session)
            case m.Explain():
                self._explain(request)
            case m.Status():
                self._describe(request, message)
            case m.ListJobs():
                return m.Ok([job.summary() for job in self._visible(session.rights)])
            case m.DeleteJob():
                self._delete(request, message.job)
            case _:
                raise refusal(Code.UNSUPPORTED, f"{message.kind!r} is not a request")
        return None

    def _job_of(self, session: Session) -> Job:
        if not session.job:
            raise refusal(Code.INVALID, "this session named no job, so it has no store or group")
        return self.jobs[session.job]

    def _visible(self, rights: Rights) -> list[Job]:
        return [self.jobs[name] for name in sorted(self.jobs) if name and rights.allows(name)]

    def _describe(self, request: Request, message: m.Status) -> None:
        rights = request.session.rights

        def chosen() -> list[Job]:
            if message.job is None:
                return self._visible(rights)
            return [self.jobs[message.job]] if message.job and message.job in self.jobs else []

        if message.job is not None:
            rights.require(message.job)
        request.wait(lambda: withdrawn("the ranks have not answered yet"))
        status.collect(self.clock, chosen, message, lambda found: request.answer(m.Ok(found)))

    def _explain(self, request: Request) -> None:
        """All the ranks of a stuck group ask at about one time, so they share an answer."""
        group, _ = self._job_of(request.session).membership(request)
        request.wait(lambda: withdrawn("the ranks have not answered yet"))
        askers = self._explaining.setdefault(group, [])
        askers.append(request)

        def reply(verdict: str) -> None:
            for asker in self._explaining.pop(group):
                asker.answer(m.Ok(verdict))

        if len(askers) == 1:
            self.clock.after(0.1, lambda: status.explain(self.clock, group, reply))

    def _delete(self, request: Request, name: str) -> None:
        request.session.rights.require_admin()
        job = self.jobs.get(name) if name else None
        request.answer(m.Ok(job is not None))  # first, since the asker may be one of the job's clients
        if job is not None:
            log.info("job %r: deleted by an admin", name)
            self.roster.delete(job, "an admin deleted the job")


def _puts_back(message: m.Message) -> bool:
    """A cancelled pop has no caller left to hear a refusal, so its item is taken even by a full daemon."""
    return type(message) is m.Push and message.ticket is not None
