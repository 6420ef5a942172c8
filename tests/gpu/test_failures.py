"""What can go wrong only on a GPU: calls that never return, kernels that never end, and NCCL's own errors."""

import asyncio
import contextlib
import gc
import os
import random
import signal
import sys
import weakref
from unittest import mock

import numpy as np
import psutil
import pytest

import pgcomm
from tests.client.cli.commands import run
from tests.gpu import machine, standin
from tests.gpu.machine import down, up
from tests.gpu.test_conformance import CuPy
from tests.support.conformance import conform
from tests.support.ranks import Ranks

REMOTE_ERROR, TIMEOUT, OUT_OF_MEMORY, ILLEGAL_ADDRESS = 6, 8, 2, 700


async def count_ranks(g):
    return down(await g.all_reduce(up([1])))[0]


async def caught(work):
    with pytest.raises(pgcomm.GroupError) as raised:
        await work
    return raised.value


async def host_against_gpu(g, messages):
    x = up([1]) if g.rank else np.ones(1, "f")
    await (g.exchange([(x, 1)] * (1 - g.rank), [(x, 0)] * g.rank) if messages else g.all_reduce(x))
    await g.barrier()


@pytest.mark.parametrize("messages", [False, True])
def test_a_host_array_against_a_gpu_array_is_a_mismatch(rig, messages):
    for error in rig.ranks(2).errors(host_against_gpu, messages):
        assert (error.field, error.values) == ("device", {0: "cpu", 1: "cuda"})


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


async def lose_a_rank(url, job, moment, doomed):
    """One rank dies at `moment`, and the others go on without it."""
    import cupy

    from pgcomm._backends.gpu.communicators import Communicators

    async with pgcomm.join(url, job=job, min_size=2, max_size=3, settle=60, liveness=600) as g:
        x = up([1])
        if moment == "kernel":
            await count_ranks(g)
        if doomed and moment == "kernel":
            with machine.busy(cupy.cuda.get_current_stream()):
                await g.all_reduce(x).queued()
                await g.barrier()
                die()
        if doomed:
            setattr(Communicators, {"init": "connect", "first call": "launch"}[moment], die)
        with mock.patch("pgcomm._backends.gpu.steward.ABORT_TIMEOUT", 0.5 if moment == "first call" else 60):
            work = g.all_reduce(x)
            if moment == "kernel":
                await work.queued()
                with contextlib.suppress(pgcomm.PeerError):
                    await g.barrier()
            error = await caught(work)
        return error, await count_ranks(await g.regroup())


def test_a_death_inside_nccl_is_named_and_the_survivors_regroup(rig, job):
    survivors = rig.fresh(range(2))  # threads stay stuck in them
    for moment in ("kernel", "init", "first call"):
        (victim,) = rig.fresh([2])
        for process in (*survivors, victim):
            process.start(lose_a_rank, rig.url, f"{job} {moment}", moment, process is victim)
        for error, count in (process.result() for process in survivors):
            assert (type(error), error.pid, count) == (pgcomm.PeerError, victim.pid, 2)
            assert moment == "first call" or "has not stopped" not in str(error)


async def stuck_set_up(g, point):
    with standin.stalling(point) if g.rank == 0 else contextlib.nullcontext():
        error = await caught(g.all_reduce(up([1]), timeout=1))
        g = await g.regroup()
    count = await count_ranks(g)
    await g.close()
    return type(error), count


@pytest.mark.parametrize("point", ["unique_id", "init"])
def test_a_stuck_set_up_times_out_and_the_group_can_regroup(standin_rig, point):
    group = standin_rig.ranks(2)
    assert group.run(stuck_set_up, point) == [(pgcomm.GroupTimeout, 2)] * 2
    for process in group:  # the abandoned call came back after all, and what it made was aborted
        process.call(wait_until_all_is_freed)


def wait_until_all_is_freed():
    machine.until(lambda: not machine.gpu_threads())
    assert machine.real or standin.communicators() == 0


async def fail_at(g, point, code):
    x = up(np.ones((2**10, 2**10)))  # too large for the pool to have a spare block
    if point == "malloc":
        import cupy

        cupy.get_default_memory_pool().free_all_blocks()
    failing = standin.failing(point, code) if g.rank == 0 else contextlib.nullcontext()
    # Rank 1 may be left inside a call that waits for rank 0 for ever.
    with failing, mock.patch("pgcomm._backends.gpu.steward.ABORT_TIMEOUT", 0.2):
        error = await caught(g.all_reduce(x.T))
    return error, await count_ranks(await g.regroup())


ERRORS = [
    ("unique_id", REMOTE_ERROR, "NCCL's last message: injected at unique_id"),
    ("async_error", REMOTE_ERROR, "remote process exited. NCCL's last message: injected at async_error"),
    ("async_error", TIMEOUT, "NCCL's last message: injected at async_error"),
    ("event_query", ILLEGAL_ADDRESS, "CUDA_ERROR_ILLEGAL_ADDRESS"),
    ("init", REMOTE_ERROR, "NCCL's last message: injected at init"),
    ("launch", REMOTE_ERROR, "NCCL's last message: injected at launch"),
    ("malloc", OUT_OF_MEMORY, "OutOfMemoryError on GPU 1"),
]


def test_errors_of_nccl_and_cuda_reach_every_rank_with_their_text(standin_rig):
    group = Ranks(standin_rig.url, standin_rig.fresh(range(2)))
    for point, code, text in ERRORS:
        for error, count in group.run(fail_at, point, code):
            assert (type(error), error.ends, count) == (pgcomm.TransportError, [0], 2), point
            assert "failed in all_reduce #0" in str(error) and text in str(error)


async def abort_before_the_peer_hears(g, messages):
    """Rank 0's kernel is aborted, which ends rank 1's with garbage, while rank 1 still knows of no
    failure."""
    x = up([1])

    def call():
        return g.all_reduce(x) if not messages else g.recv(x, 0) if g.rank else g.send(x, 1)

    await call()
    with standin.spinning_kernels() if g.rank == 0 else contextlib.nullcontext():
        work = call()
        await work.queued(0)
        await g.barrier()
        if g.rank == 0:
            g._scope._gpus.devices.end()
            await g.store.get("garbage seen")
            work.cancel()
            with pytest.raises(asyncio.CancelledError):
                await work
            return None
    assert down(x)[0] not in (1, 2, 4)
    await asyncio.sleep(0.1)
    assert not work.done()
    with contextlib.suppress(pgcomm.PeerError):
        await g.store.set("garbage seen", b"")
    return type(await caught(work))


@pytest.mark.parametrize("messages", [False, True])
def test_garbage_from_a_peers_aborted_kernel_is_never_a_result(standin_rig, messages):
    assert standin_rig.ranks(2).run(abort_before_the_peer_hears, messages) == [None, pgcomm.PeerError]


async def cancel_with_kernels_of_two_communicators(g):
    sub = await g.subgroup([1, 0])
    await count_ranks(g), await count_ranks(sub)
    x = up([[1, 2], [3, 4]])
    with standin.spinning_kernels():
        works = [g.all_reduce(x.T), sub.all_reduce(up([1]))]
        queued = [work.queued() for work in works]
        await asyncio.gather(*queued)
        await g.barrier()
        if g.rank == 0:
            works[1].cancel()
        outcomes = await asyncio.gather(*works, return_exceptions=True)
        x.data.memset(0, x.nbytes)
        wait_until_all_is_freed()
    assert not down(x).any()
    assert "has not stopped" not in repr(outcomes)
    return [type(outcome) for outcome in outcomes]


def test_a_cancel_aborts_all_communicators_together_and_frees_the_buffers(standin_rig):
    assert standin_rig.ranks(2).run(cancel_with_kernels_of_two_communicators) == [
        [pgcomm.PeerError, asyncio.CancelledError],
        [pgcomm.PeerError, pgcomm.PeerError],
    ]


async def stuck_behind_a_kernel(g, point):
    """The owner's thread is stuck in a later operation, so the abort must come from another."""
    await count_ranks(g)
    other = await g.subgroup([1, 0]) if point == "init" else g
    strided = up(np.ones((2, 2))).T
    with standin.spinning_kernels():
        first = g.all_reduce(up([1]))
        await first.queued()
        visits = standin.visits(point)
        with standin.stalling(point):
            second = other.all_reduce(strided)
            await asyncio.to_thread(machine.until, lambda: standin.visits(point) > visits)
            await g.all_gather_object(None)
            g._generation.engine.fail(pgcomm.GroupError("the test ends it"))
            assert "has not stopped" not in str(await caught(first))
            assert second.done() or point != "init"
        await caught(second)
    await g.regroup()


@pytest.mark.parametrize("point", ["copy_launch", "init"])
def test_the_abort_does_not_queue_behind_a_stuck_call(standin_rig, point):
    group = standin_rig.ranks(2)
    group.run(stuck_behind_a_kernel, point)
    for process in group:
        process.call(wait_until_all_is_freed)


async def slow_abort(g):
    await count_ranks(g)
    x = up([1])
    alive = weakref.ref(x)
    with standin.spinning_kernels(), standin.stalling("abort"):
        with mock.patch("pgcomm._backends.gpu.steward.ABORT_TIMEOUT", 0.2):
            message = str(await caught(g.all_reduce(x, timeout=0.5)))
        del x
        gc.collect()
        assert alive() is not None
    wait_until_all_is_freed()
    return message


def test_after_a_slow_abort_the_error_comes_anyway_and_the_buffers_stay_alive(standin_rig):
    for message in standin_rig.ranks(2).run(slow_abort):
        assert "timed out" in message and "may still write to the arrays" in message


async def queued_after_a_mismatch(g):
    await g.all_reduce(up([1] * (1 + g.rank))).queued()


def test_queued_raises_what_the_operation_does(rig):
    assert [type(error) for error in rig.ranks(2).errors(queued_after_a_mismatch)] == [
        pgcomm.MismatchError
    ] * 2


async def cancel_at_random(g):
    draw = random.Random(g.rank)
    # A cancel can leave a peer inside its first call to this rank.
    with mock.patch("pgcomm._backends.gpu.steward.ABORT_TIMEOUT", 0.3):
        for generation in range(20):
            with contextlib.suppress(TimeoutError, pgcomm.GroupError):
                async with asyncio.timeout(draw.uniform(0.02, 0.08)):
                    await conform(g, range(generation * 100, 10**6), CuPy(), largest=2**16)
            g = await g.regroup()


def test_cancels_at_random_moments_give_no_wrong_result(rig):
    Ranks(rig.url, rig.fresh(range(3))).run(cancel_at_random)


def holdings():
    import cupy

    wait_until_all_is_freed()
    gc.collect()
    cupy.cuda.Device().synchronize()
    pool = cupy.get_default_memory_pool()
    return {
        "descriptors": psutil.Process().num_fds(),
        "arrays": pool.used_bytes(),
        "streams and events": 0 if machine.real else standin.handles(),
        "NCCL's memory": -cupy.cuda.runtime.memGetInfo()[0] - pool.total_bytes(),
    }


async def come_and_go(url, job, rank, rounds):
    seen = []
    for _ in range(2):
        for _ in range(rounds):
            async with pgcomm.join(url, job=job, rank=rank, size=2) as g:
                await g.all_reduce(up(np.ones((2, 2))).T)
                await count_ranks(await g.regroup())
        del g
        seen.append(holdings())
    return seen


def test_nothing_leaks_over_closes_and_regroups(rig, job):
    group = rig.ranks(2)
    for rank, process in enumerate(group):
        process.start(come_and_go, rig.url, job, rank, 4 if rig.real else 20)
    # Spare events follow the most that were ever in use, and a real GPU's free memory is everybody's.
    slack = {"streams and events": 4, "NCCL's memory": 256 << 20}
    for before, after in (process.result() for process in group):
        assert [name for name in before if after[name] - before[name] > slack.get(name, 0)] == []


async def close_or_regroup(g):
    def counts():
        return np.array([standin.visits("destroy"), standin.visits("abort")])

    before = counts()
    await count_ranks(g)
    g = await g.regroup()
    regrouped = (counts() - before).tolist(), standin.communicators()
    await count_ranks(g)
    await g.close()
    return regrouped, ((counts() - before).tolist(), standin.communicators())


def test_a_regroup_aborts_and_a_close_destroys_before_it_returns(standin_rig):
    assert standin_rig.ranks(2).run(close_or_regroup) == [(([0, 1], 0), ([1, 1], 0))] * 2


EXIT = """
import sys, cupy, pgcomm.blocking
from tests.gpu import standin
url, job, point = sys.argv[1:]
pgcomm._membership.membership.EXIT_TIMEOUT = 0.2
g = pgcomm.blocking.join(url, job=job, rank=0, size=1)
x = cupy.zeros(1)
if point != "init":
    g.all_reduce(x)
standin.stick_at(point)
g.all_reduce(x, wait=False)
"""


@pytest.mark.parametrize("point", ["init", "kernel", "destroy"])
def test_exit_never_hangs(standin_rig, job, point):
    environment = standin.command_environment(standin_rig.environment)
    result = run(sys.executable, "-c", EXIT, standin_rig.url, job, point, env=environment)
    assert "Traceback" not in result.stderr
