"""Builds a core from the records that its journal wrote.

key                                  record
("daemon",)                          format, instance, run
("job", job)                         idle since or None, endings
("session", session)                 job, liveness, lapsed
("reply", session, request)          kind, fields
("group", job, group)                generation, size, commits, started, ending or None
("seat", job, group, rank)           session, join, what became of it or None, fate or None
("fate", session)                    join, rank or None, fate
("key", store, key)                  value, expiry time or None, owning session or None
("item", store, queue, serial)       ticket, value
("change", store, serial)            key, value or None, live
("watch", store, session, watch)     prefix, since, taken, serials of the keys present at its start
("taken", store, session, watch)     since, taken: how far it has got since that record

A store is (job,) or (job, group, generation, name). Waits are not stored: clients send them again.
Format 1 lacks the last kind and those of `records.py`, and has the serials as a list, not as bytes.
"""

import itertools
import struct
from array import array
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import msgpack

from pgproto import messages as m
from pgproto.errors import ProtocolError
from pgproto.schema import from_fields
from pgserver.core.daemon import Daemon
from pgserver.core.endings import Ending
from pgserver.core.group import Group
from pgserver.core.journal import FORMAT
from pgserver.core.member import Member
from pgserver.core.records import Slice
from pgserver.core.refusal import Refusal
from pgserver.core.session import Session
from pgserver.core.store import Store
from pgserver.core.watches import Logged, Watcher

Table = dict[Any, Any]  # the rest of the key -> the record


class Unreadable(Exception):
    """The records are damaged, or of a newer format."""


def restore(daemon: Daemon, stored: Mapping[bytes, bytes]) -> None:
    """Fill a new core. Every client in the records gets its whole liveness to come back."""
    if not stored:
        return
    try:
        if (found := msgpack.unpackb(stored[msgpack.packb(["daemon"])])[0]) > FORMAT:
            raise Unreadable(
                f"it has format {found}, and this pgserver reads up to {FORMAT}: upgrade pgserver"
            )
        records, repairs = daemon.writer.layout.read(stored)
        tables: defaultdict[str, Table] = defaultdict(dict)
        for packed_key in list(records):
            key = msgpack.unpackb(packed_key, use_list=False)
            tables[key[0]][key[1:]] = msgpack.unpackb(records.pop(packed_key))
        _Restorer(daemon, tables).run(repairs)
    except (
        LookupError,
        ValueError,
        TypeError,
        struct.error,
        ProtocolError,
        Refusal,
        msgpack.UnpackException,
    ) as error:
        raise Unreadable(f"it is damaged: its records do not fit together ({type(error).__name__})") from None


class _Restorer:
    def __init__(self, daemon: Daemon, tables: Mapping[str, Table]) -> None:
        self._daemon = daemon
        self._roster = daemon.roster
        self._tables = tables
        self._strays: list[bytes] = []

    def run(self, repairs: Iterable[Slice]) -> None:
        self._daemon.agendas.record_changes(False)  # what is read need not be written
        self._jobs()
        self._sessions()
        self._groups()
        self._stores()
        self._watches()
        self._daemon.agendas.record_changes(True)
        _, instance, run = self._tables["daemon"][()]
        self._daemon.begin_run(
            instance, run + 1, itertools.chain(repairs, self._daemon.writer.layout.delete(self._strays))
        )
        for session in self._roster.sessions.values():
            self._roster.check_lease(session)
        for job in list(self._roster.jobs.values()):
            for group in [group for group in job.groups.values() if not group.seated]:
                job.group_empty(group)  # it had only waiting joins, which come again
            if job.name in self._roster.jobs:
                self._roster.review(job)

    def _jobs(self) -> None:
        for (name,), (idle_since, endings) in self._tables["job"].items():
            job = self._roster.job(name)
            for ending in endings:
                job.add_ending(from_fields(Ending, ending))
            idle_since = self._daemon.clock.now if idle_since is None else idle_since
            self._roster.expire(job, idle_since, self._daemon.limits.idle_job_timeout)

    def _sessions(self) -> None:
        for (session_id,), (job, liveness, lapsed) in self._tables["session"].items():
            session = self._roster.add_session(session_id, job, liveness)
            session.lapsed, session.restored = lapsed, True
        for (session_id, request_id), (kind, fields) in self._tables["reply"].items():
            if session_id in self._roster.sessions:
                session = self._roster.sessions[session_id]
                session.keep_reply(request_id, from_fields(m.KINDS[kind], fields), session.agenda.journal)
            else:  # a crash came between the end of its session and its own
                self._strays.append(msgpack.packb(("reply", session_id, request_id)))

    def _groups(self) -> None:
        for (job_name, name), (number, size, commits, started, ending) in self._tables["group"].items():
            job = self._roster.jobs[job_name]
            group = job.groups[name] = Group(job.agenda, job, name, number)
            members, gone = [], {}
            for rank in range(size):
                session_id, join, reason, fate = self._tables["seat"][job_name, name, rank]
                session = self._roster.sessions[session_id] if reason is None else self._nobody(job_name)
                members.append(_member(session, join, rank, fate))
                members[-1].hold()
                if reason is None:
                    job.add_member(group, members[-1])
                else:
                    gone[rank] = reason
            group.resume(members, gone, commits, started, ending and from_fields(m.Ended, ending))
            job.generation_resumed(group)
        for (session_id,), (join, rank, fate) in self._tables["fate"].items():
            session = self._roster.sessions[session_id]
            job, member = self._roster.jobs[session.job], _member(session, join, rank, fate)
            job.add_member(Group(job.agenda, job, member.join.name, 0), member)

    def _nobody(self, job: str) -> Session:
        daemon = self._daemon
        return Session(b"", job, 0.0, daemon.jobs[job].quota, daemon.jobs[job].agenda)

    def _store(self, path: tuple[Any, ...]) -> Store:
        job = self._roster.jobs[path[0]]
        return job.store if len(path) == 1 else job.store_of(job.groups[path[1]], path[3])

    def _stores(self) -> None:
        for (path, key), (value, expires, owner) in self._tables["key"].items():
            self._store(path).link(key, value, expires, owner and self._roster.sessions[owner])
        for (path, queue, serial), (ticket, value) in self._tables["item"].items():
            self._store(path).enqueue(queue, ticket, serial, value)

    def _watches(self) -> None:
        logs: defaultdict[tuple[Any, ...], dict[int, Logged]] = defaultdict(dict)
        for (path, serial), (key, value, live) in sorted(
            self._tables["change"].items(), key=lambda c: c[0][1]
        ):
            logs[path][serial] = Logged(serial, key, value, live)
            self._store(path).watches.admit(logs[path][serial])
        for (path, session_id, watch), (prefix, since, taken, present) in self._tables["watch"].items():
            present = array("q", present)
            since, taken_by_now = self._tables["taken"].get((path, session_id, watch), (since, taken))
            later = [
                logged.serial
                for logged in logs[path].values()
                if logged.live and logged.serial > since and logged.key.startswith(prefix)
            ]
            watcher = Watcher(self._roster.sessions[session_id], watch, prefix, since, taken_by_now)
            self._store(path).watches.add(watcher, [*present[taken_by_now - taken :], *later])


def _member(session: Session, join: Any, rank: int | None, fate: Any) -> Member:
    member = Member(session, from_fields(m.Join, join))
    member.rank, member.fate = rank, fate and from_fields(m.Ended, fate)
    return member
