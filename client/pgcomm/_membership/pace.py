"""What a rank tells the daemon of how it spends its time, from which the daemon finds stragglers."""

import asyncio
import contextlib
import math
from collections import Counter, deque
from collections.abc import Callable, Iterable, Mapping
from time import monotonic
from typing import NamedTuple

import numpy as np

from pgcomm._control.search import jitter
from pgcomm._control.session import Session
from pgcomm._runtime.engine import Engine
from pgcomm._runtime.operation import Lane
from pgcomm._runtime.ring import Entries, Ring
from pgcomm.errors import Error
from pgproto import messages as m
from pgproto.limits import MOST_WAITS, MOST_WAITS_LANES
from pgproto.timeline import on_gpu

RECENT = 10.0  # the time of which the shares are
QUIET_TURNS = 10  # a rank without news speaks this seldom, in case the daemon has restarted
STARTS_PER_SECOND = 500  # of a group's ranks, until the daemon has said how often it wants to hear


class _Totals(NamedTuple):
    time: float
    waited: float
    starved: float


async def keep_pace(
    session: Session, formed: m.Formed, engine: Engine, ring: Ring, on_reading: Callable[[m.Reading], object]
) -> None:
    """Until it is cancelled, or refused as by a daemon of an earlier release."""
    began, told, quiet = monotonic(), -1, 0
    past = deque([_Totals(began, 0.0, 0.0)])
    await asyncio.sleep(formed.rank / STARTS_PER_SECOND)
    with contextlib.suppress(Error):
        while True:
            count, (totals, last_end) = ring.count, _totals(engine, ring, began)
            while len(past) > 1 and past[1].time <= totals.time - RECENT:
                past.popleft()
            past.append(totals)
            quiet += 1
            if count != told or quiet >= QUIET_TURNS:
                elapsed, waited, starved = (
                    max(0.0, new - old) for new, old in zip(totals, past[0], strict=True)
                )
                elapsed = max(elapsed, 1e-3)
                pace = m.Pace(formed.generation, waited / elapsed, starved / elapsed, totals.time - last_end)
                sent = monotonic()
                paced = await session.call(pace, m.Paced, math.inf)
                half = (monotonic() - sent) / 2
                on_reading(m.Reading(sent + half, paced.now, half))
                told, quiet = count, 0
            await asyncio.sleep(paced.interval * jitter.uniform(0.8, 1.0))


def _totals(engine: Engine, ring: Ring, began: float) -> tuple[_Totals, float]:
    """With what is pending, and when the last operation ended."""
    latest, pending, now = ring.latest(1), engine.pending(), monotonic()
    last_end, waited, starved = (
        latest[["ended", "waited", "starved"]].item() if len(latest) else (began, 0.0, 0.0)
    )
    if pending:
        waited += now - max(last_end, pending[0].started)
    return _Totals(now, waited, starved), min(now, last_end)


def recent_waits(entries: Entries, calls: Mapping[int, m.Call], lanes: Iterable[Lane]) -> list[m.Waits]:
    """For the lanes that are used most, and are still in use."""
    # Whoever waits without a deadline expects to wait, and is not being held up.
    inside = np.where(entries["patient"], 0.0, np.diff(entries["waited"], prepend=0.0))
    collectives = np.flatnonzero(entries["ordered"] & ~entries["failed"])
    numbers, counts = np.unique(entries["call"][collectives], return_counts=True)
    ranks_of = {lane.name: lane.ranks_text for lane in lanes if lane.size > 1}
    calls_of: dict[str, list[m.Call]] = {}
    uses: Counter[str] = Counter()
    for number, count in zip(numbers.tolist(), counts.tolist(), strict=True):
        if (call := calls.get(number)) is not None and call.lane in ranks_of:
            calls_of.setdefault(call.lane, []).append(call)
            uses[call.lane] += count
    found = []
    for name, _ in uses.most_common(MOST_WAITS_LANES):
        own = collectives[np.isin(entries["call"][collectives], [call.number for call in calls_of[name]])]
        own = own[np.argsort(entries["number"][own])][-1 - MOST_WAITS :]
        own = own[1 + np.flatnonzero(np.diff(entries["number"][own]) != 1).max(initial=-1) :]
        ended = entries["ended"][own]
        if entries["ended"][-1] - ended[-1] <= (ended[-1] - ended[0]) / 4:
            totals = np.stack(
                [ended, entries["waited"][own], np.cumsum(inside[own]), entries["starved"][own]]
            )
            packed = (totals - totals[:, :1]).astype("<f4").tobytes()
            gpu = any(on_gpu(call.signature) for call in calls_of[name])
            found.append(m.Waits(name, ranks_of[name], int(entries["number"][own[0]]), packed, gpu))
    return found
