"""Times a workload on every rank of a group, by one method for whichever libraries take part."""

import math
import statistics
import textwrap
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from pgcomm import Group
from pgcomm._cli.bench.workloads import ROOT, Checked, Workload

_FEWEST_ROUNDS = 5

Repeat = Callable[[int], Awaitable[object]]  # makes that many calls, one after the other


@dataclass(frozen=True)
class Contender:
    name: str
    repeat: Repeat
    line_up: Callable[[], Awaitable[object]]  # ends at nearly the same moment on all ranks
    workload: Checked | None = None  # if not the one that the others share


def loop_over(statement: str, /, **names: Any) -> Repeat:
    """Compile the statement into its loop, as `timeit` does: a wrapper would cost as much as a small call."""
    body = textwrap.indent(statement, " " * 8)
    exec(f"async def repeat(calls):\n    for _ in range(calls):\n{body}", names)
    return names["repeat"]  # type: ignore[no-any-return]


def round_trip(w: Workload, send: str, receive: str) -> str:
    if w.partner is None:
        return "pass"
    return f"{send}; {receive}" if w.rank < w.partner else f"{receive}; {send}"


def pgcomm_line_up(g: Group) -> Callable[[], Awaitable[object]]:
    # A barrier goes through the daemon, so the ranks would leave it too far apart.
    return partial(g.all_reduce, np.zeros(1, np.float32))


def pgcomm_statement(w: Workload) -> str:
    at_root = w.rank == ROOT
    following, preceding = (w.rank + 1) % w.size, (w.rank - 1) % w.size
    return {
        "all_reduce": "await g.all_reduce(x)",
        "reduce": f"await g.reduce(x, {ROOT})",
        "broadcast": f"await g.broadcast(x, {ROOT})",
        "all_gather": "await g.all_gather(x, out=out)",
        "gather": f"await g.gather(x, {ROOT}, out={'out' if at_root else None})",
        "scatter": f"await g.scatter({'x' if at_root else None}, {ROOT}, out=out)",
        "reduce_scatter": "await g.reduce_scatter(x, out=out)",
        "all_to_all": "await g.all_to_all(x, out=out)",
        "all_gather_v": "w.result = await g.all_gather_v(x)",
        "all_to_all_v": "w.result = await g.all_to_all_v(rows)",
        "send_recv": round_trip(w, f"await g.send(x, {w.partner})", f"await g.recv(out, {w.partner})"),
        "exchange": f"await g.exchange([(x, {following})], [(out, {preceding})])",
    }[w.op]


def pgcomm_contender(g: Group, w: Workload, view: Callable[[Any], Any] = lambda array: array) -> Contender:
    """`view` gives the workload's memory as another library's array."""
    x, out = view(w.x), view(w.out)
    rows = list(x) if x.ndim == 2 else []
    repeat = loop_over(pgcomm_statement(w), g=g, w=w, x=x, out=out, rows=rows)
    return Contender("pgcomm", repeat, pgcomm_line_up(g))


async def measure(
    g: Group, shared: Checked, contenders: Sequence[Contender], seconds: float, batch_seconds: float = 0.01
) -> dict[str, float]:
    """Each contender's median seconds for one call, the same on all ranks. Every batch's result is checked.

    The contenders take turns, for about `seconds` in all. A turn is a batch of calls that lasts up to
    about `batch_seconds`, timed on the rank that takes longest.
    """

    async def largest(value: float) -> float:
        values = np.array([value])
        await g.all_reduce(values, op="max")
        return float(values[0])

    async def take_turn(contender: Contender, seconds_per_call: float) -> float:
        w = contender.workload or shared
        wanted = max(1, int(batch_seconds / seconds_per_call))
        calls = min(wanted, w.most_calls())
        runs = wanted // calls if w.can_refill else 1
        w.reset()
        await contender.line_up()  # waits for the slowest reset, and perhaps goes to sleep
        await contender.line_up()
        start = time.perf_counter()
        await contender.repeat(calls)
        for _ in range(runs - 1):
            w.refill()
            await contender.repeat(calls)
        elapsed = time.perf_counter() - start
        await contender.line_up()  # or a check here could take the core from a rank still being timed
        w.check(calls, contender.name)
        return await largest(elapsed) / (runs * calls)

    estimates = {}
    for contender in contenders:
        cold = await take_turn(contender, math.inf)  # one call, which opens links and allocates
        estimates[contender.name] = await take_turn(contender, await take_turn(contender, cold))

    samples: dict[str, list[float]] = {contender.name: [] for contender in contenders}
    order = list(contenders)
    rounds, start = 0, time.perf_counter()
    while rounds < _FEWEST_ROUNDS or await largest(time.perf_counter() - start) < seconds:
        for contender in order:
            samples[contender.name].append(await take_turn(contender, estimates[contender.name]))
        order.append(order.pop(0))
        rounds += 1
    return {name: statistics.median(times) / shared.trips for name, times in samples.items()}
