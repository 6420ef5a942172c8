"""Large arrays are read from the sender's memory where that works, and never once it has them back.

The kernel shows the test each `process_vm_readv`, to count it, refuse it or hold it up.
"""

import asyncio
import contextlib
import ctypes
import functools
import threading
import weakref

import numpy as np
import pytest

import pgcomm
from tests.client import seccomp
from tests.support.ranks import DEADLINE, hear, say

MIB = 2**20
ONE_READ, SIZE = MIB + 12345, 5 * MIB + 12345
PR_SET_PTRACER = 0x59616D61


@functools.cache
def noise(seed):
    return np.random.default_rng(seed).integers(0, 256, SIZE, np.uint8)


def at(offset, seed=9, size=SIZE):
    """Random bytes that begin `offset` bytes into a page."""
    memory = np.empty(size + 8192, np.uint8)
    array = memory[-memory.ctypes.data % 4096 + offset :][:size]
    array[:] = noise(seed)[:size]
    return array


def let_anybody_read():
    """Yama would allow it only to a parent. A kernel without Yama refuses this, and needs nothing."""
    seccomp.libc.prctl(PR_SET_PTRACER, ctypes.c_long(-1))


@pytest.fixture
def readable_ranks(ranks):
    def make(size):
        group = ranks(size)
        for process in group:
            process.call(let_anybody_read)
        return group

    return make


@contextlib.contextmanager
def reads_of(process, allowed=10**9):
    """The thread and the peer's pid of each read. The kernel refuses all after the first `allowed`."""
    reads = []

    def allow(*read):
        reads.append(read)
        return len(reads) <= allowed

    with seccomp.supervised(process, "process_vm_readv", allow):
        yield reads


@contextlib.contextmanager
def held_up(process):
    """`with meanwhile()` begins when `process` is about to read, and ends by letting it."""
    reached, go_on = threading.Event(), threading.Event()

    def allow(*_):
        reached.set()
        go_on.wait(DEADLINE)
        return True

    @contextlib.contextmanager
    def meanwhile():
        try:
            assert reached.wait(DEADLINE)
            yield
        finally:
            go_on.set()

    with seccomp.supervised(process, "process_vm_readv", allow):
        yield meanwhile


def broadcast_to(g, offsets):
    for seed, offset in enumerate(offsets):
        assert (g.broadcast(at(offset) if g.rank else at(0, seed)) == at(0, seed)).all()


@pytest.mark.parametrize("offsets", [[0], [16, 16], [16, 0]])
def test_a_read_is_declined_only_where_it_would_be_slow(readable_ranks, offsets):
    group = readable_ranks(2)
    with reads_of(group[1]) as reads:
        group.run(broadcast_to, offsets)
    assert {peer for _, peer in reads} == ({group[0].pid} if 0 in offsets else set())


async def everything_at_once(g):
    peer, own = 1 - g.rank, at(0, g.rank)
    strided = np.repeat(own, 2)[::2]
    sources, targets = [own, strided, own[:100], own], [at(0), at(0), at(0)[:100], at(16)]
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


@pytest.mark.parametrize("allowed", [0, 1, 2, 3, 9, 1000])
def test_what_cannot_be_read_is_copied(readable_ranks, allowed):
    group = readable_ranks(2)
    with reads_of(group[0], allowed) as first, reads_of(group[1], allowed) as second:
        group.run(everything_at_once)
    for reads in (first, second):
        assert min(allowed + 1, 8) <= len(reads) <= allowed + 2  # one refusal for each link


async def reuse_after_cancelling(g, kind, size):
    x = at(0, 0, size)
    if kind == "send":
        work = g.recv(x, 0) if g.rank else g.send(x, 1)
    else:
        work = g.broadcast(x) if kind == "broadcast" else g.broadcast_many([x])
    if g.rank == 1:
        return await work
    hear()
    work.cancel()
    with pytest.raises(asyncio.CancelledError):
        await work
    x[:] = 0
    say("reused")
    hear()


@pytest.mark.parametrize("size", [ONE_READ, SIZE])
@pytest.mark.parametrize("kind", ["broadcast", "broadcast_many", "send"])
def test_memory_that_its_owner_has_reused_is_no_success(readable_ranks, kind, size):
    sender, receiver = group = readable_ranks(2)
    with held_up(receiver) as meanwhile:
        group.start(reuse_after_cancelling, kind, size)
        with meanwhile():
            sender.tell()
            sender.hear()
        error = receiver.error()
    assert isinstance(error, pgcomm.PeerError) and error.ranks == [0]
    sender.tell()
    sender.result()


async def fail_while_a_temporary_is_read(g):
    memory = at(0, size=ONE_READ)
    if g.rank == 1:
        return await g.recv(memory, 0)
    if g.rank == 2:
        hear()
        await g.send(np.ones(1), 0)
        await g.store.get("never")

    def reuse():
        memory[:] = 0
        say("reused")
        hear()  # and it gets no further until the reader has finished

    temporary = np.frombuffer(memory.data, np.uint8)
    weakref.finalize(temporary, reuse)
    work = g.exchange(send=[(temporary, 1)], recv=[(np.ones(2), 2)])
    del temporary
    await work


def test_a_temporary_lives_until_no_read_of_it_can_count(readable_ranks):
    sender, receiver, misfit = group = readable_ranks(3)
    with held_up(receiver) as meanwhile:
        group.start(fail_while_a_temporary_is_read)
        with meanwhile():
            misfit.tell()
            sender.hear()
        assert type(receiver.error()) is pgcomm.MismatchError
    sender.tell()
    assert type(sender.error()) is type(misfit.error()) is pgcomm.MismatchError


async def receive_many(g, together):
    arrays = [at(0, size=ONE_READ) for _ in range(40)]
    if g.rank == 0:
        await asyncio.gather(*(g.send(array, 1) for array in arrays), g.send(np.ones(1), 1, tag=1))
        return
    await g.recv(np.ones(1), 0, tag=1)  # by now all the offers are here
    pairs = [(array, 0) for array in arrays]
    works = asyncio.gather(*([g.exchange(recv=pairs)] if together else [g.recv(*pair) for pair in pairs]))
    while not works.done():
        seccomp.libc.process_vm_readv(0, None, None, None, None, None)  # shows the test a turn of the loop
        await asyncio.sleep(0)


@pytest.mark.parametrize("together", [False, True])
def test_many_large_receives_leave_the_loop_its_turns(readable_ranks, together):
    group = readable_ranks(2)
    with reads_of(group[1]) as reads:
        group.run(receive_many, together)
    assert sum(peer != 0 for _, peer in reads) == 2 * 40  # each array, and then the sender's token
    on_the_loop = "".join("r" if peer else " " for thread, peer in reads if thread == group[1].pid)
    assert max(map(len, on_the_loop.split(" "))) < 40
