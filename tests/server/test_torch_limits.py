"""torch's protocol on a daemon that is short of room."""

import argparse
import asyncio
import contextlib
import struct

import pgcomm
from pgproto.address import Address
from pgserver.core.access import Access
from pgserver.core.limits import Limits
from pgserver.net.listener import bind
from pgserver.protocols.native import NativeService
from pgserver.protocols.torchstore.service import MAIN_JOB, TorchService
from pgserver.protocols.torchstore.wire import MAGIC, Op
from pgserver.server import Server

OPENING = struct.pack("<BI", Op.VALIDATE, MAGIC)
PING = bytes([Op.PING]) + b"PING"
STALE = "/default_pg/address"


def string(data):
    return struct.pack("<q", len(data)) + data


def about(op, key):
    return struct.pack("<Bq", op, 1) + string(key.encode())


@contextlib.asynccontextmanager
async def serve(**limits):
    listener = bind(Address("127.0.0.1", 0))
    server = Server(Address(*listener.getsockname()), False, Limits(**limits), Access())
    NativeService(server, None)
    TorchService(server, argparse.Namespace())
    await server.listen(listener)
    with contextlib.ExitStack() as stack:
        stack.callback(server.close)

        async def connect():
            reader, writer = await asyncio.open_connection(*server.address)
            stack.callback(writer.close)
            writer.write(OPENING)

            async def ask(request=b""):
                """All that comes before the answer to a ping; None if the daemon hangs up."""
                writer.write(request + PING)
                with contextlib.suppress(ConnectionError, asyncio.IncompleteReadError):
                    return (await reader.readuntil(b"PING"))[:-4]

            return ask

        async with asyncio.timeout(60):
            yield server, connect


async def leave_stale_key(server):
    async with pgcomm.connect(str(server.address), job=MAIN_JOB) as store:
        await store.set(STALE, b"old")


async def test_waits_count_against_the_jobs_limit_until_they_end():
    async with serve(max_job_pending=25_000) as (server, connect):
        first, second, third = [await connect() for _ in range(3)]
        keys = [letter * 10_000 for letter in "abc"]
        assert await first(about(Op.WAIT, keys[0])) == await second(about(Op.WAIT, keys[1])) == b""
        assert await third(about(Op.WAIT, keys[2])) is None
        quota = server.daemon.jobs[MAIN_JOB].quota
        assert await first(bytes([Op.CANCEL_WAIT])) == b"\x01"
        assert await second(bytes([Op.SET]) + string(keys[1].encode()) + string(b"")) == b"\x00"
        assert quota.pending < 10_000


async def test_a_connection_over_the_limit_is_refused_at_once():
    async with serve(max_connections=1) as (_, connect):
        first = await connect()
        assert await first() == b""
        assert await (await connect())() is None
        assert await first() == b""


async def test_stale_keys_that_a_full_disk_kept_are_never_served():
    async with serve() as (server, connect):
        await leave_stale_key(server)
        server.daemon.read_only = "the disk is full"
        assert await (await connect())(about(Op.CHECK, STALE)) == b"\x01"


async def test_stale_keys_of_a_state_that_was_loaded_again_are_never_served():
    async with serve() as (server, connect):
        assert await (await connect())() == b""
        server.withdraw_core("it is standing by")
        server.daemon = server.new_core()
        await leave_stale_key(server)
        assert await (await connect())(about(Op.CHECK, STALE)) == b"\x01"
