"""The core's one entrance: a message and the time go in, and `outbox` fills."""

import hmac
import itertools
from collections import deque
from collections.abc import Callable

import pgproto
from pgproto import messages as m
from pgproto.errors import Code, ProtocolError
from pgproto.framing import Frame
from pgproto.text import duration, printable
from pgserver.core import status
from pgserver.core.access import Access, Rights
from pgserver.core.clock import Clock
from pgserver.core.counters import Counters
from pgserver.core.group import Group
from pgserver.core.job import Job
from pgserver.core.limits import Limits
from pgserver.core.session import Output, Peer, Refusal, Request, Session, refusal, withdrawn

LINGER = 900.0  # a silent client can still resume this long after its liveness ran out
KEPT_FINISHED_JOBS = 256
_CALL_ID = 2**64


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
    ) -> None:
        self.limits = limits or Limits()
        self.access = access or Access()
        self.counters = counters or Counters()
        self.clock = Clock(now)
        self.outbox: deque[Output] = deque()
        self.jobs: dict[str, Job] = {}
        self.sessions: dict[bytes, Session] = {}
        self.max_frame = self.limits.max_frame
        self._seed = seed
        self._secrets = itertools.count()
        self._instance = self._new_secret()[:8].hex()
        self._public = public
        self._connections: dict[Peer, Session] = {}
        self._finished: dict[str, None] = {}  # jobs that hold nothing but the record of their endings
        self._explaining: dict[Group, list[Request]] = {}

    def greeted(self, connection: Peer) -> bool:
        return connection in self._connections

    def receive(self, connection: Peer, frame: Frame, now: float) -> None:
        """Raises ProtocolError if the connection must be dropped."""
        self.clock.now = now
        request_id, message = frame
        session = self._connections.get(connection)
        if session is None:
            if not isinstance(message, m.Hello):
                raise ProtocolError("the first message must be hello")
            try:
                self._hello(connection, request_id, message)
            except Refusal as refused:
                self.outbox += [Output(connection, request_id, refused.reply), Output(connection, 0, None)]
            return
        session.heard = now
        if request_id in session.replies:
            session.send(session.replies[request_id], request_id)
        elif request_id in session.waits:
            raise ProtocolError(f"request id {request_id} is in use")
        elif isinstance(message, m.Unknown):
            unsupported = f"this daemon ({pgproto.__version__}) does not know {printable(message.kind, 40)!r}"
            Request(session, request_id, False).answer(m.Refused(Code.UNSUPPORTED.value, unsupported))
        elif not request_id and not isinstance(message, m.Ack | m.Withdraw | m.Report | m.Gone | m.Heartbeat):
            raise ProtocolError(f"{message.kind} needs a request id")
        else:
            request = Request(session, request_id, message.once and not session.local)
            self.counters.requests[message.kind] += 1
            try:
                reply = self._handle(request, message)
            except Refusal as refused:
                reply = refused.reply
            if reply is not None:
                request.answer(reply)

    def open_local(self, connection: Peer, job: str, rights: Rights, now: float) -> Job:
        """Open a session for a client inside the daemon. Raises Refusal."""
        self.clock.now = now
        if job:
            rights.require(job)
        session = self._open(m.Hello(job, self._new_secret()), rights)
        session.local, session.connection = True, connection
        self._connections[connection] = session
        return self.jobs[job]

    def call(self, connection: Peer, message: m.Message, now: float) -> m.Message:
        """Answer a local session's request at once, withdrawing it if it would wait."""
        if connection not in self._connections:
            return m.Refused(Code.SESSION_LOST.value, "this session is over")
        earlier = len(self.outbox)
        self.receive(connection, Frame(_CALL_ID, message), now)
        if _CALL_ID in self._connections[connection].waits:
            self.receive(connection, Frame(0, m.Withdraw(_CALL_ID)), now)
        for index in reversed(range(earlier, len(self.outbox))):
            peer, request_id, reply = self.outbox[index]
            if peer is connection and request_id == _CALL_ID and reply is not None:
                del self.outbox[index]
                return reply
        return m.Ok()  # it was a notice

    def disconnected(self, connection: Peer, now: float) -> None:
        self.clock.now = now
        if session := self._connections.pop(connection, None):
            session.detach()
            self.jobs[session.job].disconnected(session)
            if session.local:
                self._end(session)

    def tick(self, now: float) -> None:
        self.clock.advance(now)

    def excuse_silence(self, now: float) -> None:
        """The daemon itself was not listening, so nobody's silence until `now` counts."""
        for session in self.sessions.values():
            session.heard = now

    def _describe(self, message: m.Status, rights: Rights, then: Callable[[m.Ok], object]) -> None:
        """Give `then` the status, once the ranks concerned have said what they are doing."""
        detailed = message.job is not None

        def chosen() -> list[Job]:
            return [job for job in self._visible(rights) if message.job in (None, job.name)]

        def reply() -> None:
            jobs = [status.describe_job(job, self.clock.now, detailed) for job in chosen()]
            then(m.Ok({"version": pgproto.__version__, "now": self.clock.now, "jobs": jobs}))

        groups = [group for job in chosen() for group in job.groups.values()]
        status.refresh(self.clock, groups, reply, detailed, message.stacks)

    def _visible(self, rights: Rights) -> list[Job]:
        return [self.jobs[name] for name in sorted(self.jobs) if name and rights.allows(name)]

    def _delete(self, name: str) -> bool:
        if not name or (job := self.jobs.get(name)) is None:
            return False
        for session in list(job.sessions):
            self._end(session)
        job.store.close(m.Ok())
        self.jobs.pop(name, None)
        self._finished.pop(name, None)
        return True

    def _handle(self, request: Request, message: m.Message) -> m.Message | None:
        session = request.session
        match message:
            case m.Heartbeat():
                return m.Ok()
            case m.Ack():
                for request_id in message.requests:
                    session.replies.pop(request_id, None)
            case m.Withdraw():
                if waiting := session.waits.get(message.request):
                    waiting.answer(waiting.withdraw()())
            case m.Goodbye():
                request.answer(m.Ok())
                self._end(session)
            case m.ListJobs():
                return m.Ok([job.summary() for job in self._visible(session.rights)])
            case m.DeleteJob():
                session.rights.require_admin()
                return m.Ok(self._delete(message.job))
            case m.Status():
                if message.job is not None:
                    session.rights.require(message.job)
                request.wait(lambda: withdrawn("the ranks have not answered yet"))
                self._describe(message, session.rights, request.answer)
            case m.Explain():
                self._explain(request)
            case _:
                return self.jobs[session.job].handle(request, message)
        return None

    def _explain(self, request: Request) -> None:
        """All the ranks of a stuck group ask at about one time, so they share an answer."""
        group, _ = self.jobs[request.session.job].membership(request)
        request.wait(lambda: withdrawn("the ranks have not answered yet"))
        askers = self._explaining.setdefault(group, [])
        askers.append(request)

        def reply() -> None:
            verdict = m.Ok(status.verdict(group, self.clock.now))
            for asker in self._explaining.pop(group):
                asker.answer(verdict)

        if len(askers) == 1:
            self.clock.after(0.1, lambda: status.refresh(self.clock, [group], reply, everyone=False))

    def _hello(self, connection: Peer, request_id: int, hello: m.Hello) -> None:
        rights = self.access.check(hello.token)
        if hello.job:
            rights.require(hello.job)
        if hello.instance not in (None, self._instance):
            raise refusal(
                Code.SESSION_LOST, "it was restarted and came back empty: it kept no keys or groups"
            )
        session = self.sessions.get(hello.session)
        if session is None:
            session = self._open(hello, rights)
        elif session.job != hello.job:
            raise refusal(Code.INVALID, "this session belongs to another job")
        self._hang_up(session)
        session.replies = {key: session.replies[key] for key in hello.pending if key in session.replies}
        session.connection, session.heard = connection, self.clock.now
        self._connections[connection] = session
        welcome = m.Welcome(self._instance, pgproto.__version__, self.max_frame, self._public, session.lapsed)
        session.send(welcome, request_id)
        session.lapsed = False
        self._check_lease(session)
        self.jobs[session.job].reconnected(session)

    def _open(self, hello: m.Hello, rights: Rights) -> Session:
        if hello.instance is not None:
            raise refusal(Code.SESSION_LOST, "it heard nothing from this client for too long, and forgot it")
        if len(hello.session) < 16 or hello.liveness <= 0:
            raise refusal(Code.INVALID, "a session needs an id of 16 bytes or more and a positive liveness")
        session = self.sessions[hello.session] = Session(
            hello.session, hello.job, hello.liveness, rights, self.outbox
        )
        if hello.job not in self.jobs:
            self.jobs[hello.job] = Job(self.clock, hello.job, self._new_secret)
        self.jobs[hello.job].sessions[session] = None
        self._finished.pop(hello.job, None)
        return session

    def _check_lease(self, session: Session) -> None:
        if session.lease is not None:
            session.lease.cancel()
        deadline = session.heard + session.liveness
        if self.clock.now >= deadline + LINGER:
            self.jobs[session.job].lapsed(session, "was silent")
            self._end(session)
            return
        if self.clock.now >= deadline and not session.lapsed:
            how = "it is frozen or cut off" if session.connected else "it is dead or cut off"
            session.lapsed = True
            self._hang_up(session)
            self.jobs[session.job].lapsed(session, f"was silent for {duration(session.liveness)} ({how})")
        session.lease = self.clock.at(deadline + LINGER * session.lapsed, lambda: self._check_lease(session))

    def _hang_up(self, session: Session) -> None:
        if session.connection is not None:
            self.outbox.append(Output(session.connection, 0, None))
            del self._connections[session.connection]
            session.detach()

    def _end(self, session: Session) -> None:
        self._hang_up(session)
        if session.lease is not None:
            session.lease.cancel()
        del self.sessions[session.id]
        job = self.jobs[session.job]
        job.remove(session)
        if job.sessions or not job.store.empty:
            return
        if not job.endings:
            del self.jobs[job.name]
            return
        self._finished[job.name] = None
        if len(self._finished) > KEPT_FINISHED_JOBS:
            oldest = next(iter(self._finished))
            del self._finished[oldest], self.jobs[oldest]

    def _new_secret(self) -> bytes:
        return hmac.digest(self._seed, b"%d" % next(self._secrets), "sha256")
