"""One job: its store, its groups, and which of its sessions is which member."""

import logging
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from pgproto import messages as m
from pgproto.errors import Code
from pgproto.text import printable
from pgserver.core.clock import Clock
from pgserver.core.generation import Generation
from pgserver.core.group import Group, check_join
from pgserver.core.member import Member
from pgserver.core.session import Refusal, Request, Session, refusal
from pgserver.core.store import Store

log = logging.getLogger("pgserver")

KEPT_ENDINGS = 32


@dataclass(slots=True)
class Ending:
    """Why a generation ended, kept for `pgcomm status` after its processes are gone."""

    group: str
    size: int
    at: float
    reason: m.Ended


class Job:
    def __init__(self, clock: Clock, name: str, new_secret: Callable[[], bytes]) -> None:
        self.name = name
        self.new_secret = new_secret
        self.store = Store(clock)
        self.sessions: dict[Session, None] = {}
        self.groups: dict[str, Group] = {}
        self.members: dict[Session, tuple[Group, Member]] = {}
        self.endings: deque[Ending] = deque(maxlen=KEPT_ENDINGS)
        self._clock = clock

    def summary(self) -> dict[str, object]:
        return {
            "name": self.name,
            "clients": sum(session.connected for session in self.sessions),
            "groups": len(self.groups),
            "keys": len(self.store.entries),
            "bytes": sum(len(key) + len(entry.value) for key, entry in self.store.entries.items()),
            "expires_in": None,
        }

    def handle(self, request: Request, message: m.Message) -> m.Message | None:
        """Returns the reply, or None if the request waits or has been answered."""
        if isinstance(message, m.StoreRequest):
            if message.scope is None:
                return self.store.handle(request, message)
            _, generation = self._in_generation(request, message.scope.generation)
            return generation.store(message.scope.name).handle(request, message)
        match message:
            case m.Arrive():
                member, generation = self._in_generation(request, message.generation)
                generation.arrive(request, member, message)
            case m.Join():
                self._join(request, message)
            case m.Regroup():
                group, member = self._seated(request)
                group.regroup(request, member, message.generation)
            case m.Lookup():
                return self._in_generation(request, message.generation)[1].member(message.rank).join.endpoint
            case m.Members():
                members = self._in_generation(request, message.generation)[1].members
                return m.Ok([(each.join.endpoint.host, each.join.endpoint.pid) for each in members])
            case m.Fault():
                member, generation = self._in_generation(request, message.generation)
                generation.fault(request, member, message)
            case m.Report():
                self._report(request, message)
            case m.Gone():
                self.membership(request)[0].found_gone(message.listener)
            case _:
                raise refusal(Code.UNSUPPORTED, f"{message.kind!r} is not a request")
        return None

    def membership(self, request: Request) -> tuple[Group, Member]:
        if request.session not in self.members:
            raise refusal(Code.INVALID, "this session has not joined a group")
        group, member = self.members[request.session]
        if member.fate is not None:
            raise Refusal(member.fate)
        return group, member

    def _seated(self, request: Request) -> tuple[Group, Member]:
        group, member = self.membership(request)
        if member not in group.seated:
            raise refusal(Code.INVALID, "this session is in no generation yet")
        return group, member

    def _in_generation(self, request: Request, number: int) -> tuple[Member, Generation]:
        group, member = self._seated(request)
        generation = group.generation
        assert generation is not None
        if generation.number != number:
            raise refusal(
                Code.INVALID, f"generation {number} is over; this session is in {generation.number}"
            )
        if generation.ending is not None:
            raise Refusal(generation.ending)
        return member, generation

    def _join(self, request: Request, join: m.Join) -> None:
        check_join(join)
        if request.session in self.members:
            group, member = self.members[request.session]
            if member in group.seated or member.request is not None:
                raise refusal(Code.INVALID, "a session joins one group, once")
        if join.name not in self.groups:
            numbers = [ending.reason.generation or 0 for ending in self.endings if ending.group == join.name]
            self.groups[join.name] = Group(self._clock, self, join.name, max(numbers, default=-1) + 1)
        group, member = self.members[request.session] = self.groups[join.name], Member(request.session, join)
        group.join(request, member)

    def _report(self, request: Request, report: m.Report) -> None:
        group, member = self.membership(request)
        generation = group.generation if member in group.seated else None
        if generation is None or report.generation != generation.number:
            report = m.Report(inquiry=report.inquiry, stacks=report.stacks)
        member.receive(report, self._clock.now)
        if generation is not None and generation.ending is None:
            generation.compare(report)

    # A session's life

    def disconnected(self, session: Session) -> None:
        if session in self.members:
            group, member = self.members[session]
            group.disconnected(member)

    def reconnected(self, session: Session) -> None:
        if session in self.members:
            group, member = self.members[session]
            if member.fate is None:
                group.reconnected(member)
            else:
                session.send(member.fate)

    def lapsed(self, session: Session, deed: str) -> None:
        self.store.drop_ephemeral(session)
        if session in self.members:
            group, member = self.members[session]
            group.expel(member, deed)

    def remove(self, session: Session) -> None:
        del self.sessions[session]
        stores = [self.store]
        if session in self.members:
            group, member = self.members.pop(session)
            if member in group.seated:
                stores.extend(group.live.stores.values() if group.live else ())
                group.leave(member)
        for store in stores:
            store.watches.forget(session)
            store.drop_ephemeral(session)

    # As its groups' host

    def generation_over(self, group: Group, generation: Generation) -> None:
        reason = generation.ending
        assert reason is not None
        self.endings.append(Ending(group.name, len(generation.members), self._clock.now, reason))
        log.log(
            logging.WARNING if reason.ranks or reason.ends else logging.INFO,
            "job %r, group %r: generation %d ended: %s",
            *(self.name, group.name, generation.number, printable(reason.message)),
        )

    def group_empty(self, group: Group) -> None:
        if self.groups.get(group.name) is group:
            del self.groups[group.name]
