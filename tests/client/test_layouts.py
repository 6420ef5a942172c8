"""Arrays with gaps, whose gaps stay untouched, and arrays of a library that lets nobody write to them."""

import types

import numpy as np
import pytest
from ml_dtypes import bfloat16

import pgcomm

POINT = np.dtype([("x", "f4"), ("y", "i2"), ("z", "f8")])
PADDED = np.dtype([("flag", "u1"), ("value", "f8")], align=True)
NESTED = np.dtype([("id", "u2"), ("pairs", PADDED, (2,)), ("note", "S3")])

# The dtype of a matrix, a view of it with as many rows, and the bytes of the view's fields in an element.
VIEWS = {
    "two fields": (POINT, lambda a: a[["x", "z"]], np.r_[0:4, 6:14]),
    "fields out of order": (POINT, lambda a: a[["z", "x"]], np.r_[0:4, 6:14]),
    "a middle field": (POINT, lambda a: a[["y"]], np.r_[4:6]),
    "a plain field": (POINT, lambda a: a["z"], np.r_[6:14]),
    "padding": (PADDED, lambda a: a, np.r_[0:1, 8:16]),
    "nested": (NESTED, lambda a: a[["pairs"]], np.r_[2:3, 10:19, 26:34]),
    "a record array": (POINT, lambda a: a.view(np.recarray)[["x", "z"]], np.r_[0:4, 6:14]),
    "swapped bytes": (POINT.newbyteorder(), lambda a: a["x"], np.r_[0:4]),
    "real parts": (np.dtype("c16"), lambda a: a.real, np.r_[0:8]),
}
COLUMNS = [np.s_[:], np.s_[::-3]]


async def exchange(g, source, target):
    await g.exchange([(source, 1 - g.rank)], [(target, 1 - g.rank)])


async def one_way(g, source, target):
    await (g.recv(target, 0) if g.rank else g.send(source, 1))


# How to move rows, and the rank and row that each of rank 1's rows then comes from.
MOVES = {
    "broadcast": (lambda g, x, y: g.broadcast(y if g.rank else x), [(0, 0), (0, 1)]),
    "broadcast_many": (lambda g, x, y: g.broadcast_many(list(y if g.rank else x)), [(0, 0), (0, 1)]),
    "broadcast_state": (
        lambda g, x, y: pgcomm.broadcast_state(g, {"w": y if g.rank else x}),
        [(0, 0), (0, 1)],
    ),
    "send": (one_way, [(0, 0), (0, 1)]),
    "exchange": (exchange, [(0, 0), (0, 1)]),
    "all_gather": (lambda g, x, y: g.all_gather(x[0], y), [(0, 0), (1, 0)]),
    "gather": (lambda g, x, y: g.gather(x[0], 1, y if g.rank else None), [(0, 0), (1, 0)]),
    "scatter": (lambda g, x, y: g.scatter(None if g.rank else x, 0, y[0]), [(0, 1)]),
    "all_to_all": (lambda g, x, y: g.all_to_all(x, y), [(0, 1), (1, 1)]),
}


async def move_views(g, move, width):
    call, origins = MOVES[move]
    for name, (dtype, view, used) in VIEWS.items():
        *sources, blank = np.random.default_rng(0).integers(
            256, size=(3, 2, width, dtype.itemsize), dtype="B"
        )
        for columns in COLUMNS * 2:  # the second time, the core may have a plan
            source, target, expected = sources[g.rank].copy(), blank.copy(), blank.copy()
            await call(g, *(view(each.view(dtype)[..., 0])[:, columns] for each in (source, target)))
            for row, (rank, their_row) in enumerate(origins):
                expected[row, columns][:, used] = sources[rank][their_row, columns][:, used]
            assert (source == sources[g.rank]).all(), name
            assert g.rank == 0 or (target == expected).all(), name


@pytest.mark.parametrize("move", MOVES)
def test_gaps_stay_untouched(ranks, move):
    group = ranks(2)
    for width in (5, 20_000):
        group.run(move_views, move, width)


async def reduce_a_field(g):
    for length in (3, 100_000):
        points = np.zeros(length, POINT)
        points["x"], points["y"], points["z"] = 7, g.rank, np.arange(length)
        await g.all_reduce(points["z"])
        assert (points["z"] == g.size * np.arange(length)).all()
        assert (points["x"] == 7).all() and (points["y"] == g.rank).all()


def test_one_unaligned_field_can_be_reduced(ranks):
    ranks(3).run(reduce_a_field)


async def see_what_travels(g):
    points = np.full(100 * POINT.itemsize, 0xAB, "B").view(POINT)
    points["x"] = points["z"] = 0
    return (await g.all_gather(points[["x", "z"]]))[1 - g.rank].tobytes()


def test_a_field_that_a_view_leaves_out_does_not_reach_the_peers(ranks):
    for received in ranks(2).run(see_what_travels):
        assert b"\xab" * 2 not in received


class Frozen:
    """Behaves as a JAX array does: it is a copy, it is read-only, and NumPy cannot take its bfloat16."""

    device = "its device"

    def __init__(self, data, device=device):
        assert device == self.device
        self.data = np.array(data)
        self.data.flags.writeable = False

    def __array__(self, dtype=None, copy=None):
        return self.data

    def __array_namespace__(self):
        return types.SimpleNamespace(asarray=Frozen)

    def __dlpack_device__(self):
        return 1, 0

    def __dlpack__(self, **options):
        if self.data.dtype == bfloat16:
            raise RuntimeError("Unsupported dtype in DLTensor.")
        return self.data.__dlpack__(**options)


async def use_frozen_arrays(g, dtype):
    rows, peer = np.arange(6).reshape(2, 3), 1 - g.rank
    both = [rows, rows + 1]
    for _ in range(2):
        x = Frozen(both[g.rank].astype(dtype))
        for result, expected in [
            (await g.all_gather(x), both),
            ([await g.gather(x, root) for root in (0, 1)][g.rank], both),
            (await g.reduce_scatter(x), sum(both)[g.rank]),
            (await g.all_to_all(x), [each[g.rank] for each in both]),
            ((await g.all_gather_v(x))[peer], both[peer]),
            ((await g.all_to_all_v([x, x]))[peer], both[peer]),
        ]:
            assert type(result) is Frozen and result.data.dtype == dtype
            assert np.array_equal(result.data, expected)
        out = np.zeros((2, 3), dtype)
        assert await g.all_reduce(x, out=out) is out and (out == sum(both)).all()
        await g.exchange([(x, peer)], [(out, peer)])
        assert (out == both[peer]).all()
        with pytest.raises(ValueError, match="read-only"):
            g.all_reduce(x)
        with pytest.raises(ValueError, match="read-only"):
            g.recv(x, peer)


def test_a_result_has_the_library_of_an_input_that_is_read_only(ranks):
    group = ranks(2)
    for dtype in (np.float32, bfloat16):
        group.run(use_frozen_arrays, dtype)
