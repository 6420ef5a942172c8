"""Times a workload on every rank of a group, by one method for whichever libraries take part."""

import statistics
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from pgcomm import Group
from pgcomm._cli.bench.workloads import ROOT, Workload

_FEWEST_ROUNDS = 5


@dataclass(frozen=True)
class Contender:
    name: str
    repeat: Callable[[int], Awaitable[None]]  # makes that many calls, one after the other
    line_up: Callable[[], Awaitable[object]]  # ends at nearly the same moment on all ranks


def pgcomm_contender(g: Group, w: Workload) -> Contender:
    call = _bind(g, w)

    async def repeat(calls: int) -> None:
        for _ in range(calls):
            await call()

    # A barrier goes through the daemon, so the ranks would leave it too far apart.
    return Contender("pgcomm", repeat, partial(g.all_reduce, np.zeros(1, np.float32)))


def _bind(g: Group, w: Workload) -> Callable[[], Awaitable[object]]:
    x, out, partner = w.x, w.out, w.partner
    rows = list(x) if x.ndim == 2 else []

    async def all_gather_v() -> None:
        w.result = await g.all_gather_v(x)

    async def all_to_all_v() -> None:
        w.result = await g.all_to_all_v(rows)

    async def send_recv() -> None:
        if partner is None:
            return
        if g.rank < partner:
            await g.send(x, partner)
            await g.recv(out, partner)
        else:
            await g.recv(out, partner)
            await g.send(x, partner)

    following, preceding = (g.rank + 1) % g.size, (g.rank - 1) % g.size
    calls: dict[str, Callable[[], Awaitable[object]]] = {
        "all_reduce": partial(g.all_reduce, x),
        "reduce": partial(g.reduce, x, root=ROOT),
        "broadcast": partial(g.broadcast, x, root=ROOT),
        "all_gather": partial(g.all_gather, x, out=out),
        "gather": partial(g.gather, x, root=ROOT, out=out if g.rank == ROOT else None),
        "scatter": partial(g.scatter, x if g.rank == ROOT else None, root=ROOT, out=out),
        "reduce_scatter": partial(g.reduce_scatter, x, out=out),
        "all_to_all": partial(g.all_to_all, x, out=out),
        "all_gather_v": all_gather_v,
        "all_to_all_v": all_to_all_v,
        "send_recv": send_recv,
        "exchange": partial(g.exchange, send=[(x, following)], recv=[(out, preceding)]),
    }
    return calls[w.op]


async def measure(
    g: Group, w: Workload, contenders: Sequence[Contender], seconds: float, batch_seconds: float = 0.01
) -> dict[str, float]:
    """Each contender's median seconds for one call, the same on all ranks. Every batch's result is checked.

    The contenders take turns, for about `seconds` in all. A turn is a batch of calls that lasts up to
    about `batch_seconds`, timed on the rank that takes longest.
    """

    async def largest(value: float) -> float:
        values = np.array([value])
        await g.all_reduce(values, op="max")
        return float(values[0])

    async def take_turn(contender: Contender, calls: int) -> float:
        w.reset()
        await contender.line_up()  # waits for the slowest reset, and perhaps goes to sleep
        await contender.line_up()
        start = time.perf_counter()
        await contender.repeat(calls)
        elapsed = time.perf_counter() - start
        await contender.line_up()  # or a check here could take the core from a rank still being timed
        w.check(calls, contender.name)
        return await largest(elapsed) / calls

    def fitting(seconds_per_call: float) -> int:
        return max(1, min(w.most_calls(), int(batch_seconds / seconds_per_call)))

    calls = {}
    for contender in contenders:
        cold = await take_turn(contender, 1)  # opens links and allocates
        calls[contender.name] = fitting(await take_turn(contender, fitting(cold)))

    samples: dict[str, list[float]] = {contender.name: [] for contender in contenders}
    order = list(contenders)
    rounds, start = 0, time.perf_counter()
    while rounds < _FEWEST_ROUNDS or await largest(time.perf_counter() - start) < seconds:
        for contender in order:
            samples[contender.name].append(await take_turn(contender, calls[contender.name]))
        order.append(order.pop(0))
        rounds += 1
    return {name: statistics.median(times) / w.operation.trips for name, times in samples.items()}
