"""A lease that cannot be renewed is reported lost, whatever the HTTP client does."""

import asyncio
import contextlib

from pgserver.persistence.etcd import lease
from pgserver.persistence.etcd.gateway import Unavailable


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
