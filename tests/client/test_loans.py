"""Large arrays are read from the sender's memory where that works, and never once it has them back."""

import asyncio
import contextlib
import os
import socket
import threading
import weakref

import numpy as np
import pytest

import pgcomm
from pgcomm._transport import shm
from pgcomm._transport.link import STRIDE
from pgcomm._transport.loans import Borrower, Seal
from tests.support.ranks import hear, say

pytestmark = pytest.mark.skipif(not shm._ORDERED, reason="only x86 lends")

SIZE = 2 * STRIDE + 12345


def at(offset, seed=9):
    """Random bytes that begin `offset` bytes into a page."""
    memory = np.empty(SIZE + 8192, np.uint8)
    array = memory[-memory.ctypes.data % 4096 + offset :][:SIZE]
    array[:] = np.random.default_rng(seed).integers(0, 256, SIZE, np.uint8)
    return array


@pytest.fixture
def ends():
    sockets, segment, seal = socket.socketpair(), shm.new_segment(), Seal()
    links = [shm.ShmLink(1 - side, sockets[side], segment, side, seal) for side in (0, 1)]
    os.close(segment)
    yield *links, seal
    for link in links:
        link.close()


@pytest.mark.parametrize(("offset", "borrowed"), [(0, 2 * SIZE), (16, 0)])
def test_a_loan_is_declined_where_copying_it_would_be_slow(ends, offset, borrowed):
    sender, receiver, _ = ends
    for seed in range(2):
        data, out, sent, received = at(0, seed), at(offset), 0, 0
        while sent < SIZE or received < SIZE:
            sent += sent < SIZE and (sender.pour(7, data[sent:]) or 0)
            received += receiver.fill(7, out[received:]) or 0
        assert (out == data).all() and receiver.peek() is None
    assert sender.lent() == borrowed


def test_a_read_does_not_count_after_a_recall(ends):
    sender, receiver, seal = ends
    data, out = at(0, 1), at(0, 2)
    sender.pour(7, data)
    assert receiver.fill(7, out) == STRIDE
    seal.recall()
    assert receiver.fill(7, out[STRIDE:]) is None
    assert not receiver.borrow([(data.ctypes.data, out.ctypes.data, 8)])


async def everything_at_once(g, reads):
    """The kernel allows only the first `reads`, as if it began to refuse in the middle of an array."""
    read, outcomes = Borrower.read, []

    def refusing(*arguments):
        outcomes.append(len(outcomes) < reads and read(*arguments))
        return outcomes[-1]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Borrower, "read", refusing)
        peer, own = 1 - g.rank, at(0, g.rank)
        strided = np.repeat(own, 2)[::2]  # has no address to offer
        sources, targets = [strided, own, own[:100], own], [at(0), at(0), at(0)[:100], at(16)]
        await asyncio.gather(
            *(g.send(source, peer, tag) for tag, source in enumerate(sources)),
            *(g.recv(target, peer, tag) for tag, target in enumerate(targets)),
        )
        for target in (*targets, (await g.all_gather(own))[peer]):
            assert (target == at(0, peer)[: target.size]).all()
        many = [at(0, 2 * g.rank), at(0, 2 * g.rank + 1)]
        await g.broadcast_many([many[0], *np.array_split(many[1], 2500)])
        assert (many[0] == at(0, 0)).all() and (many[1] == at(0, 1)).all()
        assert (await g.broadcast(own, root=1) == at(0, 1)).all()
    return outcomes


@pytest.mark.parametrize("reads", [0, 1, 4, 13, 1000])
def test_what_cannot_be_borrowed_is_copied(ranks, reads):
    for outcomes in ranks(2).run(everything_at_once, reads):
        if reads and not outcomes[0]:
            pytest.skip("this kernel does not let one rank read another's memory")
        assert sum(outcomes) >= min(reads, 6)
        assert outcomes.count(False) <= 2  # once for each link


async def reuse_after_cancelling(g, kind):
    def start(x):
        if kind == "send":
            return g.recv(x, 0) if g.rank else g.send(x, 1)
        return g.broadcast(x) if kind == "broadcast" else g.broadcast_many([x])

    x = at(0, 0)
    await start(x)  # opens the link
    if g.rank == 1:
        read = Borrower.read

        def late(*arguments):
            say("about to read")
            hear()
            return read(*arguments)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Borrower, "read", late)
            await start(x[:STRIDE])
        return
    work = start(x[:STRIDE])
    hear()
    work.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        await work
    x[:] = 0
    say("reused")
    hear()


@pytest.mark.parametrize("kind", ["broadcast", "broadcast_many", "send"])
def test_memory_that_its_owner_has_reused_is_no_success(ranks, kind):
    sender, receiver = group = ranks(2)
    group.start(reuse_after_cancelling, kind)
    receiver.hear()
    sender.tell()
    sender.hear()
    receiver.tell()
    error = receiver.error()
    assert isinstance(error, pgcomm.PeerError) and error.ranks == [0]
    sender.tell()
    sender.result()


async def fail_with_a_temporary_on_loan(g):
    x = np.ones(2**14)
    await g.exchange(send=[(x, (g.rank + 1) % 3)], recv=[(x.copy(), (g.rank - 1) % 3)])  # opens the links
    if g.rank == 2:
        await g.send(np.ones(1), 0)
    if g.rank:
        await g.store.get("never")
    temporary, recall, alive_at_recall = x * 2, g._engine.seal.recall, []
    reference = weakref.ref(temporary)
    g._engine.seal.recall = lambda: (alive_at_recall.append(reference() is not None), recall())
    work = g.exchange(send=[(temporary, 1)], recv=[(x, 2)])
    del temporary
    with pytest.raises(pgcomm.MismatchError):
        await work
    assert alive_at_recall[0] and reference() is None
    await g.barrier()


def test_what_is_lent_lives_until_it_is_recalled(ranks):
    for error in ranks(3).errors(fail_with_a_temporary_on_loan):
        assert isinstance(error, pgcomm.MismatchError)


async def reads_between_turns(g, together):
    arrays = [np.zeros(STRIDE, np.uint8) for _ in range(40)]
    if g.rank == 0:
        return await asyncio.gather(*(g.send(array, 1) for array in arrays), g.send(np.ones(1), 1, tag=1))
    await g.recv(np.ones(1), 0, tag=1)  # by now all the offers are here
    read, counts, loop_thread = Borrower.read, [0], threading.current_thread()

    def counting(*arguments):
        counts[-1] += threading.current_thread() is loop_thread
        return read(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Borrower, "read", counting)
        pairs = [(array, 0) for array in arrays]
        works = asyncio.gather(*([g.exchange(recv=pairs)] if together else [g.recv(*pair) for pair in pairs]))
        while not works.done():
            counts.append(0)
            await asyncio.sleep(0)
    return max(counts)


@pytest.mark.parametrize("together", [False, True])
def test_many_large_receives_leave_the_loop_its_turns(ranks, together):
    assert ranks(2).run(reads_between_turns, together)[1] < 20
