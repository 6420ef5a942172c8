"""The storage itself, on a real etcd, against a dict."""

import asyncio
import contextlib
import json
import os
import random
import urllib.error
from pathlib import Path

import pytest

import pgcomm
from pgserver.cli.flags import parse_flags
from pgserver.errors import StartError
from pgserver.persistence.etcd import EtcdStorage, changelog, compaction, layout
from pgserver.persistence.etcd.settings import Settings, from_options
from pgserver.persistence.storage import Superseded
from tests.support.daemon import Daemon
from tests.support.etcd import Etcd, encode, needs_etcd, new_prefix
from tests.support.proxy import Proxy


@contextlib.asynccontextmanager
async def opened(urls, prefix, **settings):
    storage = EtcdStorage(Settings(urls, prefix, lease=600, **settings))
    try:
        yield storage, await storage.open(print)
    finally:
        await storage.close()


@pytest.fixture
def small(monkeypatch):
    """Sizes at which a short test crosses every boundary."""
    for module, name, size in [(layout, "CHUNK", 3000), (layout, "PAGE", 8000), (changelog, "SLACK", 8000)]:
        monkeypatch.setattr(module, name, size)
    monkeypatch.setattr(changelog, "STEP", 1000)


async def test_random_batches_are_kept_and_the_log_stays_short(etcd, prefix, small):
    chance, expected, written = random.Random(0), {}, 0
    for _ in range(6):
        async with opened(etcd.urls, prefix) as (storage, records):
            assert records == expected
            for _ in range(40):
                keys = [b"%d" % chance.expovariate(0.1) for _ in range(chance.randrange(1, 6))]
                sizes = [chance.choice([None, 0, 10, 1000, chance.randrange(7000)]) for _ in keys]
                batch = {k: n if n is None else chance.randbytes(n) for k, n in zip(keys, sizes, strict=True)}
                await storage.commit(batch)
                expected = {key: value for key, value in (expected | batch).items() if value is not None}
                written += sum(filter(None, sizes))
            assert await storage.snapshot() == expected
    stored = sum(map(len, etcd.under(prefix).values()))
    assert stored < 3 * sum(map(len, expected.values())) + changelog.SLACK < written / 2


@needs_etcd
async def test_a_batch_far_beyond_etcds_limits_on_bytes_and_operations(tmp_path):
    batch = {b"%d" % number: b"v" for number in range(20_000)} | {b"k" * 50_000: os.urandom(64 * 2**20)}
    with Etcd(tmp_path, size=1) as etcd:
        async with opened(etcd.urls, "/") as (storage, _):
            await storage.commit(batch)
        async with opened(etcd.urls, "/") as (_, records):
            assert not records.items() ^ batch.items()


async def test_half_a_batch_counts_for_nothing_and_is_cleared_away(etcd, prefix, small):
    async with opened(etcd.urls, prefix) as (storage, _):
        await storage.commit({b"k": b"old"})
        writing = asyncio.create_task(storage.commit({b"k": b"new", b"large": bytes(10**7)}))
        while len(etcd.under(prefix + "log/")) < 5:
            await asyncio.sleep(0.005)
        writing.cancel()
        await asyncio.wait([writing])
    async with opened(etcd.urls, prefix) as (storage, records):
        assert records == {b"k": b"old"}
        await storage.commit({b"other": b""})
        assert len(etcd.under(prefix + "log/")) == 2
        assert await storage.snapshot() == {b"k": b"old", b"other": b""}


async def test_a_write_whose_answer_is_lost_is_repeated_elsewhere_and_happens_once(etcd, prefix):
    with Proxy("127.0.0.1", etcd.ports[0]) as proxy:
        async with opened([proxy.url.replace("pgcomm", "http"), etcd.urls[1]], prefix) as (storage, _):
            await storage.commit({b"a": b"1"})
            proxy.drop_replies = True
            await storage.commit({b"b": b"2"})
            await storage.commit({b"c": b"3"})
            assert await storage.snapshot() == {b"a": b"1", b"b": b"2", b"c": b"3"}
    assert len(etcd.under(prefix + "log/")) == 3


async def test_a_write_is_fenced_even_before_the_next_daemon_has_written(etcd, prefix):
    async with opened(etcd.urls, prefix) as (old, _):
        await old.commit({b"k": b"1"})
        etcd.call("kv/deleterange", key=encode(prefix + "leader"))
        async with opened(etcd.urls, prefix) as (new, _):
            with pytest.raises(Superseded):
                await old.commit({b"k": b"2"})
            assert await new.snapshot() == {b"k": b"1"}


async def test_prefixes_keep_apart_though_one_begins_like_the_other(etcd):
    short = new_prefix()
    async with opened(etcd.urls, short + "log2/") as (first, _), opened(etcd.urls, short) as (second, _):
        await first.commit({b"k": b"first"})
        await second.commit({b"k": b"second"})
        assert [await each.snapshot() for each in (first, second)] == [{b"k": b"first"}, {b"k": b"second"}]


@pytest.mark.parametrize(
    ("flags", "compacted"),
    [("", False), ("--etcd-compaction", True), ("--etcd-compaction --etcd-no-compaction", False)],
)
async def test_history_is_compacted_only_when_asked_for(etcd, prefix, monkeypatch, flags, compacted):
    monkeypatch.setattr(compaction, "VOLUME", 2000)
    before = etcd.revision()
    compact = from_options(parse_flags(["--etcd", etcd.url, *flags.split()], {})).compact
    async with opened(etcd.urls, prefix, compact=compact) as (storage, _):
        for _ in range(10):
            await storage.commit({b"k": bytes(500)})
    with pytest.raises(urllib.error.HTTPError) if compacted else contextlib.nullcontext():
        etcd.call("kv/range", key=encode(prefix), revision=before)


async def test_what_the_first_release_stored_opens_whole_and_takes_more(etcd, prefix):
    stored = json.loads(Path(__file__).with_name("layout-1.json").read_text())
    for name, value in stored.items():
        etcd.call("kv/put", key=encode(prefix + name), value=value)
    with Daemon("--etcd", etcd.url, "--etcd-prefix", prefix) as daemon:
        async with pgcomm.connect(daemon.url, job="old", timeout=60) as store:
            assert await store.keys() == ["count", "text"]
            assert [await store.get("text"), await store.add("count", 1)] == [b"second", 42]
            assert [await store.pop("queue"), await store.pop("queue")] == [b"a", b"b"]


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("log/0000000000000000", None, "damaged: its key log/0+ is missing"),
        ("log/0000000000000000", b"something else", "damaged"),
        ("head", b"1 0 99999 0", "damaged"),
        ("head", b"2 from a later release", "format 2.*upgrade"),
        ("head", b"{}", "another program's"),
    ],
)
async def test_state_that_cannot_be_trusted_is_refused_untouched(etcd, prefix, key, value, cause):
    async with opened(etcd.urls, prefix) as (storage, _):
        await storage.commit({b"a": b"1"})
        await storage.commit({b"b": b"2"})
    if value is None:
        etcd.call("kv/deleterange", key=encode(prefix + key))
    else:
        etcd.call("kv/put", key=encode(prefix + key), value=encode(value))
    before = etcd.under(prefix)
    with pytest.raises(StartError, match=cause):
        async with opened(etcd.urls, prefix):
            pass
    assert etcd.under(prefix) == before
