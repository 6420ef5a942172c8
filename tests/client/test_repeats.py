"""The core keeps a plan for a call that it has accepted. No call that is wrong may find that plan."""

import asyncio

import numpy as np
import pytest

import pgcomm


async def test_what_differs_from_an_accepted_call_is_checked(url, job):
    async with pgcomm.join(url, job=job, rank=0, size=1) as g:
        memory, x, out = np.zeros(6), np.ones(4), np.zeros(4)
        frozen = np.ones(4)
        frozen.flags.writeable = False
        for _ in range(2):
            assert await g.all_reduce(x, out=out) is out
            assert await g.all_reduce(x) is x
            assert await g.broadcast(x, root=0, label="a") is x
        for call, complaint in [
            (lambda: g.all_reduce(memory[:4], out=memory[2:]), "overlaps"),
            (lambda: g.all_reduce(memory, out=memory[:]), None),
            (lambda: g.all_reduce(frozen), "read-only"),
            (lambda: g.all_reduce(x, out=frozen), "read-only"),
            (lambda: g.all_reduce(x, out=out.astype("f")), "dtype"),
            (lambda: g.all_reduce(x, out=out.reshape(2, 2)), "shape"),
            (lambda: g.all_reduce(x, ["sum"]), "op must be"),
            (lambda: g.all_reduce(x, timeout=-1), "timeout"),
            (lambda: g.broadcast(x, root=0.0, label="a"), "root"),
            (lambda: g.broadcast(x, root=0, label=["a"]), "label"),
            (lambda: g.all_reduce(np.ma.masked_array(x)), "mask"),
        ]:
            if complaint is None:
                await call()
            else:
                with pytest.raises((TypeError, ValueError), match=complaint):
                    call()
        assert await g.all_gather(x) is not await g.all_gather(x)
    with pytest.raises(pgcomm.Error, match="closed"):
        await g.all_reduce(x)


async def disagree_on_the_third_round(g):
    short, long = np.ones(2), np.ones(3)
    for _ in range(2):
        await g.all_reduce(short)
        await g.all_reduce(long)
    if g.rank == 0:
        work = g.all_reduce(short)
        await g.store.set("sent", b"")
        await work
    else:
        await g.store.get("sent")  # so that the wrong message is met within the call
        await g.all_reduce(long)


def test_a_disagreement_between_accepted_calls_is_a_mismatch(ranks):
    for error in ranks(2).errors(disagree_on_the_third_round):
        assert isinstance(error, pgcomm.MismatchError)
        assert error.field == "shape" and "#4" in str(error)


async def feed_one_into_the_next(g):
    x, rows = np.empty(3), np.empty((2, 3))
    for round in range(50):
        x[:] = round
        await asyncio.gather(g.all_reduce(x), g.all_gather(x, out=rows), g.all_reduce(rows))
        assert (rows == 4 * round).all()


def test_a_repeated_call_waits_for_those_before_it(ranks):
    ranks(2).run(feed_one_into_the_next)
