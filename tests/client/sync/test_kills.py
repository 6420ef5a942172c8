"""Ranks on both sides are killed at seeded moments, and nobody may believe in weights that are not there."""

import functools
import itertools
import json
import multiprocessing.connection
import random
import signal
from collections import Counter

import numpy as np
import pytest

import pgcomm
from tests.client.sync.traffic import OVER_TCP
from tests.support.ranks import DEADLINE

VERSIONS = 200
SHAPE = (500, 400)
REPLICAS = ("first", "second")  # over TCP, one passes the versions on to the other


@functools.lru_cache(4)
def matrix(version):
    """From one version to the next few elements change, but every fifth time all do."""
    array = np.arange(SHAPE[0] * SHAPE[1], dtype=np.int32).reshape(SHAPE) + version // 5
    array.ravel()[version % 7 :: 499] = version
    return array


def part(version, axis, g):
    start, end = (0, 250, None)[g.rank : g.rank + 2]
    block = matrix(version)[(slice(None),) * axis + (slice(start, end),)]
    offset = (0, start) if axis else (start, 0)
    return {name: pgcomm.Shard(block + at, offset, SHAPE) for at, name in enumerate("abc")}


def note(journal, *fields):
    with open(journal, "a") as file:
        file.write(json.dumps(fields) + "\n")


def die_soon(numbers):
    """A timer of the kernel's, which strikes anywhere. Its signal ends a process as abruptly as SIGKILL."""
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_REAL, numbers.uniform(1e-5, 0.012))


async def train(g, url, job, keep, journal, seed):
    numbers = random.Random(seed)
    victim, lifetime = numbers.randrange(g.size), numbers.randint(35, 70)
    async with pgcomm.publish(url, job=job, group=g, keep=keep) as publisher:
        await publisher.subscribers(len(REPLICAS))
        for count in itertools.count():
            stamp = 1000 * seed + count  # says what the arrays hold, since the publisher picks the version
            state = part(stamp, 0, g) | {"stamp": np.array(stamp)}
            if (g.rank, count) == (victim, lifetime):
                die_soon(numbers)
            report = await publisher.push(state)
            note(journal, "pushed", report.version, stamp)
            holders = await publisher.subscribers(1, version=report.version if keep else None)
            for id, version in [*holders.items(), *((id, report.version) for id in report.delivered)]:
                note(journal, "reported", id, version)


async def serve(g, url, job, id, journal, seed):
    numbers = random.Random(seed)
    victim, lifetime = numbers.randrange(g.size), numbers.randint(25, 80)
    weights = part(0, 1, g) | {"stamp": np.array(0)}
    async with pgcomm.subscribe(url, job=job, id=id, group=g) as updates:
        for count in itertools.count():
            update = await anext(updates)
            note(journal, "offered", seed, count, id, update.version)
            if (g.rank, count) == (victim, lifetime):
                die_soon(numbers)
            outcome = "received"
            try:
                await update.receive(weights)
            except pgcomm.GroupError:
                outcome = "failed"
            stamp = int(weights["stamp"])
            whole = all(np.array_equal(weights[k].array, v.array) for k, v in part(stamp, 1, g).items())
            note(journal, outcome, seed, count, update.version, stamp if whole else None)


def notes(journal, kind):
    lines = map(json.loads, journal.read_text().split("\n")[:-1])
    return {tuple(fields) for first, *fields in lines if first == kind}


def wait_for_the_end(ranks):
    """One has died, and the other must hear of it."""
    for process in ranks:
        with process, pytest.raises((EOFError, pgcomm.PeerError)):
            process.result()


@pytest.mark.timeout(300)
@pytest.mark.parametrize(("keep", "env"), [(0, {}), (2, OVER_TCP)], ids=["lent", "kept"])
def test_nobody_is_told_of_a_version_whose_bits_it_lacks(ranks, url, job, tmp_path, keep, env):
    (journal := tmp_path / "journal").touch()
    seeds, running, deaths = itertools.count(1), {}, Counter()

    def start(role):
        running[role] = ranks(2, env=env)
        function, argument = (serve, role) if role in REPLICAS else (train, keep)
        running[role].start(function, url, job, argument, journal, next(seeds))

    for role in ("trainer", *REPLICAS):
        start(role)
    while len(notes(journal, "pushed")) < VERSIONS or len(deaths) < len(running):
        roles = {process._pipe: role for role, group in running.items() for process in group}
        ended = multiprocessing.connection.wait(roles, DEADLINE)
        assert ended, "the run is stuck"
        wait_for_the_end(running[role := roles[ended[0]]])
        deaths[role] += 1
        start(role)
    for process in itertools.chain(*running.values()):
        process.kill()

    pushed, offered, received, failed = (
        notes(journal, kind) for kind in ("pushed", "offered", "received", "failed")
    )
    stamps = pushed | {each[2:] for each in received}
    assert len(received) > VERSIONS / 2 and all(stamp for _, stamp in stamps)
    assert len(stamps) == len(dict(stamps)), "one version stands for two states"
    updates = {each[:2] for each in offered}
    assert len(offered) == len(updates), "two ranks were offered different versions"
    for seed, count in {each[:2] for each in received} & {each[:2] for each in failed}:
        assert (seed, count + 1) not in updates, "two ranks went on with different versions"
    lacking = {each[:2] for each in failed if each[2:] not in stamps}
    held = {each[2:] for each in offered if each[:2] not in lacking}
    assert {each for each in notes(journal, "reported") if each[1] is not None} <= held
