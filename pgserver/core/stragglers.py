"""Who sets a group's pace, from how its ranks spent the time between collectives. Pure functions.

A collective ends at about one moment on all its ranks, so only durations are compared, and no clocks. Over a
stretch of one lane's collectives, a rank is behind by the smaller of two amounts:

- how much longer the typical other rank waited in them. That is how much later this one came.
- how much longer it took than the typical other rank outside all operations. So lateness that it only passes
  on, having waited elsewhere, does not count.

Among ranks that are level, one is behind in at most half of all stretches, whatever the noise looks like. A
straggler is behind in nearly all of so many that chance is ruled out.
"""

import math
import operator
import statistics
from array import array
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from pgproto import messages as m
from pgproto.limits import MOST_WAITS

# How many of the latest collectives are looked at, in turn, and the least time that they must span. The long
# windows are for noise and for steps of many operations, and the last is for steps of seconds.
WINDOWS = ((100, 0.75), (400, 0.75), (MOST_WAITS, 0.75), (40, 4.0))
STRETCHES = 24  # and one more for each doubling of the group, which doubles the chances of a fluke
LEAST_COST = 0.06  # as a share of the time; in a single stretch half of it will do
LEAST_DELAY = 1e-3  # in a stretch


class Finding(NamedTuple):
    rank: int
    lane: str
    window: int  # of `WINDOWS`
    operations: int
    last: int  # in how many of those no rank came later but other stragglers
    alone: bool  # the lane has no other straggler
    cost: float
    on_gpu: bool


class _Totals(NamedTuple):
    """Running totals of one rank in one lane, at the end of each collective."""

    first: int
    elapsed: Sequence[float]
    waited: Sequence[float]
    inside: Sequence[float]
    starved: Sequence[float]

    def during(self, series: Sequence[float], after: int, until: int) -> float:
        return series[until - self.first] - series[after - self.first]

    def waits(self, after: int, until: int) -> list[float]:
        """In each of those collectives."""
        inside = self.inside[after - self.first : until - self.first + 1]
        return list(map(operator.sub, inside[1:], inside))


class _Stretch(NamedTuple):
    """What one rank did in some consecutive collectives."""

    elapsed: float
    outside: float
    inside: float


def find(
    waits: Mapping[int, list[m.Waits]], suspects: Collection[int], size: int, standing: Collection[Finding]
) -> list[Finding]:
    """The stragglers among `suspects`, the costliest first. `standing` is the answer of last time."""
    lanes: dict[str, dict[int, _Totals]] = {}
    for rank, listed in waits.items():
        for each in listed:
            if totals := _read(each):
                lanes.setdefault(each.lane, {})[rank] = totals
    gpu_lanes = {each.lane for listed in waits.values() for each in listed if each.on_gpu}
    found: list[tuple[Finding, float]] = []
    for name, ranks in lanes.items():
        if len(ranks) > 1:
            known = {each.rank: each.window for each in standing if each.lane == name}
            found += _Lane(name, ranks, name in gpu_lanes).judge(suspects, size, known)
    # One that spends its delay waiting for a slower straggler costs nothing.
    least_waiting = min((waiting for _, waiting in found), default=0.0)
    critical = [finding for finding, waiting in found if waiting < least_waiting + LEAST_COST]
    critical.sort(key=lambda finding: (-round(finding.last / finding.operations, 1), finding.lane))
    each_once = {finding.rank: finding for finding in reversed(critical)}
    return sorted(each_once.values(), key=lambda finding: (-finding.cost, finding.rank))


class _Lane:
    def __init__(self, name: str, ranks: dict[int, _Totals], on_gpu: bool) -> None:
        self._name = name
        self._ranks = ranks
        self._on_gpu = on_gpu
        self._first = max(totals.first for totals in ranks.values())
        self._last = min(totals.first + len(totals.elapsed) - 1 for totals in ranks.values())
        self._stretches: dict[tuple[int, int], dict[int, _Stretch]] = {}

    def judge(
        self, suspects: Collection[int], size: int, known: Mapping[int, int]
    ) -> list[tuple[Finding, float]]:
        """Each straggler, with the share of the time in which it waits itself."""
        count = STRETCHES + (size - 1).bit_length()
        behind: dict[int, tuple[int, int, float]] = {}
        for rank in self._ranks.keys() & suspects:
            for window, shortest in WINDOWS:
                start = max(self._first, self._last - window)
                # A verdict that stands takes less, or noise would make it come and go.
                misses = count // 5 if known.get(rank) == window else 1
                if self._last - start >= count and (cost := self._cost(rank, start, count, misses, shortest)):
                    behind[rank] = window, start, cost
                    break
        found, times_last = [], self._times_last({rank: start for rank, (_, start, _) in behind.items()})
        for rank, (window, start, cost) in behind.items():
            last, whole = times_last[rank], self._stretch(start, self._last)[rank]
            alone = len(behind) == 1
            finding = Finding(rank, self._name, window, self._last - start, last, alone, cost, self._on_gpu)
            found.append((finding, 1 - whole.outside / whole.elapsed))
        return found

    def _cost(self, rank: int, start: int, count: int, misses: int, shortest: float) -> float | None:
        """The share of the time by which it is behind, if that is beyond doubt."""
        if self._stretch(start, self._last)[rank].elapsed < shortest:
            return None
        length, shares = self._last - start, []
        for index in range(count):
            stretch = self._stretch(start + length * index // count, start + length * (index + 1) // count)
            own, others = stretch[rank], [each for other, each in stretch.items() if other != rank]
            delay = min(
                statistics.median_low([each.inside for each in others]) - own.inside,
                own.outside - statistics.median_high([each.outside for each in others]),
            )
            shares.append(min(1.0, delay / own.elapsed) if own.elapsed > 0 else 0.0)
            if (delay < LEAST_DELAY or shares[-1] < LEAST_COST / 2) and (misses := misses - 1) < 0:
                return None
        cost = statistics.median(shares)
        return cost if cost - self._excuse(rank, start) >= LEAST_COST else None

    def _excuse(self, rank: int, start: int) -> float:
        """A rank that a crowded host keeps from its core is not at fault.

        Even ranks that starve equally fall into turns, in which the same one is always a little late.
        """
        starved = {other: each.during(each.starved, start, self._last) for other, each in self._ranks.items()}
        own = max(0.0, starved.pop(rank))
        extra = max(0.0, own - statistics.median_low(starved.values()))
        return (extra + own / 4) / self._stretch(start, self._last)[rank].elapsed

    def _times_last(self, starts: Mapping[int, int]) -> dict[int, int]:
        """For each of these stragglers: how often since its start it waited less than all who are none."""
        if not starts:
            return {}
        start = min(starts.values())
        waits = {rank: each.waits(start, self._last) for rank, each in self._ranks.items()}
        others = [each for rank, each in waits.items() if rank not in starts]
        least = list(map(min, zip(*others, strict=True)))
        return {
            rank: sum(map(operator.lt, waits[rank][own - start :], least[own - start :]))
            for rank, own in starts.items()
        }

    def _stretch(self, after: int, until: int) -> dict[int, _Stretch]:
        if (after, until) not in self._stretches:
            stretch = self._stretches[after, until] = {}
            for rank, each in self._ranks.items():
                elapsed = each.during(each.elapsed, after, until)
                outside = elapsed - each.during(each.waited, after, until)
                stretch[rank] = _Stretch(elapsed, outside, each.during(each.inside, after, until))
        return self._stretches[after, until]


def _read(waits: m.Waits) -> _Totals | None:
    """None for nonsense."""
    count, rest = divmod(len(waits.totals), 16)
    if rest or not 0 < count <= 1 + MOST_WAITS:
        return None
    numbers = array("f", waits.totals)
    if not math.isfinite(sum(numbers)):
        return None
    return _Totals(waits.first, *(numbers[count * index : count * (index + 1)] for index in range(4)))
