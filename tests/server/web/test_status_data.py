"""What the status says about each kind of trouble."""

import math
import re

import pytest

from pgproto import messages as m
from pgproto.text import parse_ranges
from tests.client.cli.commands import wait_until
from tests.server.web.browsing import fetch, status
from tests.support.scripted_ranks import ScriptedGroup


@pytest.fixture
def look(daemon, job):
    def look(silent=None, **parameters):
        """On a busy machine any rank can miss the half second that it has to answer, and rightly shows so."""
        found = []

        def answered():
            found[:] = status(daemon, job=job, **parameters)["jobs"][0]["groups"]
            return states(found[0]).get("silent") == silent

        wait_until(answered, "the ranks answer")
        return found[0]

    return look


def states(group):
    return {cohort["state"]: cohort["ranks"] for cohort in group["cohorts"]}


def test_a_straggler(daemon, job, look):
    with ScriptedGroup(daemon, job, 4) as ranks:
        ranks.hold_up([3])
        group = look()
    assert states(group) == {"late": "3", "waiting": "0-2"}
    assert re.fullmatch(
        r"ranks 0-2 have waited \d\d s in all_reduce #118; "
        r"rank 3 \(node0, pid 1003\) last finished all_reduce #117 at train.py:31",
        group["verdict"],
    )
    assert [step["seq"] for step in group["ranks"][3]["history"]] == [115, 116, 117]
    assert all(member["stacks"] is None for member in group["ranks"])


def test_the_end_of_a_chain_of_receives_is_the_straggler(daemon, job, look):
    with ScriptedGroup(daemon, job, 4) as ranks:
        for rank, age in ((0, 900.0), (1, 9.0)):
            ranks.do([rank], waiting=[m.Step("", None, {"operation": "recv"}, "s.py:1", age, str(rank + 1))])
        group = look()
    assert [(cohort["state"], cohort["ranks"]) for cohort in group["cohorts"]] == [
        ("late", "2"),
        ("waiting", "0"),
        ("waiting", "1"),
        ("running", "3"),
    ]


def test_a_rank_that_is_ahead_is_not_late(daemon, job, look):
    with ScriptedGroup(daemon, job, 2) as ranks:
        ranks.do([0], waiting=[ranks.step(5, math.inf)])
        ranks.do([1], finished=[ranks.step(5)])
        group = look()
    assert states(group) == {"waiting": "0", "running": "1"}
    assert group["verdict"].endswith("every rank has arrived")


@pytest.mark.parametrize("arrived", [False, True])
def test_a_frozen_rank_is_named_once(daemon, job, look, arrived):
    with ScriptedGroup(daemon, job, 3) as ranks:
        ranks.hold_up([] if arrived else [1])
        ranks.ranks[1].frozen = True
        group = look(silent="1")
    assert states(group) == {"silent": "1", "waiting": "0,2"}
    assert group["verdict"].count("rank 1 (node0, pid 1001) does not answer") == 1


def test_a_group_that_lacks_ranks(daemon, job, look):
    with ScriptedGroup(daemon, job, 5, absent=[1, 4]):
        group = look()
    assert (group["state"], states(group)) == ("forming", {"missing": "1,4", "joining": "0,2-3"})
    assert "3 of 5 have arrived" in group["verdict"]


def test_a_death_stays_on_record(daemon, job, look):
    with ScriptedGroup(daemon, job, 3) as ranks:
        ranks.kill(1)
        group = look()
    assert (group["state"], states(group)) == ("regrouping", {"dead": "1", "running": "0,2"})
    (described,) = status(daemon, job=job)["jobs"]
    (ending,) = described["endings"]
    assert described["groups"] == []
    assert [ending[name] for name in ("cause", "ranks", "host", "pid")] == ["peer", "1", "node0", 1001]


def test_a_large_group_costs_few_questions_and_few_bytes(daemon, job, look):
    with ScriptedGroup(daemon, job, 1000) as ranks:
        ranks.hold_up([777])
        overview = fetch(daemon, "/status").text
        assert '"rank": 500' not in overview
        ranks.do(range(1000))  # a round trip, so that every question has arrived
        assert sum(rank.inquiries for rank in ranks.ranks.values()) <= 256
        assert ranks.ranks[777].inquiries == 1

        ranks.hold_up([777])
        described = [member["rank"] for member in look()["ranks"]]
        assert len(described) == 256 and 777 in described
        chosen = look(ranks="500,998-2000", stacks=1)["ranks"]
        assert [member["rank"] for member in chosen] == [500, 998, 999]
        assert "in all_reduce" in chosen[0]["stacks"]


def test_ranks_that_all_differ_make_few_cohorts_and_none_is_lost(daemon, job, look):
    with ScriptedGroup(daemon, job, 60) as ranks:
        for rank in range(60):
            ranks.do([rank], waiting=[m.Step("", None, {"operation": "recv"}, "", 1.0, str((rank + 1) % 60))])
        cohorts = look()["cohorts"]
    assert len(cohorts) == 25
    assert sorted(rank for cohort in cohorts for rank in parse_ranges(cohort["ranks"], 60)) == list(range(60))
