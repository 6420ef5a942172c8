"""Who is named as a straggler, in simulated jobs. Nothing here depends on real time."""

import dataclasses
import math
import random
import struct

import pytest

from pgproto import messages as m
from pgserver.core import pacing, stragglers
from tests.support.core import World
from tests.support.steps import STEP, Simulation, late


def find(job, standing=()):
    everyone = range(job.size)
    return stragglers.find({rank: job.waits(rank) for rank in everyone}, everyone, job.size, standing)


def named(job, standing=()):
    return [each.rank for each in find(job, standing)]


@pytest.mark.parametrize("size", [2, 3, 4, 16])
@pytest.mark.parametrize("delay", [0.002, 0.003, 0.01])
def test_a_rank_that_is_always_late_is_named_with_its_cost(size, delay):
    (found,) = find(Simulation(size).steps(300, late({1: delay})))
    assert (found.rank, found.last, found.operations, found.alone) == (1, 100, 100, True)
    assert found.cost == pytest.approx(delay / (STEP + delay), abs=0.002)


def test_it_is_named_through_noise_that_is_larger_than_its_delay():
    chance = random.Random(1)
    job = Simulation(4).steps(1600, lambda rank: late({2: 0.003})(rank) + chance.expovariate(1 / 0.004))
    assert named(job) == [2]


def test_it_is_named_if_it_is_late_for_one_of_many_operations_in_a_step():
    job = Simulation(4)
    for _ in range(60):
        job.steps(1, late({0: 0.003})).steps(19, lambda rank: 1e-5)
    (found,) = find(job)
    assert found.rank == 0 and found.cost == pytest.approx(0.13, abs=0.01)


def test_it_is_named_after_forty_long_steps_and_no_longer_once_it_has_caught_up():
    job = Simulation(4).steps(500, late({}, 10.0)).steps(40, late({3: 1.0}, 10.0))
    standing = find(job)
    assert [each.rank for each in standing] == [3]
    assert named(job.steps(15, late({}, 10.0)), standing) == []


def test_a_verdict_outlasts_a_few_steps_in_which_the_straggler_keeps_up():
    job = Simulation(4).steps(100, late({3: 0.003}))
    standing = find(job)
    job.steps(12, late({}))
    assert (named(job), named(job, standing)) == ([], [3])


def test_all_ranks_of_a_slow_host_are_named():
    found = find(Simulation(8).steps(100, late({6: 0.004, 7: 0.004})))
    assert sorted((each.rank, each.alone) for each in found) == [(6, False), (7, False)]


def test_the_times_that_a_straggler_was_not_last_are_not_counted():
    job = Simulation(4)
    for step in range(200):
        job.steps(1, late({1: 0.01, 2: 0.011 * (step % 10 == 0)}))
    assert [(each.rank, each.last, each.operations) for each in find(job)] == [(1, 90, 100)]


NOISE = {
    "uniform": lambda chance: chance.uniform(0.5, 1.5),
    "skewed": lambda chance: chance.expovariate(1),
    "heavy tail": lambda chance: chance.paretovariate(1.2),
    "rare stalls": lambda chance: 50 if chance.random() < 0.02 else 1,
}


@pytest.mark.parametrize("size", [2, 3, 8])
@pytest.mark.parametrize("noise", NOISE)
def test_nobody_is_named_in_a_level_job_whatever_its_noise(size, noise):
    chance, job = random.Random(size), Simulation(size)
    for _ in range(40):
        assert named(job.steps(45, lambda rank: STEP * NOISE[noise](chance))) == []


def test_nobody_is_named_for_taking_turns_for_a_checkpoint_or_for_a_trifle():
    turns, checkpoints = Simulation(4), Simulation(4)
    for step in range(200):
        turns.steps(1, late({step % 4: 0.01}))
        checkpoints.steps(1, late({0: 5.0 * (step == 150)}))
    assert named(turns) == named(checkpoints) == []
    assert named(Simulation(4).steps(200, late({1: 0.0009}))) == []
    assert named(Simulation(2).steps(4000, late({1: 1e-6}, 1e-6))) == []
    assert named(Simulation(4).steps(20, late({1: 1.0}))) == []


def test_a_rank_that_hears_late_of_each_end_is_last_but_not_slow():
    job = Simulation(4)
    for _ in range(200):
        job.work(late({}))
        job.collective(woken_after=lambda rank: 0.005 * (rank == 2))
    assert named(job) == []


@pytest.mark.parametrize(
    ("delay", "starved", "expected"),
    [(0.02, [0, 0.02], []), (0.003, [0.01, 0.01], []), (0.02, [0.01, 0.01], [1])],
    ids=["its own core is crowded", "turns on crowded cores", "slow all the same"],
)
def test_waiting_for_a_core_is_an_excuse(delay, starved, expected):
    job = Simulation(2)
    for _ in range(200):
        job.work(late({1: delay}), starved.__getitem__)
        job.collective()
    assert named(job) == expected


@pytest.mark.parametrize(
    "lanes",
    [[[2, 3], None], [[1, 2, 3], None], [[0, 1], [2, 3], [0, 2], [1, 3]], [[2, 3], [1, 2], [0, 1], None]],
    ids=["a pair", "most ranks", "a mesh", "a chain"],
)
def test_lateness_that_is_passed_on_through_subgroups_is_traced_to_its_source(lanes):
    job = Simulation(4)
    for _ in range(200):
        job.work(late({3: 0.003}))
        for ranks in lanes:
            job.collective(ranks)
    assert named(job) == [3]


def test_a_rank_that_waits_for_a_message_is_not_blamed_for_its_sender():
    job = Simulation(4)
    for _ in range(200):
        job.work(late({3: 0.003}))
        job.receive(2, job.now[3])
        job.collective()
    assert named(job) == [3]


def test_a_listener_that_makes_a_rank_look_fast_does_not_make_its_peer_slow():
    chance, job = random.Random(2), Simulation(2)
    for _ in range(400):
        job.receive(0, job.now[0] + STEP / 2)  # it works meanwhile
        job.work(lambda rank: (STEP if rank else STEP / 2) + chance.uniform(0, 0.005))
        job.collective()
    assert named(job) == []


def test_a_lesser_straggler_that_waits_for_a_greater_one_costs_nothing():
    job = Simulation(4)
    for _ in range(200):
        job.work(late({1: 0.004, 3: 0.02}))
        job.collective([0, 1])
        job.collective()
    assert named(job) == [3]


def test_a_root_that_is_awaited_without_a_deadline_is_no_straggler():
    job = Simulation(4)
    for _ in range(200):
        job.work(late({0: 1.0}))
        job.collective(patient=True)
    assert named(job) == []


def test_a_subgroup_that_is_no_longer_used_has_no_verdict():
    job = Simulation(4)
    for _ in range(100):
        job.work(late({1: 0.02}))
        job.collective([0, 1])
    assert named(job) == [1]
    assert named(job.steps(100, late({}))) == []


@pytest.mark.parametrize(
    "totals",
    [
        b"",
        b"odd",
        bytes(16 * 101),
        bytes(16 * 5000),
        struct.pack("<f", math.nan) * 404,
        random.Random(3).randbytes(1616),
    ],
    ids=["empty", "odd", "zeros", "long", "nan", "random"],
)
def test_nonsense_from_one_rank_names_nobody(totals):
    job = Simulation(2).steps(101, late({}))
    waits = {0: job.waits(0), 1: [m.Waits("", "0-1", 0, totals)]}
    assert stragglers.find(waits, [0, 1], 2, ()) == []


# Through the daemon's core


def report_for(world, members, job, seconds=2):
    """The ranks say how they do, and answer when they are asked for more."""
    for rank, member in enumerate(members):
        member.waits = lambda rank=rank: job.waits(rank)
    for _ in range(2):
        world.wait(seconds)
        paced = [member.ask(job.pace(rank)) for rank, member in enumerate(members)]
    world.wait(0)
    return paced[0]


def job_status(world):
    asked = world.client("").start(m.Status())
    world.wait(1)
    return asked.reply.value["jobs"][0]


def test_the_verdict_stands_in_the_status_and_is_kept_with_the_ending():
    world = World()
    members = world.group(4)
    report_for(world, members, Simulation(4).steps(150, late({2: 0.003})))
    words = (
        "rank 2 (host, pid 2) was last in 100 of the latest 100 operations "
        "and cost the others 13% of their time"
    )
    (group,) = job_status(world)["groups"]
    (straggler,) = group["stragglers"]
    assert group["verdict"] == straggler["message"] == words
    assert (straggler["rank"], straggler["host"], straggler["pid"]) == (2, "host", 2)
    assert group["time"]["waiting"] == pytest.approx(0.75 * 3 / 23, abs=0.002)

    for member in members:
        member.ask(m.Goodbye())
    world.restart()
    assert job_status(world)["endings"][0]["stragglers"] == [straggler]


def test_a_verdict_from_gpu_operations_says_whose_times_they_are():
    world, job = World(), Simulation(2)
    for _ in range(100):
        job.work(late({1: 0.01}))
        job.collective(device="cuda")
    report_for(world, world.group(2), job)
    assert job_status(world)["groups"][0]["verdict"].endswith("(by the hosts' times, not the GPUs')")


def test_no_verdict_holds_on_to_a_huge_name():
    world, job = World(), Simulation(2).steps(100, late({1: 0.01}))
    waits = job.waits
    job.waits = lambda rank: [dataclasses.replace(each, lane="x" * 500_000) for each in waits(rank)]
    report_for(world, world.group(2), job)
    assert job_status(world)["groups"][0]["stragglers"] == []


@pytest.mark.parametrize("mesh", [False, True])
def test_a_large_group_is_judged_by_asking_a_few(mesh):
    world, job = World(), Simulation(400)
    members = world.group(400)
    for _ in range(101):
        job.work(late({277: 0.003}))
        for first in range(0, 400, 4) if mesh else ():
            job.collective(range(first, first + 4))
        for ranks in [range(first, 400, 4) for first in range(4)] if mesh else [None]:
            job.collective(ranks)
    paced = report_for(world, members, job)
    asked = sum(event.waits for member in members for event in member.events if isinstance(event, m.Inquire))
    assert asked <= 2 * (pacing.MOST_SUSPECTS + pacing.MOST_PEERS)
    assert paced.interval == 400 / pacing.PACES_PER_SECOND
    assert [each["rank"] for each in job_status(world)["groups"][0]["stragglers"]] == [277]


def test_groups_that_start_together_take_turns_to_be_looked_at():
    world, job = World(), Simulation(2).steps(100, late({1: 0.003}))
    groups = [world.group(2, job=f"job-{number}") for number in range(5)]
    world.wait(1)

    def looked_at():
        return sum(members[0].last(m.Inquire) is not None for members in groups)

    for members in groups:
        members[0].ask(job.pace(0))
    world.wait(0.01)
    for turn in range(5):
        assert looked_at() == turn + 1
        world.wait(1 / pacing.LOOKS_PER_SECOND)
