"""A publisher that keeps versions: late and slow subscribers, deltas, and what is held by whom."""

import asyncio
import os
import signal
import tracemalloc

import ml_dtypes
import numpy as np
import pytest

import pgcomm
from tests.client.sync.states import assert_same, awkward_state
from tests.client.sync.traffic import counting, exchange
from tests.support.ranks import hear, say


def model(version, size=2**18):
    return {name: np.full(size, version + number / 8, np.float32) for number, name in enumerate("abc")}


async def test_a_late_or_busy_subscriber_gets_the_newest_version(url, job):
    async with pgcomm.publish(url, job=job, keep=1) as publisher:
        state = awkward_state(1)
        assert await publisher.push(state) == (1, [], {})
        for array in state.values():
            array[...] = 0  # the publisher has its own copy
        async with pgcomm.subscribe(url, job=job, id="late") as updates:
            update = await anext(updates)
            assert (update.version, update.arrays["brain"]) == (1, ((4, 5), "bfloat16"))
            assert list(update.arrays) == list(state)
            got = await update.receive()
            assert_same(got, awkward_state(1))
            assert got["head"] is got["embedding"] and got["large columns"].flags.f_contiguous
            assert await publisher.subscribers(version=1) == {"late": 1}

            for version in (2, 3, 4):
                await publisher.push(iter(model(version).items()))
            with pytest.raises(pgcomm.StoreTimeout, match="0 of 1 subscribers with version 3.*'late': 1"):
                await publisher.subscribers(version=3, timeout=0.01)
            update = await anext(updates)
            assert update.version == 4
            assert_same(await update.receive(), model(4))
            assert await publisher.subscribers(1, version=3) == {"late": 4}

            await publisher.push(model(5))
            assert (await anext(updates)).version == 5
            with pytest.raises(TimeoutError):  # it was passed over, and is not offered again
                await asyncio.wait_for(anext(updates), 0.1)
            while not (failed := (await publisher.push(model(6))).failed):
                pass  # the first report after the publisher has heard of it says so
            assert "passed the update over" in str(failed["late"])
            assert_same(await (await anext(updates)).receive(), model(6))


async def test_slow_subscribers_delay_nobody_and_cost_bounded_memory(url, job):
    size, held = 2**20, []
    async with pgcomm.publish(url, job=job, keep=1) as publisher:
        subscriptions = [await pgcomm.subscribe(url, job=job, id=id) for id in "abcd"]
        tracemalloc.start()
        for version, updates in enumerate(subscriptions, 1):
            await publisher.push(model(version, size))
            held.append(await anext(updates))  # and it dawdles
        failed = {}
        for version in range(5, 9):
            failed |= (await publisher.push(model(version, size))).failed
        memory = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        assert memory < 4.2 * 3 * 4 * size  # the newest, the one before, and two for the slow
        assert sorted(failed) == ["c", "d"] and "too slow" in str(failed["c"])

        for version in (1, 2):
            assert_same(await held[version - 1].receive(), model(version, size))
        for update in held[2:]:
            with pytest.raises(pgcomm.GroupError, match="too slow"):
                await update.receive()
        for updates in subscriptions:
            assert_same(await (await anext(updates)).receive(), model(8, size))
            await updates.close()


def follow(url, job, id):
    weights = model(0)
    with pgcomm.blocking.subscribe(url, job=job, id=id) as updates:
        for update in updates:
            update.receive(into=weights)
            assert_same(weights, model(update.version))
            say(update.version)


async def test_frozen_dead_and_restarted_subscribers(url, job, spawn):
    frozen, doomed, successor = spawn(), spawn(), spawn()
    async with pgcomm.publish(url, job=job, keep=2) as publisher:
        await publisher.push(model(1))
        frozen.start(follow, url, job, "frozen")
        doomed.start(follow, url, job, "doomed")
        assert await publisher.subscribers(2, version=1) == {"doomed": 1, "frozen": 1}
        frozen.signal(signal.SIGSTOP)
        await publisher.push(model(2))
        await publisher.subscribers(1, version=2)
        doomed.kill()
        await publisher.push(model(3))
        successor.start(follow, url, job, "doomed")
        assert successor.hear() == 3
        assert await publisher.subscribers(1, version=3) == {"doomed": 3, "frozen": 1}
        frozen.signal(signal.SIGCONT)
        assert await publisher.subscribers(version=3) == {"doomed": 3, "frozen": 3}
        await publisher.push(model(4))
    assert successor.hear() == 4  # closing has waited for it


async def test_a_cancelled_reception_is_offered_again(url, job):
    async with pgcomm.publish(url, job=job, keep=1) as publisher, pgcomm.subscribe(url, job=job) as updates:
        weights = model(0, 2**22)
        await exchange(publisher, updates, model(1, 2**22), weights)
        await publisher.push(model(2, 2**22))
        update = await anext(updates)
        receiving = asyncio.create_task(update.receive(weights, progress=lambda *_: receiving.cancel()))
        with pytest.raises(asyncio.CancelledError):
            await receiving
        assert await publisher.subscribers() == {updates.id: None}
        await (await anext(updates)).receive(weights)
        assert_same(weights, model(2, 2**22))


def trained(step):
    """Half a percent of the weights change with each step."""
    numbers = np.random.default_rng(0)
    table, wide = (numbers.normal(size=shape).astype(np.float32) for shape in ((3000, 900), (500, 800)))
    for _ in range(step):
        for array in (table, wide):
            array.ravel()[numbers.integers(0, array.size, array.size // 200)] += 1
    return {"table": table, "wide": wide, "gain": np.full(7, step, np.float32), "head": table}


def cast(state):
    return {name: array.astype(ml_dtypes.bfloat16) for name, array in state.items()}


async def test_only_what_changed_travels_and_altered_arrays_get_the_whole(url, job, monkeypatch):
    monkeypatch.setenv("PGCOMM_TRANSPORT", "tcp")
    async with pgcomm.publish(url, job=job, keep=2) as publisher, pgcomm.subscribe(url, job=job) as updates:

        async def share_that_travels(step, weights):
            left = weights | {"wide": pgcomm.Shard(weights["wide"][:, :300], (0, 0), (500, 800))}
            with counting() as counts:
                await exchange(publisher, updates, trained(step), left, dtype="bfloat16")
            wanted = cast(trained(step))
            assert all(np.array_equal(weights[name][..., :300], wanted[name][..., :300]) for name in wanted)
            assert np.array_equal(weights["table"], wanted["table"])
            return counts[1] / (weights["table"].nbytes + 2 * 500 * 300)

        serving, spare = cast(trained(0)), cast(trained(0))
        assert 1 < await share_that_travels(1, serving) < 1.05
        assert await share_that_travels(2, serving) < 1 / 50
        assert await share_that_travels(3, spare) > 1
        assert await share_that_travels(4, serving) < 1 / 25  # from the version that lies there
        serving["table"][1234, 5] += 1
        assert await share_that_travels(5, serving) > 0.9
        assert await share_that_travels(6, serving) < 1 / 50
        assert await share_that_travels(7, spare) > 1  # version 3 is gone
        assert 1 < await share_that_travels(60, spare) < 1.05  # too much has changed


async def test_casting_keeps_ties_and_leaves_other_types(url, job):
    state = trained(1) | {"steps": np.arange(3), "columns": np.asfortranarray(np.eye(3, 5))}
    wanted = cast(state) | {"steps": state["steps"]}
    for keep in (0, 1):
        async with (
            pgcomm.publish(url, job=job, keep=keep) as publisher,
            pgcomm.subscribe(url, job=job) as updates,
        ):
            for source in (state, iter(state.items())):
                _, got = await exchange(publisher, updates, source, dtype=ml_dtypes.bfloat16)
                assert_same(got, wanted)
                assert (got["head"] is got["table"]) == (source is state)
            with pytest.raises(ValueError, match="floating-point"):
                await publisher.push(state, dtype="int8")


async def test_without_strictness_either_side_may_lack_names(url, job):
    async with pgcomm.publish(url, job=job) as publisher, pgcomm.subscribe(url, job=job) as updates:
        ours, adapter = model(0), {"b": model(1)["b"], "other": np.ones(1)}
        report, error = await exchange(publisher, updates, adapter, ours)
        assert isinstance(error, pgcomm.MismatchError) and "presence of 'other'" in str(
            report.failed[updates.id]
        )
        _, got = await exchange(publisher, updates, adapter, ours, strict=False)
        assert list(got) == ["b"] and got["b"] is ours["b"]
        assert_same(ours, model(0) | {"b": adapter["b"]})
        _, error = await exchange(publisher, updates, {"b": np.ones(2)}, ours, strict=False)
        assert "shape of 'b'" in str(error)

        tied = np.arange(3.0)
        _, got = await exchange(
            publisher, updates, {"embed": tied, "head": tied}, {"head": np.zeros(3)}, False
        )
        assert got["head"].tolist() == [0, 1, 2]


@pytest.mark.parametrize("keep", [0, 1])
async def test_arrays_that_share_memory_are_refused_unless_their_values_agree(url, job, keep):
    def tied():
        return dict.fromkeys(("embed", "head"), np.zeros(4))

    def nested():
        return {"embed": (flat := np.zeros(6))[:4], "head": flat[2:]}

    async with (
        pgcomm.publish(url, job=job, keep=keep) as publisher,
        pgcomm.subscribe(url, job=job) as updates,
    ):
        for into in (tied, nested):
            for pushed in (dict, iter):
                state = [("embed", np.full(4, 1.0)), ("head", np.full(4, 2.0))]
                report, error = await exchange(publisher, updates, pushed(state), into())
                assert isinstance(error, pgcomm.MismatchError) and error.field == "memory"
                assert not report.delivered
                assert (await publisher.subscribers())[updates.id] != report.version
            state = [("embed", np.full(4, 1.0)), ("head", np.full(4, 1.0))]
            assert_same((await exchange(publisher, updates, iter(state), into()))[1], dict(state))


async def test_versions_never_repeat_by_default(url, job):
    versions = []
    for given in ([None, None], [None, 10, "a name"], [None]):
        async with pgcomm.publish(url, job=job, keep=1) as publisher:
            versions += [(await publisher.push({}, version)).version for version in given]
    assert versions == [1, 2, 3, 10, "a name", 11]


async def test_waiting_for_a_version_means_its_latest_push_or_a_later_one(url, job):
    async with pgcomm.publish(url, job=job, keep=1) as publisher, pgcomm.subscribe(url, job=job) as updates:
        waiting = publisher.subscribers(1, version=1)
        await publisher.push(model(1), 1)
        await publisher.push(model(2), 2)
        await (await anext(updates)).receive()
        assert list(await waiting) == [updates.id]
        await publisher.push(model(3), "latest")
        await (await anext(updates)).receive()
        await publisher.push(model(4), "latest")
        with pytest.raises(pgcomm.StoreTimeout):
            await publisher.subscribers(1, version="latest", timeout=0.01)


async def test_arrays_that_came_one_by_one_are_not_held_once_they_are_overwritten(url, job):
    async with pgcomm.publish(url, job=job, keep=1) as publisher, pgcomm.subscribe(url, job=job) as updates:
        await publisher.push(model(1, 2**22))
        weights = {name: array async for name, array in await anext(updates)}
        await publisher.push(model(2, 2**22))
        with pytest.raises(ZeroDivisionError):
            await (await anext(updates)).receive(weights, progress=lambda *_: 1 / 0)
        assert await publisher.subscribers() == {updates.id: None}


async def test_closing_waits_for_one_that_has_been_offered_the_newest_version(url, job, monkeypatch):
    monkeypatch.setattr("pgcomm._sync.weights.publishing.session.GRACE", 0.2)
    async with pgcomm.subscribe(url, job=job) as updates:
        publisher = await pgcomm.publish(url, job=job, keep=1)
        await publisher.push(model(1))
        update, closing = await anext(updates), publisher.close()
        await asyncio.sleep(0.5)  # as a server that finishes its requests first
        assert_same(await update.receive(), model(1))
        await closing


def push_and_die(url, job):
    with pgcomm.blocking.publish(url, job=job, keep=1) as publisher:
        publisher.push({}, 7)
        os.kill(os.getpid(), signal.SIGKILL)


async def test_a_version_is_on_record_when_its_push_returns(url, job, spawn):
    with pytest.raises(EOFError):
        spawn().call(push_and_die, url, job)
    async with pgcomm.publish(url, job=job) as publisher:
        assert (await publisher.push({})).version == 8


def subscribe_and_wait(url, job):
    with pgcomm.blocking.subscribe(url, job=job, liveness=1000):
        say()
        hear()


@pytest.mark.parametrize("first", ["publisher", "subscriber"])
async def test_a_subscriber_that_is_killed_before_any_push_is_gone(url, job, spawn, first):
    publisher = await pgcomm.publish(url, job=job) if first == "publisher" else None
    doomed = spawn()
    doomed.start(subscribe_and_wait, url, job)
    doomed.hear()
    doomed.kill()
    publisher = publisher or await pgcomm.publish(url, job=job)
    assert (await publisher.push(model(1), timeout=1000)).delivered == []
    assert await publisher.subscribers() == {}
    await publisher.close()
