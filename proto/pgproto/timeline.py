"""A rank's timeline, read as spans on the daemon's clock."""

import bisect
import math
import struct
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from pgproto import messages as m


class Entry(NamedTuple):
    """An operation that has ended. This is also the layout of the client's ring."""

    started: float  # on the rank's own clock
    ended: float
    waited: float  # in all operations so far
    starved: float  # how long its callers have waited for a core so far
    number: int  # a collective's place in its lane, or a message's tag
    bytes: int
    call: int
    peer: int  # of a single message, as a rank of the lane, or -1
    ordered: bool  # whether it is a collective
    failed: bool
    patient: bool  # it had no deadline


CODES = "ddddqQIi???"
ENTRY = struct.Struct(f"<{CODES}5x")

READING_EVERY = 60.0  # clocks drift, so the best reading of each such period counts

_FORGOTTEN = m.Call(0, "", {}, "")


class Span(NamedTuple):
    start: float  # Unix time
    end: float
    outcome: str  # done, failed or pending
    lane: str
    seq: int | None
    signature: dict[str, str]
    site: str
    bytes: int | None


class Clock:
    """Turns the time of one host into the daemon's."""

    def __init__(self, readings: list[m.Reading]) -> None:
        self.error = min(reading.error for reading in readings)
        good = [reading for reading in readings if reading.error <= 2 * self.error]
        worst_first = sorted(good, key=lambda reading: -reading.error)
        best = {reading.local // READING_EVERY: reading for reading in worst_first}
        self._times = sorted(reading.local for reading in best.values())
        self._offsets = [best[time // READING_EVERY].daemon - time for time in self._times]

    def __call__(self, local: float) -> float:
        after = bisect.bisect(self._times, local)
        if after in (0, len(self._times)):
            return local + self._offsets[max(0, after - 1)]
        (start, end), (first, last) = self._times[after - 1 : after + 1], self._offsets[after - 1 : after + 1]
        return local + first + (last - first) * (local - start) / (end - start)


def clocks_of(timelines: Iterable[m.Timeline]) -> defaultdict[str, Clock]:
    """Ranks that share a clock share its readings, so they are aligned exactly."""
    readings: defaultdict[str, list[m.Reading]] = defaultdict(list)
    for timeline in timelines:
        readings[timeline.clock] += [each for each in timeline.readings if math.isfinite(each.local)]
    known = {name: Clock(each) for name, each in readings.items() if each}
    return defaultdict(lambda: Clock([m.Reading(0.0, 0.0, math.inf)]), known)


def read_entries(data: bytes) -> Iterator[Entry]:
    return map(Entry._make, ENTRY.iter_unpack(data[: len(data) - len(data) % ENTRY.size]))


def spans_of(timeline: m.Timeline, clock: Clock) -> Iterator[Span]:
    """Those that have ended, in that order, and then those that it still waits in. Nonsense is left out."""
    calls = {call.number: call for call in timeline.calls}
    for entry in read_entries(timeline.entries):
        call, start, end = calls.get(entry.call, _FORGOTTEN), clock(entry.started), clock(entry.ended)
        signature, seq = call.signature, entry.number if entry.ordered else None
        if seq is None:
            signature = signature | {"tag": str(entry.number)}
            signature |= {"peer": str(entry.peer)} if entry.peer >= 0 else {}
        if _makes_sense(start, end):
            outcome = "failed" if entry.failed else "done"
            yield Span(start, end, outcome, call.lane, seq, signature, call.site, entry.bytes)
    for step in timeline.waiting:
        start, end = clock(timeline.now - step.age), clock(timeline.now)
        if _makes_sense(start, end):
            yield Span(start, end, "pending", step.lane, step.seq, step.signature, step.site, None)


def on_gpu(signature: dict[str, str]) -> bool:
    """The times of such an operation are the host's: from its call until the host saw it end."""
    return signature.get("device", "cpu") != "cpu"


def _makes_sense(start: float, end: float) -> bool:
    return 0 <= start <= end < 1e11
