"""16-bit floats are rounded once, and no thread's floating-point settings change a result."""

import ctypes
import platform

import numpy as np
import pytest
from ml_dtypes import bfloat16

TCP = {"PGCOMM_TRANSPORT": "tcp"}

# What the first ranks have, what the others have, and how many the first are.
CASES = [(bfloat16, 256, 1, 1), (np.float16, 2048, 1, 1), (np.float16, 40000, -40000, 4)]


def reductions(g, values, op):
    """This rank's results of each reduction of `values`, which has a row for each rank."""
    reduced = g.reduce(values.copy(), g.size - 1, op)
    own = reduced if g.rank == g.size - 1 else None
    return g.all_reduce(values.copy(), op), own, g.reduce_scatter(values, op)


def add_16_bit_floats(g):
    for dtype, first, other, firsts in CASES:
        total = firsts * float(dtype(first)) + (g.size - firsts) * float(dtype(other))
        for width in (8, 40_000):
            places = (np.arange(g.size * width).reshape(g.size, -1) + g.rank) % g.size  # every order
            values = np.where(places < firsts, first, other).astype(dtype)
            for op, expected in (("sum", total), ("avg", total / g.size)):
                for result in reductions(g, values, op):
                    assert result is None or (result == dtype(expected)).all(), (dtype, width, op)


@pytest.mark.parametrize("env", [{}, TCP], ids=["shm", "tcp"])
def test_16_bit_sums_are_rounded_once(ranks, env):
    ranks(8, env=env).run(add_16_bit_floats)


def multiply_float16(g):
    values = np.full((g.size, 3), [1024, 1024, 2**-10][g.rank], "e")
    return [result is None or (result == 1024).all() for result in reductions(g, values, "prod")]


def test_a_16_bit_product_does_not_overflow_on_the_way(ranks):
    assert np.all(ranks(3).run(multiply_float16))


libm = ctypes.CDLL("libm.so.6")
# The word of `fenv_t` that has them, and its bits for flushing tiny numbers and for rounding upwards.
WORD, SETTINGS = {"x86_64": (7, [0x8040, 0x4000]), "aarch64": (0, [1 << 24, 1 << 22])}[platform.machine()]


def change_settings(bits):
    """`torch.set_flush_denormal` does the same. Returns which of them were set before."""
    state = (ctypes.c_uint32 * 8)()
    libm.fegetenv(state)
    before, state[WORD] = state[WORD] & sum(SETTINGS), state[WORD] & ~sum(SETTINGS) | bits
    libm.fesetenv(state)
    return before


def add_under_other_settings(g):
    cases = [(dtype, np.finfo(dtype).smallest_subnormal) for dtype in ("f2", "f4", "f8", "c8")]
    for dtype, tiny in [*cases, (bfloat16, 2.0**-133)]:
        for width in (1, 40_000):
            values = np.tile(np.array([tiny, tiny if g.rank else 1], dtype), width)
            expected = np.tile(np.array([float(tiny) * g.size, 1], dtype), width)
            for bits in SETTINGS:
                for late in range(2):  # so that the other rank leaves its part to the core's thread
                    x = values.copy()
                    change_settings(bits)
                    side = g.channel("side")
                    if g.rank == late:
                        side.barrier()
                    work = g.all_reduce(x, wait=False)
                    if g.rank != late:
                        side.barrier()
                    work.wait()
                    assert change_settings(0) == bits
                    assert x.tobytes() == expected.tobytes(), (dtype, width, bits)


@pytest.mark.parametrize(("size", "env"), [(2, {}), (3, TCP)])
def test_flushing_and_rounding_modes_change_no_bit(ranks, size, env):
    ranks(size, env=env).run(add_under_other_settings)
