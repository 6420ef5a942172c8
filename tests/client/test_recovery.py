"""Joining, committing and regrouping, with processes that come and go."""

import asyncio
import gc
import os
import signal
import threading
from collections import Counter

import numpy as np
import psutil
import pytest

import pgcomm
from tests.support.daemon import Daemon
from tests.support.ranks import hear, say


async def test_a_rank_that_never_starts_is_named(url, job):
    joins = [pgcomm.join(url, job=job, rank=rank, size=4, join_timeout=1) for rank in (0, 2)]
    for error in await asyncio.gather(*joins, return_exceptions=True):
        assert (type(error), error.ranks) == (pgcomm.GroupTimeout, [1, 3])
        assert "ranks 1,3 never arrived" in str(error)


async def test_a_later_claim_is_refused_and_the_first_comer_unharmed(url, job):
    def join(rank, size=2, **more):
        return pgcomm.join(url, job=job, rank=rank, size=size, **more)

    first, second = await asyncio.gather(join(0, run_id="a"), join(1))
    with pytest.raises(pgcomm.JoinError, match=f"rank 1 is held by a live process .*pid {os.getpid()}"):
        await join(1)
    with pytest.raises(pgcomm.JoinError, match="size 3, but rank 0 .* size 2"):
        await join(2, size=3)
    await asyncio.gather(first.barrier(), second.barrier())
    await asyncio.gather(first.close(), second.close())


async def again_and_again(url, job, rank):
    generations = []
    for _ in range(20):
        async with pgcomm.join(url, job=job, rank=rank, size=3) as g:
            assert await g.store.add(f"fresh/{rank}") == 1
            generations.append((g.generation, int((await g.all_reduce(np.ones(1)))[0])))
    return generations


def test_one_name_serves_one_group_after_another(url, job, ranks):
    group = ranks(3)
    for rank, process in enumerate(group):
        process.start(again_and_again, url, job, rank)
    assert [process.result() for process in group] == [[(number, 3) for number in range(20)]] * 3


async def train(url, job, until, **join):
    """The loop of the manual. Its state is the number of steps, and whether any rank has seen `until`."""
    state = np.zeros(2)
    async with pgcomm.join(url, job=job, **join) as g:
        in_step = False
        while not (in_step and state[1]):
            try:
                if not in_step:
                    await g.broadcast(state, root=min(set(range(g.size)) - set(g.newcomers), default=0))
                    in_step = True
                    assert state[0] == g.commits
                    say((g.rank, g.size, g.newcomers))
                step = await g.all_reduce(np.array([1 / g.size, os.path.exists(until)]))
                await g.commit()
                state += np.ceil(step.round(6))
                if not g.waiting:
                    continue
            except pgcomm.GroupError:
                pass
            old, g, in_step = g, await g.regroup(), False
            with pytest.raises(pgcomm.GroupError):
                await old.barrier()
        return g.commits, state[0]


def finish(stop, processes):
    stop.touch()
    results = [process.result() for process in processes]
    assert results == [(results[0][0],) * 2] * len(processes)


def test_an_elastic_group_closes_ranks_and_admits_newcomers(url, job, spawn, tmp_path):
    def start():
        process = spawn()
        process.start(train, url, job, tmp_path / "stop", min_size=2, max_size=3, settle=60)
        return process

    seats = {process.hear()[0]: process for process in [start() for _ in range(3)]}
    seats.pop(0).kill()
    assert [seats[1].hear(), seats[2].hear()] == [(0, 2, []), (1, 2, [])]
    group = [seats[1], seats[2], start()]
    assert [process.hear() for process in group] == [(rank, 3, [2]) for rank in range(3)]
    finish(tmp_path / "stop", group)


def test_replacements_take_the_places_of_two_dead_ranks(url, job, spawn, tmp_path):
    def start(rank):
        process = spawn()
        process.start(train, url, job, tmp_path / "stop", rank=rank, size=3, liveness=600)
        return process

    group = [start(rank) for rank in range(3)]
    assert [process.hear() for process in group] == [(rank, 3, [0, 1, 2]) for rank in range(3)]
    group[0].kill()
    group[2].kill()  # a second failure, before the first has been made good
    group[0], group[2] = start(0), start(2)
    assert [process.hear() for process in group] == [(rank, 3, [0, 2]) for rank in range(3)]
    finish(tmp_path / "stop", group)


@pytest.mark.parametrize(
    ("elastic", "fate"), [(False, signal.SIGKILL), (False, signal.SIGSTOP), (True, signal.SIGKILL)]
)
def test_a_job_whose_ranks_are_all_lost_starts_again(url, job, spawn, tmp_path, elastic, fate):
    for run in ("first", "second"):
        group = [spawn(), spawn()]
        for rank, process in enumerate(group):
            terms = {"min_size": 2, "max_size": 2} if elastic else {"rank": rank, "size": 2, "run_id": run}
            process.start(train, url, job, tmp_path / "stop", liveness=600, **terms)
        assert [process.hear()[1:] for process in group] == [(2, [0, 1])] * 2
        if run == "first":
            for number in (signal.SIGSTOP, fate):
                for process in group:
                    process.signal(number)
    finish(tmp_path / "stop", group)


async def regroup_unless_last(url, job):
    async with pgcomm.join(url, job=job, min_size=1, max_size=3, settle=60, join_timeout=3) as g:
        say(g.rank)
        if g.rank == 2:
            hear()
        return (await g.regroup()).size


def test_a_member_that_does_not_regroup_is_expelled(url, job, ranks):
    group = ranks(3)
    for process in group:
        process.start(regroup_unless_last, url, job)
    seats = {process.hear(): process for process in group}
    assert [seats[0].result(), seats[1].result()] == [2, 2]
    seats[2].tell()
    error = seats[2].error()
    assert type(error) is pgcomm.ExpelledError and "did not regroup within 3 s" in str(error)


async def commit_a_message(g):
    x = np.full(2**22, float(g.rank))
    listening = g.channel("control").recv(np.empty(1), g.rank)
    moving = g.send(x, 0) if g.rank else g.recv(x, 1)
    await g.commit()
    assert moving.done() and listening.cancel()
    return x[-1]


def test_a_commit_waits_for_receives_except_on_channels(ranks):
    assert ranks(2).run(commit_a_message) == [1, 1]


async def cancel_a_commit(g):
    if g.rank == 1:
        await g.store.get("never")
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(g.commit(), 0.1)
    await g.regroup()


def test_a_cancelled_commit_ends_the_membership(ranks):
    own, peers = ranks(2).errors(cancel_a_commit)
    assert type(own) is pgcomm.ExpelledError and "outcome is unknown" in str(own)
    assert (type(peers), peers.ranks) == (pgcomm.PeerError, [0])


async def outlive_the_daemon(g):
    await g.all_reduce(np.ones(1))
    say()
    hear()
    assert (await g.all_reduce(np.ones(1)))[0] == 2
    await g.commit(timeout=0.1)


def test_without_the_daemon_links_go_on_and_a_commit_says_why_it_cannot(ranks):
    with Daemon() as daemon:
        group = ranks(2)
        group.start(outlive_the_daemon, url=daemon.url)
        for process in group:
            process.hear()
    for process in group:
        process.tell()
    for error in (process.error() for process in group):
        assert type(error) is pgcomm.ServerError and daemon.url in str(error)


def holdings():
    for thread in threading.enumerate():
        if thread.name == "pgcomm":
            thread.join(30)
    gc.collect()
    with open("/proc/self/maps") as maps:
        segments = maps.read().count("memfd:pgcomm")
    kinds = [type(each) for each in gc.get_objects() if str(type(each).__module__).startswith("pgcomm")]
    kept = Counter(kind.__name__ for kind in kinds if kind.__name__ != "Signature")  # those are cached
    return psutil.Process().num_fds(), threading.active_count(), len(asyncio.all_tasks()), segments, kept


async def come_and_go(url, job, rank, rounds):
    seen = []
    for count in (3, rounds):
        for number in range(count):
            async with pgcomm.join(url, job=job, rank=rank, size=2) as g:
                await g.all_reduce(np.ones(1))
                if number % 50 == 0:
                    await g.store.set("k", b"v")
                    await g.barrier()
                    await (await g.regroup()).barrier()
        del g
        seen.append(holdings())
    return seen


def test_nothing_leaks_over_a_thousand_joins(url, job, ranks):
    group = ranks(2)
    for rank, process in enumerate(group):
        process.start(come_and_go, url, job, rank, 1000)
    for before, after in (process.result() for process in group):
        assert before == after and after[1:4] == (1, 1, 0)


async def make_and_free_subgroups(g):
    counts = []
    for _ in range(30):
        async with await g.subgroup([1, 0]) as sub:
            await sub.all_reduce(np.ones(1))
            await sub.channel("c").exchange(send=[(np.ones(1), g.rank)], recv=[(np.ones(1), g.rank)])
        await g.all_reduce(np.ones(1))
        counts.append(psutil.Process().num_fds())
        await g.all_reduce(np.ones(1))
    return counts


def test_a_closed_subgroup_frees_its_links(ranks):
    for counts in ranks(2).run(make_and_free_subgroups):
        assert min(counts[-5:]) <= counts[0]


async def cancel_a_finished_commit(g):
    commit = g.commit()
    if g.rank == 0:
        task = asyncio.create_task(commit)
        hear()  # the loop is busy, and the commit goes through meanwhile
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        await g.regroup()
    await commit


def test_a_commit_that_its_caller_never_hears_of_ends_the_membership(ranks):
    group = ranks(2)
    group.start(cancel_a_finished_commit)
    group[1].result()
    group[0].tell()
    assert type(group[0].error()) is pgcomm.ExpelledError


async def cancel_and_regroup_while_another_thread_waits(g):
    for _ in range(10):
        if g.rank == 1:
            with pytest.raises(pgcomm.PeerError, match="cancelled in barrier"):
                await g.store.get("never")
            g = await g.regroup()
            continue
        barrier = g.barrier()
        waiting = asyncio.get_running_loop().run_in_executor(None, barrier.wait)
        barrier.cancel()
        g = await g.regroup()
        with pytest.raises(asyncio.CancelledError):
            await waiting
    return g.generation


def test_a_cancel_stays_the_cause_when_a_regroup_follows_at_once(ranks):
    assert ranks(2).run(cancel_and_regroup_while_another_thread_waits) == [10, 10]
