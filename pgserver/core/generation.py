"""One generation of a group: its barriers and stores, and the one decision on why it ended."""

from __future__ import annotations  # else each closure pays for its annotations

import dataclasses
import functools
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from pgproto import messages as m
from pgproto.errors import Cause, Code
from pgproto.schema import Ranks
from pgproto.text import duration, name_ranks, parse_ranges, printable, ranges
from pgserver.core import verdicts
from pgserver.core.agenda import Agenda, Steps
from pgserver.core.member import LONGEST_LANE, Member, Outline, inquire
from pgserver.core.pacing import Pacing
from pgserver.core.refusal import Refusal, refusal, withdrawn
from pgserver.core.session import Request, answer_all
from pgserver.core.store import Store

# How long a verdict waits for the ranks' reports, and for ranks that are late to a mismatch.
REPORT_TIMEOUT = 0.25
LEFT, DIED = "left the group", "died"
KEPT_CLOSED_LANES = 1024
LONGEST_TEXT = 2**15  # of a fault, since it goes to every member and is kept with the job


class Owner(Protocol):
    def commit(self) -> m.Committed: ...

    def generation_ended(self, ending: m.Ended) -> None: ...


@dataclass(slots=True)
class Gate:
    """A barrier or commit that some ranks have arrived at."""

    first: m.Arrive
    size: int
    arrivals: dict[Member, Request]


class Generation:
    def __init__(self, agenda: Agenda, owner: Owner, number: int, members: list[Member]) -> None:
        self.number = number
        self.members = members
        self.gone: dict[int, str] = {}  # rank -> what became of it
        self.ending: m.Ended | None = None
        self.record: m.Ended | None = None  # the ending as the job keeps it
        self.stop: m.Ended | None = None  # what that will be if it ends because a launcher is stopping it
        self.pacing = Pacing(agenda.timers, members)
        self.started = agenda.timers.now
        self.stores: dict[str, Store] = {}
        self._agenda = agenda
        self._clock = agenda.timers
        self._owner = owner
        self._gates: dict[verdicts.Place, Gate] = {}
        self._faults: dict[Request, None] = {}
        self._posted: OrderedDict[int, int] = OrderedDict()  # a place -> the signature there, as hashes
        self._closers: OrderedDict[str, set[int]] = OrderedDict()  # lane -> the ranks that have closed it
        self._counted = "", 0  # the last barrier's ranks, and how many they are
        self._judging = False

    def present(self) -> list[Member]:
        return [member for rank, member in enumerate(self.members) if rank not in self.gone]

    def member(self, rank: int | None) -> Member:
        if rank is None or not 0 <= rank < len(self.members):
            raise refusal(Code.INVALID, f"rank {rank} is not in a group of {len(self.members)}")
        return self.members[rank]

    def end(self, ending: m.Ended) -> None:
        """The first cause stands, and every member is told the same."""
        if self.ending is not None:
            return
        self.ending = ending = dataclasses.replace(ending, generation=self.number)
        for member in self.present():
            member.session.send(ending)
        for gate in self._gates.values():
            for request in gate.arrivals.values():
                request.answer(ending)
        for request in self._faults:
            request.answer(ending)
        self._agenda.run(_close_all(list(self.stores.values()), ending))
        for state in (self._gates, self._faults, self._posted, self._closers, self.stores):
            state.clear()
        self._owner.generation_ended(ending)

    def leave(self, rank: int, reason: str | None) -> None:
        """Leaving in good order ends the generation only if somebody waits for the leaver."""
        self.gone[rank] = reason or LEFT
        for gate in list(self._gates.values()):
            self._check_leavers(gate.first)

    def close_lanes(self, rank: int, report: m.Report) -> None:
        """The same for a subgroup. Its store goes once all its ranks have closed it."""
        closed, stores = {lane for lane in report.closed if len(lane) <= LONGEST_LANE}, []
        for lane in filter(closed.__contains__, report.closed):
            closers = self._closers.setdefault(lane, set())
            closers.add(rank)
            if lane in self.stores and len(closers) == report.closed_sizes.get(lane):
                stores.append(self.stores.pop(lane))
        self._agenda.run(_close_all(stores, m.Refused(Code.INVALID.value, "the subgroup is closed")))
        while len(self._closers) > KEPT_CLOSED_LANES + len(self.members):
            self._closers.popitem(last=False)
        for gate in [gate for gate in self._gates.values() if gate.first.lane in closed]:
            self._check_leavers(gate.first)

    def arrive(self, request: Request, member: Member, message: m.Arrive) -> None:
        place = (message.lane, message.seq)
        gate = self._gates.get(place)
        if gate is None:
            if self.gone or self._closers:
                self._check_leavers(message)
                if self.ending is not None:
                    raise Refusal(self.ending)
            if message.ranks != self._counted[0]:
                self._counted = message.ranks, len(parse_ranges(message.ranks, len(self.members)))
            gate = self._gates[place] = Gate(message, self._counted[1], {})
        arrivals = gate.arrivals
        if member in arrivals:
            raise refusal(Code.INVALID, f"{member} has arrived at this barrier already")
        if message is not gate.first and message != gate.first:
            self._await_verdict(request)
            self._judge_mismatch(place)
            return
        arrivals[member] = request
        if len(arrivals) < gate.size:
            request.wait(functools.partial(self._withdraw_arrival, place, gate, member))
        else:
            del self._gates[place]
            answer_all(arrivals.values(), self._owner.commit() if message.commit else m.Ok())

    def _withdraw_arrival(self, place: verdicts.Place, gate: Gate, member: Member) -> Callable[[], m.Message]:
        del gate.arrivals[member]
        if not gate.arrivals:
            del self._gates[place]
        return withdrawn("the barrier is not complete")

    def compare(self, report: m.Report) -> None:
        """Catch what the ranks cannot see in each other's data, such as a barrier against an all-reduce."""
        for step in (*report.history, *report.waiting):
            if step.seq is not None and type(step) is not Outline:
                place, signature = (step.lane, step.seq), hash(frozenset(step.signature.items()))
                if self._posted.setdefault(hash(place), signature) != signature:
                    self._judge_mismatch(place)
        while len(self._posted) > 1024 + 4 * len(self.members):
            self._posted.popitem(last=False)

    def fault(self, request: Request, member: Member, fault: m.Fault) -> None:
        """A member says that it cannot go on. Its request is answered with the verdict."""
        step = fault.step
        peer = None if fault.peer is None else self.member(fault.peer)
        if fault.cause != Cause.PEER and step is None:
            raise refusal(Code.INVALID, "this fault needs a step")
        self._await_verdict(request)
        if fault.cause == Cause.TIMEOUT and step:
            self._judge_timeout(member, step)
        elif fault.cause == Cause.MISMATCH and step and peer and fault.peer_step:
            self._judge_message(member, step, peer, fault.peer_step)
        elif fault.cause == Cause.MISMATCH and step:
            self._judge_mismatch((step.lane, step.seq))
        elif fault.cause == Cause.TRANSPORT and step:
            self._judge_link(member, peer, step, printable(fault.text))
        else:
            reason = printable(fault.text) + ("" if step is None else f" in {verdicts.title(step)}")
            reason += self._was_waiting_for(member, step)
            self.end(verdicts.peer_failure(member, reason, fault.text[:LONGEST_TEXT]))

    def _was_waiting_for(self, member: Member, step: m.Step | None) -> str:
        # Only after a long wait have all those who arrived said so.
        if step is None or step.age < 4 * REPORT_TIMEOUT:
            return ""
        absent = [rank for rank in verdicts.absent_from(self.members, step) if rank != member.rank]
        return f" after waiting {duration(step.age)} for {name_ranks(absent)}" if absent else ""

    def _await_verdict(self, request: Request) -> None:
        def withdraw() -> Callable[[], m.Message]:
            del self._faults[request]
            return withdrawn("there is no verdict yet")

        self._faults[request] = None
        request.wait(withdraw)

    def _check_leavers(self, arrival: m.Arrive) -> None:
        closers = self._closers.get(arrival.lane, ())
        if (self.gone or closers) and self.ending is None:
            for rank in parse_ranges(arrival.ranks, len(self.members)):
                if rank in self.gone or rank in closers:
                    operation = "commit" if arrival.commit else "barrier"
                    step = m.Step(arrival.lane, arrival.seq, {"operation": operation}, "", 0)
                    self._blame_leaver(rank, step, "the group" if rank in self.gone else "the subgroup")
                    return

    def _blame_leaver(self, rank: int, step: m.Step, what: str = "the group") -> None:
        reason = f"left {what}, but is needed for {verdicts.title(step)}"
        self.end(verdicts.peer_failure(self.members[rank], reason))

    def _judge_link(self, member: Member, peer: Member | None, step: m.Step, text: str) -> None:
        """A link is at fault only if the peer proves to be alive. A dead one is found out meanwhile."""

        def both_alive() -> None:
            if peer is not None and peer.rank is not None and peer.rank in self._closers.get(step.lane, ()):
                self._blame_leaver(peer.rank, step, "the subgroup")
                return
            ends = [end for end in (member, peer) if end is not None]
            what = f"the link between {member} and {peer}" if peer else f"the transport of {member}"
            self.end(
                m.Ended(
                    Cause.TRANSPORT.value,
                    f"{what} failed in {verdicts.title(step)}: {text}",
                    ends=Ranks(ranges(end.rank for end in ends if end.rank is not None)),
                )
            )

        def check_leaver() -> None:
            if peer is not None and peer.rank is not None and peer.rank in self.gone:
                self._blame_leaver(peer.rank, step)
            elif self.ending is None:
                self._clock.after(REPORT_TIMEOUT, check_leaver)

        check_leaver()
        if self.ending is None:
            # Without a named peer, as with NCCL, any member's death could be the cause.
            suspects = [peer] if peer is not None else self.present()
            self._once_all_answer(suspects, both_alive)

    def _once_all_answer(self, members: list[Member], then: Callable[[], None]) -> None:
        def check(silent: list[Member]) -> None:
            if self.ending is None and (awaited := [each for each in silent if each.rank not in self.gone]):
                inquire(self._clock, awaited, 1.0, check)
            elif self.ending is None and (len(members) > 1 or not silent):
                then()

        inquire(self._clock, members, 1.0, check)

    def _judge_message(self, receiver: Member, received: m.Step, sender: Member, sent: m.Step) -> None:
        assert receiver.rank is not None and sender.rank is not None
        steps = {receiver.rank: received, sender.rank: sent}
        ending = verdicts.mismatch(self.members, steps, ignore=["operation"])
        self.end(
            ending or self._out_of_step(list(steps), f"{sender} sent itself a message that does not fit")
        )

    def _judge_mismatch(self, place: verdicts.Place) -> None:
        if self._judging:
            return
        self._judging = True
        # A rank that is far ahead of its GPU has more steps than are kept, and soon replaces its report.
        answers: dict[int, m.Step] = {}

        def hear(member: Member, report: m.Report) -> None:
            for step in report.waiting:
                if (step.lane, step.seq) == place and member.rank is not None:
                    answers[member.rank] = step

        def ask(members: list[Member], timeout: float, then: Callable[[list[Member]], None]) -> None:
            inquire(self._clock, members, timeout, then, each=hear)

        def first_look(silent: list[Member]) -> None:
            steps = verdicts.steps_at(self.members, place) | answers
            if any(verdicts.absent_from(self.members, step) for step in _one_with_ranks(steps)):
                self._clock.after(REPORT_TIMEOUT, lambda: ask(self.present(), REPORT_TIMEOUT, conclude))
            else:
                conclude(silent)

        def conclude(silent: list[Member]) -> None:
            if ending := verdicts.first_mismatch(self.members, place[0]) or verdicts.mismatch(
                self.members, answers
            ):
                self.end(ending)
            elif silent and self.ending is None:  # the rank that differs may be among them
                ask([each for each in silent if each.rank not in self.gone], 1.0, conclude)
            else:
                ranks = list(range(len(self.members)))
                where = verdicts.whereabouts(self.members, ranks, self.gone)
                self.end(self._out_of_step(ranks, f"the ranks are out of step: {where}"))

        ask(self.present(), REPORT_TIMEOUT, first_look)

    @staticmethod
    def _out_of_step(ranks: list[int], message: str) -> m.Ended:
        return m.Ended(Cause.MISMATCH.value, message, ranks=Ranks(ranges(ranks)), differing="operation")

    def _judge_timeout(self, member: Member, step: m.Step) -> None:
        if self._judging:
            return
        self._judging = True

        def conclude(silent: list[Member]) -> None:
            steps = {} if step.seq is None else verdicts.steps_at(self.members, (step.lane, step.seq))
            absent = verdicts.absent_from(self.members, step)
            needed = set(parse_ranges(step.ranks, len(self.members)))
            mute = {
                each.rank: verdicts.silence(each, self._clock.now)
                for each in silent
                if each.rank is not None and each.rank in needed
            }
            absent = absent or sorted(mute)
            reason = verdicts.whereabouts(self.members, absent, mute | self.gone)
            message = f"{verdicts.title(step)} timed out after {duration(step.age)} on {member}: " + (
                f"{name_ranks(absent)} never arrived; {reason}" if absent else "every rank had arrived"
            )
            timeout = m.Ended(Cause.TIMEOUT.value, message, ranks=Ranks(ranges(absent)))
            self.end(verdicts.mismatch(self.members, steps) or timeout)

        inquire(self._clock, self.present(), 2 * REPORT_TIMEOUT, conclude)


def _close_all(stores: list[Store], reply: m.Message) -> Steps[None]:
    for store in stores:
        yield from store.close(reply)
        yield 10


def _one_with_ranks(steps: dict[int, m.Step]) -> list[m.Step]:
    return [step for step in steps.values() if step.ranks][:1]
