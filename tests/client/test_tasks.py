"""Two tasks whose collectives are swapped on some rank get an error. Programs of fixed order do not."""

import asyncio

import numpy as np
import pytest

import pgcomm
from tests.support.ranks import say


def full(value, shape=4):
    return np.full(shape, value, "f")


CALLS = {
    "all_reduce": lambda g, value: g.all_reduce(full(value)),
    "large": lambda g, value: g.all_reduce(full(value, 2**19)),
    "strided": lambda g, value: g.all_reduce(full(value)[::2]),
    "reduce": lambda g, value: g.reduce(full(value)),
    "broadcast": lambda g, value: g.broadcast(full(value)),
    "broadcast_many": lambda g, value: g.broadcast_many([full(value), full(value)]),
    "all_gather": lambda g, value: g.all_gather(full(value)),
    "gather": lambda g, value: g.gather(full(value)),
    "scatter": lambda g, value: g.scatter(full(value, (g.size, 4)), out=full(0)),
    "reduce_scatter": lambda g, value: g.reduce_scatter(full(value, g.size)),
    "all_to_all": lambda g, value: g.all_to_all(full(value, g.size)),
    "all_gather_v": lambda g, value: g.all_gather_v(full(value)),
    "all_to_all_v": lambda g, value: g.all_to_all_v([full(value)] * g.size),
    "all_gather_object": lambda g, value: g.all_gather_object(value),
    "broadcast_object": lambda g, value: g.broadcast_object(value),
    "split": lambda g, value: g.split(value),
}


async def loss(g, call="all_reduce"):
    return await CALLS[call](g, 1)


async def count(g, call="all_reduce"):
    return await CALLS[call](g, 100)


async def swap(g, call, odd, rounds_in_order):
    for _ in range(rounds_in_order):
        await asyncio.gather(loss(g, call), count(g, call))
    order = (count, loss) if g.rank == odd else (loss, count)
    say(await asyncio.gather(*(each(g, call) for each in order), return_exceptions=True))


@pytest.mark.parametrize(("size", "env"), [(2, {}), (4, {}), (3, {"PGCOMM_TRANSPORT": "tcp"})])
def test_swapped_collectives_are_an_error_before_any_result(ranks, size, env):
    group = ranks(size, env=env)
    for number, call in enumerate(CALLS):
        group.start(swap, call, number % size, 2 * (number % 2))
        for process in group:
            for error in process.hear():
                assert type(error) is pgcomm.MismatchError, (call, error)
                assert "loss()" in str(error) and "count()" in str(error)
                assert f"{__file__}:{CALLS[call].__code__.co_firstlineno}" in str(error)
        for process in group:
            process.result()


async def swap_on_channels(g):
    order = (count, loss) if g.rank else (loss, count)
    results = await asyncio.gather(*(each(g.channel(each.__name__)) for each in order))
    return {each.__name__: result[0] for each, result in zip(order, results, strict=True)}


def test_tasks_with_a_channel_each_may_take_any_order(ranks):
    assert ranks(2).run(swap_on_channels) == [{"loss": 2, "count": 200}] * 2


async def both_tasks_in_one_order(g):
    for _ in range(3):
        first, second = await asyncio.gather(loss(g), count(g))
        assert (first[0], second[0]) == (g.size, 100 * g.size)


async def server(g):
    return [(await loss(g))[0] for _ in range(3)]


async def client(g):
    return [(await loss(g))[0] for _ in range(3)]


async def a_function_for_each_role(g):
    assert await asyncio.create_task(client(g) if g.rank else server(g)) == [g.size] * 3


async def one_rank_in_a_sub_task(g):
    for call in CALLS:
        await (asyncio.create_task(loss(g, call)) if g.rank == 1 else loss(g, call))
    assert (await (asyncio.wait_for(loss(g), 60) if g.rank == 0 else loss(g)))[0] == g.size


async def one_rank_in_a_thread(g):
    def blocking():
        return g.all_reduce(full(1)).wait()

    assert (await (asyncio.to_thread(blocking) if g.rank else loss(g)))[0] == g.size


async def labelled_calls_of_opposite_roles(g):
    async def produce():
        return (await g.all_reduce(full(1), label=f"from {g.rank == 0}"))[0]

    async def consume():
        return (await g.all_reduce(full(0), label=f"from {g.rank != 0}"))[0]

    order = (consume, produce) if g.rank else (produce, consume)
    assert await asyncio.gather(*(each() for each in order)) == [1, g.size - 1]


async def roles_in_each_subgroup(g):
    await a_function_for_each_role(await g.split(g.rank // 2))


PROGRAMS = [
    both_tasks_in_one_order,
    a_function_for_each_role,
    one_rank_in_a_sub_task,
    one_rank_in_a_thread,
    labelled_calls_of_opposite_roles,
    roles_in_each_subgroup,
]


def test_programs_of_fixed_order_work(ranks):
    group = ranks(4)
    for program in PROGRAMS:
        group.run(program)


@pytest.mark.parametrize("program", PROGRAMS)
async def test_they_work_with_ranks_as_tasks_of_one_process(url, job, program):

    async def rank(number):
        async with pgcomm.join(url, job=job, rank=number, size=4, timeout=60) as g:
            await program(g)

    async with asyncio.TaskGroup() as tasks:
        for number in range(4):
            tasks.create_task(rank(number))
