"""Collectives in CUDA graphs."""

import asyncio
import contextlib
from unittest import mock

import numpy as np
import pytest

import pgcomm
from tests.gpu import machine, standin
from tests.gpu.machine import down, up
from tests.gpu.test_failures import caught, wait_until_all_is_freed

GLOBAL_MODE = 0  # in which another thread's calls can break a capture


@contextlib.contextmanager
def capturing(graphs):
    import cupy

    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture(GLOBAL_MODE)
        try:
            yield stream
        finally:
            graphs.append(stream.end_capture())


def replay(graph):
    import cupy

    graph.launch()
    cupy.cuda.get_current_stream().synchronize()


async def decode(g):
    x, rows, graphs = up([1]), up([[0], [0]]), []

    def step():
        return [g.all_reduce(x), g.all_gather(x, rows), g.broadcast_many([x, rows], label="last")]

    await asyncio.gather(*step())
    with capturing(graphs):
        works = step()
        assert await works[0].queued() is x
    await asyncio.gather(*works)
    seen = [down(rows).tolist()]
    for _ in range(2):
        replay(graphs[0])
        await g.all_reduce(up([1]))
        seen.append(down(rows).tolist())
    await g.commit()
    return seen


def test_a_graph_replays_its_collectives_among_others(rig):
    assert rig.ranks(2).run(decode) == [[[[2], [2]], [[4], [4]], [[8], [8]]]] * 2


async def refusals(g):
    x, y, strided = up([1]), up([1, 2]), up(np.ones((2, 2))).T
    await g.all_reduce(x), await g.all_reduce(strided), await g.all_gather_v(x)
    with capturing([]):
        for complaint, call in [
            ("first make the same call outside", lambda: g.all_reduce(y)),
            ("only contiguous arrays", lambda: g.all_reduce(strided)),
            ("cannot be captured", lambda: g.all_gather_v(x)),
            ("cannot be captured", lambda: g.send(x, 1 - g.rank)),
        ]:
            with pytest.raises(ValueError, match=complaint):
                call()
    return down(await g.all_reduce(x))[0]


def test_what_cannot_be_captured_is_refused_and_the_group_goes_on(rig):
    assert rig.ranks(2).run(refusals) == [4, 4]


async def capture_alone(g):
    x = up([1])
    await g.all_reduce(x)
    with capturing([]) if g.rank else contextlib.nullcontext():
        work = g.all_reduce(x)
    await work


def test_ranks_must_agree_on_capturing(rig):
    for error in rig.ranks(2).errors(capture_alone):
        assert (type(error), error.field) == (pgcomm.MismatchError, "CUDA graph")


async def capture_while_a_kernel_runs(g):
    x, graphs = up([1]), []
    await g.all_reduce(x)
    with standin.spinning_kernels():
        work = g.all_reduce(x)
        with capturing(graphs):
            queries = standin.visits("event_query")
            machine.until(lambda: standin.visits("event_query") > queries + 1)
    await work


def test_watching_a_kernel_does_not_break_the_programs_capture(standin_rig):
    standin_rig.ranks(2).run(capture_while_a_kernel_runs)


async def replay_without_the_peer(g):
    x, graphs = up([1]), []
    await g.all_reduce(x)
    with capturing(graphs):
        work = g.all_reduce(x)
    await work
    if g.rank == 1:
        await g.store.get("replaying")
        g.abort("the test ends it")
    else:
        graphs[0].launch()
        with contextlib.suppress(pgcomm.PeerError):
            await g.store.set("replaying", b"")
        down(x)  # it returns, with garbage
    error = await caught(g.commit())
    graphs.clear()
    wait_until_all_is_freed()
    return type(error)


def test_a_replay_that_has_lost_its_peer_ends_and_commit_raises(rig):
    assert rig.ranks(2).run(replay_without_the_peer) == [pgcomm.PeerError] * 2


async def fail_in_a_replay(g):
    x, graphs = up([1]), []
    await g.all_reduce(x)
    with capturing(graphs):
        work = g.all_reduce(x)
    await work
    replay(graphs.pop())
    await g.commit()
    with standin.failing("async_error", 6) if g.rank else contextlib.nullcontext():
        return str(await caught(g.commit()))


def test_commit_does_not_pass_an_error_of_nccl_in_a_replay(standin_rig):
    assert "injected at async_error" in standin_rig.ranks(2).run(fail_in_a_replay)[1]


async def follow_on_another_stream(g):
    """The stand-in captures only one stream, so the wait is only noted."""
    import cupy

    x, side = up([1]), cupy.cuda.Stream(non_blocking=True)
    await g.all_reduce(x)
    with mock.patch("pgcomm._backends.gpu.streams.Event.precede") as precede:
        with capturing([]):
            work = g.all_reduce(x)
            work.queued(), work.queued(side)
        await work.queued(side)
    precede.assert_called_once_with(side.ptr)


def test_in_a_capture_queued_puts_another_stream_behind_the_collective(standin_rig):
    standin_rig.ranks(2).run(follow_on_another_stream)
