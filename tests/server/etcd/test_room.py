"""The daemon refuses its own writes well before etcd is full."""

import asyncio
import os

import pytest

import pgcomm
from pgserver.persistence.etcd import room
from pgserver.persistence.etcd.gateway import Gateway
from pgserver.persistence.storage import StorageFull
from tests.server.etcd.test_operation import is_taken
from tests.server.etcd.test_storage import opened
from tests.support.daemon import Daemon
from tests.support.etcd import QUICK, Etcd, encode, needs_etcd

pytestmark = needs_etcd

MiB = 2**20
QUOTA = 32 * MiB


@pytest.fixture
def etcd(tmp_path):
    with Etcd(tmp_path, 1, [*QUICK, "--quota-backend-bytes", str(QUOTA), "--bcrypt-cost", "4"]) as small:
        yield small


def size_of(etcd):
    etcd.call("maintenance/defragment")  # which also writes out what is pending
    return int(etcd.call("maintenance/status")["dbSize"])


async def fill(storage, key=lambda number: b"k"):
    """How many values of 1 MiB there was room for."""
    for number in range(2 * QUOTA // MiB):
        await storage.measure_room()
        if storage.room < MiB:
            assert "--auto-compaction-retention" in storage.why_full
            return number
        await storage.commit({key(number): os.urandom(MiB)})
    return None


async def test_a_confined_user_stops_at_half_of_the_quota_and_goes_on_after_a_compaction(etcd, tmp_path):
    etcd.confine("daemon", "/pgcomm/", "password")
    etcd.token = etcd.call("auth/authenticate", name="root", password="password")["token"]
    (tmp_path / "password").write_text("password")
    login = ["--etcd-user", "daemon", "--etcd-password-file", tmp_path / "password"]
    with Daemon("--etcd", etcd.url, *login) as daemon:
        async with pgcomm.connect(daemon.url, job="job", timeout=60) as store:
            with pytest.raises(pgcomm.LimitError, match="--auto-compaction-retention"):
                for _ in range(2 * QUOTA // MiB):
                    await store.set("k", value := os.urandom(MiB))
                    kept = value
            assert await store.get("k") == kept
            async with pgcomm.join(daemon.url, job="other", rank=0, size=1) as g:
                await g.barrier()
            assert 0.4 * QUOTA < size_of(etcd) < 0.6 * QUOTA
            etcd.call("kv/put", key=encode("theirs"), value=encode(os.urandom(MiB)))
            etcd.call("kv/range", key=encode("theirs"), revision=1)  # their history is still there

            etcd.call("kv/compaction", revision=etcd.revision(), physical=True)
            while not await is_taken(store.set("k", os.urandom(MiB))):
                await asyncio.sleep(0.2)


async def test_the_next_daemon_counts_the_history_that_is_left(etcd):
    async with opened(etcd.urls, "/a/") as (storage, _):
        for _ in range(8):
            await storage.commit({b"k": os.urandom(MiB)})
        half_way = etcd.revision()
        assert 5 <= await fill(storage) <= 8
    async with opened(etcd.urls, "/a/") as (storage, _):
        assert await fill(storage) == 0
        etcd.call("kv/compaction", revision=half_way, physical=True)
        size_of(etcd)
        assert 3 <= await fill(storage) <= 8


async def test_what_is_written_regardless_of_the_room_stops_at_five_eighths(etcd):
    async with opened(etcd.urls, "/a/") as (storage, _):
        with pytest.raises(StorageFull, match="--auto-compaction-retention"):
            for _ in range(QUOTA // MiB):
                await storage.commit({b"k": os.urandom(MiB)})
    assert 0.55 * QUOTA < size_of(etcd) < 0.7 * QUOTA


async def test_it_takes_only_half_of_what_others_leave(etcd):
    for number in range(20):
        etcd.call("kv/put", key=encode(f"theirs {number}"), value=encode(os.urandom(MiB)))
    size_of(etcd)
    async with opened(etcd.urls, "/a/") as (storage, _):
        # Pages that etcd has just rewritten count as others' for a moment, and may be several MiB.
        assert 1 <= await fill(storage) <= 6


async def test_without_etcds_metrics_it_assumes_the_default_quota(etcd, monkeypatch):
    async def hidden(self, *names):
        return {}

    monkeypatch.setattr(Gateway, "metrics", hidden)
    monkeypatch.setattr(room, "DEFAULT_QUOTA", 8 * MiB)
    async with opened(etcd.urls, "/a/") as (storage, _):
        assert await fill(storage) == 3


async def test_a_daemon_that_may_compact_never_runs_out(etcd):
    async with opened(etcd.urls, "/a/", compact=True) as (storage, _):
        assert await fill(storage) is None


async def test_deleting_and_compacting_make_room_when_the_state_itself_is_too_large(etcd):
    async with opened(etcd.urls, "/a/") as (storage, _):
        count = await fill(storage, key=lambda number: b"%d" % number)
        # The oldest stay, so the log cannot simply be cut off.
        await storage.commit(dict.fromkeys(b"%d" % number for number in range(2, count)))
        expected = await storage.snapshot()
        await storage.measure_room()
        assert await storage.snapshot() == expected
        etcd.call("kv/compaction", revision=etcd.revision(), physical=True)
        size_of(etcd)
        assert await fill(storage) >= 5
