"""A lease that cannot be renewed is reported lost, and its term ends, whatever the HTTP client does."""

import asyncio
import contextlib

import pytest

from pgserver.persistence.etcd import lease
from pgserver.persistence.etcd.gateway import Unavailable
from pgserver.persistence.etcd.settings import Settings
from pgserver.persistence.etcd.term import Term
from pgserver.persistence.storage import Superseded


class DeafGateway(contextlib.AsyncExitStack):
    """Takes a cancellation for a timeout of its own."""

    async def call(self, method, request):
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.Event().wait()
        raise Unavailable("no quorum")


async def test_it_is_lost_even_if_the_request_swallows_the_cancellation(monkeypatch):
    monkeypatch.setattr(lease, "Gateway", lambda settings: DeafGateway())
    lost = asyncio.get_running_loop().create_future()
    lease.Lease(None, 1, 0.05, lost.set_result)
    assert await asyncio.wait_for(lost, 10) == "no quorum"


async def test_no_request_is_repeated_after_the_term_has_ended():
    gateway = DeafGateway()
    term = Term(gateway, Settings([], "/", 3), print)

    async def write():
        async with term.lasting():
            await term.insist(lambda: gateway.call("kv/txn", {}))

    writing = asyncio.create_task(write())
    await asyncio.sleep(0)
    term._end("its lease is gone")
    await asyncio.wait([writing], timeout=10)
    with pytest.raises(Superseded, match="its lease is gone"):
        writing.result()
