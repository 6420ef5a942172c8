"""Work that nobody awaits goes on without the GIL, in any amount, and its failure is not lost."""

import contextlib
import ctypes
import os
import sys

import numpy as np
import pytest

import pgcomm

COUNT = 2**22  # 16 MiB

# How to start it, and the values of rank 1's result. Rank r has r + 1 everywhere.
CALLS = {
    "all_reduce": (lambda g, x: g.all_reduce(x), {3}),
    "small": (lambda g, x: g.all_reduce(x[:2]), {3}),
    "strided": (lambda g, x: g.all_reduce(x[::2]), {3}),
    "float16": (lambda g, x: g.all_reduce(x[: 2**19].astype("e"), "avg"), {1.5}),
    "queued": (lambda g, x: [g.all_reduce(x) for _ in range(3)][-1], {12}),
    "broadcast": (lambda g, x: g.broadcast(x), {1}),
    "broadcast_many": (lambda g, x: g.broadcast_many(np.split(x, 4)), {1}),
    "reduce": (lambda g, x: g.reduce(x, 1), {3}),
    "all_gather": (lambda g, x: g.all_gather(x), {1, 2}),
    "reduce_scatter": (lambda g, x: g.reduce_scatter(x.reshape(2, -1)), {3}),
    "all_to_all": (lambda g, x: g.all_to_all(x.reshape(2, -1)), {1, 2}),
    "exchange": (lambda g, x: g.exchange([(x, 1 - g.rank)], [(x.copy(), 1 - g.rank)]), {1}),
}


async def finish_while_rank_0_holds_the_gil(g, folder):
    started, finished = (os.open(folder / name, os.O_RDWR) for name in ("started", "finished"))
    with_the_gil = ctypes.PyDLL(None)
    await g.all_reduce(np.ones(1))  # links are opened in Python
    await CALLS["exchange"][0](g, np.ones(1))
    sys.setswitchinterval(1000)
    for name, (start, values) in CALLS.items():
        x = np.full(COUNT, g.rank + 1, "f")
        if g.rank == 0:
            work = start(g, x)
            with_the_gil.write(started, b"!", 1)
            with_the_gil.read(finished, ctypes.create_string_buffer(1), 1)
            await work
        else:
            os.read(started, 1)
            try:
                result = np.asarray(await start(g, x))
            finally:
                os.write(finished, b"!")
            assert {result.min(), result.max()} == values, name


@pytest.mark.parametrize("env", [{}, {"PGCOMM_TRANSPORT": "tcp"}], ids=["shm", "tcp"])
def test_work_finishes_while_its_caller_holds_the_gil(ranks, env, tmp_path):
    os.mkfifo(tmp_path / "started")
    os.mkfifo(tmp_path / "finished")
    ranks(2, env=env).run(finish_while_rank_0_holds_the_gil, tmp_path)


async def start_many(g, calls, length):
    x = np.full(length, g.rank, "f")
    works = [g.all_reduce(x, "max") for _ in range(calls)]
    await g.barrier()
    return all(work.done() for work in works), x.min()


@pytest.mark.parametrize(("calls", "length"), [(5000, 2**18), (100_000, 2)])
def test_a_long_queue_starves_no_heartbeat(ranks, calls, length):
    assert ranks(2).run(start_many, calls, length, liveness=1.5) == [(True, 1)] * 2


async def close_after_a_failure(g, kind, how):
    sub = await g.subgroup([0, 1])
    part = {"subgroup": sub, "channel": g.channel("c"), "channel of a subgroup": sub.channel("c")}[kind]
    closing = part if kind == "channel" else sub
    x = np.ones(1 + g.rank)
    if how == "messages":
        part.exchange([(x, 1 - g.rank)], [(x.copy(), 1 - g.rank)])
    else:
        part.all_reduce(x)
    if how == "failed already":
        with contextlib.suppress(pgcomm.MismatchError):
            await g.store.get("never")
    with pytest.raises(pgcomm.MismatchError, match="shape"):
        if how == "async with":
            async with closing:
                pass
        else:
            await closing.close()


def test_closing_a_subgroup_or_a_channel_raises_the_failure_once(ranks):
    group = ranks(2)
    for kind in ("subgroup", "channel", "channel of a subgroup"):
        for how in ("pending", "failed already", "async with", "messages"):
            group.run(close_after_a_failure, kind, how)
