"""Order, messages, channels, subgroups, objects and bad arguments."""

import array
import asyncio
import socket
import threading

import numpy as np
import psutil
import pytest

import pgcomm
from pgproto import messages as m


@pytest.fixture
async def alone(url, job):
    async with pgcomm.join(url, job=job, rank=0, size=1) as g:
        yield g


async def order_is_fixed_at_the_call(g):
    arrays = [np.full(size, float(size)) for size in (3, 2**18, 5, 2**16)]
    works = [g.all_reduce(x) for x in arrays]
    results = await asyncio.gather(*works[:: -1 if g.rank else 1])
    assert results[-1 if g.rank else 0] is arrays[0] is await works[0]
    async with asyncio.TaskGroup() as tasks:
        twice = [tasks.create_task(works[1]) for _ in range(2)]
    assert all(task.result() is arrays[1] for task in twice)
    return [set(x) for x in arrays]


def test_order_is_fixed_at_the_call(ranks):
    assert ranks(2).run(order_is_fixed_at_the_call) == [[{6}, {2**19}, {10}, {2**17}]] * 2


async def count_turns(g):
    turns = 0

    async def other_task():
        nonlocal turns
        while True:
            turns += 1
            await asyncio.sleep(0)

    task = asyncio.create_task(other_task())
    while turns < 3:
        await g.all_reduce(np.ones(1))
    task.cancel()


async def test_operations_that_finish_at_once_give_the_loop_turns(alone):
    await count_turns(alone)


async def tags(g):
    sizes = {1: 3, 2: 2**17, 3: 2**17}
    if g.rank == 0:
        sends = [g.send(np.full(sizes[tag], 10.0 * tag + turn), 1, tag) for turn in (0, 1) for tag in sizes]
        await g.all_reduce(np.ones(1))
        await asyncio.gather(*sends)
        return await g.send(np.ones(1), 1, tag=-5)
    last = g.recv(np.empty(1), 0, tag=-5)
    await g.all_reduce(np.ones(1))  # neither a waiting receive nor a waiting send holds it up
    received = [set(await g.recv(np.empty(sizes[tag]), 0, tag)) for tag in (3, 3, 1, 2, 2, 1)]
    await last
    return received


@pytest.mark.parametrize("env", [{}, {"PGCOMM_TRANSPORT": "tcp"}], ids=["shm", "tcp"])
def test_messages_are_ordered_per_tag(ranks, env):
    assert ranks(2, env=env).run(tags)[1] == [{30}, {31}, {10}, {20}, {21}, {11}]


async def subgroups(g):
    facts = {}
    if g.rank in (3, 1):
        sub = await g.subgroup([3, 1])
        assert sub is await g.subgroup((3, 1)) and sub is not await g.subgroup([3, 1], name="other")
        facts["sub"] = (
            sub.rank,
            list(await sub.all_gather(np.array(g.rank))),
            await sub.broadcast_object(g.rank),
        )
        assert [member.pid for member in await sub.members()] == [(await g.members())[r].pid for r in (3, 1)]
        await sub.store.set("mine", b"")
    row = await g.split(None if g.rank == 4 else g.rank // 2, key=-g.rank)
    if row is not None:
        single = await row.subgroup([row.rank])
        facts["row"] = (await row.channel("c").all_gather_object(g.rank), single.size)
    await g.barrier()
    assert await g.store.keys() == []
    return facts


def test_subgroups_keep_the_order_of_their_ranks(ranks):
    assert ranks(5).run(subgroups) == [
        {"row": ([1, 0], 1)},
        {"row": ([1, 0], 1), "sub": (1, [3, 1], 3)},
        {"row": ([3, 2], 1)},
        {"row": ([3, 2], 1), "sub": (0, [3, 1], 3)},
        {},
    ]


async def test_buffers_and_read_only_inputs(alone):
    floats = array.array("f", [1, 2])
    assert await alone.all_reduce(floats) is floats
    assert (await alone.all_gather(b"ab")).tolist() == [[97, 98]]
    assert (await alone.all_gather(np.broadcast_to(np.int8(3), (2,)))).tolist() == [[3, 3]]


async def test_bad_arguments_say_what_to_change(alone):
    g, x = alone, np.ones((1, 4), "f")
    folded = np.lib.stride_tricks.as_strided(x, (2, 3), (4, 4))
    cycle = []
    cycle.append(cycle)
    for error, text, call in [
        (TypeError, "wrap it in numpy.array", lambda: g.all_reduce([1.0])),
        (TypeError, "cannot travel", lambda: g.all_reduce(np.array([None]))),
        (TypeError, "lose its mask", lambda: g.all_reduce(np.ma.ones(2))),
        (TypeError, "'avg' of int64 arrays: use 'sum'", lambda: g.all_reduce(np.arange(2), "avg")),
        (TypeError, "'sum' of bool arrays: use 'max'", lambda: g.all_reduce(x > 0)),
        (TypeError, "no order", lambda: g.all_reduce(x * 1j, "min")),
        (TypeError, "convert it first", lambda: g.all_reduce(np.zeros(2, "S1"))),
        (TypeError, "out has dtype float64, but x has float32", lambda: g.all_reduce(x, out=np.ones((1, 4)))),
        (TypeError, "root must be an integer", lambda: g.broadcast(x, root=0.0)),
        (TypeError, "label must be a str", lambda: g.barrier(label=1)),
        (TypeError, r"\(array, rank\) pairs", lambda: g.exchange(send=[x])),
        (TypeError, "type range cannot travel", lambda: g.all_gather_object(range(1))),
        (TypeError, "or in itself", lambda: g.broadcast_object(cycle)),
        (ValueError, "op must be one of", lambda: g.reduce(x, op="mean")),
        (ValueError, "root is 1, but this group has ranks 0 to 0", lambda: g.gather(x, root=1)),
        (ValueError, "dst is -1", lambda: g.send(x, -1)),
        (ValueError, "x is read-only", lambda: g.all_reduce(b"ab")),
        (ValueError, "x is read-only", lambda: g.all_reduce(np.float32(1))),
        (ValueError, "x overlaps itself", lambda: g.all_reduce(folded)),
        (ValueError, "out overlaps x", lambda: g.all_reduce(x[0, :3], out=x[0, 1:])),
        (ValueError, "out overlaps x", lambda: g.all_to_all(x, out=x)),
        (ValueError, "this rank's slice", lambda: g.all_gather(x[0, ::-1], out=x)),
        (ValueError, "overlaps another", lambda: g.exchange(send=[(x, 0)], recv=[(x, 0)])),
        (ValueError, r"must have \(1, 1, 4\) or \(1, 4\)", lambda: g.all_gather(x, out=x[0].copy())),
        (ValueError, "first dimension must be the group's size", lambda: g.reduce_scatter(x[0])),
        (ValueError, "one array for each", lambda: g.all_to_all_v([x, x])),
        (ValueError, "timeout must be", lambda: g.barrier(timeout=-1)),
        (ValueError, "twice", lambda: g.subgroup([0, 0])),
        (ValueError, "only members", lambda: g.subgroup([])),
        (ValueError, "0 <= rank < size", lambda: pgcomm.join(job="j", rank=2, size=2)),
        (ValueError, "either rank and size", lambda: pgcomm.join(job="j", rank=0, min_size=1, max_size=2)),
    ]:
        with pytest.raises(error, match=text):
            call()
    assert (await g.all_reduce(x) == 1).all()


async def test_a_closed_group_finishes_its_work_and_then_refuses(url, job):
    groups = await asyncio.gather(*(pgcomm.join(url, job=job, rank=rank, size=2) for rank in range(2)))
    arrays = [np.ones(2**18), np.ones(2**18)]
    groups[0].all_reduce(arrays[0])
    closing = groups[0].close()
    groups[1].all_reduce(arrays[1])
    await asyncio.gather(closing, groups[1].close(), groups[1].close())
    assert all((x == 2).all() for x in arrays)
    with pytest.raises(pgcomm.Error, match="closed"):
        await groups[0].barrier()


async def visited_by_strangers(g):
    (port,) = [each.laddr.port for each in psutil.Process().net_connections() if each.status == "LISTEN"]
    for junk in (b"GET / HTTP/1.1\r\n\r\n" * 9, bytes(80), b""):
        with socket.create_connection(("127.0.0.1", port)) as stranger:
            stranger.sendall(junk)
            if junk == bytes(80):  # a well-formed knock, without the generation's secret
                assert len(stranger.makefile("rb").read()) == 36
    return (await g.all_reduce(np.ones(1)))[0]


def test_a_stranger_gets_no_link_and_disturbs_nobody(ranks):
    assert ranks(2, env={"PGCOMM_TRANSPORT": "tcp"}).run(visited_by_strangers) == [2, 2]


def from_threads(g):
    sums = {}

    def reduce(name):
        sums[name] = [g.channel(name).all_reduce(np.full(2**size, len(name)))[0] for size in range(18)]

    threads = [threading.Thread(target=reduce, args=(name,)) for name in ("a", "bb", "ccc")]
    for thread in threads:
        thread.start()
    work = g.all_gather(np.array(g.rank), wait=False)
    for thread in threads:
        thread.join()
    g.store.set(f"rank/{g.rank}", b"")
    changes = g.store.watch("rank/")
    assert {next(changes).key, next(changes).key} == {"rank/0", "rank/1"}
    assert g.split(0) is not None and len(g.members()) == 2
    g.commit()
    g = g.regroup()
    return sums, work.wait().tolist(), g.generation, g.commits


def test_the_blocking_interface_serves_several_threads(ranks):
    assert (
        ranks(2).run(from_threads) == [({"a": [2] * 18, "bb": [4] * 18, "ccc": [6] * 18}, [0, 1], 1, 1)] * 2
    )


async def test_the_blocking_interface_works_inside_a_running_loop(url, job):
    with (
        pgcomm.blocking.connect(url, job=job) as store,
        pgcomm.blocking.join(url, job=job, rank=0, size=1) as g,
    ):
        g.barrier()
        assert store.add("n", 2) == 2


@pytest.mark.parametrize("name", ["Group", "Channel", "Store"])
def test_the_blocking_interface_lacks_nothing(name):
    def public(kind):
        return {attribute for attribute in dir(kind) if not attribute.startswith("_")}

    assert public(getattr(pgcomm.blocking, name)) == public(getattr(pgcomm, name))


async def many_receives(g, count):
    if g.rank == 0:
        await g.barrier()
        for number in [*range(0, count, 2), *range(count - 1, 0, -2)]:
            await g.send(np.array(number), 1, tag=number)
        return await g.barrier()
    receives = [g.recv(np.array(-1), 0, tag=number) for number in range(-1, count + 1)]
    receives.pop(0).cancel()
    await g.barrier()
    receives.pop().cancel()
    received = [int(await receive) for receive in receives]
    await g.barrier()
    return received


@pytest.mark.parametrize("env", [{}, {"PGCOMM_TRANSPORT": "tcp"}], ids=["shm", "tcp"])
def test_thousands_of_receives_can_wait_at_once(ranks, env):
    assert ranks(2, env=env).run(many_receives, 4000)[1] == list(range(4000))


async def test_closing_in_any_order_ends_everything(url, job):
    g = await pgcomm.join(url, job=job, rank=0, size=1)
    sub = await g.subgroup([0])
    watching = asyncio.ensure_future(anext(sub.store.watch(), "ended"))
    await sub.barrier()
    await g.close()
    await sub.close()
    assert await watching == "ended"


async def test_cancelling_close_cancels_the_pending_work(url, job):
    g = await pgcomm.join(url, job=job, rank=0, size=1)
    works = [g.store.get("never"), g.recv(np.empty(1), 0)]
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(g.close(), 0.1)
    assert all(work.done() for work in works)


async def test_an_operation_counts_as_started_while_it_moves_data(alone):
    work = alone.all_gather(np.zeros(2**24)[::2])
    started = alone._generation.reports.answer(m.Inquire(1)).waiting
    assert work.done() or [step.signature["operation"] for step in started] == ["all_gather"]
    await work
