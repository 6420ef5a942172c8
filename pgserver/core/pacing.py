"""Keeps a generation's standing verdict on stragglers.

Each rank says now and then what share of its time it waits. Those that wait least are suspects, and only they
and a few of their peers are asked for the details. So a look costs the same in a group of any size.
"""

import heapq
import itertools
from collections.abc import Iterable
from dataclasses import dataclass

from pgproto import messages as m
from pgproto.limits import MOST_WAITS_LANES
from pgproto.text import parse_ranges, printable
from pgserver.core import stragglers
from pgserver.core.clock import Timer, Timers
from pgserver.core.member import LONGEST_LANE, Member, inquire

PACES_PER_SECOND = 500  # for the whole daemon; a mix of large and small groups may take twice that
LOOKS_PER_SECOND = 10
SHORTEST_INTERVAL = 0.5
LOOK_EVERY = 2.0  # and more often at first, so that a short job has a verdict too
WHOLE_GROUP = 16  # up to this size every rank is a suspect
MOST_SUSPECTS = 8
MOST_PEERS = 24
REPORT_TIMEOUT = 1.0


@dataclass(slots=True)
class Straggler:
    rank: int
    host: str
    pid: int
    lane: str
    last: int
    operations: int
    cost: float
    message: str


@dataclass(slots=True)
class Load:
    """What all of a daemon's live generations have to share."""

    groups: int = 0
    ranks: int = 0
    next_look: float = 0.0  # the first time for which none is booked


class Pacing:
    def __init__(self, clock: Timers, members: list[Member]) -> None:
        self.stragglers: list[Straggler] = []
        self.interval = SHORTEST_INTERVAL  # that the ranks were last given
        self.active: float | None = None  # when an operation last ended; None if the ranks do not say
        self._closed = False
        self._booked: Timer | None = None
        self._clock = clock
        self._members = members
        self._findings: list[stragglers.Finding] = []
        self._started, self._looked, self._look_at = clock.now, 0.0, clock.now + SHORTEST_INTERVAL

    def note(self, member: Member, pace: m.Pace, load: Load) -> m.Paced:
        now, size = self._clock.now, len(self._members)
        member.waiting_share, member.starved_share = min(1.0, pace.waiting), min(1.0, pace.starved)
        self.active = max(self.active or 0.0, now - pace.idle)
        self.interval = max(SHORTEST_INTERVAL, min(size * load.groups, load.ranks) / PACES_PER_SECOND)
        if now >= self._look_at and self.active > self._looked and size > 1:
            self._book_look(load)
        return m.Paced(now, self.interval)

    def close(self) -> None:
        """The generation has ended, and its verdict with it."""
        self._closed = True
        if self._booked is not None:
            self._booked.cancel()

    def _book_look(self, load: Load) -> None:
        now, one_each = self._clock.now, load.groups / LOOKS_PER_SECOND
        when = max(now, load.next_look)
        if when - now > one_each:  # generations that have ended since had booked them
            return
        pause = max(min(LOOK_EVERY, (now - self._started) / 8), one_each, SHORTEST_INTERVAL / 2)
        self._looked, self._look_at, load.next_look = now, when + pause, when + 1 / LOOKS_PER_SECOND
        self._booked = self._clock.at(when, self._look)

    def _look(self) -> None:
        suspects, waits = self._suspects(), dict[int, list[m.Waits]]()
        rank_of = {self._members[rank]: rank for rank in suspects}

        def keep(member: Member, report: m.Report) -> None:
            listed = report.waits[:MOST_WAITS_LANES]
            waits[rank_of[member]] = [each for each in listed if len(each.lane) <= LONGEST_LANE]

        def ask_peers(silent: list[Member]) -> None:
            if not silent and not self._closed:
                peers = {self._members[rank]: rank for rank in self._peers(suspects, waits)}
                rank_of.update(peers)
                inquire(self._clock, peers, REPORT_TIMEOUT, conclude, m.Inquire(0, waits=True), keep)

        def conclude(silent: list[Member]) -> None:
            if not silent and not self._closed:  # else the last verdict stands
                self._findings = stragglers.find(waits, suspects, len(self._members), self._findings)
                self.stragglers = list(map(self._describe, self._findings))

        inquire(self._clock, list(rank_of), REPORT_TIMEOUT, ask_peers, m.Inquire(0, waits=True), keep)

    def _suspects(self) -> list[int]:
        """A straggler that has gone does not answer, and so its verdict stands."""
        if len(self._members) <= WHOLE_GROUP:
            return list(range(len(self._members)))
        shares = [
            (member.waiting_share, rank)
            for rank, member in enumerate(self._members)
            if member.waiting_share is not None and member.reachable
        ]
        standing = [each.rank for each in self._findings]
        likely = (rank for _, rank in heapq.nsmallest(MOST_SUSPECTS, shares))
        return list(dict.fromkeys([*standing[: MOST_SUSPECTS // 2], *likely]))[:MOST_SUSPECTS]

    def _peers(self, suspects: list[int], waits: dict[int, list[m.Waits]]) -> list[int]:
        """Spread evenly over each of the suspects' lanes, which take turns."""
        lanes = list(dict.fromkeys(each.ranks for rank in suspects for each in waits[rank]))[:MOST_PEERS]
        spreads: list[Iterable[int | None]] = []
        for ranks in lanes:
            everyone = parse_ranges(ranks, len(self._members))
            spreads.append(everyone[:: max(1, len(everyone) * len(lanes) // (MOST_PEERS + MOST_SUSPECTS))])
        in_turns = (rank for turn in itertools.zip_longest(*spreads) for rank in turn if rank is not None)
        peers = (
            rank for rank in dict.fromkeys(in_turns) if rank not in waits and self._members[rank].reachable
        )
        return list(itertools.islice(peers, MOST_PEERS))

    def _describe(self, finding: stragglers.Finding) -> Straggler:
        where, lane = self._members[finding.rank].join.endpoint, printable(finding.lane, 200)
        host = printable(where.host, 100)
        place = "last" if finding.alone else "among the last"
        message = (
            f"rank {finding.rank} ({host}, pid {where.pid}) was {place} "
            f"in {finding.last} of the latest {finding.operations} operations{lane and f' on {lane}'} "
            f"and cost the others {finding.cost:.0%} of their time"
        )
        if finding.on_gpu:
            message += " (by the hosts' times, not the GPUs')"
        cost = round(finding.cost, 4)
        return Straggler(finding.rank, host, where.pid, lane, finding.last, finding.operations, cost, message)
