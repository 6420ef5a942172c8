import asyncio
import random
import socket

import pytest

import pgcomm
from tests.support.daemon import Daemon
from tests.support.proxy import Proxy


@pytest.fixture
async def store(url, job):
    async with pgcomm.connect(url, job=job, timeout=30) as opened:
        yield opened


async def test_values(store):
    await store.set("k", "é")
    assert await store.get("k") == "é".encode()
    assert await store.peek("other") is None
    assert [await store.add("n", 5), await store.add("n", -7), await store.get("n")] == [5, -2, b"-2"]
    assert not await store.compare_set("k", None, b"w")
    assert await store.compare_set("k", "é", b"w")
    await store.append("k", bytearray(b"x"))
    await store.multi_set({"a/1": b"", "a/0": b"0"})
    assert await store.multi_get(["k", "a/1"]) == [b"wx", b""]
    assert await store.keys("a/") == ["a/0", "a/1"]
    assert [await store.delete("k"), await store.delete("k")] == [True, False]


async def test_jobs_do_not_share_keys(store, url, job):
    await store.set("k", b"v")
    async with pgcomm.connect(url, job=job + "-other") as other:
        assert await other.keys() == []


async def test_a_wait_holds_up_nobody(store):
    waiting = asyncio.create_task(store.get("late"))
    await store.set("early", b"1")
    assert not waiting.done()
    await store.set("late", b"2")
    assert await waiting == b"2"


async def test_a_timeout_names_the_missing_keys(store):
    await store.set("a", b"")
    with pytest.raises(TimeoutError, match="'b', 'c'") as caught:
        await store.wait(["a", "b", "c"], timeout=0.01)
    assert isinstance(caught.value, pgcomm.StoreTimeout)
    assert caught.value.keys == ["b", "c"]
    assert await store.get("a", timeout=0) == b""


async def test_watch_gives_present_keys_then_changes(store, url, job):
    await store.multi_set({"p/b": b"2", "p/a": b"1", "q": b""})
    changes = store.watch("p/")
    async with pgcomm.connect(url, job=job) as other:
        assert [await anext(changes), await anext(changes)] == [("p/a", b"1"), ("p/b", b"2")]
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(changes), 0.01)
        await other.set("p/mine", b"3", ephemeral=True)
    await store.set("p/brief", b"4", ttl=0.01)
    expected = [("p/mine", b"3"), ("p/mine", None), ("p/brief", b"4"), ("p/brief", None)]
    assert [await anext(changes) for _ in expected] == expected


async def test_closing_ends_a_watch_and_finishes_requests(url, job):
    store = await pgcomm.connect(url, job=job)
    last = asyncio.ensure_future(anext(store.watch("none/"), "ended"))
    await store.peek("n")
    writes = [store.add("n") for _ in range(20)]
    await store.close()
    assert [await write for write in writes] == list(range(1, 21))
    assert await last == "ended"
    with pytest.raises(pgcomm.Error, match="closed"):
        await store.get("n")


async def test_cancelled_pops_lose_and_reorder_nothing(store):
    chance, popped = random.Random(1), []
    for number in range(300):
        task = asyncio.create_task(store.pop("q"))
        push = store.push("q", str(number))
        if chance.random() < 0.5:
            await push
        for _ in range(chance.randrange(3)):
            await asyncio.sleep(0)
        task.cancel()
        outcome = await asyncio.gather(task, return_exceptions=True)
        popped += [item for item in outcome if isinstance(item, bytes)]
    assert len(popped) < 300
    popped += [await store.pop("q") for _ in range(300 - len(popped))]
    assert list(map(int, popped)) == list(range(300))


async def test_a_barrier_is_reusable_and_a_cancel_takes_the_arrival_back(store):
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(store.barrier("b", size=2), 0.02)
    with pytest.raises(pgcomm.StoreTimeout, match="1 of 2"):
        await store.barrier("b", size=2, timeout=0.02)
    for _ in range(3):
        assert await asyncio.gather(store.barrier("b", 2), store.barrier("b", 2)) == [None, None]


async def test_the_largest_value_passes_and_a_larger_one_is_refused(store):
    value = random.Random(0).randbytes(2**20) * 64
    await store.set("k", value)
    for too_large in (store.set("k", value + b"x"), store.append("k", b"x"), store.set("k", value * 2)):
        with pytest.raises(pgcomm.LimitError):
            await too_large
    assert await store.get("k") == value
    await store.delete("k")


async def test_bad_arguments_name_the_cause(store):
    for error, text, call in [
        (TypeError, "key must be a str", lambda: store.set(1, b"")),
        (TypeError, "bytes or str", lambda: store.set("k", 1)),
        (TypeError, "list of keys", lambda: store.wait("k")),
        (ValueError, "valid Unicode", lambda: store.get("\ud800")),
        (ValueError, "timeout must be", lambda: store.get("k", timeout=-1)),
        (ValueError, "64 bits", lambda: store.add("k", 2**63)),
        (ValueError, "not an address", lambda: pgcomm.connect("::1:80", job="j")),
        (ValueError, "PGCOMM_JOB", lambda: pgcomm.connect("localhost")),
    ]:
        with pytest.raises(error, match=text):
            call()
    await store.set("k", b"words")
    with pytest.raises(ValueError, match="not an integer"):
        await store.add("k", 1)
    assert await store.get("k") == b"words"


async def test_a_request_whose_reply_is_lost_happens_once(daemon, job):
    with Proxy(daemon.host, daemon.port) as proxy:
        async with pgcomm.connect(proxy.url, job=job, timeout=30) as store:
            await store.push("q", b"first")
            proxy.drop_replies = True
            works = [store.add("n"), store.append("s", b"x"), store.push("q", b"second"), store.pop("q")]
            waiting = store.get("late")
            await asyncio.to_thread(proxy.dropped.wait)
            proxy.cut()
            assert await asyncio.gather(*works) == [1, None, None, b"first"]
            await store.set("late", b"!")
            assert [await waiting, await store.get("s"), await store.pop("q")] == [b"!", b"x", b"second"]
            with pytest.raises(pgcomm.StoreTimeout):
                await store.pop("q", timeout=0)


async def test_a_client_may_start_before_the_daemon_and_says_so_if_none_comes(job):
    with socket.socket() as reserved:
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{reserved.getsockname()[1]}"
        with pytest.raises(pgcomm.ServerError, match=f"{address}: connection refused. Start pgserver"):
            await pgcomm.connect(address, job=job, timeout=0.1)
        opening = pgcomm.connect(address, job=job, timeout=60)
        with Daemon(listen=address):
            async with opening as store:
                assert await store.add("n") == 1


async def test_a_cancelled_arrival_is_not_sent_again_after_a_reconnect(daemon, store, job):
    with Proxy(daemon.host, daemon.port) as proxy:
        async with pgcomm.connect(proxy.url, job=job) as cancelling:
            proxy.drop_replies = True
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(cancelling.barrier("b", size=2), 0.1)
            waiting = store.barrier("b", size=2)
            await store.peek("in order, so it has arrived")
            proxy.cut()
            await cancelling.peek("in order, so all that was resent has arrived")
            await store.peek("and any release too")
            assert waiting.cancel()


async def test_watches_that_are_closed_at_once_leave_nothing_at_the_daemon(job):
    with Daemon("--max-waiters", "2") as daemon:
        async with pgcomm.connect(daemon.url, job=job, timeout=30) as store:
            await store.set("p", b"v")
            for _ in range(200):
                await store.watch("p").aclose()
                store.watch("p")  # dropped
            first, second = store.watch("p"), store.watch("p")
            assert await anext(first) == await anext(second) == ("p", b"v")


async def test_a_watch_that_is_closed_as_its_reader_starts_to_wait_just_ends(store):
    for turns in range(200):
        changes = store.watch("none/")
        if turns % 2:
            await store.peek("so that the watch is open")
        reader = asyncio.ensure_future(anext(changes, "ended"))
        for _ in range(turns // 2 % 4):
            await asyncio.sleep(0)
        await changes.aclose()
        assert await reader == "ended"
