"""One parcel, from whoever holds it to a receiver that has asked for it."""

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
from pgcomm._sync.weights.feed import DATA, HEADERS, PATIENCE, Feed
from pgcomm._sync.weights.messages import Ask
from pgcomm._sync.weights.packing import Packing, lay_out
from pgcomm._sync.weights.plan import Parcel
from pgcomm._sync.weights.tasks import stop


class Delta(NamedTuple):
    base: int
    changes: HostArray
    checksum: int  # of the result, with the push's number as the seed


class Cargo(NamedTuple):
    views: Sequence[View]  # the pieces
    delta: Delta | None = None


class Stock:
    """A version that this process holds and lends out."""

    paced = False  # nothing more goes to a receiver until `served` has returned

    def __init__(self) -> None:
        self.loans: dict[asyncio.Task[Any], tuple[Feed, int]] = {}  # with the number of the batch

    async def cargo(self, ask: Ask, near: bool) -> Cargo:
        raise NotImplementedError

    async def served(self, ask: Ask, feed: Feed, nbytes: int) -> None:
        pass

    async def recall(self, reason: str, patience: float = PATIENCE, batch: int | None = None) -> None:
        """Returns once nothing reads its memory, or that of one batch. It must lend no more of that."""
        loans = {task: feed for task, (feed, number) in self.loans.items() if batch in (None, number)}
        try:
            if loans and patience:
                await asyncio.wait(loans, timeout=patience)
        finally:
            for task, feed in loans.items():
                if not task.done():
                    feed.abort(reason)
            await stop(loans)


def lend(feed: Feed, peer: int, ask: Ask, find: Callable[[Ask], Awaitable[Stock]]) -> None:
    feed.tasks.start(_lend(feed, peer, ask, find))


async def _lend(feed: Feed, peer: int, ask: Ask, find: Callable[[Ask], Awaitable[Stock]]) -> None:
    task, stock = asyncio.current_task(), None
    assert task is not None
    try:
        async with feed.order[peer]:
            stock = await find(ask)
            stock.loans[task] = feed, ask.batch
            cargo = await stock.cargo(ask, feed.is_near(feed.group.rank, peer))
            sending = await _send(feed, peer, ask, cargo)
            if stock.paced:
                await feed.finish(sending)
                await stock.served(ask, feed, sum(view.data.nbytes for view in cargo.views))
                return
        await feed.finish(sending)
        await stock.served(ask, feed, sum(view.data.nbytes for view in cargo.views))
    except Exception as error:
        feed.abort(describe(error))
    finally:
        if stock is not None:
            stock.loans.pop(task, None)


async def _send(feed: Feed, peer: int, ask: Ask, cargo: Cargo) -> Work[Any]:
    group, delta = feed.group, cargo.delta
    if delta is not None and delta.base == ask.base:
        group.send_object([len(delta.changes), delta.checksum], peer, HEADERS)
        return group.send(delta.changes, peer, DATA)
    if ask.base is not None:
        group.send_object(None, peer, HEADERS)
    packing = lay_out(ask.device, cargo.views)
    await packing.pack()
    if ask.device != "cpu":
        return await _gpu().send(feed, peer, packing.buffers[0], ask.gpu)  # type: ignore[no-any-return]
    return feed.next_lane(peer).exchange([(buffer.data, peer) for buffer in packing.buffers], (), DATA)


async def fetch(
    feed: Feed, peer: int, ask: Ask, parcel: Parcel, views: list[View], to: Destination
) -> Cargo | None:
    """Gives what arrived, to be passed on. None if a delta did not give the holder's bits."""
    group = feed.group
    feed.tell(ask if ask.device == "cpu" else ask._replace(gpu=_gpu().gpu_of(views[0])), peer)
    async with feed.order[peer]:
        header = None if ask.base is None else await feed.finish(group.recv_object(peer, HEADERS))
        if header is None:
            packing = to.packing_for(parcel, views)
            receiving = await _receive(feed, peer, ask.device, packing)
        else:
            receiving = group.recv(np.empty(min(header[0], parcel.nbytes), np.uint8), peer, DATA)
    changes = await feed.finish(receiving)
    if header is None:
        await to.unpack(parcel, packing)
        return Cargo(packing.places)
    assert ask.base is not None
    checksum = core.apply_changes(tuple([view.data for view in views]), ask.push, changes)
    return Cargo(views, Delta(ask.base, changes, header[1])) if checksum == header[1] else None


async def _receive(feed: Feed, peer: int, device: str, packing: Packing) -> Work[Any]:
    if device != "cpu":
        return await _gpu().receive(feed, peer, packing.buffers[0])  # type: ignore[no-any-return]
    return feed.next_lane(peer).exchange((), [(buffer.data, peer) for buffer in packing.buffers], DATA)


def _gpu() -> Any:
    return importlib.import_module("pgcomm._sync.weights.gpu_transfer")
