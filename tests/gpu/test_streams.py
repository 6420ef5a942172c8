"""What an operation waits for, what waits for it, and how long its buffers live."""

import asyncio
import gc
import weakref

import numpy as np
import pytest

from tests.gpu import machine, standin
from tests.gpu.machine import down, up


async def warm(g):
    """Making a communicator waits for the whole device, so it must come before any kernel that the test
    holds."""
    import cupy

    await g.all_reduce(up([0]))
    await g.exchange([(up([0]), 1 - g.rank)], [(up([0]), 1 - g.rank)])
    return cupy.cuda.Stream(non_blocking=True)


async def turns(count=50):
    """Time for a kernel that is not held back to run, and proof that the loop is free meanwhile."""
    for _ in range(count):
        await asyncio.sleep(0.001)


async def after_the_producer(g, how):
    import cupy

    side = await warm(g)
    stream = {"null": cupy.cuda.Stream.null, "per thread": cupy.cuda.Stream.ptds}.get(how, side)
    x, y, late = up([0]), up([0]), up([g.rank + 1])
    named = {"named": side, "handle": side.ptr}.get(how)
    with machine.busy(stream):
        machine.copy_on(stream, x, late)
        with cupy.cuda.Stream.null if named else stream:
            works = [
                g.exchange([(x, 1 - g.rank)], [(y, 1 - g.rank)], stream=named),
                g.all_gather(x, stream=named),
            ]
        await turns()
        assert not any(work.done() for work in works)
    _, gathered = await asyncio.gather(*works)
    assert (down(y)[0], down(gathered).tolist()) == (2 - g.rank, [[1], [2]])


@pytest.mark.parametrize("how", ["current", "null", "per thread", "named", "handle"])
def test_an_operation_follows_the_callers_stream(rig, how):
    rig.ranks(2).run(after_the_producer, how)


async def beside_compute(g):
    side = await warm(g)
    x = up([1])
    with side:
        work = g.all_reduce(x)
    with machine.busy(side):  # queued after the call, so the operation does not follow it
        await work
    return down(x)[0]


def test_an_operation_overlaps_with_later_compute(rig):
    assert rig.ranks(2).run(beside_compute) == [2, 2]


async def queue_behind(g, named):
    producer = await warm(g)
    consumer = type(producer)(non_blocking=True)
    x, y, late, seen = up([0]), up([0]), up([g.rank + 1]), up([0, 0])
    on_host = np.zeros(1)
    with machine.busy(producer):
        machine.copy_on(producer, x, late)
        swap = g.exchange(
            [(x, 1 - g.rank), (np.ones(1), 1 - g.rank)],
            [(y, 1 - g.rank), (on_host, 1 - g.rank)],
            stream=producer,
        )
        work = g.all_reduce(x, out=up([0]), stream=producer)
        with producer if named else consumer:
            queued = [each.queued(consumer if named else None) for each in (work, swap)]
        total, _ = await asyncio.gather(*queued)
        assert on_host[0] == 1
        assert not work.done()
        machine.copy_on(consumer, seen[:1], total)
        machine.copy_on(consumer, seen[1:], y)
        await turns()
    consumer.synchronize()
    await asyncio.gather(work, swap)
    assert await work.queued() is total
    return down(seen).tolist()


@pytest.mark.parametrize("named", [False, True])
def test_queued_returns_early_and_orders_the_stream(rig, named):
    assert rig.ranks(2).run(queue_behind, named) == [[3, 2], [3, 1]]


async def drop_the_input(g):
    side = await warm(g)
    x, out = up(np.full(1000, g.rank + 1)), up(np.zeros(1000))
    address, alive = x.data.ptr, weakref.ref(x)
    with machine.busy(side):
        work = g.all_reduce(x, out=out, stream=side)
        await work.queued(side)
        del x
        gc.collect()
        assert up(np.zeros(1000)).data.ptr != address
    await work
    machine.until(lambda: alive() is None)
    return set(down(out))


def test_buffers_are_kept_from_the_pool_until_the_end_and_no_longer(rig):
    assert rig.ranks(2).run(drop_the_input) == [{3}] * 2


async def reuse_a_block(g, kind):
    import cupy

    side = await warm(g)
    x, junk = up([g.rank + 1]), up([9, 9])
    with side, machine.busy(side):
        block = cupy.empty(2, "f")
        machine.copy_on(side, block, junk)
        del block  # the pool may give it out again, for work that follows `side`
        work = getattr(g, kind)(x, stream=cupy.cuda.Stream.null)
        await turns()
    result = await work
    side.synchronize()
    return [down(each)[0] for each in result]


@pytest.mark.parametrize("kind", ["all_gather", "all_gather_v"])
def test_a_new_result_waits_for_the_last_user_of_its_memory(standin_rig, kind):
    assert standin_rig.ranks(2).run(reuse_a_block, kind) == [[1, 2]] * 2


async def count_polls(g):
    side = await warm(g)
    with machine.busy(side):
        work = g.all_reduce(up([1]), stream=side)
        await work.queued(side)
        await asyncio.sleep(0.5)
        before, started = standin.visits("event_query"), asyncio.get_running_loop().time()
        await asyncio.sleep(0.2)
        rate = (standin.visits("event_query") - before) / (asyncio.get_running_loop().time() - started)
    await work
    return rate


def test_a_long_wait_polls_seldom(standin_rig):
    assert max(standin_rig.ranks(2).run(count_polls)) < 100
