import itertools
import math
import tracemalloc
from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pgcomm
from pgcomm._api.mesh import mesh_over


@dataclass
class Seat:
    rank: int
    size: int


def mesh_of(rank, **sizes):
    return mesh_over(Seat(rank, math.prod(sizes.values())), sizes)


@settings(max_examples=200)
@given(st.lists(st.integers(1, 4), min_size=1, max_size=5), st.data())
def test_any_series_of_operations_agrees_with_numpy(shape, data):
    fresh = (f"d{number}" for number in itertools.count())
    rank = data.draw(st.integers(0, math.prod(shape) - 1))
    names = [next(fresh) for _ in shape]
    mesh = mesh_of(rank, **dict(zip(names, shape, strict=True)))
    grid = np.arange(math.prod(shape)).reshape(shape)
    for operation in data.draw(st.lists(st.sampled_from(["slice", "flatten", "unflatten"]), max_size=6)):
        axes = data.draw(st.permutations(range(grid.ndim)))
        if operation == "slice":
            kept = data.draw(st.integers(1, grid.ndim))
            grid = grid.transpose(axes)
            grid = grid[(..., *np.argwhere(grid == rank)[0][kept:])]
            names = [names[axis] for axis in axes[:kept]]
            mesh = mesh[tuple(names)]
        elif operation == "flatten":
            mesh, grid, names = mesh.flatten(), grid.ravel(), ["_".join(names)]
        else:
            axis, outer, inner = axes[0], next(fresh), next(fresh)
            length = grid.shape[axis]
            size = data.draw(st.sampled_from([each for each in range(1, length + 1) if length % each == 0]))
            mesh = mesh.unflatten(names[axis], **{outer: size, inner: -1})
            grid = grid.reshape(*grid.shape[:axis], size, -1, *grid.shape[axis + 1 :])
            names[axis : axis + 1] = outer, inner
        assert (mesh.names, mesh.shape, mesh.size) == (tuple(names), grid.shape, grid.size)
        assert mesh.ranks == grid.ravel().tolist()
        assert grid[mesh.coordinate] == rank
        assert f"[{rank}]" in str(mesh)


def compare_with_torch():
    import torch.distributed as dist
    from torch.distributed.device_mesh import init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    def assert_alike(ours, theirs):
        assert (ours.names, ours.shape) == (theirs.mesh_dim_names, tuple(theirs.mesh.shape))
        assert ours.ranks == theirs.mesh.flatten().tolist()
        assert ours.coordinate == tuple(theirs.get_coordinate())

    @settings(max_examples=15, derandomize=True, deadline=None, database=None)
    @given(st.lists(st.integers(1, 3), min_size=2, max_size=4), st.data())
    def compare(shape, data):
        names, size = tuple("abcd"[: len(shape)]), math.prod(shape)
        rank = data.draw(st.integers(0, size - 1))
        dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=size)
        try:
            ours = mesh_of(rank, **dict(zip(names, shape, strict=True)))
            theirs = init_device_mesh("cpu", tuple(shape), mesh_dim_names=names)
            for count in range(1, len(names) + 1):
                for chosen in itertools.combinations(names, count):  # torch allows only this order
                    assert_alike(ours[chosen], theirs[chosen])
                    if count > 1:
                        flat, their_flat = ours[chosen].flatten(), theirs[chosen]._flatten()
                        assert_alike(flat, their_flat)
                        outer = ours[chosen].shape[0]
                        sizes = (outer, flat.size // outer)
                        assert_alike(
                            flat.unflatten(x=outer, y=-1), their_flat._unflatten(0, sizes, ("x", "y"))
                        )
        finally:
            dist.destroy_process_group()

    compare()


def test_it_agrees_with_torch_wherever_torch_allows_the_operation(spawn):
    spawn().call(compare_with_torch)


def test_nothing_grows_with_the_number_of_ranks():
    tracemalloc.start()
    try:
        mesh = mesh_of(99_999, dp=1250, cp=10, tp=8)
        again = mesh["dp", "tp"].flatten().unflatten(outer=-1, inner=16)["inner"]
        ranks, drawing = again.ranks, str(mesh)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert ranks == [*range(99_912, 99_920), *range(99_992, 100_000)]
    assert len(drawing.splitlines()) < 10
    assert peak < 100_000  # less than a byte for each rank


def test_printing_draws_it():
    assert str(mesh_of(5, dp=2, cp=2, tp=2)).splitlines() == [
        "mesh dp=2 cp=2 tp=2",
        "           tp=0  tp=1",
        "dp=0 cp=0    0     1",
        "dp=0 cp=1    2     3",
        "dp=1 cp=0    4    [5]",
        "dp=1 cp=1    6     7",
    ]
    assert "\x1b" not in str(mesh_of(0, **{"\x1b[2J": 1, "\x1b[1m": 1}))


@pytest.mark.parametrize(
    ("mistake", "kind", "words"),
    [
        (lambda mesh: mesh["pp"], KeyError, "no dimension 'pp'"),
        (lambda mesh: mesh["dp", "dp"], ValueError, "each once"),
        (lambda mesh: mesh[()], ValueError, "one or more"),
        (lambda mesh: mesh[0], TypeError, "by name"),
        (lambda mesh: mesh.unflatten(a=2, b=3), ValueError, "name the dimension"),
        (lambda mesh: mesh.unflatten("tp", dp=3), ValueError, "'dp' already"),
        (lambda mesh: mesh.unflatten("tp", a=2, b=-1), ValueError, r"\(a=2 b=-1\) does not fit 3 ranks"),
        (lambda mesh: mesh.unflatten("tp", a=-1, b=-1), ValueError, "one -1 at most"),
        (lambda mesh: mesh.unflatten("tp", a=0, b=-1), ValueError, "1 or more"),
        (lambda mesh: mesh.unflatten("tp", a=-3, b=-1), ValueError, "1 or more"),
        (lambda mesh: mesh.unflatten("tp"), ValueError, "1 or more"),
    ],
)
def test_a_mistake_shows_the_mesh(mistake, kind, words):
    mesh = mesh_of(4, dp=2, tp=3)
    with pytest.raises(kind, match=words) as caught:
        mistake(mesh)
    assert str(mesh) in str(caught.value)


async def groups_of_slices(g):
    with pytest.raises(ValueError, match="does not fit 6 ranks"):
        g.mesh(dp=4, tp=-1)
    mesh = g.mesh(dp=2, tp=-1)
    assert mesh["tp"] == g.mesh(dp=-1, tp=3)["tp"] != mesh["dp"]
    if g.rank < 3:  # the other row never asks
        row = await mesh["tp"].group()
        assert row is await mesh["tp"].group()
        assert await row.all_gather_object(g.rank) == [0, 1, 2]
    transposed = await mesh["tp", "dp"].flatten().group()
    assert await transposed.all_gather_object(g.rank) == [0, 3, 1, 4, 2, 5]

    backwards = await g.subgroup([5, 4, 3, 2, 1, 0])
    column = await backwards.mesh(dp=2, tp=3)["dp"].group()
    assert await column.all_gather_object(g.rank) == [g.rank % 3 + 3, g.rank % 3]


def blocking_group_of_a_slice(g):
    column = g.mesh(dp=2, tp=3)["dp"].group()
    assert isinstance(column, pgcomm.blocking.Group)
    assert column.all_gather_object(g.rank) == [g.rank % 3, g.rank % 3 + 3]


def test_groups_keep_the_order_and_concern_only_their_members(ranks):
    six = ranks(6)
    six.run(groups_of_slices)
    six.run(blocking_group_of_a_slice)
