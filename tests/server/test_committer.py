"""The server over a storage whose every commit the test lets through, fails or fences."""

import asyncio
import contextlib

import pytest

import pgcomm
from pgproto import messages as m
from pgproto.address import Address
from pgserver.core.access import Access
from pgserver.core.limits import Limits
from pgserver.net.listener import bind
from pgserver.persistence.storage import Storage, StorageFull, Superseded
from pgserver.protocols.native import NativeService
from pgserver.server import Server
from tests.support.core import World
from tests.support.wire import Wire


class Scripted(Storage):
    shared = True
    certain = True
    add_flags = from_options = snapshot = close = None

    def __init__(self):
        self.records, self.batches = {}, []
        self.elected, self.flowing, self.blocked = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self.elected.set()
        self.flowing.set()
        self.failure = None
        self.full = False

    async def open(self, superseded):
        self.supersede = superseded
        await self.elected.wait()
        return dict(self.records)

    async def commit(self, batch):
        if not self.flowing.is_set():
            self.blocked.set()
        await self.flowing.wait()
        if self.full:
            raise StorageFull("the test says so")
        failure, self.failure = self.failure, None
        if failure != "before":
            self.batches.append(batch)
            self.records = {key: value for key, value in (self.records | batch).items() if value is not None}
        if failure:
            raise Superseded("the test says so")


@pytest.fixture
async def served():
    storage, listener = Scripted(), bind(Address("127.0.0.1", 0))
    server = Server(Address(*listener.getsockname()), False, Limits(), Access(), storage)
    NativeService(server, None)
    committing = asyncio.create_task(server.committer.run())
    await server.listen(listener)
    storage.address = server.address
    yield storage, lambda **more: pgcomm.connect(str(server.address), **{"job": "job", "timeout": 60} | more)
    server.close()
    committing.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        await committing


async def test_nothing_is_revealed_before_its_commit_and_nobody_lapses_meanwhile(served):
    storage, connect = served
    async with connect(liveness=1.5) as writer, connect() as reader:
        await writer.set("mine", b"", ephemeral=True)
        waiting = reader.get("n")
        storage.flowing.clear()
        works = [waiting, *(writer.add("n") for _ in range(50))]
        await storage.blocked.wait()
        works.append(reader.keys())
        await asyncio.sleep(3)
        assert not any(work.done() for work in works)
        earlier = len(storage.batches)
        storage.flowing.set()
        assert (await asyncio.gather(*works))[1:-1] == list(range(1, 51))
        assert len(storage.batches) - earlier < 10
        assert await reader.keys() == ["mine", "n"]


@pytest.mark.parametrize("failure", ["before", "after"])
async def test_a_commit_that_is_fenced_happens_once_whether_or_not_it_was_written(served, failure):
    storage, connect = served
    async with connect() as store:
        storage.failure = failure
        assert [await store.add("n"), await store.add("n")] == [1, 2]
        assert storage.failure is None


async def test_a_daemon_that_is_superseded_serves_nothing_until_it_is_elected_again(served):
    storage, connect = served
    async with connect() as store:
        await store.set("k", b"v")
        storage.elected.clear()
        storage.supersede("the lease ran out")
        reading = store.get("k")
        with pytest.raises(pgcomm.ServerError, match="standing by"):
            await connect(timeout=1.5)
        assert not reading.done()
        storage.elected.set()
        assert await reading == b"v"


async def test_a_read_waits_for_confirmation_while_the_storage_is_not_certain(served):
    storage, connect = served
    async with connect() as store:
        await store.set("k", b"v")
        storage.certain = False
        storage.flowing.clear()
        reading = store.get("k")
        await storage.blocked.wait()
        await asyncio.sleep(0.1)
        assert not reading.done()
        storage.flowing.set()
        assert await reading == b"v"


async def test_an_item_that_is_put_back_into_full_storage_is_there_when_that_is_acknowledged(served):
    storage, connect = served
    async with connect() as store:
        storage.full = True
        putting_back = store._ask(m.Push("q", b"item", ticket=0), None)
        with pytest.raises(pgcomm.LimitError):
            await store.set("k", b"")
        storage.full = False
        await putting_back
        assert World(records=storage.records).client().ask(m.Pop("q")) == m.Item(b"item", 0)


async def test_heartbeats_are_answered_and_deaths_noticed_while_storage_is_stuck(served):
    storage, _ = served

    def converse():
        with Wire(storage.address, "job") as writer, Wire(storage.address, "job", liveness=0.3) as frozen:
            loop.call_soon_threadsafe(storage.flowing.clear)
            assert writer.ask(m.Heartbeat()) == m.Ok()
            writer.send(m.Add("n", 1))
            assert writer.ask(m.Heartbeat()) == m.Ok()  # it overtakes the sum
            assert frozen.read() is None
            loop.call_soon_threadsafe(storage.flowing.set)
            assert writer.read() == m.Ok(1)

    loop = asyncio.get_running_loop()
    await asyncio.to_thread(converse)


async def test_a_job_does_not_wait_for_the_large_write_of_another(served):
    storage, connect = served
    async with connect(job="greedy") as greedy, connect() as quiet:
        commit = storage.commit

        async def commit_slowly(batch):
            await asyncio.sleep(0.02)
            await commit(batch)

        storage.commit, earlier = commit_slowly, len(storage.batches)
        writing = greedy.set("large", bytes(60_000_000))
        while len(storage.batches) < earlier + 3:
            await quiet.add("n")
        await quiet.barrier("b", 1)
        assert not writing.done()
        storage.commit = commit
        await writing
        assert max(sum(len(value or b"") for value in batch.values()) for batch in storage.batches) < 2**20
