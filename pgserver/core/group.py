"""Rendezvous: who is at a group, and when its next generation forms."""

from __future__ import annotations  # else each closure pays for its annotations

import itertools
import time
from collections.abc import Callable
from typing import Protocol

from pgproto import messages as m
from pgproto.errors import Cause, Code
from pgproto.layout import to_blocks
from pgproto.schema import Ranks
from pgproto.text import duration, name_ranks, printable, ranges
from pgserver.core import verdicts
from pgserver.core.agenda import Agenda
from pgserver.core.challenge import GRACE, Challenge
from pgserver.core.clock import Alarms
from pgserver.core.cohorts import is_waiting
from pgserver.core.generation import DIED, Generation
from pgserver.core.member import Member
from pgserver.core.probes import Probes
from pgserver.core.refusal import refusal
from pgserver.core.session import Request

REVIEW = 0.05  # how often contested arrivals are looked at again


class Host(Protocol):
    """What a group needs from its job."""

    def new_secret(self) -> bytes: ...

    def generation_formed(self, group: Group, previous: Generation | None) -> None: ...

    def group_changed(self, group: Group) -> None: ...

    def member_going(self, group: Group, member: Member) -> None: ...

    def generation_over(self, group: Group, generation: Generation) -> None: ...

    def group_empty(self, group: Group) -> None: ...


class Group:
    """A process is first a claimant, if occupants stand in its way; then a newcomer; then seated."""

    def __init__(self, agenda: Agenda, host: Host, name: str, next_number: int) -> None:
        self.name = name
        self.generation: Generation | None = None
        self.seated: dict[Member, None] = {}  # members of the latest generation that are still here
        self.newcomers: dict[Member, None] = {}
        self.commits = 0
        self._agenda = agenda
        self._clock = agenda.timers
        self._host = host
        self._next_number = next_number
        self._claims: dict[Member, Challenge | None] = {}
        self._challenge_to_all: Challenge | None = None
        self._holders: dict[int, Member] = {}  # by rank, in a fixed group
        self._runs: dict[Member, str] = {}
        self._regrouping = 0
        self._tried: dict[Member, float] = {}  # when each last withdrew a regroup
        self._settled_at = 0.0
        self._timeout: m.Ended | None = None  # the answer to a withdrawal, until somebody comes or is lost
        self._winding_down = False
        self._alarms = Alarms(agenda.timers)
        self._probes = Probes(self._alarms, lambda: [*self.seated, *self.newcomers, *self._claims])

    @property
    def live(self) -> Generation | None:
        return self.generation if self.generation and self.generation.ending is None else None

    @property
    def terms(self) -> m.Join | None:
        """The sizes that all occupants asked for."""
        return next((member.join for member in itertools.chain(self.seated, self.newcomers)), None)

    def resume(
        self,
        members: list[Member],
        gone: dict[int, str],
        commits: int,
        started: float,
        ending: m.Ended | None,
    ) -> None:
        """Take up a stored generation. None of its members is connected yet."""
        generation = self.generation = Generation(self._agenda, self, self._next_number, members)
        generation.gone, generation.started = gone, started
        generation.ending = generation.record = ending
        self._next_number += 1
        self.commits = commits
        self._winding_down = any(members[rank].fate is None for rank in gone)
        for member in generation.present():
            self.seated[member] = None
            self._note_claims(member)
        self._probes.await_return(self.seated)

    # Coming

    def join(self, request: Request, member: Member) -> None:
        self._wait(request, member)
        self._claims[member] = None
        self._review(member)

    def regroup(self, request: Request, member: Member, number: int) -> None:
        assert self.generation is not None
        if number != self.generation.number or member.request is not None:
            raise refusal(Code.INVALID, f"{member} is not in generation {number}, or is regrouping already")
        self.generation.end(m.Ended(Cause.REGROUP.value, f"{member} began to regroup"))
        self._wait(request, member)
        self._regrouping += 1
        self._alarms.set("laggards", member.join.join_timeout, self._expel_laggards)
        self._form()

    def _wait(self, request: Request, member: Member) -> None:
        def withdraw() -> Callable[[], m.Message]:
            # Ranks that came together time out together, and none of them should be blamed for going first.
            if not request.session.connected:
                self._timeout = None
            elif self._timeout is None:
                absent, reason = self.holdup()
                self._timeout = m.Ended(Cause.TIMEOUT.value, reason, ranks=Ranks(ranges(absent)))
            reply = self._timeout or m.Ok()
            member.request = None
            if member in self.seated:
                self._regrouping -= 1
                self._tried[member] = self._clock.now
            else:
                self._remove(member)
            return lambda: reply

        self._timeout = None
        member.request = request
        request.wait(withdraw)

    def holdup(self) -> tuple[list[int], str]:
        """The ranks that the next generation lacks, and why it has not formed, in words."""
        terms = self.terms
        if terms is None:
            return [], "nobody has arrived"
        arrived = self._regrouping + len(self.newcomers)
        reasons = [
            f"{arrived} of {terms.min_size}{'' if terms.rank is not None else ' or more'} have arrived"
        ]
        missing = [] if terms.rank is None else [r for r in range(terms.max_size) if r not in self._holders]
        if missing:
            absence = "not replaced yet" if self.seated else "never arrived"
            reasons.append(f"{name_ranks(missing)} {absence}")
        behind = [member.rank for member in self.seated if member.request is None and member.rank is not None]
        if behind and self.generation is not None:
            where = "still in" if self.live else "not regrouped since"
            reasons.append(f"{where} generation {self.generation.number}: {name_ranks(behind)}")
        return sorted(missing + behind), "; ".join(reasons)

    def _review(self, member: Member) -> None:
        """Admit a claimant, refuse it, or leave it for the next review."""
        challenge = self._claims[member]
        if challenge is not None and challenge.alive is None and challenge.over:
            for silent in challenge.take_losers():
                self.expel(
                    silent, f"did not answer for {duration(GRACE)} when another process took its place"
                )
            self._claims[member] = challenge = None
        rival, complaint = self._obstacle(member)
        if rival is None:
            self._admit(member)
            return
        if challenge is None or (challenge.alive is not None and not self._occupies(challenge.alive)):
            by_rank = self._holders.get(-1 if member.rank is None else member.rank) is rival
            self._claims[member] = Challenge(self._clock, [rival]) if by_rank else self._challenge_all()
        elif challenge.alive is not None and complaint is not None:
            assert member.request is not None
            member.request.answer(m.Refused(Code.JOIN.value, f"group {self.name!r}: {complaint}"))
            member.request = None
            self._remove(member)
            return
        elif challenge.alive is not None:
            self._claims[member] = None  # ask again: it is still in the way, but may yet die unseen
        self._alarms.set("claims", REVIEW, self._review_all)

    def _review_all(self) -> None:
        for member in list(self._claims):
            if member in self._claims:
                self._review(member)

    def _obstacle(self, member: Member) -> tuple[Member | None, str | None]:
        """An occupant in a claimant's way, and the refusal if it lives. No refusal means: wait for it."""
        first = next(itertools.chain(self.seated, self.newcomers), None)
        if first is None:
            return None, None
        # Processes that join one group after another under one name do not all leave at one moment.
        winding_down = self._winding_down and not self.newcomers and not self._regrouping
        if _sizes(first.join) != _sizes(member.join):
            complaint = (
                f"this process asks for {_sizes(member.join)}, but {first} asked for {_sizes(first.join)}"
            )
            return first, None if winding_down else complaint
        if member.rank is not None and (holder := self._holders.get(member.rank)):
            where = holder.join.endpoint
            return (
                holder,
                f"rank {member.rank} is held by a live process ({printable(where.host)}, pid {where.pid})",
            )
        other, run = next(iter(self._runs.items()), (None, None))
        if other is not None and member.join.run_id not in (None, run):
            complaint = f"this process has run id {member.join.run_id!r}, but {other} lives and has {run!r}"
            return other, None if winding_down else complaint
        if self.seated and len(self._probes.suspects) == len(self.seated) and member.rank is None:
            return first, None  # nobody is left to find out whether they are dead
        return None, None

    def _challenge_all(self) -> Challenge:
        """One challenge serves all the claimants of a restarted job."""
        shared = self._challenge_to_all
        if shared is None or shared.alive is not None or shared.over:
            shared = self._challenge_to_all = Challenge(self._clock, [*self.seated, *self.newcomers])
        return shared

    def _admit(self, member: Member) -> None:
        del self._claims[member]
        self.newcomers[member] = None
        self._note_claims(member)
        self._settled_at = self._clock.now + member.join.settle
        self._form()

    def _note_claims(self, member: Member) -> None:
        if member.join.rank is not None:
            self._holders[member.join.rank] = member
        if member.join.run_id is not None:
            self._runs[member] = member.join.run_id

    def _form(self) -> None:
        terms = self.terms
        if terms is None or self.live is not None or self._regrouping < len(self.seated):
            return
        size = min(len(self.seated) + len(self.newcomers), terms.max_size)
        if size < terms.min_size:
            return
        if not self.seated and size < terms.max_size and self._clock.now < self._settled_at:
            self._alarms.set("settle", self._settled_at - self._clock.now, self._form)
            return

        admitted = list(itertools.islice(self.newcomers, size - len(self.seated)))
        if terms.rank is None:
            admitted.sort(key=lambda member: member.join.endpoint.machine or "")  # neighbours share a machine
            members = [*self.seated, *admitted]
        else:
            members = [self._holders[rank] for rank in range(size)]
        if not self.seated:
            self.commits = 0  # nobody remembers them
        for rank, member in enumerate(members):
            member.rank = rank
            member.forget_report()
            member.waiting_share = None
            self.newcomers.pop(member, None)
        self.seated = dict.fromkeys(members)
        self._regrouping, self._winding_down = 0, False
        self._tried.clear()
        self._alarms.cancel("laggards")
        previous, self.generation = (
            self.generation,
            Generation(self._agenda, self, self._next_number, members),
        )
        self._next_number += 1
        self._host.generation_formed(self, previous)
        self._announce(self.generation, admitted)

    def _announce(self, generation: Generation, admitted: list[Member]) -> None:
        members = generation.members
        secret = self._host.new_secret()
        layout = to_blocks(member.join.endpoint.machine or member for member in members)
        newcomers = Ranks(ranges(member.rank for member in admitted if member.rank is not None))
        differences = verdicts.differences(members)
        for rank, member in enumerate(members):
            request, member.request = member.request, None
            assert request is not None
            request.answer(
                m.Formed(
                    generation.number,
                    rank,
                    len(members),
                    secret,
                    layout,
                    newcomers,
                    self.commits,
                    differences,
                )
            )

    # As the generation's owner

    def commit(self) -> m.Committed:
        self.commits += 1
        self._host.group_changed(self)
        assert self.terms is not None
        return m.Committed(self.commits, min(len(self.newcomers), self.terms.max_size - len(self.seated)))

    def generation_ended(self, ending: m.Ended) -> None:
        assert self.generation is not None
        self._host.generation_over(self, self.generation)

    # Going

    def leave(self, member: Member) -> None:
        if member in self.seated and self.generation is not None and member.rank is not None:
            self._winding_down, self._timeout = True, None
            self.generation.leave(member.rank, member.session.parting)
            if self.live is not None and len(self.seated) == 1:
                self.live.end(m.Ended(Cause.FINISHED.value, "every member left in good order"))
        self._remove(member)

    def expel(self, member: Member, reason: str) -> None:
        """Go on without `member`. Whatever it sends from now on is refused."""
        if not self._occupies(member) and member not in self._claims:
            return
        when = time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(self._clock.now))
        member.fate = m.Ended(
            Cause.EXPELLED.value,
            f"this process, {member}, was expelled from group {self.name!r} at {when}: it {reason}",
        )
        member.session.send(member.fate)
        self._timeout = None
        if member in self.seated and member.request is not None:
            self._regrouping -= 1
        for request in list(member.session.waits.values()):
            if request is member.request:
                member.request = None
                request.answer(member.fate)
        if member in self.seated and self.generation is not None and member.rank is not None:
            self.generation.gone[member.rank] = reason
            during = (
                f" in {verdicts.title(member.report.waiting[0])}"
                if is_waiting(member, self._clock.now)
                else ""
            )
            self.generation.end(verdicts.peer_failure(member, reason + during))
        self._remove(member)

    def _expel_laggards(self) -> None:
        """One that is between two attempts is no laggard."""
        if not self._regrouping:
            return
        for member in [member for member in self.seated if member.request is None]:
            timeout = member.join.join_timeout
            if member in self._tried and (left := self._tried[member] + timeout - self._clock.now) > 0:
                self._alarms.set("laggards", left + REVIEW, self._expel_laggards)
            else:
                self.expel(member, f"did not regroup within {duration(timeout)}")

    def _occupies(self, member: Member) -> bool:
        return member in self.seated or member in self.newcomers

    def _remove(self, member: Member) -> None:
        self._host.member_going(self, member)
        if member.rank is not None and self._holders.get(member.rank) is member:
            del self._holders[member.rank]
        self._probes.forget(member)
        for table in (self.seated, self.newcomers, self._claims, self._runs):
            table.pop(member, None)
        if self.seated or self.newcomers or self._claims:
            # Not at once: others may be about to go for the same reason.
            self._alarms.set("form", 0, self._form)
        else:
            self._alarms.cancel_all()
            self._host.group_empty(self)

    # Connections

    def disconnected(self, member: Member) -> None:
        if member in self.seated:
            self._probes.suspect(member)

    def reconnected(self, member: Member) -> None:
        self._probes.forget(member)
        member.ask_again()
        if member in self.seated and self.generation is not None and self.generation.ending is not None:
            member.session.send(self.generation.ending)

    def found_gone(self, listener: bytes) -> None:
        """A peer found the listener closed. With the daemon's connection closed too, that is death."""
        if member := self._probes.suspects.get(listener):
            self.expel(member, DIED)


def _sizes(join: m.Join) -> str:
    return f"sizes {join.min_size} to {join.max_size}" if join.rank is None else f"size {join.max_size}"


def check_join(join: m.Join) -> None:
    if not 1 <= join.min_size <= join.max_size <= 2**20:
        raise refusal(Code.INVALID, f"a group cannot have {_sizes(join)}")
    if join.rank is not None and not (0 <= join.rank < join.max_size == join.min_size):
        raise refusal(Code.INVALID, f"rank {join.rank} does not fit a group of {_sizes(join)}")
