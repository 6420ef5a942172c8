"""Real daemons taking over from each other, as their clients see it."""

import asyncio
import signal
import time

import numpy as np
import pytest

import pgcomm
from pgproto import messages as m
from tests.server.etcd.takeovers import WAYS, Daemons, check_history
from tests.server.web.browsing import fetch
from tests.support.etcd import encode
from tests.support.wire import Wire

NEVER = ("--etcd-lease", "600")  # so that only what the test does can end a term


def wait_until_it_says(daemon, words):
    while True:
        with Wire(daemon, "job") as wire:
            if isinstance(wire.greeting, m.Refused) and words in wire.greeting.message:
                return
        time.sleep(0.05)


async def test_histories_through_every_kind_of_takeover(etcd):
    history, done = await check_history(etcd, len(WAYS))
    assert history.commits and done.keys() == {*WAYS, "etcd member killed"}


async def test_ranks_follow_from_a_frozen_daemon_and_nobody_is_declared_dead(etcd, prefix):
    with Daemons(etcd, prefix) as daemons:
        old = daemons.active()
        joins = [pgcomm.join(daemons.url, job="job", rank=rank, size=2, liveness=4) for rank in range(2)]
        async with joins[0] as first, joins[1] as second:

            async def total():
                sums = await asyncio.gather(*(g.all_reduce(np.ones(1), timeout=60) for g in (first, second)))
                return [int(each[0]) for each in sums]

            assert await total() == [2, 2]
            await first.store.set("mine", b"", ephemeral=True)
            arrived = first.barrier(timeout=60)
            old.process.send_signal(signal.SIGSTOP)
            assert await first.store.peek("mine") == b""
            await asyncio.gather(arrived, second.barrier(timeout=60))
            assert await total() == [2, 2]
            await asyncio.gather(first.commit(), second.commit())


async def test_a_client_leaves_a_frozen_daemon_whatever_its_liveness(etcd, prefix):
    with Daemons(etcd, prefix) as daemons:
        old = daemons.active()
        joins = [pgcomm.join(daemons.url, job="job", rank=rank, size=2, liveness=600) for rank in range(2)]
        async with joins[0] as first, joins[1] as second:
            await asyncio.gather(*(g.all_reduce(np.ones(1)) for g in (first, second)))
            old.process.send_signal(signal.SIGSTOP)
            await asyncio.gather(*(g.all_reduce(np.ones(1), timeout=20) for g in (first, second)))
            # Its ordinary heartbeats would give the daemon up after 32 s at the earliest.
            await asyncio.gather(first.barrier(timeout=25), second.barrier(timeout=25))


@pytest.mark.parametrize("request_", [m.Peek("k"), m.Set({"k": b"old"})], ids=["read", "write"])
def test_a_daemon_that_trusts_its_lease_is_fenced_all_the_same(etcd, prefix, request_):
    with Daemons(etcd, prefix, *NEVER) as daemons:
        old, pinned = daemons.welcomed()
        with pinned, daemons.deposed(old, "freeze"):
            etcd.call("kv/deleterange", key=encode(prefix + "leader"))
            _, wire = daemons.welcomed(but=old)
            with wire:
                assert wire.ask(m.Set({"k": b"new"})) == m.Ok()
                pinned.send(request_)
                old.process.send_signal(signal.SIGCONT)
                assert pinned.read() is None
                assert wire.ask(m.Peek("k")) == m.Ok(b"new")
        assert fetch(old, "/readyz").status == 503


async def test_sigterm_hands_over_without_waiting_for_the_lease(etcd, prefix):
    with Daemons(etcd, prefix, *NEVER) as daemons:
        old = daemons.active()
        (standby,) = set(daemons) - {old}
        assert [fetch(standby, path).status for path in ("/readyz", "/healthz")] == [503, 200]
        wait_until_it_says(standby, f"(pid {old.process.pid})")
        async with pgcomm.connect(daemons.url, job="job", timeout=60) as store:
            await store.set("k", b"v")
            old.process.terminate()
            assert await store.get("k") == b"v"
        assert old.process.wait(60) == 0 and daemons.active(but=old) is standby


async def test_without_a_quorum_requests_fail_with_the_cause_and_service_returns(etcd, prefix):
    with Daemons(etcd, prefix) as daemons:
        async with pgcomm.connect(daemons.url, job="job", timeout=60) as store:
            await store.add("n", 1)
            etcd.kill(1, 2)
            try:
                patient = store.add("n", 1)
                wait_until_it_says(daemons[0], "no quorum")
                with pytest.raises(pgcomm.ServerError, match="etcd is out of reach or has no quorum"):
                    await store.get("n", timeout=3)
                assert not patient.done()
            finally:
                etcd.start(1, 2)
            assert (await patient, await store.peek("n")) == (2, b"2")


def test_heartbeats_and_reads_write_nothing_to_etcd_and_heartbeats_need_no_etcd(etcd, prefix):
    with Daemons(etcd, prefix, *NEVER, count=1) as daemons:
        daemon, wire = daemons.welcomed()
        with wire:
            before = etcd.under(prefix)
            assert [wire.ask(m.Heartbeat()), wire.ask(m.Peek("k"))] == [m.Ok()] * 2
            assert etcd.under(prefix) == before
            daemons.cut_off(daemon)
            assert wire.ask(m.Heartbeat()) == m.Ok()


def test_a_daemon_that_is_cut_off_in_a_commit_tells_the_next_client_why(etcd, prefix):
    with Daemons(etcd, prefix, count=1) as daemons:
        daemon, wire = daemons.welcomed()
        with wire:
            daemons.cut_off(daemon)
            assert wire.ask(m.Set({"k": b""})) is None
        with Wire(daemon, "job") as later:
            assert "standing by" in later.greeting.message
