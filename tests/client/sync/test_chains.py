"""Subscribers on other hosts pass a version on to each other."""

import os
import signal

import numpy as np
import pytest

import pgcomm
from pgcomm._sync.weights.publishing import chains
from pgcomm._sync.weights.subscribing import reception
from tests.client.sync.states import assert_same
from tests.client.sync.traffic import OVER_TCP, counting
from tests.support.ranks import say

SIZE = 2**21
NBYTES = 5 * 4 * SIZE


def model(version):
    """From an odd version to the next, few elements change."""
    state = {name: np.full(SIZE, (version + 1) // 2 + at / 8, np.float32) for at, name in enumerate("abcde")}
    for array in state.values():
        array[::500] = version
    return state


def serve(url, job, id, manner, patient):
    if patient:  # so that a loaded machine breaks no chain
        reception.GRACE = 60
    weights = model(0)

    def mishap(done, total):
        if update.version == 3:
            os.kill(os.getpid(), signal.SIGKILL if manner == "die" else signal.SIGSTOP)

    with pgcomm.blocking.subscribe(url, job=job, id=id) as updates:
        for update in updates:
            if manner == "iterate":
                weights = {}
                for name, array in update:
                    weights[name], array[...] = array.copy(), -1
            elif manner == "new":
                weights = update.receive()
            else:
                weights["c"][7] += manner == "alter"
                update.receive(weights, progress=mishap if manner in ("die", "freeze") else None)
            assert_same(weights, model(update.version))
            say(update.version)


@pytest.fixture
def start(url, job, spawn, monkeypatch):
    monkeypatch.setenv("PGCOMM_TRANSPORT", "tcp")

    def start(*manners, patient=True):
        if patient:
            for name in ("GRACE", "SHORTEST_WAIT"):
                monkeypatch.setattr(chains, name, 60)
        processes = [spawn(env=OVER_TCP) for _ in manners]
        for number, (process, manner) in enumerate(zip(processes, manners, strict=True)):
            process.start(serve, url, job, str(number), manner, patient)
        return processes

    return start


async def copies_sent(publisher, processes, version, pushed=dict):
    with counting() as counts:
        await publisher.push(pushed(model(version).items()), version)
        assert [process.hear() for process in processes] == [version] * len(processes)
        await publisher.subscribers(len(processes), version=version)
    return counts[0] / NBYTES


async def test_each_byte_leaves_the_publisher_once(url, job, start):
    processes = start("iterate", "in place", "new", "iterate", "in place")
    async with pgcomm.publish(url, job=job) as publisher:
        await publisher.subscribers(5)
        for version, pushed in enumerate((dict, iter, dict), 1):
            assert 1 < await copies_sent(publisher, processes, version, pushed) < 1.01


def train_on_halves(g, url, job):
    start = g.rank * SIZE // 2
    chains.GRACE = chains.SHORTEST_WAIT = 60
    with pgcomm.blocking.publish(url, job=job, group=g) as publisher:
        publisher.subscribers(3)
        halves = {name: array[start : start + SIZE // 2] for name, array in model(1).items()}
        publisher.push({name: pgcomm.Shard(half, (start,), (SIZE,)) for name, half in halves.items()})


def test_the_parts_of_two_ranks_are_told_apart_on_their_way(url, job, start, ranks):
    processes = start("in place", "new", "in place")
    ranks(2, env=OVER_TCP).run(train_on_halves, url, job)
    assert [process.hear() for process in processes] == [1, 1, 1]


async def test_deltas_are_passed_on_but_not_what_one_has_altered(url, job, start):
    processes = start("in place", "alter", "in place")
    async with pgcomm.publish(url, job=job, keep=1) as publisher:
        await publisher.push(model(1), 1)
        assert [process.hear() for process in processes] == [1, 1, 1]
        await publisher.subscribers(3, version=1)
        assert (
            1 / 5 < await copies_sent(publisher, processes, 2) < 0.45
        )  # the bucket with "c", and the deltas
        assert 1 < await copies_sent(publisher, processes, 3) < 1.01


@pytest.mark.parametrize("mishap", ["die", "freeze"])
async def test_a_chain_goes_on_without_one_of_its_members(url, job, start, mishap):
    first, unlucky, *others = start("in place", mishap, "in place", "in place", patient=False)
    async with pgcomm.publish(url, job=job, keep=1) as publisher:
        await publisher.subscribers(4)
        await copies_sent(publisher, [first, unlucky, *others], 1)
        await copies_sent(publisher, [first, *others], 3)
        unlucky.kill()
