"""What the status says of jobs that are stopped, killed, idle or waiting on purpose, on a made-up clock."""

import dataclasses

import pytest

from pgproto import messages as m
from tests.support.core import World

WAIT = m.Step("", 7, {"operation": "all_reduce"}, "train.py:9", 41.0, "0-2")
SIGTERM = m.Stop("host", "its launcher got SIGTERM", [0, 1, 2])
EXITS = [m.Exit(pid, "was killed by SIGTERM") for pid in range(3)]


@pytest.fixture
def world():
    return World()


def look(world):
    asked = world.client("").start(m.Status("job"))
    world.wait(0.5)
    return asked.reply.value["jobs"][0]


def states(group):
    return {cohort["state"]: cohort["ranks"] for cohort in group["cohorts"]}


def fates(ending):
    return [(each["ranks"], each["state"], each["text"]) for each in ending["fates"]]


def wait_in(members, step):
    for member in members:
        member.waiting = [step]
        member.notify(m.Report(0, [step]))


def die(member, witness):
    member.disconnect()
    witness.notify(m.Gone(member.endpoint.listener))


@pytest.mark.parametrize("held_up", [False, True])
@pytest.mark.parametrize("seen_to_die", [False, True])
def test_a_launcher_s_stop_blames_nobody_and_keeps_who_held_it_up(world, held_up, seen_to_die):
    members, launcher = world.group(3), world.client()
    wait_in(members[::2] if held_up else [], WAIT)
    launcher.value(SIGTERM)
    assert look(world)["groups"][0]["state"] == "live"  # they may yet save their work
    if seen_to_die:
        die(members[0], members[1])
        assert members[1].last(m.Ended).ranks == "0"  # whoever survives has to know
    for member in members:
        member.disconnect()
    launcher.value(dataclasses.replace(SIGTERM, exits=EXITS))

    expected = ["stopped: its launcher got SIGTERM"]
    expected += ["ranks 0,2 had waited 41 s in all_reduce #7 for rank 1 (host, pid 1)"] * held_up
    for _ in range(2):
        job = look(world)
        (ending,) = job["endings"]
        assert (job["groups"], ending["cause"], ending["ranks"]) == ([], "stopped", "1" * held_up)
        assert ending["message"].splitlines() == expected
        assert fates(ending) == [("0-2", "stopped", "was killed by SIGTERM")]
        world.restart(after=100)


def test_a_rank_that_a_scheduler_s_signal_reached_before_its_launcher_is_not_blamed(world):
    members, launcher = world.group(3), world.client()
    wait_in(members[::2], WAIT)
    die(members[0], members[2])
    launcher.value(SIGTERM)
    for member in members[1:]:
        member.disconnect()
    launcher.value(dataclasses.replace(SIGTERM, exits=EXITS))
    world.restart()
    (ending,) = look(world)["endings"]
    assert (ending["cause"], ending["ranks"]) == ("stopped", "1")
    assert fates(ending) == [("0-2", "stopped", "was killed by SIGTERM")]


@pytest.mark.parametrize("how", ["was silent for 60 s", "raised OSError"])
def test_a_rank_that_had_failed_stays_blamed_when_a_signal_then_ends_it(world, how):
    members, launcher = world.group(3), world.client()
    if how.startswith("raised"):
        members[1].ask(m.Fault(0, "peer", how))
    for _ in range(7):
        world.wait(10)
        for member in [launcher, *(members if how.startswith("raised") else members[::2])]:
            member.notify(m.Heartbeat())
    launcher.value(SIGTERM)
    for member in [each for each in members if each.link]:
        die(member, members[2])
    launcher.value(dataclasses.replace(SIGTERM, exits=EXITS))
    world.wait(1)
    (ending,) = look(world)["endings"]
    assert ending["cause"] == "peer" and ending["message"].startswith(f"rank 1 (host, pid 1) {how}")


def test_exits_that_are_told_after_the_deaths_reach_the_ending(world):
    members, launcher = world.group(2), world.client()
    die(members[0], members[1])
    members[1].ask(m.Goodbye("raised PeerError"))
    launcher.value(m.Stop("host", "why", [], [m.Exit(0, "was killed by SIGKILL")]))
    world.wait(1)
    assert fates(look(world)["endings"][0]) == [
        ("0", "dead", "was killed by SIGKILL"),
        ("1", "failed", "raised PeerError"),
    ]


def test_ranks_that_heed_the_stop_and_leave_were_stopped_too(world):
    members = world.group(3)
    world.client().value(SIGTERM)
    for member in members:
        member.ask(m.Goodbye())
    (ending,) = look(world)["endings"]
    assert (ending["cause"], fates(ending)) == ("stopped", [("0-2", "left", "left the group")])


@pytest.mark.parametrize("held_up", [False, True])
def test_ranks_that_all_go_without_a_word_are_stopped_at_once_and_for_good(world, held_up):
    members = world.group(3)
    wait_in(members[::2] if held_up else [], WAIT)
    for member in members:
        member.disconnect()
    (group,) = look(world)["groups"]
    assert (group["state"], states(group)) == ("stopped", {"stopped": "0-2"})
    assert ("for rank 1 (host, pid 1)" in group["verdict"]) == held_up

    world.wait(61)
    (ending,) = look(world)["endings"]
    assert (ending["cause"], ending["ranks"], ending["message"]) == (
        "stopped",
        "1" * held_up,
        group["verdict"],
    )
    assert fates(ending) == [("0-2", "stopped", "went without a word")]


def test_ranks_that_were_only_cut_off_go_on(world):
    members = world.group(3)
    for member in members:
        member.disconnect()
    world.wait(30)
    for member in members:
        member.connect()
    job = look(world)
    assert (job["groups"][0]["state"], job["endings"]) == ("live", [])


@pytest.mark.parametrize("size", [1, 2])
def test_a_job_that_is_started_again_does_not_blame_its_last_run(world, size):
    for member in world.group(size):
        member.disconnect()
    joins = [world.client().join(rank, size) for rank in range(size)]
    world.wait(3)
    assert all(isinstance(join.reply, m.Formed) for join in joins)
    assert [(each["cause"], each["ranks"]) for each in look(world)["endings"]] == [("stopped", "")]


def test_one_silent_rank_among_live_ones_is_still_blamed(world):
    members = world.group(3)
    for _ in range(7):
        world.wait(10)
        for member in members[::2]:
            member.notify(m.Heartbeat())
    (ending,) = look(world)["endings"]
    assert (ending["cause"], ending["ranks"]) == ("peer", "1")


def test_a_crash_is_still_blamed_when_the_launcher_then_stops_the_rest(world):
    members, launcher = world.group(3), world.client()
    notice = m.Stop("host", "its launcher saw that rank 1 was killed", [0, 2])
    launcher.value(notice)
    for member in members:
        member.disconnect()
    launcher.value(m.Stop("host", notice.reason, [], [m.Exit(1, "was killed by SIGSEGV"), *EXITS[::2]]))
    (ending,) = look(world)["endings"]
    assert (ending["cause"], ending["message"]) == ("peer", "rank 1 (host, pid 1) was killed by SIGSEGV")
    assert fates(ending) == [
        ("1", "dead", "was killed by SIGSEGV"),
        ("0,2", "stopped", "was killed by SIGTERM"),
    ]


def test_an_exit_cannot_expel_a_rank_that_is_connected_or_on_another_host(world):
    members, launcher = world.group(3), world.client()
    members[0].disconnect()
    launcher.value(m.Stop("host", "why", [], EXITS[1:]))
    launcher.value(m.Stop("elsewhere", "why", [], EXITS))
    assert look(world)["endings"] == []


def test_a_killed_job_has_ended_with_each_rank_s_fate(world):
    members = world.group(4)
    die(members[1], members[0])
    members[0].ask(m.Goodbye("raised PeerError"))
    members[2].ask(m.Goodbye())
    members[3].disconnect()
    (group,) = look(world)["groups"]
    assert group["state"] == "ended" and group["verdict"] == "generation 0 ended: rank 1 (host, pid 1) died"
    assert states(group) == {"dead": "1", "disconnected": "3", "failed": "0", "left": "2"}
    assert [each["fate"] for each in group["ranks"]] == ["raised PeerError", "died", "left the group", None]


def test_it_says_for_how_long_nothing_has_happened(world):
    members = world.group(2)
    assert look(world)["groups"][0]["idle"] is None
    world.wait(20)
    assert look(world)["groups"][0]["verdict"] == "no rank is waiting"  # as ranks of an earlier release
    for member, idle in zip(members, (50.0, 41.0), strict=True):
        member.ask(m.Pace(0, 0.0, 0.0, idle))
    assert look(world)["groups"][0]["verdict"] == "nothing has happened for 41 s: no rank is in an operation"


def test_a_wait_without_a_deadline_makes_nobody_late(world):
    wait_in(world.group(3)[1:], dataclasses.replace(WAIT, patient=True))
    (group,) = look(world)["groups"]
    assert states(group) == {"waiting": "1-2", "running": "0"}
    assert group["verdict"] == "ranks 1-2 have waited 41 s in all_reduce #7, with no deadline, for rank 0"


def test_a_passing_wait_makes_nobody_late(world):
    wait_in(world.group(3)[:1], dataclasses.replace(WAIT, age=0.003))
    (group,) = look(world)["groups"]
    assert (states(group), group["verdict"]) == (
        {"waiting": "0", "running": "1-2"},
        "no rank has waited long",
    )


def test_a_rank_that_is_first_to_say_that_a_wait_has_ended_is_not_late_for_it(world):
    members = world.group(3)
    wait_in(members, WAIT)
    members[0].waiting = []
    members[0].notify(m.Report(0))
    asked = world.client("").start(m.Status("job", ranks="1"))
    assert states(asked.reply.value["jobs"][0]["groups"][0]) == {"waiting": "1-2", "running": "0"}


def test_little_is_kept_of_a_long_goodbye(world):
    members = world.group(2)
    members[0].ask(m.Goodbye("\x1b" + "x" * 500_000))
    kept = world.daemon.jobs["job"].groups["world"].generation.members[0].session.parting
    assert look(world)["groups"][0]["ranks"][0]["fate"] == kept == "\\x1b" + "x" * 199 + "..."


def test_the_lane_of_a_wait_that_has_ended_counts_against_the_job_while_it_is_kept(world):
    members, quota = world.group(2), world.daemon.jobs["job"].quota
    wait_in(members[:1], dataclasses.replace(WAIT, lane="x" * 500_000))
    members[0].notify(m.Report(0))
    assert quota.reports > 500_000
    members[0].notify(m.Report(0))
    assert quota.reports < 50_000
