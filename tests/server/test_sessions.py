"""Sessions, leases, rights and the life of jobs, in the core alone."""

import math

import pytest

from pgproto import messages as m
from pgproto.errors import ProtocolError
from pgproto.framing import Frame
from pgserver.core.access import ADMIN, Access, Rights, fingerprint
from tests.support.core import Link, World


def test_a_reply_is_kept_until_it_is_acknowledged():
    world = World()
    client = world.client()
    call = client.start(m.Add("n", 1))
    session = world.daemon.sessions[client.session]
    assert session.replies == {call.id: m.Ok(1)}
    client.notify(m.Ack([call.id]))
    assert not session.replies


def test_a_hello_that_was_overtaken_forgets_no_later_reply():
    world = World()
    client = world.client()
    late_hello = m.Hello("job", client.session, instance=client.instance, issued=client.issued)
    client.link.deaf = True
    call = client.start(m.Add("n", 1))
    world.daemon.receive(Link(client), Frame(1, late_hello), world.now)
    client.connect()
    assert call.reply == m.Ok(1)


def test_silence_drops_ephemeral_keys_and_then_the_session():
    world = World()
    quiet, observer = world.client(liveness=10), world.client(liveness=math.inf)
    quiet.value(m.Set({"mine": b""}, ephemeral=True))
    world.wait(9)
    quiet.ask(m.Heartbeat())
    world.wait(9)
    assert observer.value(m.Keys()) == ["mine"]
    world.wait(2)
    assert observer.value(m.Keys()) == [] and quiet.link is None
    assert quiet.connect().greeting.lapsed
    world.wait(911)
    assert quiet.connect().greeting.code == "session_lost"


def test_the_daemons_own_pause_counts_against_no_client_but_keys_still_expire():
    world = World()
    client = world.client(liveness=10)
    client.value(m.Set({"mine": b""}, ephemeral=True))
    client.value(m.Set({"brief": b""}, ttl=50))
    world.now += 100
    world.daemon.excuse(100)
    world.wait(9)
    assert client.value(m.Keys()) == ["mine"]


def test_a_client_of_a_daemon_that_came_back_empty_is_told_so():
    world = World()
    client = world.client()
    world.records.clear()
    world.restart()
    assert "came back empty" in client.connect().greeting.message


def test_what_breaks_the_rules_of_a_session_ends_the_connection():
    world = World()
    client = world.client()
    waiting = client.start(m.Get(["k"]))
    for link, frame, complaint in [
        (Link(client), Frame(1, m.Keys()), "must be hello"),
        (client.link, Frame(waiting.id, m.Keys()), "in use"),
        (client.link, Frame(0, m.Keys()), "needs a request id"),
    ]:
        with pytest.raises(ProtocolError, match=complaint):
            world.daemon.receive(link, frame, world.now)


def test_a_job_expires_once_nobody_has_been_connected_for_the_stated_time():
    world = World(idle_job_timeout=100)
    client, admin = world.client(liveness=math.inf), world.client("", liveness=math.inf)
    client.value(m.Set({"k": b"v"}))
    world.wait(500)
    client.disconnect()
    world.commit()
    world.restart(after=60)
    assert [job["expires_in"] for job in admin.connect().value(m.ListJobs())] == [40]
    world.wait(40)
    assert admin.value(m.ListJobs()) == []
    assert "expired" in client.connect().greeting.message


def test_by_default_keys_and_items_stay_and_only_jobs_without_any_go():
    world = World()
    for job, write in [
        ("key", m.Set({"k": b"v"})),
        ("item", m.Push("q", b"v")),
        ("brief", m.Set({"k": b""}, 5)),
    ]:
        (client,) = world.group(1, job=job)
        client.value(write)
        client.ask(m.Goodbye())
    world.wait(3600)
    world.commit()
    assert sorted(world.daemon.jobs) == ["brief", "item", "key"]
    for _ in range(2):
        world.wait(1000 * 86_400)
        assert sorted(world.daemon.jobs) == ["item", "key"]
        world.commit()
        world.restart()
    assert world.client("key").value(m.Peek("k")) == world.client("item").ask(m.Pop("q")).value == b"v"


def test_a_deletion_is_answered_once_even_if_the_job_has_been_made_again():
    world = World()
    admin = world.client("")
    world.client().value(m.Set({"k": b"old"}))
    admin.link.deaf = True
    deleting = admin.start(m.DeleteJob("job"))
    world.restart()
    (client := world.client()).value(m.Set({"k": b"new"}))
    admin.connect()
    assert (deleting.reply, client.value(m.Peek("k"))) == (m.Ok(True), b"new")


def test_while_storage_is_full_a_deletion_is_taken_and_answered_once_it_is_stored():
    world = World()
    client, admin = world.client(), world.client("")
    client.value(m.Set({"k": b"v"}))
    world.client("other").value(m.Set({"k": b"v"}))
    world.daemon.read_only = "no room"
    deletions = [client.start(m.Delete("k")), admin.start(m.DeleteJob("other"))]
    assert [each.reply for each in deletions] == [None, None]
    world.daemon.read_only = None
    world.flush()
    assert [each.reply for each in deletions] == [m.Ok(True)] * 2


def test_deleting_a_job_ends_its_clients_and_no_other():
    world = World()
    members, other, admin = world.group(2), world.client("other"), world.client("")
    other.value(m.Set({"k": b"v"}))
    assert [admin.value(m.DeleteJob("job")), admin.value(m.DeleteJob("job"))] == [True, False]
    assert "an admin deleted" in members[0].connect().greeting.message
    assert [job["name"] for job in admin.value(m.ListJobs())] == ["other"]
    assert other.value(m.Peek("k")) == b"v"


def test_jobs_that_have_finished_leave_a_bounded_trace():
    world = World()
    for number in range(300):
        (member,) = world.group(1, job=f"job-{number}")
        member.value(m.Set({"k": b"v"}, scope=m.Scope(0)))
        member.ask(m.Goodbye())
    world.commit()
    assert (len(world.daemon.jobs), len(world.records), len(world.daemon.sessions)) == (256, 257, 0)


def test_while_storage_is_full_writes_are_refused_and_reads_and_resends_go_on():
    world = World()
    client = world.client()
    client.link.deaf = True
    done = client.start(m.Add("n", 1))
    world.restart()
    world.daemon.read_only = "no room"
    client.connect()
    assert done.reply == m.Ok(1)
    assert client.ask(m.Add("n", 1)) == m.Refused("limit", "no room")
    assert client.value(m.Peek("n")) == b"1"


@pytest.mark.parametrize("outcome", ["room", "room while it is away", "a kill"])
def test_an_item_that_is_put_back_while_storage_is_full_is_acknowledged_only_once_it_is_stored(outcome):
    world = World()
    client = world.client()
    client.value(m.Push("q", b"item"))
    item = client.ask(m.Pop("q"))
    world.daemon.read_only = "no room"
    putting_back = client.start(m.Push("q", item.value, item.ticket))
    client.connect()
    assert putting_back.reply is None
    if outcome == "a kill":
        world.restart()
    elif outcome == "room while it is away":
        client.disconnect()
    world.daemon.read_only = None
    world.flush()
    if client.link is None:
        client.connect()
    assert putting_back.reply == m.Ok()
    assert [client.ask(m.Pop("q")), client.ask(m.Pop("q"))] == [item, None]


@pytest.fixture
def guarded():
    tokens = {"admin": ADMIN, "team": Rights(("one", "team-*"))}
    return World(Access({fingerprint(token): rights for token, rights in tokens.items()}))


@pytest.mark.parametrize(
    ("token", "job", "admitted"),
    [
        (None, "one", False),
        (None, "", False),
        ("other", "one", False),
        ("team", "one", True),
        ("team", "ones", False),
        ("team", "team-7", True),
        ("team", "team", False),
        ("admin", "any", True),
    ],
)
def test_a_token_opens_its_own_jobs(guarded, token, job, admitted):
    greeting = guarded.client(job, token=token).greeting
    assert isinstance(greeting, m.Welcome) if admitted else greeting.code == "auth"


def test_a_jobs_token_learns_nothing_of_other_jobs(guarded):
    guarded.client("secret", token="admin")
    guarded.client("one", token="team")
    asker = guarded.client("", token="team")
    assert [job["name"] for job in asker.value(m.ListJobs())] == ["one"]
    assert [job["name"] for job in asker.value(m.Status())["jobs"]] == ["one"]
    for request in (m.Status("secret"), m.Status("absent"), m.DeleteJob("secret"), m.DeleteJob("one")):
        assert asker.ask(request).code == "auth"
    assert asker.ask(m.Set({"shared": b""})).code == asker.ask(m.Explain()).code == "invalid"


def test_new_tokens_apply_to_clients_that_are_connected(guarded):
    kept, revoked = guarded.client("one", token="admin"), guarded.client("one", token="team")
    guarded.daemon.access.tokens = {fingerprint("admin"): Rights(("one",))}
    guarded.daemon.review_rights()
    guarded.flush()
    assert revoked.link is None and revoked.connect().greeting.code == "auth"
    assert kept.ask(m.DeleteJob("one")).code == "auth"
