"""The core's one entrance: a message and the time go in, and the jobs' agendas fill."""

import functools
import itertools
import logging
from collections.abc import Callable, Iterable
from typing import cast

import msgpack

import pgproto
from pgproto import messages as m
from pgproto.errors import Code, ProtocolError
from pgproto.framing import Frame
from pgproto.limits import FRAME_OVERHEAD
from pgproto.pulse import pulse_key
from pgproto.text import printable
from pgserver.core import status
from pgserver.core.access import Access, Rights, fingerprint
from pgserver.core.agenda import Agenda, Agendas, Peer, Steps
from pgserver.core.clock import Clock
from pgserver.core.context import Context
from pgserver.core.counters import Counters
from pgserver.core.group import Group
from pgserver.core.job import GROUP_REQUESTS, STORE_REQUESTS, Job
from pgserver.core.journal import FORMAT
from pgserver.core.limits import Limits
from pgserver.core.quota import Memory
from pgserver.core.records import Slice
from pgserver.core.refusal import Refusal, refusal, withdrawn
from pgserver.core.roster import Roster
from pgserver.core.session import Request, Session
from pgserver.core.writer import Writer

log = logging.getLogger("pgserver")

ALIVE = m.Ok()  # the reply to a heartbeat: this very object reveals no state

MOST_TRACES = 32  # of one job at a time, since each holds megabytes until its last rank has answered

_NOTICES = frozenset({m.Ack, m.Withdraw, m.Report, m.Gone, m.Heartbeat})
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
        batch_size: int = 0,
    ) -> None:
        """`batch_size` is the bytes that storage should be given at a time. Without it nothing is stored."""
        self.limits = limits or Limits()
        self.access = access or Access()
        self.counters = counters or Counters()
        self.clock = Clock(now)
        self.agendas = Agendas(self.clock, durable=batch_size > 0)
        memory = Memory(self.limits, self.clock)
        self.context = Context(self.clock, self.limits, self.counters, self.agendas, memory, seed)
        self.writer = Writer(self.context, batch_size)
        self.roster = Roster(self.context)
        self.jobs = self.roster.jobs
        self.sessions = self.roster.sessions
        self.unavailable: str | None = None  # why it admits nobody
        self.read_only: str | None = None  # why it refuses writes
        self._public = public
        self._started = now
        self._connections = self.roster.connections
        self._explaining: dict[Group, list[Request]] = {}
        self._withheld: dict[tuple[Session, int], Peer] = {}  # kept reply -> where it was last asked for
        self.begin_run(self.context.new_secret()[:8].hex(), 0)

    def begin_run(self, instance: str, run: int, repairs: Iterable[Slice] = ()) -> None:
        """`instance` names the state, and `run` counts the times that it has been loaded."""
        self._instance = instance
        self.context.serials = itertools.count(run * _SERIALS_PER_RUN)
        record = Slice({msgpack.packb(["daemon"]): msgpack.packb([FORMAT, instance, run])})
        self.writer.opening = itertools.chain(repairs, [record])

    def greeted(self, connection: Peer) -> bool:
        return connection in self._connections

    def receive(self, connection: Peer, frame: Frame, now: float) -> None:
        """The job's agenda must have no tasks. Raises ProtocolError if the connection must be dropped."""
        self.clock.now = now
        request_id, message, size = frame
        session = self._connections.get(connection)
        if session is None:
            return self._greet(connection, request_id, message)
        session.heard = now
        if request_id in session.replies:
            return self._answer_again(session, request_id, connection)
        if request_id in session.waits:
            raise ProtocolError(f"request id {request_id} is in use")
        if isinstance(message, m.Unknown):
            return self._refuse(Request(session, request_id, False), self._unreadable(message))
        kind = type(message)
        if not request_id and kind not in _NOTICES:
            raise ProtocolError(f"{message.kind} needs a request id")
        self.counters.requests[kind.kind] += 1
        request = Request(session, request_id, kind.once, size)
        if kind in STORE_REQUESTS:
            return session.agenda.run(self._use_store(request, cast(m.StoreRequest, message)))
        try:
            if kind.once:
                if self.read_only is not None and kind is not m.DeleteJob:
                    raise refusal(Code.LIMIT, self.read_only)
                if session.quota.pending > self.limits.max_job_pending:
                    session.quota.check_pending()
            if handler := GROUP_REQUESTS.get(kind):
                reply = handler(self._job_of(session), request, message)
            else:
                reply = self._handle(request, message)
            if reply is not None:
                request.answer(reply)
            elif len(session.waits) > self.limits.max_waiters or not kind.once:
                # A client's own waits on the store must not shut out those of its group.
                self._admit_wait(request, 2 * self.limits.max_waiters, session.quota.check_pending)
        except Refusal as refused:
            self._refuse(request, refused.reply)

    def _answer_again(self, session: Session, request_id: int, connection: Peer) -> None:
        if (session, request_id) in self._withheld:
            self._withheld[session, request_id] = connection
        else:
            session.send(session.replies[request_id], request_id)

    def heard(self, connection: Peer, now: float) -> None:
        """The client's heartbeats may be stuck behind part of a frame, or behind its job's work."""
        if session := self._connections.get(connection):
            session.heard = now

    def disconnected(self, connection: Peer, now: float) -> None:
        def detach() -> None:
            if session := self._connections.get(connection):
                self.roster.detach(session)
                self.jobs[session.job].disconnected(session)
                if session.local:
                    self.roster.end(session)

        self.clock.now = now
        if session := self._connections.get(connection):
            session.agenda.call(detach)

    def tick(self, now: float) -> None:
        self.clock.advance(now)

    def excuse(self, seconds: float) -> None:
        """The daemon itself was away for that long, so that time counts against nobody."""
        self.clock.postpone(seconds)
        for session in self.sessions.values():
            session.heard += seconds

    def review_rights(self) -> None:
        """The tokens have changed: hang up on the clients that they no longer admit."""

        def review(session: Session) -> None:
            if session.token is not None and session.connected:
                rights = self.access.rights_of(session.token)
                if rights is None or (session.job and not rights.allows(session.job)):
                    self.roster.hang_up(session)
                    self.jobs[session.job].disconnected(session)
                else:
                    session.rights = rights

        for session in list(self._connections.values()):
            session.agenda.call(functools.partial(review, session))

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

    def admit_local_write(self, kind: type[m.Message]) -> None:
        """For a local session that changes its job's store itself. Raises Refusal."""
        self.counters.requests[kind.kind] += 1
        if self.read_only is not None:
            raise refusal(Code.LIMIT, self.read_only)

    # The handshake

    def _greet(self, connection: Peer, request_id: int, message: m.Message | m.Unknown) -> None:
        if not isinstance(message, m.Hello):
            raise ProtocolError("the first message must be hello")
        try:
            session = self._find_session(message)
        except Refusal as refused:
            self._count(refused.reply)
            agenda = self.agendas.of(message.job)
            agenda.send(connection, request_id, refused.reply)
            agenda.send(connection, 0, None)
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
        if self.roster.job_of(hello.session) not in (None, hello.job):
            raise refusal(Code.INVALID, "this session belongs to another job")
        session = self.sessions.get(hello.session)
        if session is None:
            if hello.instance is not None:
                raise self.roster.why_lost(hello.job)
            if not 16 <= len(hello.session) <= 64 or hello.liveness <= 0:
                raise refusal(Code.INVALID, "a session needs an id of 16 to 64 bytes and a positive liveness")
            self.roster.check_room(hello.job)
            session = self.roster.add_session(hello.session, hello.job, hello.liveness)
            session.save()
        session.rights = rights
        session.token = fingerprint(hello.token) if hello.token and self.access.required else None
        return session

    # Requests

    def _unreadable(self, message: m.Unknown) -> m.Refused:
        if message.excess is None:
            unknown = f"this daemon ({pgproto.__version__}) does not know {printable(message.kind, 40)!r}"
            return m.Refused(Code.UNSUPPORTED.value, unknown)
        if message.excess == "size":
            return m.Refused(
                Code.LIMIT.value, f"{printable(message.kind, 40)} may have {FRAME_OVERHEAD} bytes"
            )
        what = f"the request has too {'many items' if message.excess == 'items' else 'much nesting'}"
        return m.Refused(Code.LIMIT.value, self.limits.exceeded(f"max_{message.excess}", what))

    def _use_store(self, request: Request, message: m.StoreRequest) -> Steps[None]:
        session = request.session
        # Taken even by a full daemon. One makes room, and a cancelled pop has no caller to hear a refusal.
        deletes, puts_back = type(message) is m.Delete, type(message) is m.Push and message.ticket is not None
        try:
            if deletes:
                session.quota.check_pending()
            elif message.once and not puts_back:
                if self.read_only is not None and type(message) is not m.Watch:
                    raise refusal(Code.LIMIT, self.read_only)
                session.quota.check_waits()
            store = self._job_of(session).store_for(request, message.scope)
            if (reply := (yield from store.handle(request, message))) is None:
                self._admit_wait(request, self.limits.max_waiters, session.quota.check_waits)
            elif (deletes or puts_back) and self.read_only is not None:
                # Output does not wait for full storage. Unanswered, the client asks again after a crash.
                session.agenda.journal.when_durable(self._withhold(request, reply, session.agenda))
            else:
                request.answer(reply)
        except Refusal as refused:
            self._refuse(request, refused.reply)

    def _admit_wait(self, request: Request, most: int, check_quota: Callable[[], None]) -> None:
        session = request.session
        if request.id not in session.waits:
            return
        try:
            if len(session.waits) > most:
                raise session.quota.over("max_waiters", "this client has too many requests waiting")
            check_quota()
        except Refusal:
            request.withdraw()
            raise

    def _withhold(self, request: Request, reply: m.Message, agenda: Agenda) -> Callable[[], None]:
        """Keep the reply with that job's changes. However often it is asked for, only the result sends it."""
        session = request.session

        def release() -> None:
            connection = self._withheld.pop((session, request.id), None)
            if connection is session.connection and request.id in session.replies:
                session.send(reply, request.id)

        assert session.connection is not None
        session.keep_reply(request.id, reply, agenda.journal)
        self._withheld[session, request.id] = session.connection
        if self.agendas.durable:
            self.writer.want(agenda)
        return release

    def _refuse(self, request: Request, reply: m.Message) -> None:
        self._count(reply)
        request.answer(reply)

    def _count(self, reply: m.Message) -> None:
        if isinstance(reply, m.Refused):
            self.counters.refusals[reply.code] += 1

    def _handle(self, request: Request, message: m.Message) -> m.Message | None:
        session = request.session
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
                session.parting = printable(message.reason, 200) if message.reason else None
                self.roster.end(session)
            case m.Explain():
                self._explain(request)
            case m.Status():
                self._describe(request, message)
            case m.Trace():
                self._trace(request, message)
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
        about = {"instance": self._instance, "started": self._started}
        status.collect(
            request.session.agenda.timers, chosen, message, lambda found: request.answer(m.Ok(about | found))
        )

    def _trace(self, request: Request, message: m.Trace) -> None:
        request.session.rights.require(message.job)
        job = self.jobs.get(message.job)
        group = job.groups.get(message.group) if job else None
        if job is None or group is None or group.generation is None:
            raise refusal(
                Code.INVALID, f"the job has no group {printable(message.group, 100)!r} that has formed"
            )
        if job.traces == MOST_TRACES:
            raise refusal(Code.LIMIT, f"{MOST_TRACES} requests for the job's timelines are waiting already")

        def reply(found: object) -> None:
            job.traces -= 1
            request.answer(m.Ok(found))

        job.traces += 1
        request.wait(lambda: withdrawn("the ranks have not answered yet"))
        status.trace(request.session.agenda.timers, group.generation, message, reply)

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
            timers = request.session.agenda.timers
            timers.after(0.1, lambda: status.explain(timers, group, reply))

    def _delete(self, request: Request, name: str) -> None:
        request.session.rights.require_admin()
        job = self.jobs.get(name) if name else None
        if job is None:
            return request.answer(m.Ok(False))
        if job.name == request.session.job and self.read_only is not None:
            # The answer could not wait for room, since the deletion ends the asker's session.
            raise refusal(Code.LIMIT, self.read_only)
        log.info("job %r: deleted by an admin", name)
        why = "an admin deleted the job"
        if job.name != request.session.job:
            self.roster.delete(job, why, then=self._withhold(request, m.Ok(True), job.agenda))
        else:
            request.answer(m.Ok(True))  # first, since the asker is one of the job's clients
            self.roster.delete(job, why)
