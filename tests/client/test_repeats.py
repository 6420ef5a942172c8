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


def reduce_alike_tensors_of_a_subclass(g):
    import torch

    class Tagged(torch.Tensor):
        pass

    sums = [
        g.all_reduce(torch.full((4,), 3, dtype=dtype).as_subclass(Tagged))
        for dtype in (torch.uint16, torch.bfloat16)
    ]
    small = (torch.float8_e4m3fn, torch.float8_e5m2)
    kept = [g.all_gather(torch.zeros(4, dtype=dtype).as_subclass(Tagged)).dtype == dtype for dtype in small]
    return [each.tolist() for each in sums], kept


def test_dtypes_that_are_stored_alike_do_not_share_a_plan(ranks):
    pytest.importorskip("torch")
    assert ranks(2).run(reduce_alike_tensors_of_a_subclass) == [([[6] * 4] * 2, [True] * 2)] * 2


async def run_out_of_memory_on_rank_zero(g):
    x, calls, empty = np.ones(4), [], np.empty

    def scarce(*arguments):
        if calls and g.rank == 0:
            raise calls.pop()
        return empty(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(np, "empty", scarce)
        await g.all_gather(x)
    if g.rank == 0:
        calls.append(MemoryError())
        with pytest.raises(MemoryError):
            g.all_gather(x)
    await g.all_gather(x)


def test_a_repeated_call_that_fails_to_start_uses_up_its_number(ranks):
    for error in ranks(2).errors(run_out_of_memory_on_rank_zero):
        assert isinstance(error, pgcomm.MismatchError) and "refused there with MemoryError" in str(error)
