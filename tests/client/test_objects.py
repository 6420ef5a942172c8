"""Objects: what they may hold, and that their arrays travel beside them."""

import asyncio
import collections
import dataclasses
import threading
import tracemalloc

import ml_dtypes
import msgpack
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import pgcomm
from pgcomm._runtime import objects

KEYS = st.none() | st.booleans() | st.integers() | st.text(st.characters()) | st.binary()
PLAIN = st.recursive(
    KEYS | st.floats() | st.complex_numbers(),
    lambda inner: (
        st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(KEYS | st.tuples(KEYS), inner)
    ),
)


def copy_of(value):
    return objects.decode(objects.encode(value))


@given(PLAIN)
def test_plain_data_comes_back_as_it_was(value):
    assert repr(copy_of(value)) == repr(value)


@given(st.sets(KEYS | st.tuples(KEYS) | st.frozensets(KEYS)))
def test_sets_come_back_as_they_were(value):
    assert [(type(each), each) for each in copy_of([value, frozenset(value)])] == [
        (set, value),
        (frozenset, value),
    ]


def test_numpy_objects_come_back_as_they_were():
    mixed = np.dtype([("w", ml_dtypes.bfloat16, (2,)), ("inner", [("n", ">i4"), ("s", "U2")])], align=True)
    arrays = [
        np.arange(6).reshape(2, 3).T,
        np.zeros((0, 2)),
        np.ones(2, ml_dtypes.bfloat16),
        np.ones(2, mixed),
    ]
    scalars = [np.float64(1.5), np.bool_(True), np.str_("é"), np.str_(""), np.datetime64("2020")]
    for value in [*arrays, np.array(5), *scalars]:
        copy = copy_of(value)
        assert (type(copy), copy.dtype, copy.shape) == (type(value), value.dtype, value.shape)
        assert np.all(copy == value)
    assert copy_of(collections.OrderedDict(a=1)) == {"a": 1}


def test_a_field_that_a_view_leaves_out_is_not_sent():
    records = np.array([(1, b"secret", 2)], "i1,S6,i1")
    assert b"secret" not in objects.encode(records[["f0", "f2"]])


def nested(depth, kind):
    value = 1
    for _ in range(depth):
        value = {"k": value} if kind is dict else kind([value])
    return value


@pytest.mark.parametrize("kind", [tuple, list, dict, frozenset])
def test_nesting_has_a_stated_limit_also_on_a_small_stack(kind):
    copies, before = [], threading.stack_size(512 * 1024)
    thread = threading.Thread(target=lambda: copies.append(copy_of(nested(256, kind))))
    thread.start()
    threading.stack_size(before)
    thread.join()
    assert copies == [nested(256, kind)]
    with pytest.raises(TypeError, match="over 256 deep"):
        objects.encode(nested(257, kind))


@dataclasses.dataclass
class Config:
    pass


def test_a_refusal_gives_the_path_and_what_to_do():
    with pytest.raises(TypeError, match=r"Config at \['a'\]\[1\]\[0\] cannot travel: .*dataclasses.asdict"):
        objects.encode({"a": [0, (Config(),)]})
    with pytest.raises(TypeError, match=r"dtype object at \[0\] cannot travel: .*tolist"):
        objects.encode([np.array([None])])
    assert copy_of(msgpack.ExtType(0, b"")) == (0, b"")  # a named tuple, and not one of our marks


def assorted(seed):
    """Objects on each side of every threshold."""
    random = np.random.default_rng(seed)
    large = random.random((300, 200))
    return [
        seed,
        "x" * (240 + seed),
        "y" * (490 + seed),
        large,
        [{"row": row} for row in range(5000 * seed)],
        {"a": large.T, "b": (large[::2].astype(">f4"), random.bytes(40_000)), random.bytes(40_000): {seed}},
        {"long": list(range(1000)), "arrays": [large] * seed, "small": np.arange(seed)},
        random.bytes(5_000_000 * (seed % 2)),
    ]


def same(a, b):
    assert type(a) is type(b)
    np.testing.assert_equal(a, b)
    return True


async def move_objects(g):
    everybody = [assorted(rank) for rank in range(g.size)]
    after, before = (g.rank + 1) % g.size, (g.rank - 1) % g.size
    for index, (ours, expected) in enumerate(
        zip(everybody[g.rank], zip(*everybody, strict=True), strict=True)
    ):
        root = index % g.size
        same(await g.all_gather_object(ours), list(expected))
        same(await g.broadcast_object(ours if g.rank == root else object(), root), expected[root])
        same(await g.gather_object(ours, root), list(expected) if g.rank == root else None)
    # All at once and with one tag: a short object must not overtake a long one.
    sends = [g.send_object(each, after, 5) for each in everybody[g.rank]]
    same(await asyncio.gather(*(g.recv_object(before, 5) for _ in sends)), everybody[before])
    await asyncio.gather(*sends)
    own = everybody[g.rank][3]
    assert not np.shares_memory((await g.all_gather_object(own))[g.rank], own)


@pytest.mark.parametrize(("size", "transport"), [(1, "auto"), (2, "auto"), (4, "auto"), (3, "tcp")])
def test_objects_of_every_size_arrive(ranks, size, transport):
    ranks(size, env={"PGCOMM_TRANSPORT": transport}).run(move_objects)


async def move_much(g):
    array, data = np.full(2**22, 7.0), bytes(range(256)) * 2**17
    ours, peaks = {"array": array, "deep": [{"data": data}]}, []
    for operation in (
        lambda: g.broadcast_object(ours),
        lambda: g.recv_object(0) if g.rank else g.send_object(ours, 1),
    ):
        tracemalloc.start()
        result = await operation()
        peaks.append(round(tracemalloc.get_traced_memory()[1] / (array.nbytes + len(data)), 1))
        tracemalloc.stop()
        assert result is None or same(result, ours)
    return peaks


def test_only_the_result_takes_memory(ranks):
    assert ranks(2).run(move_much) == [[1.0, 0.0], [1.0, 1.0]]


def test_a_long_encoding_is_decoded_in_turns():
    value = [{"id": (number,)} for number in range(50_000)]
    steps, turns = objects.decode_in_turns(objects.encode(value), []), 0
    with pytest.raises(StopIteration) as stop:
        while next(steps) is None:
            turns += 1
    assert stop.value.value == value and turns > 20


async def give_up_waiting(g):
    if g.rank == 0:
        await g.barrier()
        await g.send_object("short", 1)
        await g.barrier()
        return await g.send_object(np.ones(2**16), 1)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(g.recv_object(0), 0.01)
    arrived = g.recv_object(0)
    await g.barrier()
    while not arrived.done():
        await asyncio.sleep(0.001)
    task = asyncio.create_task(arrived)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    again, last = g.recv_object(0), g.recv_object(0)
    meeting, closing = g.barrier(), g.close()  # which finishes pending work
    await asyncio.gather(meeting, closing)
    with pytest.raises(pgcomm.Error, match="closed"):
        await g.recv_object(0)
    return await again, (await last).sum()


def test_a_cancelled_receive_loses_nothing(ranks):
    assert ranks(2).run(give_up_waiting)[1] == ("short", 2**16)


async def mix_up(g):
    await (g.recv(np.zeros(512, np.uint8), 0) if g.rank else g.send_object(1, 1))
    await g.barrier()


def test_an_object_is_not_taken_for_an_array(ranks):
    for error in ranks(2).errors(mix_up):
        assert isinstance(error, pgcomm.MismatchError) and "an object" in str(error), error
