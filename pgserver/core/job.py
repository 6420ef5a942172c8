"""One job: its store, its groups, and which of its sessions is which member."""

import logging
import math
import typing
from collections import deque
from collections.abc import Callable

from pgproto import messages as m
from pgproto.errors import Code
from pgproto.schema import Ranks
from pgproto.text import one_line, ranges
from pgserver.core import endings
from pgserver.core.agenda import Steps
from pgserver.core.clock import Timer
from pgserver.core.context import Context
from pgserver.core.endings import Ending, Fate
from pgserver.core.generation import Generation
from pgserver.core.group import Group, check_join
from pgserver.core.member import Member
from pgserver.core.quota import Quota
from pgserver.core.refusal import Refusal, refusal
from pgserver.core.session import Request, Session
from pgserver.core.store import Store
from pgserver.core.watches import JobWatchers

log = logging.getLogger("pgserver")

KEPT_ENDINGS = 32
REVISE_EVERY = 0.25  # an ending, while a thousand launchers each say what became of their ranks

STORE_REQUESTS = frozenset(typing.get_args(m.StoreRequest))


class Job:
    def __init__(self, context: Context, name: str) -> None:
        self.name = name
        self.new_secret = context.new_secret
        self.agenda = context.agendas.of(name)
        self.quota = Quota(context.limits, context.memory)
        context.memory.counted[self.quota] = 0
        self._watchers: JobWatchers = {}
        self.store = Store(context, self.agenda, self.quota, self._watchers, (name,))
        self.connected = 0  # of its sessions
        self.traces = 0  # requests for its timelines that wait for its ranks
        self.idle_since = 0.0
        self.expiry: Timer | None = None  # while none is connected
        self.sessions: dict[Session, None] = {}
        self.groups: dict[str, Group] = {}
        self.members: dict[Session, tuple[Group, Member]] = {}
        self.endings: deque[Ending] = deque()
        self._by_host: dict[str, dict[Member, Group]] = {}  # the same members
        self._to_revise: dict[Group, Generation | None] = {}
        self._context = context
        self._clock = context.clock
        self._journal = self.agenda.journal

    def summary(self) -> dict[str, object]:
        return {
            "name": self.name,
            "clients": self.connected,
            "groups": len(self.groups),
            "keys": self.quota.keys,
            "bytes": self.quota.bytes,
            "expires_in": self._expires_in(),
        }

    def _expires_in(self) -> float | None:
        if self.expiry is None or math.isinf(self.expiry.when):
            return None
        return max(0.0, self.expiry.when - self._clock.now)

    def save(self, urgent: bool = True) -> None:
        if self.name:
            record = None if self.expiry is None else self.idle_since, list(self.endings)
            self._journal.put(("job", self.name), record, urgent)

    def close(self) -> None:
        """It has no sessions by now, and so no groups or waits."""
        if self.expiry is not None:
            self.expiry.cancel()
        self.agenda.run(self.store.close(m.Ok()))
        while self.endings:
            self.quota.reports -= self.endings.pop().weight()
        self._context.memory.forget(self.quota)
        if self.name:
            self._journal.put(("job", self.name), None)

    def store_of(self, group: Group, name: str) -> Store:
        """One of the stores of the group's generation."""
        generation = group.live
        assert generation is not None
        if name not in generation.stores:
            path = self.name, group.name, generation.number, name
            generation.stores[name] = Store(self._context, self.agenda, self.quota, self._watchers, path)
        return generation.stores[name]

    # Requests about groups. Each returns its reply, or None if it waits or has been answered

    def _arrive(self, request: Request, message: m.Arrive) -> None:
        member, generation = self._in_generation(request, message.generation)
        generation.arrive(request, member, message)

    def _regroup(self, request: Request, message: m.Regroup) -> None:
        group, member = self._seated(request)
        group.regroup(request, member, message.generation)

    def _lookup(self, request: Request, message: m.Lookup) -> m.Endpoint:
        return self._in_generation(request, message.generation)[1].member(message.rank).join.endpoint

    def _list_members(self, request: Request, message: m.Members) -> m.Ok:
        members = self._in_generation(request, message.generation)[1].members
        return m.Ok([(each.join.endpoint.host, each.join.endpoint.pid) for each in members])

    def _fault(self, request: Request, message: m.Fault) -> None:
        member, generation = self._in_generation(request, message.generation)
        generation.fault(request, member, message)

    def _gone(self, request: Request, message: m.Gone) -> None:
        self.membership(request)[0].found_gone(message.listener)

    def _pace(self, request: Request, message: m.Pace) -> m.Paced:
        member, generation = self._in_generation(request, message.generation)
        return generation.pacing.note(member, message, self._context.load)

    def _stop(self, request: Request, message: m.Stop) -> m.Ok:
        for group in endings.hear_launcher(message, self._by_host.get(message.host, {}), self._clock.now):
            if not self._to_revise:
                self.agenda.timers.after(REVISE_EVERY, self._revise_endings)
            self._to_revise[group] = group.generation
        return m.Ok()

    def store_for(self, request: Request, scope: m.Scope | None) -> Store:
        if scope is None:
            return self.store
        _, generation = self._in_generation(request, scope.generation)
        if scope.name not in generation.stores:
            self.quota.check_name(scope.name)
            self.quota.check_waits()
        return self.store_of(self.members[request.session][0], scope.name)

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
        group, member = self.members.get(request.session) or self._seated(request)
        if member not in group.seated:
            self._seated(request)  # which says why not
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
        if join.max_size > self.quota.limits.max_group_size:
            raise self.quota.over("max_group_size", f"the group would have up to {join.max_size} members")
        check_join(join)
        self.quota.check_name(join.name)
        member = Member(request.session, join)
        self.quota.check_reports(member.weight)
        if request.session in self.members:
            group, earlier = self.members[request.session]
            if earlier in group.seated or earlier.request is not None:
                raise refusal(Code.INVALID, "a session joins one group, once")
            self._forget_member(earlier)
        if join.name not in self.groups:
            numbers = [ending.reason.generation or 0 for ending in self.endings if ending.group == join.name]
            self.groups[join.name] = Group(self.agenda, self, join.name, max(numbers, default=-1) + 1)
        self.add_member(self.groups[join.name], member)
        self.groups[join.name].join(request, member)

    def add_member(self, group: Group, member: Member) -> None:
        self.members[member.session] = group, member
        self._by_host.setdefault(member.join.endpoint.host, {})[member] = group
        member.hold()

    def add_ending(self, ending: Ending) -> None:
        """The oldest make way for it."""
        self.endings.append(ending)
        self.quota.reports += ending.weight()
        while len(self.endings) > (KEPT_ENDINGS if self.quota.has_room_for_reports(0) else 1):
            self.quota.reports -= self.endings.popleft().weight()

    def _report(self, request: Request, report: m.Report) -> None:
        group, member = self.membership(request)
        generation = group.generation if member in group.seated else None
        if generation is None or report.generation != generation.number:
            report = m.Report(inquiry=report.inquiry, stacks=report.stacks)
        if report.closed and group.live is not None and member.rank is not None:
            group.live.close_lanes(member.rank, report)
        member.keep_report(report, request.size, 1 if generation is None else len(generation.members))
        member.note_answer(report, self._clock.now)
        if generation is not None and generation.ending is None:
            generation.compare(member.report)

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

    def lapsed(self, session: Session, reason: str) -> None:
        self.agenda.run(self.store.drop_ephemeral(session))
        if session in self.members:
            group, member = self.members[session]
            group.expel(member, reason)

    def remove(self, session: Session) -> None:
        del self.sessions[session]
        self.quota.clients -= 1
        stores = [self.store]
        if session in self.members:
            group, member = self.members.pop(session)
            self._forget_member(member)
            if member in group.seated:
                stores.extend(group.live.stores.values() if group.live else ())
                group.leave(member)
        self.agenda.run(_clear_out(session, stores))

    # As its groups' host

    def generation_formed(self, group: Group, previous: Generation | None) -> None:
        assert group.generation is not None
        self._forget_seats(group, previous)
        self._count_live(group.generation, 1)
        for member in group.generation.members:
            member.hold()
            self._save_seat(group, member)
        self.group_changed(group)

    def generation_resumed(self, group: Group) -> None:
        assert group.generation is not None
        if group.live is not None:
            self._count_live(group.live, 1)
        elif ending := self._ending_of(group, group.generation):
            group.generation.record, group.generation.pacing.stragglers = ending.reason, ending.stragglers

    def group_changed(self, group: Group) -> None:
        generation = group.generation
        assert generation is not None
        self._journal.put(
            ("group", self.name, group.name),
            (
                generation.number,
                len(generation.members),
                group.commits,
                generation.started,
                generation.ending,
            ),
        )

    def member_going(self, group: Group, member: Member) -> None:
        if member in group.seated:
            self._save_seat(group, member)
        if member.fate is not None:
            self._journal.put(("fate", member.session.id), (member.join, member.rank, member.fate))

    def generation_over(self, group: Group, generation: Generation) -> None:
        self._count_live(generation, -1)
        generation.pacing.close()
        now, size = self._clock.now, len(generation.members)
        reason = generation.record = endings.for_the_record(generation, now)
        self.add_ending(Ending(group.name, size, now, reason, generation.pacing.stragglers))
        self._context.counters.endings[reason.cause] += 1
        self.group_changed(group)
        self.save()
        log.log(
            logging.WARNING if reason.ranks or reason.ends else logging.INFO,
            "job %r, group %r: generation %d ended: %s",
            *(self.name, group.name, generation.number, one_line(reason.message)),
        )

    def group_empty(self, group: Group) -> None:
        if self.groups.get(group.name) is group:
            del self.groups[group.name]
            if group.generation is not None:
                self._journal.put(("group", self.name, group.name), None)
                self._forget_seats(group, group.generation)

    def _count_live(self, generation: Generation, sign: int) -> None:
        self._context.load.groups += sign
        self._context.load.ranks += sign * len(generation.members)

    def _ending_of(self, group: Group, generation: Generation) -> Ending | None:
        wanted = group.name, generation.number
        return next((each for each in self.endings if (each.group, each.reason.generation) == wanted), None)

    def _revise_endings(self) -> None:
        while self._to_revise:
            self._revise_ending(*self._to_revise.popitem())

    def _revise_ending(self, group: Group, generation: Generation | None) -> None:
        """With what has become known of its ranks since."""
        if generation is not None and generation.gone and (ending := self._ending_of(group, generation)):
            self.quota.reports -= ending.weight()
            ending.reason = generation.record or ending.reason
            ending.fates = [
                Fate(each.state.value, each.fate, Ranks(ranges(each.ranks)))
                for each in endings.fates(generation)
            ]
            self.quota.reports += ending.weight()
            self.save()

    def _save_seat(self, group: Group, member: Member) -> None:
        assert group.generation is not None and member.rank is not None
        record = member.session.id, member.join, group.generation.gone.get(member.rank), member.fate
        self._journal.put(("seat", self.name, group.name, member.rank), record)

    def _forget_seats(self, group: Group, generation: Generation | None) -> None:
        self._revise_ending(group, generation)
        for rank, member in enumerate([] if generation is None else generation.members):
            member.release()
            self._journal.put(("seat", self.name, group.name, rank), None)

    def _forget_member(self, member: Member) -> None:
        host = member.join.endpoint.host
        del self._by_host[host][member]
        if not self._by_host[host]:
            del self._by_host[host]
        member.release()
        if member.fate is not None:
            self._journal.put(("fate", member.session.id), None)


GROUP_REQUESTS: dict[type[m.Message], Callable[[Job, Request, typing.Any], m.Message | None]] = {
    m.Arrive: Job._arrive,
    m.Join: Job._join,
    m.Regroup: Job._regroup,
    m.Lookup: Job._lookup,
    m.Members: Job._list_members,
    m.Fault: Job._fault,
    m.Report: Job._report,
    m.Gone: Job._gone,
    m.Pace: Job._pace,
    m.Stop: Job._stop,
}


def _clear_out(session: Session, stores: list[Store]) -> Steps[None]:
    for store in stores:
        yield from store.watches.forget(session)
        yield from store.drop_ephemeral(session)
        yield 1
    yield from session.end()
