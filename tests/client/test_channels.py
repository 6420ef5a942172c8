"""Channels and subgroups by the thousand, their closing, and the spellings of their names."""

import asyncio
import contextlib
import enum
import resource
import socket
import time
from unittest import mock

import numpy as np
import psutil
import pytest

import pgcomm
from pgcomm._transport.link_manager import LinkManager
from tests.support.ranks import hear, say

transports = pytest.mark.parametrize("env", [{}, {"PGCOMM_TRANSPORT": "tcp"}], ids=["shm", "tcp"])


def allow_descriptors(count):
    resource.setrlimit(resource.RLIMIT_NOFILE, (count, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))


async def use_many_channels(g):
    channels = [g.channel(f"{number:0100}") for number in range(8000)]
    for channel in channels:
        await channel.all_reduce(np.ones(1))
    waiting = [channel.recv(np.ones(1), 0) for channel in channels[:100]]
    say()
    hear()
    for work in waiting:
        work.cancel()
    return (await g.all_reduce(np.ones(1)))[0]


def test_a_rank_that_has_used_8000_channels_keeps_its_place(ranks):
    (process,) = group = ranks(1)
    group.start(use_many_channels)
    process.hear()
    with pytest.raises(pgcomm.JoinError, match=f"held by a live process .*pid {process.pid}"):
        pgcomm.blocking.join(group.url, job=group.job, rank=0, size=1, join_timeout=20)
    process.tell()
    assert process.result() == 1


async def close_channels(g):
    allow_descriptors(psutil.Process().num_fds() + 20)
    peer = 1 - g.rank
    for number in range(60):
        x, y = np.full(3, number), np.zeros(3, int)
        async with g.channel(str(number % 7)) as channel:
            assert channel is g.channel(str(number % 7))
            works = [channel.exchange([(x.copy(), peer)], [(y, peer)]), channel.all_reduce(x)]
        assert all(work.done() for work in works) and (x == 2 * number).all() and (y == number).all()
        with pytest.raises(pgcomm.Error, match="closed"):
            await channel.all_reduce(x)
        await channel.close()


@transports
def test_closing_a_channel_finishes_its_work_and_frees_its_links_and_its_name(ranks, env):
    ranks(2, env=env).run(close_channels)


def close_blocking_channels(g):
    with g.channel("a") as first:
        first.barrier()
    with pytest.raises(pgcomm.Error, match="closed"):
        first.barrier()
    second = g.channel("a")
    work = second.all_reduce(np.ones(1), wait=False)
    second.close()
    return work.done(), work.wait()[0], g.all_reduce(np.ones(1))[0]


def test_a_blocking_channel_closes_too(ranks):
    assert ranks(2).run(close_blocking_channels) == [(True, 2, 2)] * 2


async def close_too_soon(g, operation):
    channel = g.channel("c")
    await channel.all_reduce(np.ones(1))
    if g.rank == 1:
        await channel.close()
        await g.store.get("never")
    elif operation == "barrier":
        await channel.barrier()
    else:
        await (channel.recv(np.ones(1), 1) if operation == "recv" else channel.all_reduce(np.ones(1)))


@pytest.mark.parametrize("operation", ["all_reduce", "barrier", "recv"])
def test_waiting_on_a_channel_that_the_peer_has_closed_is_an_error(ranks, operation):
    for error in ranks(2).errors(close_too_soon, operation, timeout=600):
        assert (type(error), error.ranks) == (pgcomm.PeerError, [1])
        assert operation in str(error) and "channel 'c'" in str(error)


async def listen_on_many_channels(g):
    allow_descriptors(2000)
    channels = [g.channel(str(number)) for number in range(1000)]
    waiting = [channel.recv(np.zeros(1), 0) for channel in channels if g.rank]
    for number in range(100):
        assert (await g.all_reduce(np.full(1, number)))[0] == 2 * number
    assert not any(work.done() for work in waiting)
    await g.barrier()
    if g.rank == 0:
        await asyncio.gather(*(each.send(np.full(1, float(i)), 1) for i, each in enumerate(channels)))
    return [(await work)[0] for work in waiting]


def test_a_thousand_idle_receives_hold_up_nothing_and_all_wake(ranks):
    assert ranks(2).run(listen_on_many_channels)[1] == list(range(1000))


async def run_out_of_descriptors(g, limited, spare):
    if g.rank in limited:
        allow_descriptors(psutil.Process().num_fds() + spare)
    for number in range(100):
        await (await g.subgroup(range(g.size), str(number))).all_to_all(np.ones(g.size))


@transports
def test_running_out_of_descriptors_names_the_limit(ranks, env):
    group = ranks(4, env=env)
    for limited, spare in [(range(4), 20), ([0], 21), ([3], 22), ([1], 0)]:
        for error in group.errors(run_out_of_descriptors, limited, spare, timeout=600):
            assert "ulimit -n" in str(error) and "firewall" not in str(error), (limited, error)
        for process in group:
            process.call(allow_descriptors, 1024)


async def dial_with_the_last_descriptor(g):
    await g.all_reduce(np.ones(1))
    explain = LinkManager._cannot_connect

    def explain_late(*arguments):
        time.sleep(0.2)  # the peer has every chance to report first
        return explain(*arguments)

    with mock.patch.object(LinkManager, "_cannot_connect", explain_late), contextlib.ExitStack() as taken:
        if g.rank == 0:
            allow_descriptors(256)
            with socket.socket(), contextlib.suppress(OSError):
                while True:
                    taken.enter_context(socket.socket())
        else:
            await g.barrier()  # so that rank 0 dials
        await asyncio.gather(g.recv(np.ones(1), 1 - g.rank), *([] if g.rank else [g.barrier()]))


def test_a_link_that_only_one_end_could_set_up_names_the_limit_at_both(ranks):
    for error in ranks(2).errors(dial_with_the_last_descriptor):
        assert "ulimit -n" in str(error)


class Name(str, enum.Enum):  # noqa: UP042, since this kind prints as "Name.A"
    A = "a"
    MAX = "max"


async def spell_differently(g):
    word, number = [(str, int), (np.str_, np.int64), (Name, np.uint8)][g.rank]
    lanes = [
        g.channel(word("a")),
        await g.subgroup(map(number, range(3)), word("a")),
        await g.split(word("a"), number(0), label=word("a")),
        await g.split(number(1)),
    ]
    assert lanes[0] is g.channel("a") and lanes[1] is await g.subgroup([0, 1, 2], "a")
    for lane in lanes * 2:
        assert (await lane.all_reduce(np.full(1, g.rank), word("max"), label=word("a")))[0] == 2
        assert (await lane.broadcast(np.full(1, g.rank), number(1)))[0] == 1
        assert await lane.broadcast_object(g.rank, number(1), label=word("a")) == 1
        await lane.barrier(label=word("a"))
        sending = lane.send(np.full(1, g.rank), number((g.rank + 1) % 3), number(5), label=word("a"))
        before = (g.rank - 1) % 3
        assert (await lane.recv(np.full(1, 9), number(before), number(5), label=word("a")))[0] == before
        await sending


def test_equal_names_and_numbers_of_other_types_are_the_same(ranks):
    ranks(3).run(spell_differently)
