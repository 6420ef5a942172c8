"""A rank dies, freezes, raises, leaves or never comes: every other rank names it."""

import asyncio
import contextlib
import math
import os
import signal
import socket
import subprocess
import sys
import time

import numpy as np
import pytest

import pgcomm
from pgcomm._transport.listener import Listener
from tests.support.logs import captured
from tests.support.proxy import Proxy
from tests.support.ranks import hear, say

TRANSPORTS = pytest.mark.parametrize("env", [{}, {"PGCOMM_TRANSPORT": "tcp"}], ids=["shm", "tcp"])

OPERATIONS = {
    "small all_reduce": lambda g: g.all_reduce(np.ones(4)),
    "large all_reduce": lambda g: g.all_reduce(np.ones(2**19)),
    "broadcast": lambda g: g.broadcast(np.ones(2**17), root=1),
    "all_to_all": lambda g: g.all_to_all(np.ones((g.size, 100))),
    "objects": lambda g: g.all_gather_object("x"),
    "barrier": lambda g: g.barrier(),
    "commit": lambda g: g.commit(),
    "ring": lambda g: g.exchange(
        send=[(np.ones(2**14), (g.rank + 1) % g.size)], recv=[(np.ones(2**14), (g.rank - 1) % g.size)]
    ),
}


async def repeat(g, operation):
    await OPERATIONS[operation](g)
    say()
    while True:
        await OPERATIONS[operation](g)


def all_said(group):
    return [process.hear() for process in group]


@TRANSPORTS
@pytest.mark.parametrize("operation", OPERATIONS)
def test_a_killed_rank_is_named_by_all(ranks, env, operation):
    group = ranks(4, env=env)
    group.start(repeat, operation, liveness=600, timeout=600)
    all_said(group)
    victim = group.pop(2)
    victim.kill()
    for error in (process.error() for process in group):
        assert (type(error), error.ranks, error.pid) == (pgcomm.PeerError, [2], victim.pid)
        assert f"rank 2 ({error.host}, pid {victim.pid}) died" in str(error)


async def wait_for_a_key(g):
    say()
    await g.store.get("never")


def test_ranks_that_never_talked_to_the_dead_one_name_it(ranks):
    group = ranks(3)
    group.start(wait_for_a_key, liveness=600, timeout=600)
    all_said(group)
    group.pop(0).kill()
    assert [process.error().ranks for process in group] == [[0], [0]]


@TRANSPORTS
def test_a_frozen_rank_is_named_and_then_fenced_out(ranks, env):
    group = ranks(3, env=env)
    group.start(repeat, "large all_reduce", liveness=2)
    all_said(group)
    group[1].signal(signal.SIGSTOP)
    for error in (group[0].error(), group[2].error()):
        assert (type(error), error.ranks) == (pgcomm.PeerError, [1])
        assert "silent for 2 s" in str(error)
    group[1].signal(signal.SIGCONT)
    error = group[1].error()
    assert type(error) is pgcomm.ExpelledError
    assert "silent" in str(error) and "UTC" in str(error)


async def raise_on_rank_one(g):
    if g.rank == 1:
        async with asyncio.TaskGroup():
            raise KeyError("shard\x1b[2J 7")
    await g.all_reduce(np.ones(3))


def test_an_exception_is_shown_on_the_peers(ranks):
    group = ranks(3)
    group.start(raise_on_rank_one)
    for error in (group[0].error(), group[2].error()):
        assert (type(error), error.ranks) == (pgcomm.PeerError, [1])
        assert "raised KeyError: 'shard" in str(error) and "\x1b" not in str(error)


async def block_the_loop(g):
    if g.rank == 0:
        time.sleep(4)
    return (await g.all_reduce(np.ones(1)))[0]


def test_a_blocked_loop_is_not_a_dead_rank(ranks):
    assert ranks(2, env={"PGCOMM_TRANSPORT": "tcp"}).run(block_the_loop, liveness=2) == [2, 2]


async def count_barriers(g):
    for _ in range(10):
        say()
        await g.barrier()
        await g.all_reduce(np.ones(1))
        await g.commit()
    return g.commits


def test_a_cut_connection_to_the_daemon_is_no_death(daemon, ranks):
    with Proxy(daemon.host, daemon.port) as proxy:
        group = ranks(3)
        group.start(count_barriers, url=proxy.url)
        for _ in range(10):
            all_said(group)
            proxy.cut()
        assert [process.result() for process in group] == [10] * 3


async def fork_children(g):
    await g.all_reduce(np.ones(1))
    if g.rank == 0:
        if (child := os.fork()) == 0:
            try:
                g.all_reduce(np.ones(1)).wait()
            except pgcomm.Error as error:
                g.close().wait()
                os._exit("forked" not in str(error))
            os._exit(2)
        assert os.waitpid(child, 0)[1] == 0
    assert (await g.all_reduce(np.ones(1)))[0] == 2
    if g.rank == 0 and (child := os.fork()) == 0:
        time.sleep(100)
        os._exit(0)
    say(child if g.rank == 0 else None)
    await g.recv(np.ones(1), 1 - g.rank)


@TRANSPORTS
def test_a_forked_child_neither_ends_a_membership_nor_hides_a_death(ranks, env):
    group = ranks(2, env=env)
    group.start(fork_children, liveness=600, timeout=600)
    child = all_said(group)[0]
    try:
        group[0].signal(signal.SIGKILL)
        assert group[1].error().ranks == [0]
    finally:
        os.kill(child, signal.SIGKILL)


async def leave_early(g, operation, warm):
    if warm:
        await OPERATIONS[operation](g)
    while g.rank != 2:
        await OPERATIONS[operation](g)


@pytest.mark.parametrize("warm", [False, True])
@pytest.mark.parametrize("operation", ["small all_reduce", "broadcast", "barrier", "commit", "ring"])
def test_waiting_for_a_rank_that_left_names_it(ranks, operation, warm):
    group = ranks(3)
    group.start(leave_early, operation, warm, timeout=600)
    for error in (group[0].error(), group[1].error()):
        assert (type(error), error.ranks) == (pgcomm.PeerError, [2])
        assert "left the group" in str(error)


async def go_on_without_rank_two(g):
    if g.rank == 2:
        return await g.send(np.arange(3.0), 0)
    hear()
    pair = await g.subgroup([0, 1])
    x = await g.recv(np.empty(3), 2) if g.rank == 0 else np.ones(3)
    await pair.barrier()
    return list(await pair.all_reduce(x))


@TRANSPORTS
def test_leaving_in_good_order_disturbs_nobody(ranks, env):
    group = ranks(3, env=env)
    group.start(go_on_without_rank_two)
    group.pop().result()
    for process in group:
        process.tell()
    assert [process.result() for process in group] == [[1, 2, 3]] * 2


async def skip_one(g, operation):
    await g.all_reduce(np.ones(1), label="warm-up")
    if g.rank == 3:
        await g.store.get("never")
    await (g.barrier(timeout=1) if operation == "barrier" else g.all_reduce(np.ones(9), timeout=1))


@pytest.mark.parametrize("operation", ["barrier", "all_reduce"])
def test_a_timeout_names_the_absent_rank_and_what_it_did_last(ranks, operation):
    for error in ranks(4).errors(skip_one, operation):
        assert (type(error), error.ranks) == (pgcomm.GroupTimeout, [3])
        assert f"{operation} #1 timed out" in str(error)
        assert "last finished all_reduce #0 'warm-up' at " + __file__ in str(error)


def warn_sooner():
    pgcomm._membership.generation.EXPLAIN_AFTER = 0.6


async def wait_and_log(g):
    await g.all_reduce(np.ones(1))
    if g.rank == 1:
        await g.store.get("logged")
        await g.send(np.ones(1), 0)
        return await g.barrier()
    with captured() as lines:
        listening = g.recv(np.ones(1), 1, timeout=math.inf)
        await asyncio.sleep(1)
        quiet = lines.empty()
        waiting = g.barrier()
        line = await asyncio.to_thread(lines.get)
        await asyncio.sleep(1.5)
        once = lines.empty()
    await g.store.set("logged", b"")
    await asyncio.gather(listening, waiting)
    return quiet, line, once


def test_a_long_wait_logs_once_whom_it_waits_for_unless_it_has_no_deadline(ranks, url):
    group = ranks(2)
    group[0].call(warn_sooner)
    quiet, line, once = group.run(wait_and_log)[0]
    assert quiet and once
    assert line.count("in barrier #1") == 1 and "\\n" not in line and "\n" not in line
    assert f"rank 1 ({socket.gethostname()}, pid {group[1].pid})" in line
    assert line.endswith(f"To see more: pgcomm status --job={group.job} --stacks --url {url}")


def test_a_link_that_cannot_be_opened_names_both_ends_and_the_address(ranks):
    group = ranks(2, env={"PGCOMM_TRANSPORT": "tcp"})
    for process in group:
        process.call(advertise_a_closed_port)
    for error in group.errors(repeat, "small all_reduce"):
        assert (type(error), error.ranks, error.ends) == (pgcomm.TransportError, [], [0, 1])
        assert f"pid {group[0].pid}" in str(error) and f"pid {group[1].pid}" in str(error)
        assert "cannot connect to 127.0.0.1:" in str(error)


_closed_ports = []


def advertise_a_closed_port():
    _closed_ports.append(socket.socket())
    _closed_ports[0].bind(("127.0.0.1", 0))
    Listener._listen_tcp = lambda *_: _closed_ports[0].getsockname()[1]


SCRIPT = """
import sys, pgcomm
g = pgcomm.blocking.join(sys.argv[1], job=sys.argv[2], rank=1, size=2)
g.barrier()
if sys.argv[3] == "raise":
    raise OSError("disk full")
"""


@pytest.mark.parametrize(
    ("ending", "text"), [("raise", "raised OSError: disk full"), ("end", "left the group")]
)
def test_a_script_that_never_closes_still_tells_its_peers(url, job, ending, text):
    command = [sys.executable, "-c", SCRIPT, url, job, ending]
    with (
        subprocess.Popen(command, stderr=subprocess.DEVNULL),
        pgcomm.blocking.join(url, job=job, rank=0, size=2) as g,
    ):
        g.barrier()
        with pytest.raises(pgcomm.PeerError, match=text):
            g.barrier()


async def wait_among_receives(g, operation):
    await g.barrier()
    if g.rank == 2:
        await g.store.get("never")
    for tag in range(1, 100):
        g.recv(np.empty(1), (g.rank + 1) % g.size, tag)
    ring = {
        "send": [(np.ones(2**14), (g.rank + 1) % g.size)],
        "recv": [(np.ones(2**14), (g.rank - 1) % g.size)],
    }
    await (g.exchange(**ring, timeout=2) if operation == "ring" else g.all_reduce(np.ones(1), timeout=2))
    await g.store.get("never")


@pytest.mark.parametrize("operation", ["ring", "all_reduce"])
def test_a_timeout_blames_only_the_rank_that_is_missing(ranks, operation):
    for error in ranks(4).errors(wait_among_receives, operation):
        assert (type(error), error.ranks) == (pgcomm.GroupTimeout, [2])


async def raise_in_a_subgroup(g):
    with contextlib.suppress(KeyError):
        async with await g.subgroup([0, 1]) as sub:
            if g.rank == 0:
                raise KeyError("shard")
            await sub.barrier()
    await g.barrier()


def test_an_exception_that_leaves_a_subgroup_ends_the_generation(ranks):
    for error in ranks(2).errors(raise_in_a_subgroup, timeout=600):
        assert error.ranks == [0] and "raised KeyError" in str(error)
