"""The limits that the core keeps."""

import pytest

from pgproto import messages as m
from pgserver.core.verdicts import absent_from
from tests.support.core import World


def refused_by(flag, reply):
    return isinstance(reply, m.Refused) and reply.code == "limit" and f"--{flag})" in reply.message


def test_the_size_of_a_value():
    client = World(max_value=4).client()
    client.value(m.Set({"k": b"9999"}))
    for request in (
        m.Set({"small": b"", "k": b"12345"}),
        m.CompareSet("k", b"9999", b"12345"),
        m.Append("k", b"x"),
        m.Add("k", 1),
        m.Push("q", b"12345"),
    ):
        assert refused_by("max-value", client.ask(request))
    assert (client.value(m.Keys()), client.value(m.Peek("k"))) == (["k"], b"9999")


def test_a_reply_that_is_too_large_is_refused_to_the_reader_and_not_to_the_writer():
    world = World(max_value=2**20)
    reading = world.client().start(m.Get(["k"] * 3))
    world.client().value(m.Set({"k": bytes(2**20)}))
    assert refused_by("max-value", reading.reply)


def test_the_length_of_a_name_is_counted_in_bytes():
    world = World(max_key=6)
    client, name = world.client(), "éééx"
    client.value(m.Set({"ééé": b""}))
    for request in (
        m.Set({name: b""}),
        m.Get([name]),
        m.Push(name, b""),
        m.Pop(name),
        m.Barrier(name, 2),
        m.Watch(1, name),
        m.Join(name, client.endpoint, 1, 1),
    ):
        assert refused_by("max-key", client.ask(request))
    assert refused_by("max-key", world.client(name).greeting)


@pytest.mark.parametrize(("flag", "limit"), [("max-job-keys", 3), ("max-job-bytes", 6)])
def test_a_job_is_counted_across_its_stores_and_apart_from_other_jobs(flag, limit):
    world = World(**{flag.replace("-", "_"): limit})
    (client,) = world.group(1)
    for request in (m.Set({"a": b"1"}), m.Push("q", b"1"), m.Set({"b": b"1"}, scope=m.Scope(0))):
        client.value(request)
    assert refused_by(flag, client.ask(m.Set({"c": b"1"})))
    assert refused_by(flag, client.ask(m.Push("q", b"1")))
    client.value(m.Set({"a": b"2"}))
    world.client("other").value(m.Set({"c": b"1"}))
    client.ask(m.Regroup(0))
    client.value(m.Set({"c": b"1"}))


def test_an_item_can_be_put_back_into_a_full_job():
    client = World(max_job_keys=1).client()
    client.value(m.Push("q", b"item"))
    item = client.ask(m.Pop("q"))
    client.value(m.Set({"k": b""}))
    client.value(m.Push("q", item.value, item.ticket))
    assert refused_by("max-job-keys", client.ask(m.Push("q", item.value, item.ticket)))


def test_waiters_and_watches():
    first, second = World(max_waiters=2).group(2)
    waiting = [first.start(m.Get(["k"])), first.start(m.Pop("q"))]
    for request in (m.Get(["k"]), m.Pop("q"), m.Barrier("b", 2)):
        assert refused_by("max-waiters", first.ask(request))
    assert second.ask(m.Barrier("b", 2)) is None, "a refused arrival must not count"
    assert first.ask(m.Arrive(0, "", 0, "0-1")) is None, "the group still has room to wait"
    first.value(m.Set({"k": b"v"}))
    assert waiting[0].reply == m.Ok([b"v"])
    assert [refused_by("max-waiters", first.ask(m.Watch(each))) for each in range(3)] == [False, False, True]


def test_a_client_that_acknowledges_nothing_is_refused_until_it_does():
    client = World(max_job_pending=10_000).client()
    calls = [client.start(m.Add("n", 1)) for _ in range(100)]
    assert refused_by("max-job-pending", calls[-1].reply)
    client.notify(m.Ack([call.id for call in calls]))
    assert client.value(m.Add("n", 1)) == 1 + sum(isinstance(call.reply, m.Ok) for call in calls)


def test_a_watcher_that_falls_behind_is_closed_and_one_that_keeps_up_is_not():
    world = World(max_job_backlog=50_000)
    slow, quick = world.client(), world.client()
    for client in (slow, quick):
        client.value(m.Watch(1))
    for seen in range(100):
        quick.value(m.Set({"k": b"%1000d" % seen}))
        assert quick.ask(m.Poll(1, seen)).changes == [m.Change("k", b"%1000d" % seen)]
    assert refused_by("max-job-backlog", slow.ask(m.Poll(1, 0)))


@pytest.mark.parametrize("scope", [None, m.Scope(0)], ids=["the same store", "another store"])
def test_the_watch_that_holds_most_is_closed_and_not_the_one_with_most_changes(scope):
    (client,) = World(max_job_backlog=50_000).group(1)
    client.value(m.Watch(1, "large", scope))
    client.value(m.Watch(2, "small"))
    for _ in range(3):
        client.value(m.Set({"large": bytes(22_000)}, scope=scope))
    client.value(m.Set({f"small/{number}": b"" for number in range(30)}))
    assert refused_by("max-job-backlog", client.ask(m.Poll(1, 0, scope)))
    assert len(client.ask(m.Poll(2, 0)).changes) == 30


def test_a_watch_for_which_there_is_no_room_does_not_close_an_earlier_one():
    client = World(max_job_backlog=600).client()
    for watch in range(3):
        client.value(m.Watch(watch))
    assert client.ask(m.Poll(0, 0)) is client.ask(m.Poll(1, 0)) is None
    assert refused_by("max-job-backlog", client.ask(m.Poll(2, 0)))


def test_a_long_fault_is_cut_short_before_it_goes_to_every_member_and_is_kept():
    world = World()
    culprit, other = world.group(2)
    culprit.ask(m.Fault(0, "peer", "x" * 1_000_000))
    assert other.last(m.Ended).text.startswith("x" * 2000)
    assert sum(map(len, world.records.values())) < 100_000


def test_many_watchers_share_one_copy_of_a_value():
    world = World(max_job_backlog=50_000)
    world.client().value(m.Set({"k": bytes(100_000)}))
    watchers = [world.client() for _ in range(10)]
    for watcher in watchers:
        watcher.value(m.Watch(1))
    assert sum(map(len, world.records.values())) < 210_000
    assert all(len(watcher.ask(m.Poll(1, 0)).changes) == 1 for watcher in watchers)


def test_groups_clients_and_jobs():
    world = World(max_group_size=2, max_job_clients=2, max_jobs=1)
    members = world.group(2)
    assert refused_by("max-job-clients", world.client().greeting)
    assert refused_by("max-jobs", world.client("other").greeting)
    assert world.client("").value(m.ListJobs())
    for member in members:
        member.ask(m.Goodbye())
    assert refused_by("max-group-size", world.client("other").join(0, 3).reply)


def report(steps):
    history = [m.Step(f"lane {lane}", 7, {"operation": "barrier"}, "", 0.0) for lane in range(steps)]
    return m.Report(0, history=history)


def test_joins_count_for_as_long_as_a_generation_remembers_them():
    world, settings = World(max_job_reports=250_000), {"setting": "x" * 100_000}
    members = [world.client() for _ in range(3)]
    joins = [member.join(rank, 2, settings=settings) for rank, member in enumerate(members[:2])]
    assert all(isinstance(join.reply, m.Formed) for join in joins)
    members[0].ask(m.Goodbye())
    other_group = m.Join("other", members[2].endpoint, 1, 1, 0, settings=settings)
    assert refused_by("max-job-reports", members[2].ask(other_group))
    members[1].ask(m.Goodbye())
    assert isinstance(members[2].ask(other_group), m.Formed)


def test_a_report_without_room_is_cut_short_and_still_answers_and_blames_nobody():
    world = World(max_job_reports=200_000)
    first, second = world.group(2)
    quota = world.daemon.jobs["job"].quota
    steps = [m.Step("", 3, {"operation": "all_reduce", "shape": "(2,)"}, "x" * 120_000, 0.0, "0-1")]
    for member in (first, second):
        member.notify(m.Report(0, waiting=steps))
        assert 120_000 < quota.reports <= 200_000
    kept = [member.report.waiting[0] for member in world.daemon.jobs["job"].groups["world"].seated]
    assert [len(step.site) for step in kept] == [120_000, 200]
    world.wait(2)
    assert not first.last(m.Ended)


def test_a_long_report_is_kept_in_part_and_still_shows_how_far_its_rank_has_got():
    world = World()
    members = world.group(100)
    members[0].notify(report(3000))
    seated = world.daemon.jobs["job"].groups["world"].generation.members
    assert len(seated[0].report.history) == 500
    assert absent_from(seated, m.Step("lane 0", 7, {}, "", 0.0, "0-1")) == [1]


def test_fault_texts_count_and_the_oldest_make_way():
    world = World(max_job_reports=100_000)
    (member,) = world.group(1)
    for generation in range(10):
        member.ask(m.Fault(generation, "peer", "x" * 30_000))
        member.ask(m.Regroup(generation))
    job = world.daemon.jobs["job"]
    assert [ending.reason.generation for ending in job.endings] == [8, 9] and job.quota.reports < 100_000


def test_the_daemon_has_a_memory_limit_and_keeps_some_of_it_for_small_jobs():
    world, mebibyte = World(max_memory=64 * 2**20), bytes(2**20)
    greedy, quiet = [world.client(f"greedy {number}") for number in range(3)], world.group(2)
    replies = [greedy[number % 3].ask(m.Set({str(number): mebibyte})) for number in range(64)]
    assert replies[:41] == [m.Ok()] * 41 and all(refused_by("max-memory", reply) for reply in replies[41:])
    assert refused_by("max-memory", greedy[0].ask(m.Push("q", mebibyte)))

    quiet[0].value(m.Set({"k": bytes(10_000)}))
    arrivals = [member.start(m.Arrive(0, "", 0, "0-1", commit=True)) for member in quiet]
    assert arrivals[0].reply == m.Committed(1, 0)

    small = (world.client(f"small {number}") for number in range(100))
    refusals = [
        each.greeting if each.link is None else each.ask(m.Set({"k": bytes(2**18)})) for each in small
    ]
    assert refusals[0] == m.Ok() and refused_by("max-memory", refusals[-1])
    assert world.daemon.context.memory.count() < 48.01 * 2**20

    world.client("").value(m.DeleteJob("greedy 1"))
    greedy[0].value(m.Set({"again": mebibyte}))


def test_changes_that_nobody_takes_cannot_fill_the_daemons_memory():
    world = World(max_memory=32 * 2**20)
    client = world.client()
    client.value(m.Watch(1))
    for _ in range(40):
        client.value(m.Set({"k": bytes(2**20)}))
        assert world.daemon.context.memory.count() <= 24 * 2**20
    assert "memory" in client.ask(m.Poll(1, 0)).message
