"""Repeated collectives are launched at the call, and still never succeed when they should not."""

import asyncio
import contextlib
import gc
import logging
import random
import re
import time
from unittest import mock

import numpy as np
import pytest

import pgcomm
from pgcomm._backends.gpu import library
from tests.gpu import machine, standin
from tests.gpu.machine import down, up
from tests.gpu.test_failures import caught, wait_until_all_is_freed
from tests.support.ranks import hear, say


def calls(g):
    """One of each kind, with what it gives on this rank."""
    rank, rows = g.rank, [[g.rank], [10 + g.rank]]
    return [
        (lambda: g.all_reduce(up([rank + 1])), [3]),
        (lambda: g.all_reduce(up([rank + 1]), "max", up([0])), [2]),
        (lambda: g.all_reduce(up([rank + 1]), label=f"step {standin.launches_here()}"), [3]),
        (lambda: g.reduce(up([rank + 1]), 1), [[1], [3]][rank]),
        (lambda: g.broadcast(up([rank]), 1), [1]),
        (lambda: g.all_gather(up([rank])), [[0], [1]]),
        (lambda: g.gather(up([rank]), 1), [None, [[0], [1]]][rank]),
        (lambda: g.scatter(None if rank else up(rows), 0, up([0])), [10 * rank]),
        (lambda: g.reduce_scatter(up(rows)), [20 * rank + 1]),
        (lambda: g.all_to_all(up(rows)), [[10 * rank], [10 * rank + 1]]),
    ]


async def alone_at_first(g):
    import cupy

    side = cupy.cuda.Stream(non_blocking=True)
    for call, _ in calls(g):
        with mock.patch.object(standin, "launches_here", int):
            await call()
    if g.rank == 1:
        await g.store.get("launched")
    works, before = [], standin.launches_here()
    for count, (call, _) in enumerate(calls(g) * 2):
        with mock.patch.object(standin, "launches_here", lambda count=count: count):
            works.append(call())
        assert standin.launches_here() == before + len(works) and works[-1].queued(side).done()
    if g.rank == 0:
        assert not any(work.done() for work in works)
        await g.store.set("launched", b"")
    for work, (_, expected) in zip(works, calls(g) * 2, strict=True):
        result = await work
        assert (result if result is None else down(result).tolist()) == expected


def test_a_repeat_is_launched_by_its_caller_before_the_peer_has_called(standin_rig):
    standin_rig.ranks(2).run(alone_at_first)


async def far_ahead(g):
    import cupy

    side, x = cupy.cuda.Stream(non_blocking=True), up([1], np.int64)
    await g.all_reduce(x, "max")
    outs = up(np.zeros((1200, 1)), np.int64)
    xs = up(np.arange(1200).reshape(-1, 1) * (g.rank + 1), np.int64)
    with machine.busy(side):  # CUDA would block a thread that launched them all
        works = [g.all_reduce(xs[index], "max", outs[index], stream=side) for index in range(1200)]
    await works[-1]
    assert all(work.done() for work in works)
    assert down(outs)[:, 0].tolist() == list(range(0, 2400, 2))


def test_a_host_that_is_far_ahead_of_its_gpu_does_not_block(rig):
    rig.ranks(2).run(far_ahead)


async def each_its_own_way(g, seed):
    """The same calls. Some ranks launch them at the call, and others stage them or take the checked path."""
    shared, own, expected = random.Random(seed), random.Random(seed * 10 + g.rank), []
    groups = [g, await g.subgroup([0, 1]) if g.rank < 2 else None]
    works = []
    for step in range(150):
        length, group, sender = shared.choice([2, 2, 2, 3, 2000]), shared.choice(groups), shared.randrange(12)
        if group is not None:
            x = (
                up(np.full((length, 2), step + g.rank))[:, 0]
                if own.random() < 0.2
                else up([step + g.rank] * length)
            )
            works.append(group.all_reduce(x))
            expected.append((x, sum(step + rank for rank in range(group.size))))
        if g.rank == sender:
            works.append(g.send(up([step]), (sender + 1) % 3))
        elif sender < 3 and g.rank == (sender + 1) % 3:
            expected.append((up([0]), step))
            works.append(g.recv(expected[-1][0], sender))
        if works and own.random() < 0.3:
            await works[-1]
    await asyncio.gather(*works)
    assert [set(down(x)) for x, _ in expected] == [{value} for _, value in expected]


@pytest.mark.parametrize("seed", range(3))
def test_ranks_need_not_take_the_same_path(rig, seed):
    rig.ranks(3).run(each_its_own_way, seed)


# What rank 0 and rank 1 call. NCCL itself would go through with the first three.
MISMATCHES = {
    "shape": lambda g: g.all_reduce(up(np.ones((2, 3) if g.rank else (3, 2)))),
    "label": lambda g: g.all_reduce(up([1]), label=f"of rank {g.rank}"),
    "dtype": lambda g: g.broadcast(up([1], "fi"[g.rank])),
    "reduction": lambda g: g.all_reduce(up([1]), ["sum", "max"][g.rank]),
    "operation": lambda g: g.barrier() if g.rank else g.all_reduce(up([1])),
    "device": lambda g: g.all_reduce(np.ones(1, "f") if g.rank else up([1])),
}


async def disagree(g, field):
    for rank in range(2):
        await MISMATCHES[field](mock.Mock(wraps=g, rank=rank))
    with standin.spinning_kernels() if field == "shape" else contextlib.nullcontext():
        for _ in range(300 if field == "shape" else 0):  # more than a report to the daemon has room for
            g.all_reduce(up(np.ones((2, 3))))
        works = [MISMATCHES[field](g), g.all_reduce(up([1])), g.commit()]
        return [await caught(work) for work in works]


@pytest.mark.parametrize("field", MISMATCHES)
def test_a_mismatch_of_repeats_is_named_and_nothing_behind_it_succeeds(standin_rig, field):
    for errors in standin_rig.ranks(2).run(disagree, field, timeout=600):
        assert [(type(error), error.field) for error in errors] == [(pgcomm.MismatchError, field)] * 3
    assert all(
        "ranks disagree" in each for each in standin.take_violations(standin_rig.environment["STANDIN_DIR"])
    )


async def swapped_tasks(g):
    await g.all_reduce(up([1]))

    async def loss():
        await g.all_reduce(up([1]))

    async def accuracy():
        await g.all_reduce(up([2]))

    if g.rank == 1:  # it takes the checked path
        g._scope._gpus.unordered.add("held by the test")
    await asyncio.gather(*[loss(), accuracy()][:: 1 - 2 * g.rank])


async def different_tasks(g):
    async def server():
        return [down(await g.all_reduce(up([step])))[0] for step in range(3)]

    await g.all_reduce(up([1]))
    return await asyncio.create_task(server() if g.rank else client(g))


async def client(g):
    return [down(await g.all_reduce(up([step])))[0] for step in range(3)]


def test_repeats_from_tasks_in_another_order_are_a_mismatch(rig):
    assert [error.field for error in rig.ranks(2).errors(swapped_tasks)] == ["calling task"] * 2
    assert rig.ranks(2).run(different_tasks) == [[0, 2, 4]] * 2


async def swapped_in_a_backlog(g):
    """Rank 0 has queued them all before rank 1 begins, so they are compared many at a time."""
    x = up([1])
    await g.all_reduce(x)
    if g.rank == 1:
        await g.store.get("queued")
    works = [g.all_reduce(x) for _ in range(50)]

    async def first():
        await g.all_reduce(x)

    async def second():
        await g.all_reduce(x)

    tasks = [asyncio.create_task(each()) for each in [first, second][:: 1 - 2 * g.rank]]
    await asyncio.sleep(0)
    if g.rank == 0:
        await g.store.set("queued", b"")
    outcomes = await asyncio.gather(*works, *tasks, return_exceptions=True)
    return [error.field for error in outcomes[-2:]]


def test_tasks_in_another_order_are_a_mismatch_behind_a_backlog(rig):
    assert rig.ranks(2).run(swapped_in_a_backlog) == [["calling task"] * 2] * 2


async def commit_behind_a_kernel(g):
    await g.all_reduce(up([1]))
    with standin.stalling("event_query") if g.rank else contextlib.nullcontext():
        work, commit = g.all_reduce(x := up([1])), g.commit()
        assert down(x)[0] in (1, 2)
        await asyncio.sleep(0.1)
        assert not (work.done() or commit.done())
        await g.channel("side").barrier()
    await commit
    return work.done(), down(x)[0]


def test_neither_await_nor_commit_passes_a_peers_unfinished_kernel(standin_rig):
    assert standin_rig.ranks(2).run(commit_behind_a_kernel) == [(True, 2)] * 2


async def hear_of_the_end_first(g):
    """Rank 1's background thread learns that the generation is over before it has read rank 0's word."""
    await g.all_reduce(up([1]))
    await g.barrier()
    if g.rank == 0:
        with standin.stalling("event_query"):
            work = g.all_reduce(up([1]))
            hear()
        await work
        say()
        return hear()
    work, (ledger,) = g.all_reduce(up([1])), g._scope._gpus.steward.ledgers.values()
    machine.until(lambda: ledger._round)
    g._generation.session.background.call(lambda: (say(), hear(), g.abort("the test ends it")))
    return down(await work)[0]


def test_what_has_ended_on_a_peer_ends_here_too_though_the_generation_is_over(standin_rig):
    early, late = group = standin_rig.ranks(2)
    group.start(hear_of_the_end_first)
    early.tell(late.hear())
    late.tell(early.hear())
    assert late.result() == 2
    early.tell()
    early.result()


class SlowToAdd(set):
    def add(self, launch):
        time.sleep(0.1)
        super().add(launch)


async def descheduled_after_the_submit(g):
    await g.all_reduce(up([1]))
    unordered = g._scope._gpus.unordered = set() if g.rank else SlowToAdd()
    await g.all_reduce(up([1, 2]))
    return len(unordered)


def test_a_checked_call_waits_for_its_callers_bookkeeping(standin_rig):
    assert standin_rig.ranks(2).run(descheduled_after_the_submit) == [0, 0]


async def unawaited(g):
    await g.all_reduce(up([1]))
    await asyncio.sleep(0.15)  # the owner's thread falls asleep
    work = g.all_reduce(up([1]))
    machine.until(work.done)


def test_a_repeat_that_nobody_awaits_ends(rig):
    rig.ranks(2).run(unawaited)


async def opposite_orders(g, overlap, values):
    with overlapping(overlap):
        sub = await g.subgroup([1, 0], name="tp")
        both = [lambda: g.all_reduce(up(values)), lambda: sub.all_reduce(up(values))]
        for call in both:
            await call()
        works = [call() for call in both[:: 1 - 2 * g.rank]]
        with mock.patch.object(logging.getLogger("pgcomm"), "error") as logged:
            errors = [await caught(work) for work in works]
            wait_until_all_is_freed()
            await g.close()
            gc.collect()
        assert not logged.called
        return errors


def overlapping(wanted=True):
    """The stand-in reads it at each launch, and pgcomm once in a generation."""
    return mock.patch.dict("os.environ", {"NCCL_LAUNCH_ORDER_IMPLICIT": str(int(wanted))})


@pytest.mark.parametrize(("overlap", "values"), [(False, [1]), (False, []), (True, [1])])
def test_repeats_that_break_the_ordering_rule_are_named(standin_rig, overlap, values):
    """Only in the first case do the kernels wait for each other."""
    for errors in standin_rig.ranks(2).run(opposite_orders, overlap, values, timeout=600):
        for error in errors:
            assert (type(error), error.field) == (pgcomm.MismatchError, "order of GPU collectives")
            assert re.search(r"all_reduce #1 before all_reduce #1 on subgroup 'tp'", error.values[0])


async def two_groups_at_once(g, overlap):
    """The first group's kernel cannot end, since rank 1 holds its own back."""
    import cupy

    with overlapping(overlap):
        assert library.kernels_may_overlap() == overlap
        sub, side = await g.subgroup([1, 0]), cupy.cuda.Stream(non_blocking=True)
        x, y = up([1]), up([1])
        await g.all_reduce(x), await sub.all_reduce(y)
        await g.barrier()
        with standin.spinning_kernels():
            begun = standin.visits("kernel_start")
            works = [g.all_reduce(x, stream=side), sub.all_reduce(y, stream=side)]
            machine.until(lambda: standin.visits("kernel_start") >= begun + 1 + overlap)
            await asyncio.sleep(0.05)
            begun = standin.visits("kernel_start") - begun
        await asyncio.gather(*works)
    return begun, down(x)[0], down(y)[0]


@pytest.mark.parametrize("overlap", [False, True])
def test_groups_overlap_only_where_nccl_orders_their_launches(standin_rig, overlap):
    assert standin_rig.ranks(2).run(two_groups_at_once, overlap) == [(1 + overlap, 4, 4)] * 2


async def on_a_mesh(g, overlap):
    with overlapping(overlap):
        mesh = g.mesh(dp=2, tp=2)
        tp, dp, x = await mesh["tp"].group(), await mesh["dp"].group(), up([1])
        await tp.all_reduce(x), await dp.all_reduce(x)
        before = standin.launches_here()
        sums = await asyncio.gather(*(group.all_reduce(up([g.rank])) for group in (tp, dp, tp, dp)))
        assert [down(each)[0] for each in sums] == [sum(tp.ranks), sum(dp.ranks)] * 2
        return standin.launches_here() - before


@pytest.mark.parametrize("overlap", [False, True])
def test_groups_that_cross_launch_at_the_call_under_nccls_own_rule(standin_rig, overlap):
    assert standin_rig.ranks(4).run(on_a_mesh, overlap) == [4 * overlap] * 4


async def lose_a_peer(g, moment):
    await g.all_reduce(up([1]))
    await g.barrier()
    if g.rank == 1:
        if moment == "connecting":
            standin.stick_at("connect")
            g.all_reduce(up(np.ones(2000)))
        say()
        hear()
    connects, x = standin.visits("connect"), up(np.ones(2000 if moment == "connecting" else 1))
    work = g.all_reduce(x)
    if moment == "connecting":  # for another algorithm
        await asyncio.to_thread(machine.until, lambda: standin.visits("connect") > connects)
    say()
    error = await caught(work)
    wait_until_all_is_freed()
    return error


@pytest.mark.parametrize("moment", ["launched", "connecting"])
def test_a_death_is_named_and_the_gpu_is_freed(standin_rig, moment):
    survivor, victim = group = standin_rig.ranks(2)
    group.start(lose_a_peer, moment, timeout=600)
    victim.hear(), survivor.hear()
    victim.kill()
    error = survivor.result()
    assert (type(error), error.pid) == (pgcomm.PeerError, victim.pid) and "has not stopped" not in str(error)


async def fail_in_a_repeat(g, point):
    await g.all_reduce(up([1]))
    await g.barrier()
    with standin.failing(point, 6) if g.rank == 0 else contextlib.nullcontext():
        return await caught(g.all_reduce(up([1])))


@pytest.mark.parametrize("point", ["launch", "async_error"])
def test_an_error_of_nccl_in_a_repeat_reaches_every_rank(standin_rig, point):
    for error in standin_rig.ranks(2).run(fail_in_a_repeat, point):
        assert (type(error), error.ends) == (pgcomm.TransportError, [0])
        assert "failed in all_reduce #2" in str(error) and f"injected at {point}" in str(error)


async def unanswered_queries(g):
    await g.all_reduce(up([1]))
    with standin.spinning_kernels(), mock.patch("pgcomm._backends.gpu.steward.ABORT_TIMEOUT", 0.1):
        with standin.failing("event_query", 999):
            message = str(await caught(g.all_reduce(up([1]))))
        wait_until_all_is_freed()
    return message


def test_a_query_that_fails_is_not_taken_for_free_buffers(standin_rig):
    (message,) = standin_rig.ranks(1).run(unanswered_queries)
    assert "may still write to the arrays" in message


async def cut_short(g):
    """Repeats run ahead until some rank cancels one. Whatever has succeeded by then must be right."""
    draw, right = random.Random(g.rank), 0
    for _ in range(12):
        with contextlib.suppress(pgcomm.PeerError):
            await g.all_reduce(up([0]))
        xs, works = up(np.arange(200).reshape(-1, 1) + g.rank), []
        last = draw.randrange(200)
        for index in range(200):
            works.append(g.all_reduce(xs[index]))
            if draw.random() < 0.05:
                await asyncio.gather(draw.choice(works), return_exceptions=True)
            if index == last and not works[-1].cancel():
                g.abort("it had ended")
        outcomes = await asyncio.gather(*works, return_exceptions=True)
        good = [index for index, each in enumerate(outcomes) if not isinstance(each, BaseException)]
        assert good == list(range(len(good)))
        assert down(xs)[good, 0].tolist() == [3 * index + 3 for index in good]
        right += len(good)
        g = await g.regroup()
    return right


def test_an_abort_amid_repeats_lets_no_wrong_result_through(rig):
    assert any(rig.ranks(3).run(cut_short))


async def interrupted(g, where):
    await g.all_reduce(up([1]))
    await g.barrier()
    if g.rank == 1:
        return await caught(g.all_reduce(up([1])))
    interrupt = mock.patch(f"pgcomm._backends.gpu.{where}.launch", side_effect=KeyboardInterrupt)
    with interrupt, pytest.raises(KeyboardInterrupt):
        g.all_reduce(up([1]))
    return await caught(g.all_reduce(up([1])))


@pytest.mark.parametrize("where", ["owner.Owner", "communicators.Communicators"])
def test_ctrl_c_between_the_number_and_the_launch_ends_the_generation(rig, where):
    for error in rig.ranks(2).run(interrupted, where):
        assert type(error) is pgcomm.PeerError
        assert "was interrupted by KeyboardInterrupt in all_reduce #2" in str(error)
