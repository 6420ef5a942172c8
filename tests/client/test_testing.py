"""`pgcomm.testing`, as a user's test suite would use it."""

import asyncio

import numpy as np
import psutil
import pytest

import pgcomm
import pgcomm.testing


async def test_results_come_by_rank_whatever_the_environment_says(monkeypatch):
    for name, value in {
        "RANK": "7",
        "WORLD_SIZE": "9",
        "PGCOMM_URL": "127.0.0.1:1",
        "PGCOMM_TOKEN": "x",
    }.items():
        monkeypatch.setenv(name, value)

    async def body(g):
        await g.barrier()
        return g.rank, (await g.all_reduce(np.array([g.rank + 1]))).item()

    assert await pgcomm.testing.run(4, body) == [(rank, 10) for rank in range(4)]


async def test_the_first_cause_is_raised_and_the_other_ranks_are_stopped():
    async def body(g):
        await g.barrier()
        if g.rank == 2:
            pytest.fail("the loss is wrong")
        await (g.all_reduce(np.ones(1)) if g.rank else asyncio.Event().wait())

    with pytest.raises(pytest.fail.Exception, match="the loss is wrong") as raised:
        await pgcomm.testing.run(3, body)
    assert raised.value.__notes__ == ["Raised on rank 2 of 3."]


async def test_a_mismatch_is_raised_even_if_nobody_awaits_it():
    async def body(g):
        g.all_reduce(np.ones(g.rank + 1))
        if g.rank:
            await asyncio.Event().wait()

    with pytest.raises(pgcomm.MismatchError):
        await pgcomm.testing.run(2, body)


async def test_a_rank_that_awaits_something_cancelled_fails_the_run():
    async def body(g):
        never = asyncio.get_running_loop().create_future()
        if g.rank == 1:
            never.cancel()
        await never

    with pytest.raises(RuntimeError, match="was cancelled") as raised:
        await pgcomm.testing.run(2, body)
    assert raised.value.__notes__ == ["Raised on rank 1 of 2."]


async def test_cancelling_while_the_daemon_starts_leaves_no_process():
    before = psutil.Process().children()
    running = asyncio.create_task(pgcomm.testing.run(1, lambda g: asyncio.Event().wait()))
    await asyncio.sleep(0)
    running.cancel()
    await asyncio.wait([running])
    await asyncio.get_running_loop().shutdown_default_executor()
    assert running.cancelled() and set(psutil.Process().children()) <= set(before)


def test_blocking_code_runs_in_threads():
    assert pgcomm.testing.run_blocking(3, lambda g: g.all_gather_object(g.rank)) == [[0, 1, 2]] * 3
    with pytest.raises(ZeroDivisionError):
        pgcomm.testing.run_blocking(3, lambda g: g.barrier(timeout=600 / g.rank))
    with pytest.raises(RuntimeError, match="StopIteration"):
        pgcomm.testing.run_blocking(2, lambda g: next(iter([])))


async def test_a_daemon_alone_serves_one_client_after_another():
    async with pgcomm.testing.daemon() as url:
        for count in (1, 2):
            async with pgcomm.connect(url, job="j") as store:
                assert await store.add("visits") == count
