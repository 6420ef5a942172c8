"""Every operation agrees with NumPy, on each host transport and for every kind of group size."""

import numpy as np
import pytest

from tests.support.conformance import BFLOAT16, MOVING, REDUCING, Library, conform
from tests.support.ranks import Ranks

TCP = {"PGCOMM_TRANSPORT": "tcp"}


@pytest.mark.parametrize("transport", ["shm", "tcp", "both"])
@pytest.mark.parametrize("size", [1, 2, 3, 4, 7, 10])
def test_numpy(url, spawn, size, transport):
    def env(rank):
        return TCP if transport == "tcp" or (transport == "both" and rank % 3 == 1) else {}

    group = Ranks(url, [spawn(env=env(rank), loop=["asyncio", "uvloop"][rank % 2]) for rank in range(size)])
    first = 1000 * size + 300 * ["shm", "tcp", "both"].index(transport)
    seeds, largest = range(first, first + (150 if size < 5 else 80)), 2**21 if size < 5 else 2**17
    drawn = group.run(conform, seeds, None, REDUCING * 2 + MOVING, largest)
    assert drawn[0] == {*REDUCING, *MOVING}
    group.run(conform, seeds[:12], None, ["broadcast_many"], largest)


@pytest.mark.parametrize("size", [1, 2, 3])
def test_a_repeated_call_skips_its_checks_and_gives_the_same(ranks, size):
    seeds = [seed for seed in range(20_000, 20_200) for _ in range(2)]
    ranks(size).run(conform, seeds, Contiguous(), REDUCING + MOVING, 2**18)


class Contiguous(Library):
    layouts = ("plain",)


class Torch(Library):
    dtypes = (*map(np.dtype, "?bBhHiIlLefdFD"), BFLOAT16)
    layouts = ("plain", "transposed", "gaps")

    def put(self, values, layout):
        import torch

        array = super().put(values, layout)
        if values.dtype == BFLOAT16:
            return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
        return torch.from_numpy(array).requires_grad_(values.dtype.kind == "f")

    def get(self, array):
        import torch

        if array.dtype == torch.bfloat16:
            return array.view(torch.int16).numpy().view(BFLOAT16)
        return array.detach().numpy()


def with_subnormals_flushed(g):
    import torch

    least = np.ones(2**15, np.uint16)
    torch.set_flush_denormal(True)
    g.all_reduce(least.view("e"))
    torch.set_flush_denormal(False)
    assert (least == g.size).all()


def test_torch(ranks):
    group = ranks(2)
    assert group.run(conform, range(300), Torch())[0] == {*REDUCING, *MOVING}
    group.run(with_subnormals_flushed)


async def awkward_floats(g):
    generator = np.random.default_rng(g.rank)
    results = []
    for count in (5, 1000, 400_000):
        floats = (generator.standard_normal(count) * 10.0 ** generator.integers(-6, 6, count)).astype("f")
        zeros = np.copysign(np.zeros(count, "f"), floats)
        phases = np.exp(1j * floats).astype("F")
        for x, op in [(floats, "sum"), (floats, "avg"), (zeros, "min"), (zeros, "max"), (phases, "prod")]:
            results.append(hash_of(await g.all_reduce(x, op, out=np.empty_like(x))))
    return results


def hash_of(array):
    return int(array.view(np.uint32).astype(np.uint64) @ np.arange(1, array.nbytes // 4 + 1, dtype=np.uint64))


@pytest.mark.parametrize("size", [3, 4])
def test_the_same_bits_on_every_rank_and_in_every_run(ranks, size):
    group = ranks(size)
    first, second = group.run(awkward_floats), group.run(awkward_floats)
    assert first == second == [first[0]] * size


async def half_precision(g):
    np.seterr(all="raise")
    large = np.full(300_000, 60_000, np.float16)
    assert (await g.all_reduce(large.copy(), "avg") == 60_000).all()
    assert (await g.reduce_scatter(large.reshape(g.size, -1), "avg") == 60_000).all()
    assert np.isposinf(await g.all_reduce(large)).all()

    everything = np.arange(2**16, dtype=np.uint16)
    modest = np.tile(everything[everything & 0x7FFF < 0x5B00], 8).view("e")  # no product of these overflows
    summable = np.tile(everything[everything & 0x7FFF < 0x7800], 8).view("e")
    for values in (everything.view(BFLOAT16), everything.view("e"), modest, summable):
        operands = [np.random.default_rng(rank).permutation(values) for rank in range(2)]
        for op, oracle in [("sum", np.add), ("prod", np.multiply)]:
            result = await g.all_reduce(operands[g.rank].copy(), op)
            with np.errstate(all="ignore"):
                np.testing.assert_array_equal(result.astype("f"), oracle(*operands).astype("f"))


def test_half_precision_rounds_as_its_own_libraries_do(ranks):
    ranks(2).run(half_precision)
