"""Who may have a job's timelines, and how many at a time."""

from pgproto import messages as m
from pgproto.errors import Code
from pgserver.core.access import Access, Rights, fingerprint
from pgserver.core.daemon import MOST_TRACES
from pgserver.core.status import TIMELINE_TIMEOUT
from tests.support.core import World

TRACE = m.Trace("job", "world", "0-1", 4096)


def test_a_token_for_another_job_learns_nothing_not_even_whether_the_group_exists():
    world = World(Access({fingerprint(name): Rights((name,)) for name in ("job", "other")}))
    members = world.group(2, token="job")
    stranger = world.client("", token="other")
    refusal = stranger.ask(TRACE)
    assert refusal.code == Code.AUTH and stranger.ask(m.Trace("job", "absent", "0", 1)) == refusal
    assert members[0].last(m.Inquire) is None
    assert world.client("", token="job").value(TRACE)["missing"] == "0-1"


def test_only_so_many_wait_for_a_silent_rank_even_if_their_askers_have_gone():
    world = World()
    world.group(2)[1].link.deaf = True
    for _ in range(2):
        asker = world.client("")
        assert [asker.ask(TRACE) for _ in range(MOST_TRACES)] == [None] * MOST_TRACES
        asker.disconnect()
        assert world.client("").ask(TRACE).code == Code.LIMIT
        world.wait(TIMELINE_TIMEOUT)
