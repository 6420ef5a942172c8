"""The kernels behind weight sync's deltas, against NumPy."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from pgcomm._native import core

SHAPES = st.lists(st.lists(st.integers(0, 40), max_size=3), max_size=5)


def scattered(array, numbers):
    """The same elements, with gaps, and with some axes reversed."""
    whole = np.zeros([2 * length + 1 for length in array.shape], array.dtype)
    steps = [slice(1, 1 + length) for length in array.shape]
    steps = [slice(2 * s.stop - 3, None, -2) if s.stop > 1 and numbers.random() < 0.3 else s for s in steps]
    view = whole[(*steps, ...)]
    view[...] = array
    return view


@given(
    SHAPES, st.sampled_from(["u1", "u2", "u4", "u8"]), st.sampled_from([0, 0.001, 0.1, 1]), st.integers(0, 99)
)
def test_changes_turn_the_old_into_the_new_in_any_layout(shapes, dtype, share, seed):
    numbers = np.random.default_rng(seed)
    old = [np.asarray(numbers.integers(0, 256, shape)).astype(dtype) for shape in shapes]
    new = [np.asarray(array ^ (numbers.random(array.shape) < share)) for array in old]
    out = np.empty(8 * sum(array.nbytes for array in new) + 2**16, np.uint8)
    length, checksum = core.find_changes(
        tuple(scattered(each, numbers) for each in old), tuple(new), seed, out
    )

    flat = [np.frombuffer(b"".join(map(np.ndarray.tobytes, each)), np.uint8) for each in (old, new)]
    assert length <= 4 * np.count_nonzero(flat[0] != flat[1]) + 2 * -(-len(flat[0]) // 4096)
    assert checksum == core.checksum((flat[1],), seed)
    ours, again = tuple(scattered(each, numbers) for each in old), np.empty_like(out)
    core.choose_kernels(True)  # as on another processor
    try:
        assert core.find_changes(ours, tuple(new), seed, again) == (length, checksum)
        assert core.apply_changes(ours, seed, out[:length]) == checksum
    finally:
        core.choose_kernels(False)
    assert np.array_equal(again[:length], out[:length])
    assert all(map(np.array_equal, ours, new))


def test_the_checksum_notices_every_bit_and_the_order_of_chunks():
    data = np.zeros(4096 + 100, np.uint8)
    sums = {core.checksum((data,), 1), core.checksum((data,), 2)}
    for bit in range(8 * len(data)):
        data[bit // 8] = 1 << bit % 8
        sums.add(core.checksum((data,), 1))
        data[bit // 8] = 0
    assert len(sums) == 8 * len(data) + 2
    chunks = np.arange(1024).reshape(2, 512)
    assert core.checksum((chunks,), 1) != core.checksum((chunks[::-1],), 1)


def test_too_many_changes_are_given_up_and_garbled_ones_stay_inside_the_arrays():
    old, new = np.zeros(2**16, np.uint8), np.ones(2**16, np.uint8)
    for repeats in (1, 16):  # the second is long enough to be sampled
        assert core.find_changes(repeats * (old,), repeats * (new,), 0, np.empty(2**14, np.uint8)) is None
    numbers, guarded = np.random.default_rng(0), np.zeros(3 * 5000, np.uint8)
    for length in range(300):
        changes = numbers.integers(0, 2**16, length, np.uint16)
        changes[:1] = length // 3
        core.apply_changes((guarded[5000:10000],), 0, changes)
    assert guarded[5000:10000].any() and not guarded[:5000].any() and not guarded[10000:].any()
    assert core.apply_changes((old,), 0, b"") is None
