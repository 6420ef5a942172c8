"""The jobs and sessions that exist: how they begin, and how silence or idleness ends them."""

from collections.abc import Callable

from pgproto import messages as m
from pgproto.errors import Cause, Code
from pgproto.pulse import pulse_key
from pgproto.text import duration
from pgserver.core.agenda import Peer, Steps
from pgserver.core.context import Context
from pgserver.core.job import Job
from pgserver.core.quota import CLIENT_WEIGHT, JOB_WEIGHT, Quota
from pgserver.core.refusal import Refusal, refusal
from pgserver.core.session import Session

LINGER = 900.0  # a silent client can still resume this long after its liveness ran out
KEPT_FINISHED_JOBS = 256
FINISHED_JOB_TIMEOUT = 86_400.0
KEPT_DELETIONS = 256


class Roster:
    def __init__(self, context: Context) -> None:
        self.jobs: dict[str, Job] = {}
        self.sessions: dict[bytes, Session] = {}
        self.by_pulse_key: dict[bytes, Session] = {}
        self.connections: dict[Peer, Session] = {}
        self._context = context
        self._clock = context.clock
        self._ending: dict[bytes, str] = {}  # session -> job, while its records are being deleted
        self._finished: dict[str, None] = {}  # jobs that hold nothing but the record of their endings
        self._deletions: dict[str, str] = {}  # job -> why, to tell the clients that come back

    # Sessions

    def check_room(self, name: str) -> None:
        limits, job = self._context.limits, self.jobs.get(name)
        quota = Quota(limits, self._context.memory) if job is None else job.quota
        quota.check_name(name)
        count = len(self.jobs) - len(self._finished) - ("" in self.jobs)
        if name and (job is None or name in self._finished) and count >= limits.max_jobs:
            raise quota.over("max_jobs", f"it has {count} jobs already")
        if job is not None and len(job.sessions) >= limits.max_job_clients:
            raise quota.over("max_job_clients", f"the job has {len(job.sessions)} clients already")
        if name:  # an admin must get in, to make room
            quota.check_memory(CLIENT_WEIGHT + (JOB_WEIGHT if job is None else 0))

    def job_of(self, session_id: bytes) -> str | None:
        """Each job's records are stored apart, so an id is not free until all of its own are gone."""
        return session.job if (session := self.sessions.get(session_id)) else self._ending.get(session_id)

    def add_session(self, session_id: bytes, name: str, liveness: float) -> Session:
        job = self.job(name)
        session = Session(session_id, name, liveness, job.quota, job.agenda)
        session.heard = self._clock.now
        self.sessions[session_id] = self.by_pulse_key[pulse_key(session_id)] = session
        job.sessions[session] = None
        job.quota.clients += 1
        self._finished.pop(name, None)
        return session

    def why_lost(self, job: str) -> Refusal:
        forgotten = "it no longer knows this client, which was silent for too long or whose job was deleted"
        return refusal(Code.SESSION_LOST, self._deletions.get(job, forgotten))

    def attach(self, session: Session, connection: Peer) -> None:
        self.hang_up(session)
        session.connection, session.heard, session.restored = connection, self._clock.now, False
        self.connections[connection] = session
        job = self.jobs[session.job]
        job.connected += 1
        if job.expiry is not None:
            job.expiry.cancel()
            job.expiry = None
        if job.connected == 1:
            job.save()

    def detach(self, session: Session) -> None:
        if session.connection is not None:
            del self.connections[session.connection]
            session.detach()
            job = self.jobs[session.job]
            job.connected -= 1
            if not job.connected:
                self.expire(job, self._clock.now, self._context.limits.idle_job_timeout)
                job.save(urgent=False)

    def hang_up(self, session: Session) -> None:
        if session.connection is not None:
            session.agenda.send(session.connection, 0, None)
            self.detach(session)

    def check_lease(self, session: Session) -> None:
        if session.lease is not None:
            session.lease.cancel()
        now, deadline = self._clock.now, session.heard + session.liveness
        if now >= deadline + LINGER:
            self.jobs[session.job].lapsed(session, "was silent")
            self.end(session)
            return
        if now >= deadline and not session.lapsed:
            how = "it is frozen or cut off" if session.connected else "it is dead or cut off"
            session.lapsed = True
            session.save()
            self.hang_up(session)
            self.jobs[session.job].lapsed(session, f"was silent for {duration(session.liveness)} ({how})")
        session.lease = session.agenda.timers.at(
            deadline + LINGER * session.lapsed, lambda: self.check_lease(session)
        )

    def end(self, session: Session) -> None:
        job = self.jobs[session.job]
        self._remove(job, session)
        job.agenda.call(lambda: self.review(job))

    def _remove(self, job: Job, session: Session) -> None:
        self.hang_up(session)
        del self.sessions[session.id], self.by_pulse_key[pulse_key(session.id)]
        if session.lease is not None:
            session.lease.cancel()
        job.remove(session)
        if not session.local:
            self._ending[session.id] = job.name
            job.agenda.journal.when_written(lambda: self._ending.pop(session.id, None))

    # Jobs

    def job(self, name: str) -> Job:
        if name not in self.jobs:
            job = self.jobs[name] = Job(self._context, name)
            job.store.expiry.on_expired = lambda: self.review(job)
        return self.jobs[name]

    def review(self, job: Job) -> None:
        """Let go of a job that has neither clients nor data."""
        if job.sessions or not job.store.empty or self.jobs.get(job.name) is not job:
            return
        if not job.endings:
            self._drop(job)
            return
        self._finished[job.name] = None
        self.expire(job, job.idle_since, min(self._context.limits.idle_job_timeout, FINISHED_JOB_TIMEOUT))
        if len(self._finished) > KEPT_FINISHED_JOBS:
            oldest = self.jobs[next(iter(self._finished))]
            del self._finished[oldest.name]
            self.delete(oldest, "")

    def expire(self, job: Job, idle_since: float, timeout: float) -> None:
        def idle_for_too_long() -> None:
            self._context.counters.expired_jobs += 1
            self.delete(job, f"the job expired: no client was connected for {duration(timeout)}")

        if job.expiry is not None:
            job.expiry.cancel()
        job.idle_since = idle_since
        job.expiry = job.agenda.timers.at(idle_since + timeout, idle_for_too_long, fixed=True)

    def delete(self, job: Job, why: str, then: Callable[[], object] = lambda: None) -> None:
        """Its clients are told why when they come back. `then` is called once the deletion is durable."""

        def task() -> Steps[None]:
            yield from self._delete(job, why)
            job.agenda.journal.when_durable(then)

        job.agenda.run(task())

    def _delete(self, job: Job, why: str) -> Steps[None]:
        if self.jobs.get(job.name) is not job:
            return
        if job.sessions:
            self._deletions.pop(job.name, None)
            self._deletions[job.name] = why
            if len(self._deletions) > KEPT_DELETIONS:
                del self._deletions[next(iter(self._deletions))]
        for session in job.sessions:
            cost = 5 + 2 * len(session.waits)
            self.hang_up(session)
            yield cost
        for group in list(job.groups.values()):
            if group.live is not None:
                group.live.end(m.Ended(Cause.FINISHED.value, why))
            yield 50
        yield from job.store.erase()  # first, or its ephemeral keys would be deleted one by one
        for session in list(job.sessions):
            self._remove(job, session)
            yield 20
        self._drop(job)

    def _drop(self, job: Job) -> None:
        del self.jobs[job.name]
        self._finished.pop(job.name, None)
        job.close()
