"""Groups across a restart of the core."""

import msgpack
import pytest

from pgproto import messages as m
from pgserver.core.restore import Unreadable
from tests.support.core import World

COMMIT = m.Arrive(0, "", 0, "0-1", commit=True)


def restart(world, clients, after=0.0):
    world.restart(after)
    for client in clients:
        client.connect()


def test_a_generation_goes_on_with_its_store_and_commits():
    world = World()
    first, second = members = world.group(2)
    first.value(m.Set({"k": b"v"}, scope=m.Scope(0, "sub")))
    waiting = first.start(COMMIT)
    restart(world, members, after=3600)
    assert second.ask(COMMIT) == waiting.reply == m.Committed(1, 0)
    restart(world, members)
    assert second.value(m.Peek("k", m.Scope(0, "sub"))) == b"v"
    assert second.ask(m.Lookup(0, 0)) == first.endpoint
    regrouping = first.start(m.Regroup(0))
    restart(world, members)
    formed = second.ask(m.Regroup(0))
    assert (formed.generation, formed.commits, formed.secret) == (1, 1, regrouping.reply.secret)
    restart(world, members)
    assert second.value(m.Keys("", m.Scope(1, "sub"))) == []


@pytest.mark.parametrize("request_", [COMMIT, m.Barrier("b", 2), m.Regroup(0)])
def test_a_release_that_only_one_heard_is_repeated_for_the_other(request_):
    world = World()
    unlucky, lucky = members = world.group(2)
    call = unlucky.start(request_)
    unlucky.link.deaf = True
    heard = lucky.ask(request_)
    restart(world, members)
    if isinstance(heard, m.Formed):
        heard.rank = 0
    assert call.reply == heard is not None


def test_a_member_that_died_meanwhile_is_found_by_a_probe():
    world = World()
    survivor, dead = world.group(2)
    restart(world, [survivor])
    world.wait(1.1)
    assert survivor.last(m.Probe).endpoint == dead.endpoint and not survivor.last(m.Ended)
    survivor.notify(m.Gone(dead.endpoint.listener))
    assert survivor.last(m.Ended).ranks == "1"


def test_a_member_has_its_whole_liveness_to_come_back():
    world = World()
    survivor, absent = world.group(2)
    restart(world, [survivor], after=3600)
    world.wait(59)
    survivor.ask(m.Heartbeat())
    assert not survivor.last(m.Ended)
    world.wait(2)
    assert survivor.last(m.Ended).pid == absent.endpoint.pid


def test_a_claimant_does_not_evict_a_member_that_is_slow_to_come_back():
    world = World()
    _, holder = world.group(2)
    world.restart()
    claim = world.client().join(1, 2)
    world.wait(30)
    holder.connect()
    world.wait(0.1)
    assert claim.reply.code == "join" and not holder.last(m.Ended)


def test_a_job_that_is_started_again_finds_out_that_its_ghost_is_dead():
    world = World()
    ghosts = world.group(2)
    world.restart()
    fresh = [world.client(), world.client()]
    joins = [client.join(rank, 2) for rank, client in enumerate(fresh)]
    world.wait(1.1)
    probed = {event.endpoint.listener for event in fresh[0].events if isinstance(event, m.Probe)}
    assert probed == {ghost.endpoint.listener for ghost in ghosts}
    for listener in probed:
        fresh[0].notify(m.Gone(listener))
    world.wait(0.1)
    assert [join.reply.generation for join in joins] == [1, 1]


def test_an_ending_and_an_expulsion_stand():
    world = World()
    survivor, expelled = world.group(2)
    expelled.disconnect()
    survivor.notify(m.Gone(expelled.endpoint.listener))
    ending = survivor.events.pop()
    restart(world, [survivor])
    assert survivor.last(m.Ended) == ending == survivor.ask(COMMIT)
    survivor.start(m.Regroup(0))
    assert world.client().join(1, 2).reply.generation == 1
    restart(world, [expelled])
    assert expelled.last(m.Ended).cause == expelled.ask(COMMIT).cause == "expelled"
    expelled.value(m.DeleteJob("job"))
    world.commit()
    assert len(world.records) == 1


def test_a_member_that_left_is_still_blamed_when_it_is_needed():
    world = World()
    stayer, leaver = world.group(2)
    leaver.ask(m.Goodbye())
    restart(world, [stayer])
    assert "left the group" in stayer.ask(COMMIT).message


def test_a_group_that_only_a_newcomer_kept_alive_leaves_nothing_behind():
    world = World()
    member = world.client()
    member.join(None, 1)
    world.client().join(None, 2)
    member.ask(m.Goodbye())
    world.restart()
    assert not world.daemon.jobs["job"].groups


def test_records_of_a_newer_format_or_with_one_missing_are_refused():
    world = World()
    world.group(2)
    with pytest.raises(Unreadable, match="format 3.*upgrade"):
        World(records=world.records | {msgpack.packb(["daemon"]): msgpack.packb([3])})
    del world.records[msgpack.packb(["seat", "job", "world", 1])]
    with pytest.raises(Unreadable, match="damaged"):
        world.restart()
