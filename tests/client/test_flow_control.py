"""Small sends need no receive until the receiver's room is used up. Then they wait, with a deadline."""

import asyncio
import contextlib
import itertools
import sys

import numpy as np
import psutil
import pytest

import pgcomm
from tests.support.ranks import say

KIB, MIB = 2**10, 2**20
ROOM = 8 * MIB
transports = pytest.mark.parametrize("env", [{}, {"PGCOMM_TRANSPORT": "tcp"}], ids=["shm", "tcp"])


async def flood(g, nbytes):
    x, sent, before = np.ones(nbytes, "B"), 0, psutil.Process().memory_info().rss
    await (g.recv(x, 0) if g.rank else g.send(x, 1))
    try:
        if g.rank == 1:
            await g.recv(x, 0, tag=1)
        while sent < 10 * ROOM:
            await g.send(x, 1, timeout=1)
            sent += nbytes
    finally:
        say((sent, psutil.Process().memory_info().rss - before))


@transports
@pytest.mark.parametrize("nbytes", [8, 32 * KIB])
def test_a_flood_stops_at_the_cap_and_the_wait_says_why(ranks, env, nbytes):
    sender, receiver = group = ranks(2, env=env)
    group.start(flood, nbytes)
    (sent, _), (_, growth) = sender.hear(), receiver.hear()
    assert min(ROOM * 0.9, 10_000 * nbytes) < sent <= ROOM
    assert growth < 2 * ROOM
    for process in group:
        error = process.error()
        assert type(error) is pgcomm.GroupTimeout
        assert all(word in str(error) for word in ("send", "tag 0", "recv", "tag 1")), error


async def send_before_any_receive(g, count, nbytes, channels, rounds):
    lanes = [g, *(g.channel(str(number)) for number in range(channels))]
    rows = np.arange(count * nbytes // 8).reshape(count, -1)
    for _ in range(rounds):
        for lane, row in itertools.product(lanes, rows):
            await lane.send(row, (g.rank + 1) % g.size)
        await g.barrier()
        for lane, row in itertools.product(lanes, rows):
            assert (await lane.recv(np.empty_like(row), (g.rank - 1) % g.size) == row).all()


@transports
def test_small_sends_then_a_barrier_then_the_receives(ranks, env):
    group = ranks(2, env=env)
    for case in [(10, 8, 0, 3), (3000, 8, 0, 3), (200, 32 * KIB, 1, 1)]:
        group.run(send_before_any_receive, *case)


async def free_the_room_of_waiting_sends(g):
    rows = np.arange(300 * 4 * KIB).reshape(300, -1)  # of 32 KiB, and 256 would fill the room
    if g.rank == 0:
        await asyncio.gather(*(g.send(row, 1) for row in rows), g.send(np.ones(1), 1, tag=1))
        return await g.barrier()
    await g.recv(np.ones(1), 0, tag=1)  # by now all are offered
    for number, row in enumerate(rows):
        if number == 200:
            await g.barrier()
        assert (await g.recv(np.empty_like(row), 0) == row).all()


@transports
def test_a_waiting_send_goes_once_there_is_room_again(ranks, env):
    group = ranks(2, env=env)
    group.run(free_the_room_of_waiting_sends, timeout=20)
    group.run(send_before_any_receive, 200, 32 * KIB, 1, 3, timeout=20)


async def overtake_a_full_mailbox(g):
    rows = np.arange(3 * ROOM // 8).reshape(-1, 4 * KIB // 8)
    if g.rank == 0:
        works = [g.send(row, 1) for row in rows]
        await g.send(np.ones(1), 1, tag=1)
        waiting = sum(not work.done() for work in works)
        await g.barrier()
        return waiting / len(rows)
    await g.recv(np.ones(1), 0, tag=1)
    await g.barrier()
    for row in rows:
        assert (await g.recv(np.empty_like(row), 0) == row).all()


@transports
def test_sends_past_the_cap_keep_their_order_and_hold_up_no_other_tag(ranks, env):
    assert ranks(2, env=env).run(overtake_a_full_mailbox)[0] >= 2 / 3


@contextlib.contextmanager
def counting_lines():
    lines = itertools.count()

    def trace(*_):
        next(lines)
        return trace

    sys.settrace(trace)
    try:
        yield lines
    finally:
        sys.settrace(None)


PARTS = {"rows": list, "columns": lambda a: list(a.reshape(2, -1).T)}


async def lines_for_an_exchange(g, parts, count):
    peer, ours, theirs = 1 - g.rank, np.arange(2.0 * count).reshape(-1, 2), np.zeros((count, 2))
    pairs = [[(part, peer) for part in PARTS[parts](each)] for each in (ours, theirs)]
    with counting_lines() as lines:
        work = g.exchange(*pairs)
    await asyncio.wait_for(work, 60)
    assert (theirs == ours).all()
    return next(lines)


@pytest.mark.parametrize("parts", PARTS)
def test_starting_an_exchange_is_not_quadratic(ranks, parts):
    group = ranks(2)
    few, many = (group.run(lines_for_an_exchange, parts, count)[0] for count in (100, 800))
    assert many < 12 * few
