"""One bucket, from whoever holds it to a receiver that has asked for it."""

import asyncio
import importlib
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from pgcomm._base.arrays import HostArray
from pgcomm._native import core
from pgcomm._runtime.work import Work
from pgcomm._sync.memory import View
from pgcomm._sync.procedure import describe
from pgcomm._sync.weights.destination import Destination
from pgcomm._sync.weights.feed import DATA, GRACE, HEADERS, Feed
from pgcomm._sync.weights.messages import Request
from pgcomm._sync.weights.packing import Packing, lay_out
from pgcomm._sync.weights.plan import Bucket
from pgcomm._sync.weights.tasks import stop


class Delta(NamedTuple):
    base: int
    changes: HostArray
    checksum: int  # of the result, with the push's number as the seed


class Payload(NamedTuple):
    views: Sequence[View]  # the pieces
    delta: Delta | None = None


class Source:
    """A version that this process holds and serves."""

    paced = False  # nothing more goes to a receiver until `served` has returned

    def __init__(self) -> None:
        self.sends: dict[asyncio.Task[Any], tuple[Feed, int]] = {}  # with the number of the batch

    async def payload(self, request: Request, near: bool) -> Payload:
        raise NotImplementedError

    async def served(self, request: Request, feed: Feed, nbytes: int) -> None:
        pass

    async def reclaim(self, reason: str, grace: float = GRACE, batch: int | None = None) -> None:
        """Returns once nothing reads its memory, or that of one batch. It must serve no more of that."""
        sends = {task: feed for task, (feed, number) in self.sends.items() if batch in (None, number)}
        try:
            if sends and grace:
                await asyncio.wait(sends, timeout=grace)
        finally:
            for task, feed in sends.items():
                if not task.done():
                    feed.abort(reason)
            await stop(sends)


def serve(feed: Feed, peer: int, request: Request, find: Callable[[Request], Awaitable[Source]]) -> None:
    feed.tasks.start(_serve(feed, peer, request, find))


async def _serve(
    feed: Feed, peer: int, request: Request, find: Callable[[Request], Awaitable[Source]]
) -> None:
    task, source = asyncio.current_task(), None
    assert task is not None
    try:
        async with feed.order[peer]:
            source = await find(request)
            source.sends[task] = feed, request.batch
            payload = await source.payload(request, feed.is_near(feed.group.rank, peer))
            sending = await _send(feed, peer, request, payload)
            if source.paced:
                await feed.finish(sending)
                await source.served(request, feed, sum(view.data.nbytes for view in payload.views))
                return
        await feed.finish(sending)
        await source.served(request, feed, sum(view.data.nbytes for view in payload.views))
    except Exception as error:
        feed.abort(describe(error))
    finally:
        if source is not None:
            source.sends.pop(task, None)


async def _send(feed: Feed, peer: int, request: Request, payload: Payload) -> Work[Any]:
    group, delta = feed.group, payload.delta
    if delta is not None and delta.base == request.base:
        group.send_object([len(delta.changes), delta.checksum], peer, HEADERS)
        return group.send(delta.changes, peer, DATA)
    if request.base is not None:
        group.send_object(None, peer, HEADERS)
    packing = lay_out(request.device, payload.views)
    await packing.pack()
    if request.device != "cpu":
        return await _gpu().send(feed, peer, packing.buffers[0], request.gpu)  # type: ignore[no-any-return]
    return feed.next_lane(peer).exchange([(buffer.data, peer) for buffer in packing.buffers], (), DATA)


async def fetch(
    feed: Feed, peer: int, request: Request, bucket: Bucket, views: list[View], to: Destination
) -> Payload | None:
    """Gives what arrived, to be passed on. None if a delta did not give the holder's bits."""
    group = feed.group
    feed.tell(request if request.device == "cpu" else request._replace(gpu=_gpu().gpu_of(views[0])), peer)
    try:
        async with feed.order[peer]:
            header = None if request.base is None else await feed.finish(group.recv_object(peer, HEADERS))
            if header is None:
                packing = to.packing_for(bucket, views)
                receiving = await _receive(feed, peer, request.device, packing)
            else:
                receiving = group.recv(np.empty(min(header[0], bucket.nbytes), np.uint8), peer, DATA)
        changes = await feed.finish(receiving)
    except BaseException as error:
        feed.abort(describe(error))  # or a later request would be given the answer to this one
        raise
    if header is None:
        await to.unpack(bucket, packing)
        return Payload(packing.places)
    assert request.base is not None
    checksum = core.apply_changes(tuple([view.data for view in views]), request.push, changes)
    return Payload(views, Delta(request.base, changes, header[1])) if checksum == header[1] else None


async def _receive(feed: Feed, peer: int, device: str, packing: Packing) -> Work[Any]:
    if device != "cpu":
        return await _gpu().receive(feed, peer, packing.buffers[0])  # type: ignore[no-any-return]
    return feed.next_lane(peer).exchange((), [(buffer.data, peer) for buffer in packing.buffers], DATA)


def _gpu() -> Any:
    return importlib.import_module("pgcomm._sync.weights.gpu_transfer")
