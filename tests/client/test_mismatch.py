"""Ranks that disagree all get an error that shows who passed what, and never wrong numbers."""

import os
from unittest import mock

import numpy as np
import pytest

import pgcomm
import pgproto
from pgcomm._native import core
from tests.support.conformance import BFLOAT16
from tests.support.logs import captured
from tests.support.ranks import Ranks


def ones(shape=4, dtype="f"):
    return np.ones(shape, dtype)


def many(last):
    return [*(bytearray(2**14) for _ in range(50)), bytearray(last)]


# The field, what most ranks call, and what the odd one calls.
CASES = {
    "operation": ("operation", lambda g: g.all_reduce(ones()), lambda g: g.all_gather(ones())),
    "rooted operation": ("operation", lambda g: g.broadcast(ones()), lambda g: g.reduce(ones())),
    "barrier": ("operation", lambda g: g.all_reduce(ones()), lambda g: g.barrier()),
    "against barriers": ("operation", lambda g: g.barrier(), lambda g: g.all_reduce(ones())),
    "commit": ("operation", lambda g: g.barrier(), lambda g: g.commit()),
    "objects": ("operation", lambda g: g.all_gather_object(1), lambda g: g.split(1)),
    "shape": ("shape", lambda g: g.all_reduce(ones((2, 3))), lambda g: g.all_reduce(ones((3, 2)))),
    "empty": ("shape", lambda g: g.all_reduce(ones()), lambda g: g.all_reduce(ones(0))),
    "algorithm": ("shape", lambda g: g.all_reduce(ones()), lambda g: g.all_reduce(ones(2**20))),
    "ragged": ("shape", lambda g: g.all_gather_v(ones((1, 2))), lambda g: g.all_gather_v(ones((1, 3)))),
    "dtype": ("dtype", lambda g: g.all_reduce(ones(4, "e")), lambda g: g.all_reduce(ones(4, BFLOAT16))),
    "root": ("root", lambda g: g.broadcast(ones(), 0), lambda g: g.broadcast(ones(), 1)),
    "many": ("arrays", lambda g: g.broadcast_many(many(2)), lambda g: g.broadcast_many(many(3))),
    "gather root": ("root", lambda g: g.gather(ones(), 0), lambda g: g.gather(ones(), 2)),
    "reduction": ("reduction", lambda g: g.reduce(ones(), op="sum"), lambda g: g.reduce(ones(), op="max")),
    "label": ("label", lambda g: g.all_reduce(ones(), label="a"), lambda g: g.all_reduce(ones())),
    "barrier label": ("label", lambda g: g.barrier(label="a"), lambda g: g.barrier(label="b")),
}


async def disagree(g, case, odd):
    await g.barrier()
    await CASES[case][2 if g.rank == odd else 1](g)


@pytest.mark.parametrize("env", [{}, {"PGCOMM_TRANSPORT": "tcp"}], ids=["shm", "tcp"])
def test_every_rank_is_told_who_passed_what(ranks, env):
    group = ranks(4, env=env)
    for number, (case, (field, usual, unusual)) in enumerate(CASES.items()):
        odd = number % 4
        for error in group.errors(disagree, case, odd, timeout=600):
            assert (type(error), error.field, error.ranks) == (pgcomm.MismatchError, field, [odd]), case
            assert len(error.values) == 4 and list(error.values.values()).count(error.values[odd]) == 1
            assert f"pid {group[odd].pid}" in str(error)
            assert all(
                f"{__file__}:{call.__code__.co_firstlineno}" in str(error) for call in (usual, unusual)
            )


def test_a_tie_blames_all(ranks):
    for error in ranks(2).errors(disagree, "dtype", 1):
        assert (error.ranks, error.values) == ([0, 1], {0: "float16", 1: "bfloat16"})


async def disagree_in_a_subgroup(g):
    if g.rank == 0:
        await g.store.get("never")
    sub = await g.subgroup([3, 2, 1], name="tp")
    await sub.all_reduce(ones(5 if sub.rank == 0 else 4))


def test_a_subgroup_blames_by_ranks_of_the_joined_group(ranks):
    for error in ranks(4).errors(disagree_in_a_subgroup):
        assert (type(error), error.ranks) == (pgcomm.MismatchError, [3])
        assert "subgroup 'tp'" in str(error)


async def misfit(g, count):
    await (g.send(ones(count), 1, tag=7) if g.rank == 0 else g.recv(ones(count, "i4"), 0, tag=7))
    await g.barrier()


@pytest.mark.parametrize("count", [1, 2**18])
def test_a_message_that_does_not_fit(ranks, count):
    for error in ranks(2).errors(misfit, count):
        assert (type(error), error.values) == (pgcomm.MismatchError, {0: "float32", 1: "int32"})
        assert "tag 7" in str(error) and __file__ in str(error)


async def refuse(g, everybody):
    if everybody or g.rank == 1:
        with pytest.raises(ValueError, match="op must be"):
            g.all_reduce(ones(), op="mean")
    return (await g.all_reduce(ones()))[0]


def test_a_refused_call_uses_up_its_number(ranks):
    group = ranks(3)
    assert group.run(refuse, True) == [3] * 3
    for error in group.errors(refuse, False, timeout=600):
        assert (type(error), error.ranks) == (pgcomm.MismatchError, [1])
        assert "refused there with ValueError" in str(error)


async def join_with_format(url, job, rank, link_format, version):
    with (
        mock.patch.object(core, "LINK_FORMAT", link_format),
        mock.patch.object(pgproto, "__version__", version),
    ):
        await pgcomm.join(url, job=job, rank=rank, size=3)


def test_ranks_whose_link_formats_differ_cannot_join(url, job, spawn):
    group, ours = [spawn() for _ in range(3)], (core.LINK_FORMAT, pgcomm.__version__)
    for rank, process in enumerate(group):
        process.start(join_with_format, url, job, rank, *((99, "99.1") if rank == 1 else ours))
    for process in group:
        error = process.error()
        assert type(error) is pgcomm.JoinError
        for party in ("99 on rank(s) 1", "99.1 on rank(s) 1", *(f"{each} on rank(s) 0,2" for each in ours)):
            assert party in str(error)


async def join_and_log(url, job, rank):
    with captured() as lines:
        async with pgcomm.join(url, job=job, rank=rank, size=2):
            return list(lines.queue)


def test_joining_logs_the_set_up_and_settings_that_differ(url, job, spawn):
    common = {"PGCOMM_LOG": "info", "PGCOMM_TOKEN": "hunter2", "NCCL_NET_SECRET": "hunter2"}
    group = Ranks(
        url, [spawn(env=common | {"NCCL_ALGO": algo, "NCCL_IB_HCA": algo}) for algo in ("Ring", "Tree")]
    )
    for rank, process in enumerate(group):
        process.start(join_and_log, url, job, rank)
    warning, record = group[0].result()
    assert warning == "ranks differ in NCCL_ALGO: Ring on rank(s) 0; Tree on rank(s) 1"
    debug = os.environ.get("NCCL_DEBUG", "unset")
    for fact in (
        f"job='{job}'",
        "rank=0",
        "size=2",
        "generation=0",
        "shm to 1",
        "timeout=600",
        "NCCL_ALGO=Ring",
    ):
        assert fact in record
    assert f"NCCL_DEBUG={debug}" in record and "TORCH_DISTRIBUTED_DEBUG=" in record
    assert f"pgcomm={pgcomm.__version__}" in record and "hunter2" not in record
