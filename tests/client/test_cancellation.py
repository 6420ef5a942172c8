"""Cancelling tells the peers, frees the buffers, and loses nothing in silence."""

import asyncio
import contextlib
import random
import signal
from typing import get_origin

import numpy as np
import pytest

import pgcomm
from tests.support.logs import captured
from tests.support.ranks import hear, say


async def by_timeout(work):
    async with asyncio.timeout(0.05):
        await work


async def by_wait_for(work):
    await asyncio.wait_for(work, 0.05)


async def before_its_task_runs(work):
    task = asyncio.create_task(work)
    task.cancel()
    await task


async def by_a_failing_sibling(work):
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(work)
        raise TimeoutError


async def directly(work):
    assert work.cancel()
    await work


async def abort_on_rank_one(g):
    row = await g.subgroup([2, 1, 0])
    assert (list(g.ranks), list(row.ranks)) == ([0, 1, 2], [2, 1, 0])
    if g.rank == 1:
        await g.store.wait(["0", "2"])
        row.abort("the loss is NaN\x1b[0m")
    else:
        g.store.set(str(g.rank), b"")
    await g.all_reduce(np.ones(1))


def test_abort_tells_every_rank_why(ranks):
    for error in ranks(3).errors(abort_on_rank_one, timeout=600):
        assert isinstance(error, pgcomm.PeerError) and error.ranks == [1]
        assert "aborted: the loss is NaN" in str(error) and "\x1b" not in str(error)


async def cancel_on_rank_zero(g, how):
    await g.all_reduce(np.ones(2**18))
    if g.rank == 2:
        await g.store.get("never")
    x = np.ones(2**18)
    work = g.all_reduce(x)
    if g.rank == 0:
        with pytest.raises((TimeoutError, asyncio.CancelledError, ExceptionGroup)):
            await how(work)
        assert work.done() and not work.cancel()
        work = g.barrier()
    await work


def test_cancelling_a_collective_ends_the_generation(ranks):
    group = ranks(3)
    for how in (by_timeout, by_wait_for, before_its_task_runs, by_a_failing_sibling, directly):
        for error in group.errors(cancel_on_rank_zero, how, timeout=600):
            assert (type(error), error.ranks) == (pgcomm.PeerError, [0])
            assert "cancelled in all_reduce #1" in str(error)


async def reuse_after_cancel(g):
    chance = random.Random(3)
    x = np.empty(2**21)
    for _ in range(15):
        x[:] = 1
        with contextlib.suppress(TimeoutError, pgcomm.GroupError):
            async with asyncio.timeout(chance.uniform(0, 0.01) if g.rank == 0 else None):
                while True:
                    await g.all_reduce(x, "max")
        x[:] = -1
        g = await g.regroup()
        await g.barrier()
        assert (x == -1).all()


@pytest.mark.parametrize("env", [{}, {"PGCOMM_TRANSPORT": "tcp"}], ids=["shm", "tcp"])
def test_buffers_are_left_alone_afterwards(ranks, env):
    ranks(2, env=env).run(reuse_after_cancel)


def blocked(g, busy):
    x = np.ones(2**16)
    g.all_reduce(x)
    say()
    while busy:
        g.all_reduce(x, "max")
    g.store.get("never") if g.rank else g.all_reduce(x)


async def blocked_in_a_loop(g, busy):
    await g.barrier()
    say()
    while busy:
        await g.all_reduce(np.ones(8), "max")
    await (g.store.get("never") if g.rank else g.barrier())


@pytest.mark.parametrize("busy", [False, True])
@pytest.mark.parametrize("program", [blocked, blocked_in_a_loop])
def test_ctrl_c_takes_effect_and_is_told(ranks, program, busy):
    group = ranks(2)
    for _ in range(5):
        group.start(program, busy, timeout=600)
        for process in group:
            process.hear()
        group[0].signal(signal.SIGINT)
        assert type(group[0].error()) is KeyboardInterrupt
        error = group[1].error()
        assert (type(error), error.ranks) == (pgcomm.PeerError, [0])


async def poll_for_messages(g):
    if g.rank == 0:
        for number in range(300):
            await g.send(np.array([number]), 1)
            if number % 3 == 0:
                await g.store.peek("a pause")
        return await g.barrier()
    chance, received = random.Random(5), []
    while len(received) < 300:
        task = asyncio.create_task(g.recv(np.empty(1, int), 0))
        for _ in range(chance.randrange(4)):
            await asyncio.sleep(0)
        task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            received.append((await task)[0])
    await g.barrier()
    return received


def test_cancelled_receives_lose_no_message(ranks):
    assert ranks(2).run(poll_for_messages)[1] == list(range(300))


async def never_await(g):
    x = np.ones(2**20)
    work = g.all_reduce(x)
    if g.rank == 0:
        hear()  # the loop is blocked until the peer has its result
    return (await work)[-1]


def test_work_advances_unawaited(ranks):
    group = ranks(2)
    group.start(never_await)
    assert group[1].result() == 2
    group[0].tell()
    assert group[0].result() == 2


async def drop_a_failure(g):
    g.all_reduce(np.ones(1 + g.rank))


async def drop_a_failure_and_regroup(g):
    with captured() as lines:
        g.all_reduce(np.ones(1 + g.rank))
        with contextlib.suppress(pgcomm.MismatchError):
            await g.store.get("never")
        await g.regroup()
        return list(lines.queue)


def test_a_failure_that_nobody_awaits_is_raised_by_close_or_logged(ranks):
    group = ranks(2)
    assert [type(error) for error in group.errors(drop_a_failure)] == [pgcomm.MismatchError] * 2
    for (line,) in group.run(drop_a_failure_and_regroup):
        assert "nobody awaited" in line and "disagree on the shape" in line


async def test_a_cancelled_join_withdraws_its_arrival(url, job):
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(pgcomm.join(url, job=job, rank=0, size=3), 0.2)
    async with pgcomm.join(url, job=job, rank=0, size=1) as g:
        assert g.size == 1


@pytest.mark.parametrize("kind", [pgcomm.Group, pgcomm.Store])
def test_each_method_says_what_cancelling_does(kind):
    methods = [getattr(kind, name) for name in dir(kind) if not name.startswith("_")]
    starting = [
        each
        for each in methods
        if get_origin(getattr(each, "__annotations__", {}).get("return")) is pgcomm.Work
    ]
    assert len(starting) > 10
    assert [each.__name__ for each in starting if "cancel" not in each.__doc__.lower()] == []
