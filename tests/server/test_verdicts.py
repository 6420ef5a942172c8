"""Blame that depends on what members did earlier, in the core alone."""

import pytest

from pgproto import messages as m
from tests.support.core import World

CLOSING = m.Report(0, closed=["sub"], closed_sizes={"sub": 2})


@pytest.mark.parametrize("closes_first", [True, False])
def test_a_barrier_names_a_rank_that_closed_the_subgroup(closes_first):
    waiter, leaver, _ = World().group(3)
    if closes_first:
        leaver.notify(CLOSING)
        leaver.notify(m.Report(0))
    call = waiter.start(m.Arrive(0, "sub", 0, "0-1"))
    if not closes_first:
        leaver.notify(CLOSING)
    assert call.reply.ranks == "1" and "left the subgroup" in call.reply.message


def test_a_subgroups_store_goes_when_its_last_rank_closes_it():
    world = World()
    first, second, _ = world.group(3)
    first.value(m.Set({"k": b"v"}, scope=m.Scope(0, "sub")))
    first.notify(CLOSING)
    assert second.value(m.Peek("k", m.Scope(0, "sub"))) == b"v"
    second.notify(CLOSING)
    assert [job["keys"] for job in second.value(m.ListJobs())] == [0] and not second.last(m.Ended)


def test_a_member_between_two_attempts_to_regroup_is_expelled_only_if_it_stops_trying():
    world = World()
    steady, retrying, dead = members = [world.client(liveness=600) for _ in range(3)]
    for rank, member in enumerate(members):
        member.join(rank, 3, join_timeout=10)
    dead.ask(m.Goodbye())
    steady.start(m.Regroup(0))
    attempt = retrying.start(m.Regroup(0))
    world.wait(9.9)
    retrying.notify(m.Withdraw(attempt.id))
    assert "rank 2 not replaced yet" in attempt.reply.message
    world.wait(9)
    assert retrying.last(m.Ended).cause == "regroup"
    world.wait(2)
    assert retrying.last(m.Ended).cause == "expelled"


@pytest.mark.parametrize("delay", [0, 0.3])
def test_a_mismatch_is_named_though_its_reports_are_late_or_soon_replaced(delay):
    world = World()
    members = world.group(2)
    steps = [m.Step("", 300, {"operation": "all_reduce", "shape": shape}, "", 0.0, "0-1") for shape in "12"]
    earlier = m.Step("", 2, {"operation": "all_reduce"}, "", 0.2, "0-1")
    for member in members:
        member.link.deaf = True
    members[0].start(m.Fault(0, "mismatch", step=steps[0]))
    world.wait(delay)
    for member, step in zip(members, steps, strict=True):
        member.notify(m.Report(0, [earlier, step], inquiry=99))
        member.notify(m.Report(0, [earlier]))
    world.wait(1)
    assert members[1].connect().last(m.Ended).values == {"1": "0", "2": "1"}


def test_a_mismatch_is_traced_to_the_earliest_operation_that_differs():
    world = World()
    members = world.group(3)
    for member in members:
        member.link.deaf = True

    def step(seq, operation):
        return m.Step("", seq, {"operation": operation}, "", 0.0, "0-2")

    members[0].start(m.Fault(0, "mismatch", step=step(2, "barrier")))
    members[0].notify(m.Report(0, [step(2, "barrier")], [step(1, "refused")], inquiry=99))
    for member in members[1:]:
        member.notify(m.Report(0, [step(1, "broadcast")], inquiry=99))
    world.wait(1)
    ending = members[1].connect().last(m.Ended)
    assert (ending.ranks, ending.values) == ("0", {"broadcast": "1-2", "refused": "0"})
