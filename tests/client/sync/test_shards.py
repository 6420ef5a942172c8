"""Groups on both ends."""

import asyncio
import math
import os
import signal

import numpy as np
import pytest

import pgcomm
from tests.client.sync.traffic import OVER_TCP, counting
from tests.support.ranks import hear, say

SHAPES = {"table": (1001, 700), "cube": (5, 7, 9), "short": (2,), "scalar": (), "empty": (0, 3)}


def whole(name, version):
    array = np.arange(math.prod(SHAPES[name]), dtype=np.float32).reshape(SHAPES[name]) + version
    return np.asarray(array, order="F" if version % 2 else "C")


def part(name, version, seed, rank, size):
    """A rank's block, with the axis and the cuts drawn from `seed`. Some are empty."""
    array, numbers = whole(name, version), np.random.default_rng([seed, len(name)])
    if not array.ndim:
        return pgcomm.Shard(array, (), ())
    axis = numbers.integers(array.ndim)
    cuts = [0, *sorted(numbers.integers(0, array.shape[axis] + 1, size - 1)), array.shape[axis]]
    offset = [cuts[rank] * (each == axis) for each in range(array.ndim)]
    return pgcomm.Shard(array[(slice(None),) * axis + (slice(*cuts[rank : rank + 2]),)], offset, array.shape)


async def train(g, url, job, keep):
    async with pgcomm.publish(url, job=job, group=g, keep=keep) as publisher:
        await publisher.subscribers(1)
        for version in range(1, 9):
            state = {name: part(name, version, version, g.rank, g.size) for name in SHAPES}
            state["tied"], state[f"only on {g.rank}"] = state["table"], np.full(2, g.rank)
            report = await publisher.push(state if version % 4 else iter(state.items()))
            assert report == (version, [] if keep else ["replica"], {})
            assert await publisher.subscribers(version=version) == {"replica": version}
            await g.barrier()
        async with pgcomm.connect(url, job=job) as store:
            await store.set("seen", "")


async def serve(g, url, job):
    async with pgcomm.subscribe(url, job=job, id="replica", group=g) as updates:
        for version in range(1, 9):
            update = await anext(updates)
            into = {name: part(name, -1, 100 + version, g.rank, g.size) for name in SHAPES}
            into |= {"tied": part("table", -1, version, g.rank, g.size), "only on 2": np.zeros(2, int)}
            with counting() as counts:
                got = await update.receive(into, strict=False)
            assert update.version == version and got.keys() == into.keys()
            for name in SHAPES:
                assert np.array_equal(
                    got[name].array, part(name, version, 100 + version, g.rank, g.size).array
                )
            assert np.array_equal(got["tied"].array, part("table", version, version, g.rank, g.size).array)
            assert got["only on 2"].tolist() == [2, 2]
            kept = sum(into[name].array.nbytes for name in (*SHAPES, "tied"))
            assert counts[1] < kept + 30_000
        async with pgcomm.connect(url, job=job) as store:
            await store.get("seen")  # a subscriber that has left is not listed


def test_each_rank_gets_its_own_blocks_however_the_two_sides_are_cut(ranks, url, job):
    trainer, replica = ranks(3, env=OVER_TCP), ranks(2, env=OVER_TCP)
    for keep in (0, 1):
        replica.start(serve, url, f"{job} {keep}")
        trainer.run(train, url, f"{job} {keep}", keep)
        assert [process.result() for process in replica] == [None, None]


async def stream_a_stage(g, url, job):
    own = [(f"large {at}", np.full(2**21, at)) for at in range(3)] if g.rank else [("small", np.ones(2))]
    async with pgcomm.publish(url, job=job, group=g) as publisher:
        await publisher.subscribers(1)
        assert not (await publisher.push(iter(own))).failed
        with pytest.raises(ValueError, match="'shared' comes twice"):
            await publisher.push(iter([*own, ("shared", np.ones(2))]))


async def test_ranks_may_stream_different_arrays(ranks, url, job):
    stages = ranks(2)
    stages.start(stream_a_stage, url, job)
    async with pgcomm.subscribe(url, job=job) as updates:
        got = await (await anext(updates)).receive()
        assert {name: array[-1] for name, array in got.items()} == {"small": 1} | {
            f"large {at}": at for at in range(3)
        }
        with pytest.raises(pgcomm.PeerError):
            await (await anext(updates)).receive()
    assert [process.result() for process in stages] == [None, None]


async def push_wrong_parts(g, url, job):
    def rows(start, end, shape=(6, 2), dtype=float):
        return pgcomm.Shard(np.zeros((end - start, 2), dtype), (start, 0), shape)

    cases = {
        r"overlap: \[0:4, 0:2\] on rank 0 and \[3:6, 0:2\] on rank 1": (rows(0, 4), rows(3, 6)),
        "leave a gap": (rows(0, 2), rows(3, 6)),
        r"the shape \(6, 2\) on rank 0, but \(7, 2\) on rank 1": (rows(0, 3), rows(3, 6, (7, 2))),
        "the dtype float64 on rank 0, but int64": (rows(0, 3), rows(3, 6, dtype=int)),
        "different values for the same elements": (np.zeros((3, 2)), np.ones((3, 2))),
        "ranks 0 and 1 give different values": (np.zeros(3), np.ones(3)),
    }
    async with pgcomm.publish(url, job=job, group=g, keep=1) as publisher:
        for words, parts in cases.items():
            with pytest.raises(ValueError, match=f"'w' has .*{words}"):
                await publisher.push({"fine": np.ones((2, 2)), "w": parts[g.rank]})
        with pytest.raises(ValueError, match=r"different versions: \[0, 1\]"):
            await publisher.push({}, g.rank)
        await publisher.push({"w": rows(3 * g.rank, 3 * g.rank + 3)}, "good")
        async with pgcomm.subscribe(url, job=job) as updates:
            update = await anext(updates)
            assert (update.version, (await update.receive())["w"].shape) == ("good", (6, 2))
        await g.barrier()
        with pytest.raises(pgcomm.PeerError if g.rank else ValueError, match="does not lie within"):
            await publisher.push({"w": rows(3, 6) if g.rank else rows(0, 7)})


def test_parts_that_do_not_cover_an_array_are_refused_on_all_ranks(ranks, url, job):
    ranks(2).run(push_wrong_parts, url, job)


async def test_one_part_alone_is_not_taken_for_the_whole(url, job):
    async with pgcomm.publish(url, job=job) as publisher:
        with pytest.raises(ValueError, match=r"'w' .* gap: \[0:2\] on rank 0.*group="):
            await publisher.push({"w": pgcomm.Shard(np.ones(2), (0,), (4,))})
    with pytest.raises(TypeError, match="offset must have an integer for each axis"):
        pgcomm.Shard(np.ones(2), 0, (4,))


async def serve_with_mishaps(g, url, job, mishaps):
    """Rank 1 has the mishaps. Says what became of each update, and what the weights are then."""
    weights = {name: np.zeros(2**21) for name in "abc"}
    async with pgcomm.subscribe(url, job=job, id="pair", group=g) as updates:
        for mishap in mishaps:
            update = await anext(updates)
            mishap, into, progress = mishap if g.rank else None, weights, None
            if mishap == "late":
                hear()
            elif mishap == "misfit":
                into = weights | {"c": np.zeros(1)}
            elif mishap == "raise":
                progress = lambda done, total: 1 / (total - done)  # noqa: E731
            elif mishap == "die":
                progress = lambda *_: os.kill(os.getpid(), signal.SIGKILL)  # noqa: E731
            try:
                await update.receive(into, progress=progress)
                say(update.version)
            except (pgcomm.GroupError, ZeroDivisionError) as error:
                say((error, {array.max() for array in weights.values()}))
        await anext(updates)


async def test_the_ranks_of_a_subscriber_all_get_a_version_or_all_fail(ranks, url, job):
    pair = ranks(2)
    pair.start(serve_with_mishaps, url, job, [None, "late", None, "misfit", "raise", None, "die"])

    async def push(version, timeout=60):
        return await publisher.push({name: np.full(2**21, float(version)) for name in "abc"}, timeout=timeout)

    async with pgcomm.publish(url, job=job) as publisher:
        await publisher.subscribers(1)
        assert (await push(1), pair[0].hear(), pair[1].hear()) == ((1, ["pair"], {}), 1, 1)

        assert isinstance((await push(2, timeout=3)).failed["pair"], pgcomm.GroupTimeout)
        assert pair[0].hear()[1] == {1}
        assert await publisher.subscribers() == {"pair": 1}
        pair[1].tell()
        assert pair[1].hear()[1] == {1}
        assert (await push(3), pair[0].hear(), pair[1].hear()) == ((3, ["pair"], {}), 3, 3)

        report = await push(4)
        for error, values in (pair[0].hear(), pair[1].hear()):
            assert (
                "shape of 'c'" in str(error)
                and "shape of 'c'" in str(report.failed["pair"])
                and values == {3}
            )

        assert list((await push(5)).failed) == ["pair"]
        assert "mixed weights" in str(pair[0].hear()[0]) and isinstance(pair[1].hear()[0], ZeroDivisionError)
        assert await publisher.subscribers() == {"pair": None}
        assert (await push(6), pair[0].hear(), pair[1].hear()) == ((6, ["pair"], {}), 6, 6)

        assert list((await push(7)).failed) == ["pair"]
        assert "died" in str(pair[0].hear()[0]) and isinstance(pair[0].error(), pgcomm.PeerError)


async def cancel_at_random(g, url, job):
    numbers, outcomes = np.random.default_rng(g.rank), []
    async with pgcomm.subscribe(url, job=job, group=g) as updates:
        async for update in updates:
            try:
                async with asyncio.timeout(None if len(outcomes) >= 40 else numbers.uniform(0, 0.012)):
                    await update.receive()
                outcomes.append((update.version, True))
            except (pgcomm.GroupError, TimeoutError):
                outcomes.append((update.version, False))
            if len(outcomes) > 40 and outcomes[-1][1]:
                return outcomes


async def test_ranks_agree_whenever_one_of_them_is_cancelled(ranks, url, job):
    pair = ranks(2)
    pair.start(cancel_at_random, url, job)
    async with pgcomm.publish(url, job=job) as publisher:
        await publisher.subscribers(1)
        while await publisher.subscribers():
            await publisher.push({"w": np.ones(1000)})
    first, second = (process.result() for process in pair)
    assert first == second


def with_dtensors(g, url, job):
    """All four ranks train, with FSDP2 over tensor parallelism, and serve, cut another way."""
    import torch
    import torch.distributed as dist
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import (
        DTensor,
        Partial,
        Replicate,
        Shard,
        distribute_tensor,
        init_device_mesh,
    )
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{job}", rank=g.rank, world_size=g.size)
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    torch.manual_seed(0)
    net = torch.nn.Sequential(
        torch.nn.Embedding(11, 8),
        torch.nn.Linear(8, 12),
        torch.nn.Linear(12, 8),
        torch.nn.Linear(8, 1),
        torch.nn.Linear(8, 11),
    )
    net[4].weight = net[0].weight
    wanted = {name: tensor.bfloat16() for name, tensor in net.state_dict().items()}
    parallelize_module(net, mesh["tp"], {"1": ColwiseParallel(), "2": RowwiseParallel()})
    fully_shard(net, mesh=mesh["dp"])

    placements = {1: [Shard(0), Shard(0)], 2: [Replicate(), Shard(1)]}
    into = {
        name: distribute_tensor(torch.zeros_like(tensor), mesh, placements[tensor.ndim], src_data_rank=None)
        for name, tensor in wanted.items()
    }
    into["4.weight"] = into["0.weight"]
    with pgcomm.blocking.publish(url, job=job, group=g, keep=1) as publisher:
        publisher.push(net.state_dict(), dtype=torch.bfloat16)
        with pgcomm.blocking.subscribe(url, job=job, group=g) as updates:
            next(updates).receive(into)
        with pgcomm.blocking.subscribe(url, job=job, like=torch.empty(0)) as updates:
            got = next(updates).receive()
        g.barrier()
    torch.testing.assert_close(got, wanted, rtol=0, atol=0)
    torch.testing.assert_close(
        {name: each.full_tensor() for name, each in into.items()}, wanted, rtol=0, atol=0
    )

    with pgcomm.blocking.publish(url, job=job, name=str(g.rank)) as alone:
        with pytest.raises(ValueError, match="'0.weight' .* gap.*group="):
            alone.push(net.state_dict())
        with pytest.raises(ValueError, match="'sum' .*Partial"):
            alone.push({"sum": DTensor.from_local(torch.ones(1), mesh["tp"], [Partial()])})
    with pytest.raises(TypeError, match="'0.weight' is a shard"):
        pgcomm.blocking.broadcast_state(g, net.state_dict())
    dist.destroy_process_group()


def test_fsdp2_over_tensor_parallelism_goes_in_as_it_is(ranks, url, tmp_path):
    pytest.importorskip("torch")
    ranks(4, env={"GLOO_SOCKET_IFNAME": "lo", "RES_OPTIONS": "attempts:0"}).run(
        with_dtensors, url, str(tmp_path / "gloo")
    )
