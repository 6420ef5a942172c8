"""The test process is the trainer, unless the trainer is to die. Subscribers are processes of their own."""

import asyncio
import itertools
import os
import signal
import tracemalloc

import numpy as np
import pytest

import pgcomm
from tests.client.sync.states import assert_same, awkward_state
from tests.support.daemon import Daemon
from tests.support.ranks import hear, say

LAYER = 2**21  # float32 elements: 8 MiB, so that only two are under way at a time


def layers(version, count=6):
    for number in range(count):
        yield f"bias {number}", np.full(5, 100 * version + number, np.float32)
        yield f"weight {number}", np.full(LAYER, 100 * version + number, np.float32)


def version_of(state):
    """Of a whole state made by `layers`; None if it is a mix."""
    version = int(state["bias 0"][0]) // 100
    wanted = dict(layers(version))
    whole = list(state) == list(wanted) and all(np.array_equal(state[name], wanted[name]) for name in wanted)
    return version if whole else None


async def serve(url, job, id, manner="receive", after=3, **options):
    """Says what became of each update: its version, or the error. A mishap strikes the first update only."""
    async with pgcomm.subscribe(url, job=job, id=id, **options) as updates:
        say("subscribed")
        async for update in updates:
            try:
                state = await take(update, manner, after)
                assert state is None or version_of(state) == update.version
                say(state and update.version)
            except pgcomm.GroupError as error:
                say(error)
            manner = "receive"


async def take(update, manner, after):
    if manner == "skip":
        return None
    if manner == "late":
        hear()
    if manner in ("receive", "late"):
        return await update.receive()
    if manner == "misfit":
        return await update.receive(into=dict(layers(0)) | {"bias 3": np.zeros(6, np.float32)})
    state = {}
    async for name, array in update:
        state[name] = array.copy()
        array[...] = -1  # it is the caller's now: a resumed push must neither restore nor pass it on
        if manner == "dawdle":
            await asyncio.sleep(0.8)
        elif len(state) == after and manner == "break":
            return None
        elif len(state) == after and manner != "iterate":
            os.kill(os.getpid(), {"die": signal.SIGKILL, "freeze": signal.SIGSTOP}[manner])
    return state


@pytest.fixture
def subscriber(url, job, spawn):
    def start(id, *arguments, **options):
        process = spawn(env={"PGCOMM_RUN_ID": f"launched apart, as {id}"})
        process.start(serve, options.pop("url", url), job, id, *arguments, **options)
        assert process.hear() == "subscribed"
        return process

    return start


@pytest.fixture
async def publisher(url, job):
    async with pgcomm.publish(url, job=job, timeout=60) as opened:
        yield opened


async def test_subscribers_come_and_go_and_their_feeds_are_reused(publisher, subscriber):
    assert await publisher.push(dict(layers(1))) == (1, [], {})
    first = subscriber("a/b é")
    assert await publisher.subscribers() == {"a/b é": None}
    assert await publisher.push(dict(layers(2))) == (2, ["a/b é"], {})
    (peer,) = publisher._session.subscribers.peers.values()
    feed = peer.feed
    assert await publisher.push(layers(7), version=7) == (7, ["a/b é"], {})
    assert peer.feed is feed

    waiting = publisher.subscribers(at_least=2)
    with pytest.raises(pgcomm.StoreTimeout, match="has 1 of 2 subscribers"):
        await publisher.subscribers(at_least=2, timeout=0.01)
    second = subscriber("late", "iterate")
    assert await waiting == {"a/b é": 7, "late": None}
    assert await publisher.push(dict(layers(8)), 8) == (8, ["a/b é", "late"], {})
    assert [first.hear() for _ in range(3)] + [second.hear()] == [2, 7, 8, 8]

    first.kill()
    report = await publisher.push(dict(layers(9)), 9)
    assert (report.delivered, list(report.failed), second.hear()) == (["late"], ["a/b é"], 9)
    assert report.failed["a/b é"].pid == first.pid
    assert await publisher.subscribers() == {"late": 9}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("mishap", ["die", "skip", "break", "misfit"])
async def test_one_subscribers_mishap_never_costs_the_others_the_update(
    publisher, subscriber, mishap, stream
):
    before, unlucky, behind = subscriber("a"), subscriber("b", mishap), subscriber("c", "iterate")
    report = await publisher.push(layers(1) if stream else dict(layers(1)), timeout=1000)
    assert (report.delivered, list(report.failed)) == (["a", "c"], ["b"])
    assert (before.hear(), behind.hear()) == (1, 1)
    if mishap == "die":
        unlucky = subscriber("b")
    elif mishap == "misfit":
        error = unlucky.hear()
        assert isinstance(error, pgcomm.MismatchError)
        assert all("shape of 'bias 3'" in str(each) for each in (error, report.failed["b"]))
        assert ("mixed weights" in str(error)) == stream
    else:
        assert unlucky.hear() is None
    assert await publisher.push(dict(layers(2))) == (2, ["a", "b", "c"], {})
    assert (before.hear(), unlucky.hear(), behind.hear()) == (2, 2, 2)


@pytest.mark.parametrize("mishap", ["late", "freeze", "dawdle"])
async def test_a_slow_subscriber_is_dropped_and_comes_back(publisher, subscriber, mishap):
    before, slow, behind = subscriber("a"), subscriber("b", mishap), subscriber("c")
    await publisher.subscribers(3)
    report = await publisher.push(dict(layers(1)), timeout=3)
    assert (report.delivered, list(report.failed)) == (["a", "c"], ["b"])
    assert isinstance(report.failed["b"], pgcomm.GroupTimeout)
    if mishap != "dawdle":  # while it is stuck, it delays no further push
        report = await publisher.push(dict(layers(2)), timeout=1000)
        assert (report.delivered, list(report.failed)) == (["a", "c"], ["b"])
        assert await publisher.subscribers() == {"a": 2, "b": None, "c": 2}
        assert [before.hear(), behind.hear()] == [1, 1]
        slow.tell() if mishap == "late" else slow.signal(signal.SIGCONT)
    assert isinstance(slow.hear(), pgcomm.GroupError)
    assert await publisher.push(dict(layers(3)), 3) == (3, ["a", "b", "c"], {})
    assert slow.hear() == 3


async def test_subscribers_that_die_one_after_another_in_one_push(publisher, subscriber):
    for number, after in enumerate((1, 5)):
        subscriber(f"doomed {number}", "die", after, liveness=2)
    survivor = subscriber("survivor", "iterate")
    report = await publisher.push(layers(1), timeout=1000)
    assert (report.delivered, sorted(report.failed)) == (["survivor"], ["doomed 0", "doomed 1"])
    assert survivor.hear() == 1


async def test_a_subscriber_that_died_before_any_push_is_dropped(publisher, subscriber):
    alive, dead = subscriber("alive"), subscriber("dead", liveness=1)
    dead.kill()
    assert (await publisher.push(dict(layers(1)), timeout=1000)).delivered == ["alive"]
    assert (alive.hear(), await publisher.subscribers()) == (1, {"alive": 1})


async def test_a_stream_is_consumed_once_and_to_its_end_whoever_fails(publisher, subscriber):
    subscriber("only", "die")
    made = []

    async def gathering():
        for name, array in layers(1):
            await asyncio.sleep(0)
            made.append(name)
            yield name, array

    report = await publisher.push(gathering())
    assert (report.delivered, list(report.failed), made) == ([], ["only"], list(dict(layers(1))))


async def test_a_stream_may_reuse_its_memory(publisher, subscriber):
    def reusing():
        buffers = {}
        for name, array in layers(1):
            buffer = buffers.setdefault(array.size, np.empty_like(array))
            buffer[...] = array
            yield name, buffer

    receiver = subscriber("a")
    assert await publisher.push(reusing()) == (1, ["a"], {})
    assert receiver.hear() == 1


async def test_a_stream_that_raises_fails_only_that_update(publisher, subscriber):
    def breaking():
        yield from itertools.islice(layers(1), 4)
        raise pgcomm.PeerError("the trainer's own group failed")

    receiver = subscriber("a")
    with pytest.raises(pgcomm.PeerError, match="own group"):
        await publisher.push(breaking())
    assert "own group failed" in str(receiver.hear())
    assert await publisher.push(layers(2)) == (2, ["a"], {})
    assert receiver.hear() == 2


async def test_cancelling_a_push_fails_only_that_update(publisher, subscriber):
    receiver = subscriber("a")
    pushing = asyncio.create_task(publisher.push(dict(layers(1)), progress=lambda *_: pushing.cancel()))
    with pytest.raises(asyncio.CancelledError):
        await pushing
    assert isinstance(receiver.hear(), pgcomm.PeerError)
    assert await publisher.push(dict(layers(2))) == (2, ["a"], {})
    assert receiver.hear() == 2


def train_and_die(url, job):
    def progress(done, total):
        if done > total / 3:
            os.kill(os.getpid(), signal.SIGKILL)

    with pgcomm.blocking.publish(url, job=job) as publisher:
        publisher.push(dict(layers(1)))
        say("pushed")
        hear()
        publisher.push(dict(layers(2)), progress=progress)


def keep_weights(url, job, in_place):
    weights = dict(layers(0))
    with pgcomm.blocking.subscribe(url, job=job, id="server") as updates:
        say()
        for update in updates:
            try:
                weights = update.receive(into=weights if in_place else None)
                say(version_of(weights))
            except pgcomm.PeerError as error:
                say((version_of(weights), "mixed weights" in str(error)))


@pytest.mark.parametrize("in_place, held", [(False, 1), (True, None)])
async def test_a_subscriber_outlives_a_trainer_that_dies_halfway(url, job, spawn, in_place, held):
    server, trainer = spawn(), spawn()
    server.start(keep_weights, url, job, in_place)
    server.hear()
    trainer.start(train_and_die, url, job)
    assert (trainer.hear(), server.hear()) == ("pushed", 1)
    with pytest.raises(pgcomm.JoinError, match=f"has a publisher already.*{trainer.pid}"):
        await pgcomm.publish(url, job=job)
    trainer.tell()
    assert server.hear() == (held, in_place)

    async with pgcomm.publish(url, job=job) as successor:
        assert await successor.subscribers() == {"server": held}
        assert await successor.push(dict(layers(3))) == (3, ["server"], {})
    assert server.hear() == 3


async def test_a_subscriber_outlives_a_daemon_that_forgets_it(job, subscriber):
    with Daemon() as first:
        receiver = subscriber("a", url=first.url)
    with Daemon(listen=f"{first.host}:{first.port}"):
        async with pgcomm.publish(first.url, job=job) as publisher:
            await publisher.subscribers(at_least=1, timeout=60)
            assert await publisher.push(layers(1)) == (1, ["a"], {})
        assert receiver.hear() == 1


def outlive_a_loop(url, job):
    async def first(arrays):
        return next(arrays)

    with pgcomm.blocking.subscribe(url, job=job) as updates:
        say()
        arrays = iter(next(updates))
        return version_of(dict([asyncio.run(first(arrays)), *arrays]))


async def test_blocking_iteration_outlives_the_loop_in_which_it_began(url, job, spawn, publisher):
    receiver = spawn()
    receiver.start(outlive_a_loop, url, job)
    receiver.hear()
    assert not (await publisher.push(dict(layers(3)))).failed
    assert receiver.result() == 3


def stop_after_one_array(url, job):
    with pgcomm.blocking.subscribe(url, job=job, id="hasty") as updates:
        say()
        for _ in next(updates):
            break
        hear()


async def test_leaving_a_blocking_iteration_passes_the_update_over_at_once(url, job, spawn, publisher):
    receiver = spawn()
    receiver.start(stop_after_one_array, url, job)
    receiver.hear()
    report = await publisher.push(dict(layers(1)))
    assert isinstance(report.failed["hasty"], pgcomm.PeerError)


def count_memory(url, job):
    with pgcomm.blocking.subscribe(url, job=job) as updates:
        say()
        update = next(updates)
        tracemalloc.start()
        names = [name for name, _ in update]
        return names, tracemalloc.get_traced_memory()[1]


async def test_arrays_taken_one_by_one_need_bounded_memory(url, job, spawn, publisher):
    receiver = spawn()
    receiver.start(count_memory, url, job)
    receiver.hear()
    state = dict(layers(1, count=12))
    await publisher.push(state)
    names, peak = receiver.result()
    assert names == list(state)
    assert peak < 4.5 * 4 * LAYER  # the last, the present, and two under way


async def test_every_kind_of_array_arrives_and_progress_is_told(url, job, publisher):
    state, sent, received = awkward_state(1), [], []
    async with pgcomm.subscribe(url, job=job) as updates:

        async def receive(**options):
            return await (await anext(updates)).receive(**options)

        report, got = await asyncio.gather(
            publisher.push(state, ("run", 1), progress=lambda *both: sent.append(both)),
            receive(progress=lambda *both: received.append(both)),
        )
        assert_same(got, state)
        assert got["head"] is got["embedding"]
        assert sent == received and sent[-1][0] == sent[-1][1]
        assert report == (("run", 1), [updates.id], {})

        ours = awkward_state(2)
        await asyncio.gather(publisher.push(iter(state.items())), receive(into=ours))
        assert_same(ours, state)
        assert (await asyncio.gather(publisher.push({}), receive()))[1] == {}


async def test_misuse_is_named_and_closing_leaves_nothing(url, job):
    with pytest.raises(ValueError, match="name must have 1 to 80"):
        pgcomm.publish(url, job=job, name="")
    with pytest.raises(TypeError, match="id must be a str"):
        pgcomm.subscribe(url, job=job, id=3)
    async with pgcomm.publish(url, job=job) as publisher, pgcomm.subscribe(url, job=job, id="a") as updates:
        with pytest.raises(pgcomm.JoinError, match="subscriber a already"):
            await pgcomm.subscribe(url, job=job, id="a")
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(updates), 0.01)
        for state, words in [(3, "must map names"), ({"w": "text"}, "'w': expected"), (iter([3]), "pairs")]:
            with pytest.raises(TypeError, match=words):
                await publisher.push(state)

        pushing = asyncio.create_task(publisher.push({"w": np.ones(2)}))
        update = await anext(updates)
        with pytest.raises(ValueError, match="one at a time"):
            await publisher.push({})
        with pytest.raises(ValueError, match="read-only"):
            await update.receive(into={"w": np.broadcast_to(0.0, 2)})
        assert (await update.receive())["w"].tolist() == [1, 1]
        with pytest.raises(ValueError, match="only once"):
            await update.receive()
        assert (await pushing).delivered == ["a"]
        waiting = asyncio.create_task(anext(updates, "ended"))
        with pytest.raises(TypeError, match="'w': expected"):
            await publisher.push({"w": [1, 2]})  # and is offered to nobody
    assert await waiting == "ended"
    with pytest.raises(pgcomm.Error, match="closed"):
        await publisher.push({})
    async with pgcomm.connect(url, job=job) as store:
        assert await store.keys() == ["pgcomm/weights/weights/highest"]


def run_a_cell_again(url, job):
    def cell():
        g = pgcomm.blocking.join(url, job=job, rank=0, size=1)
        publisher = pgcomm.blocking.publish(url, job=job, keep=1)
        version = publisher.push({"w": g.all_reduce(np.ones(2))}).version
        return version, next(pgcomm.blocking.subscribe(url, job=job, id="a")).receive()["w"].tolist()

    assert cell() == (1, [1, 1])
    for again in (cell, lambda: pgcomm.blocking.publish(url, job=job)):
        with pytest.raises(pgcomm.JoinError, match=r"notebook.*pgcomm.blocking.close_all\(\)"):
            again()
    pgcomm.blocking.close_all()
    assert cell() == (2, [1, 1])
    pgcomm.blocking.close_all()


def test_a_notebook_that_has_lost_its_handles_is_told_a_way_on(url, job, spawn):
    spawn().call(run_a_cell_again, url, job)
