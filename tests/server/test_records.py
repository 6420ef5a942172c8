"""Changes of any size count all at once or not at all, wherever among their batches a crash comes."""

import math

import pytest

from pgproto import messages as m
from pgserver.core.records import MOST_RECORDS, PART
from tests.support.core import World

BATCH = 2**16
LARGE, OTHER = bytes(range(256)) * (3 * PART // 256), b"other" * PART
MANY = {f"key {number}": b"%d" % number for number in range(2 * MOST_RECORDS + 5)}


def contents(world):
    """Each job's values and queue items."""
    stores = {name: job.store for name, job in world.daemon.jobs.items() if not job.store.empty}
    return {
        name: (dict(store.entries), {queue: sorted(items) for queue, items in store.queues.items()})
        for name, store in stores.items()
    }


def set_many(world, client):
    client.value(m.Set(dict.fromkeys(MANY, b"new") | {"large": OTHER, "second": LARGE}))


def rewrite_large(world, client):
    client.value(m.Set({"large": OTHER}))


def pop_large(world, client):
    assert client.ask(m.Pop("q")).value == LARGE


def leave(world, client):
    client.ask(m.Goodbye())


def delete_job(world, client):
    world.client("").value(m.DeleteJob("job"))


def delete_and_begin_again(world, client):
    admin = world.client("")
    world.daemon.read_only = "so that nothing is written between the two"
    admin.start(m.DeleteJob("job"))
    job = world.daemon.roster.job("job")
    job.save()
    job.agenda.run(job.store.set({"key 1": b"again", "large": OTHER}))
    world.daemon.read_only = None
    world.flush()


@pytest.mark.parametrize(
    "change", [set_many, rewrite_large, pop_large, leave, delete_job, delete_and_begin_again]
)
def test_a_crash_after_any_batch_leaves_the_state_from_before_or_after(change):
    world = World(batch_size=BATCH)
    client = world.client(liveness=math.inf)
    client.value(m.Set(MANY, ephemeral=True))
    client.value(m.Set({"large": LARGE}))
    client.value(m.Push("q", LARGE))
    world.commit()
    before, crashes = contents(world), []
    world.on_commit = lambda: crashes.append(dict(world.records))
    change(world, client)
    world.commit()
    after = contents(world)
    assert before != after and len(crashes) > 3

    outcomes = []
    for records in crashes:
        restarted = World(records=records, batch_size=BATCH)
        outcomes.append(contents(restarted) == after)
        assert outcomes[-1] or contents(restarted) == before
        restarted.restart()  # from what its repairs have left
        assert contents(restarted) == (after if outcomes[-1] else before)
        for job in list(restarted.daemon.jobs.values()):
            restarted.daemon.roster.delete(job, "")
        restarted.flush()
        restarted.commit()
        assert len(restarted.records) == 1, "nothing may be left behind"
    assert outcomes == sorted(outcomes) and outcomes[-1]


def test_a_crash_during_the_repairs_changes_nothing():
    world, crashes = World(batch_size=BATCH), []
    client = world.client()
    client.value(m.Set(MANY))
    world.on_commit = lambda: crashes.append(dict(world.records))
    delete_and_begin_again(world, client)
    after = contents(world)
    world.records = next(records for records in crashes if contents(World(records=records)) == after)
    crashes.clear()
    world.restart()
    assert len(crashes) > 3 and all(contents(World(records=records)) == after for records in crashes)


def test_an_answer_waits_for_the_batch_that_commits_and_no_batch_is_large():
    world = World(batch_size=BATCH)
    client, sizes, answered_early = world.client(), [], []
    stored = dict(world.records)

    def on_commit():
        sizes.append(sum(len(value) for key, value in world.records.items() if stored.get(key) != value))
        stored.update(world.records)
        answered_early.append(not client.pending and not contents(World(records=world.records)))

    world.on_commit = on_commit
    set_many(world, client)
    assert max(sizes) < 2 * PART and not any(answered_early)


def test_a_watch_keeps_its_place_among_the_keys_that_were_present():
    world = World(batch_size=BATCH)
    client = world.client()
    client.value(m.Set(MANY))
    client.value(m.Watch(1))
    client.value(m.Delete("key 0"))
    seen = []
    while len(seen) <= len(MANY):
        seen += [(change.key, change.value) for change in client.ask(m.Poll(1, len(seen))).changes[:1500]]
        world.commit()
        world.restart()
        client.connect()
    assert seen == [*sorted(MANY.items()), ("key 0", None)]
