"""Nothing that the design allows deadlocks NCCL, and what it forbids is an error."""

import asyncio
import random
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

import pgcomm
from pgcomm._backends.gpu.launch_order import LaunchOrder
from tests.gpu.machine import down, up


@given(st.lists(st.sets(st.integers(0, 4), min_size=1), max_size=12), st.randoms(use_true_random=False))
def test_launch_orders_never_wait_for_each_other(operations, draw):
    orders, launched = [LaunchOrder(rank) for rank in range(5)], [[] for _ in range(5)]
    proposals = [{} for _ in operations]
    possible = [(index, rank) for index, ranks in enumerate(operations) for rank in sorted(ranks)]
    while possible:
        index, rank = possible.pop(draw.randrange(len(possible)))
        if rank in proposals[index]:
            times = proposals[index]
            orders[rank].settle(
                times[rank], max(times.values()), lambda r=rank, i=index: launched[r].append(i)
            )
            continue
        proposals[index][rank] = orders[rank].propose()
        if len(proposals[index]) == len(operations[index]):
            possible += [(index, each) for each in proposals[index]]

    for _ in operations:  # one can run when it is first in line on all its ranks
        ready = next(
            i for i, ranks in enumerate(operations) if all(launched[rank][:1] == [i] for rank in ranks)
        )
        for rank in operations[ready]:
            launched[rank].pop(0)


async def tangle(g, seed):
    """Messages in a different order on each rank, among collectives of overlapping groups."""
    shared, own = random.Random(seed), random.Random(seed * 10 + g.rank)
    teams = [list(range(g.size)), [0, 1, 2], [3, 1], [2, 3, 0], [1, 0]]
    groups = [await g.subgroup(team) if g.rank in team else None for team in teams]
    collectives, messages, expected = [], [], []
    for tag in range(60):
        if shared.random() < 0.4:
            which = shared.randrange(len(teams))
            if groups[which]:
                x = up([tag + g.rank] * 3)
                collectives.append(lambda x=x, group=groups[which]: group.all_reduce(x))
                expected.append((x, sum(tag + rank for rank in teams[which])))
            continue
        sender, receiver = shared.randrange(g.size), shared.randrange(g.size)
        if g.rank == sender:
            messages.append(lambda tag=tag, to=receiver: g.send(up([tag] * 3), to, tag))
        if g.rank == receiver:
            y = up([-1] * 3)
            messages.append(lambda y=y, tag=tag, origin=sender: g.recv(y, origin, tag))
            expected.append((y, tag))
    own.shuffle(messages)
    works = []
    while collectives or messages:
        works.append(own.choice([calls for calls in (collectives, messages) if calls]).pop(0)())
        await asyncio.sleep(own.choice([0, 0, 0.001]))
    await asyncio.gather(*works)
    for array, value in expected:
        assert down(array).tolist() == [value] * 3


@pytest.mark.parametrize("seed", range(4))
def test_messages_and_overlapping_groups_in_any_order(rig, seed):
    rig.ranks(4).run(tangle, seed)


async def pipeline(g):
    forward, backward = up([0]), up([0])
    gradients = (
        g.recv(backward, g.rank + 1, tag=1) if g.rank < g.size - 1 else None
    )  # waits, and holds up nothing
    for batch in range(5):
        value = batch if g.rank == 0 else down(await g.recv(forward, g.rank - 1))[0]
        if gradients:
            await g.send(up([value + 1]), g.rank + 1)
        await g.all_reduce(up([0]))
    value = down(await gradients)[0] if gradients else value
    if g.rank:
        await g.send(up([value * 2]), g.rank - 1, tag=1)
    return value


def test_a_pipeline(rig):
    assert rig.ranks(4).run(pipeline) == [56, 28, 14, 7]


async def message_past_a_collective(g, repeat):
    x, y = up([1]), up([[g.rank, 0], [0, 0]]).T
    if repeat:  # rank 0 then launches it at the call, and its kernel waits for rank 1
        await g.all_reduce(up([1]))
    if g.rank == 0:
        work = g.all_reduce(x)
        await g.recv(y, 1)
        await work
    else:
        if g.rank == 1:
            await g.send(y, 0)
        await g.all_reduce(x)
    return down(x)[0], down(y)[0, 0]


@pytest.mark.parametrize("repeat", [False, True])
def test_a_waiting_collective_holds_up_no_message(rig, repeat):
    assert rig.ranks(3).run(message_past_a_collective, repeat) == [(3, 1), (3, 1), (3, 2)]


async def ring_of_pairs(g):
    pairs = [await g.subgroup(sorted([g.rank, (g.rank + step) % g.size])) for step in (1, -1)]
    for _ in range(3):
        sums = await asyncio.gather(*(pair.all_reduce(up([g.rank])) for pair in pairs))
    return [down(x)[0] for x in sums]


def test_a_cycle_of_groups_that_would_deadlock_in_call_order(rig):
    assert rig.ranks(3).run(ring_of_pairs) == [[1, 2], [3, 1], [2, 3]]


async def opposite_orders(g, awaited):
    sub = await g.subgroup([1, 0], name="tp") if g.rank < 2 else None
    await g.all_reduce(up([1]))
    calls = [lambda: g.all_reduce(up([1]), label="loss"), lambda: sub.broadcast(up([1]))]
    works = []
    for call in [calls, calls[::-1], calls[:1]][g.rank]:
        works.append(call())
        if awaited:
            await works[-1]
    await asyncio.gather(*works)


@pytest.mark.parametrize("awaited", [True, False])
def test_breaking_the_ordering_rule_names_both_operations(rig, awaited):
    for error in rig.ranks(3).errors(opposite_orders, awaited):
        assert isinstance(error, pgcomm.MismatchError)
        assert (error.field, error.ranks) == ("order of GPU collectives", [0, 1])
        assert re.search(r"all_reduce #1 'loss' before broadcast #0 on subgroup 'tp'", error.values[0])
        assert re.search(r"broadcast #0 on subgroup 'tp'.* before all_reduce #1 'loss'", error.values[1])
        assert str(error).count("test_order.py") == 2


async def take_turns_being_late(g):
    sub = await g.subgroup([1, 0])
    for late, group in [(0, g), (1, sub), (0, sub), (1, g)]:
        if g.rank == late:
            await asyncio.sleep(0.5)
        assert down(await group.all_reduce(up([1])))[0] == 2


def test_a_slow_rank_is_not_taken_for_a_breach(rig):
    rig.ranks(2).run(take_turns_being_late)


async def withdraw_a_receive(g):
    y = up([0])
    if g.rank == 0:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(g.recv(y, 1), 0.01)
    await g.barrier()
    await (g.recv(y, 1) if g.rank == 0 else g.send(up([7]), 0))
    return down(y)[0]


def test_cancelling_an_unmatched_recv_is_harmless(rig):
    assert rig.ranks(2).run(withdraw_a_receive) == [7, 0]
