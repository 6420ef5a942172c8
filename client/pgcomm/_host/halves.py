"""Arithmetic on 16-bit floats, by way of float32.

NumPy has none for bfloat16, which is held as uint16 here, and converts float16 one element at a time.
"""

import functools
from collections.abc import Callable

import numpy as np

from pgcomm._arrays import HostArray

_WORTH_MANY_PASSES = 4096  # elements
_FLOAT16_OVERFLOWS = 65520.0


def fold_wide(
    fold: Callable[[HostArray, HostArray, HostArray], object],
    first: HostArray,
    second: HostArray,
    out: HostArray,
) -> None:
    if out.dtype.kind == "f" and out.size < _WORTH_MANY_PASSES:
        fold(first, second, out)
        return
    wide = widen(first)
    fold(wide, widen(second), wide)
    narrow(wide, out)


def widen(data: HostArray) -> HostArray:
    """A new float32 array."""
    if data.dtype.kind == "f":
        return _every_float16().take(data.view(np.uint16), mode="wrap")
    bits = data.astype(np.uint32)
    bits <<= 16
    return bits.view(np.float32)


def narrow(data: HostArray, out: HostArray) -> None:
    """The reverse of `widen`, rounding to the nearest even. It uses up `data`."""
    if out.dtype.kind == "f":
        _to_float16(data, out)
        return
    # A NaN here has no low bits to carry upwards: it came from a bfloat16, or the processor made it.
    bits = data.view(np.uint32)
    bias = bits >> 16
    bias &= 1
    bias += 0x7FFF
    bits += bias
    bits >>= 16
    out[...] = bits


@functools.cache
def _every_float16() -> HostArray:
    return np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32)


def _to_float16(data: HostArray, out: HostArray) -> None:
    magnitude = np.abs(data)
    if data.size < _WORTH_MANY_PASSES or not magnitude.max() < _FLOAT16_OVERFLOWS:  # or there is a NaN
        out[...] = data
        return
    # Adding 2**13 times a number's own power of two makes the processor round it to 11 significant bits.
    bits = data.view(np.uint32)
    power = bits & 0x7F800000
    np.maximum(power, (127 - 14) << 23, out=power)  # subnormal results all round in one place
    power += 13 << 23
    magnitude += power.view(np.float32)
    half = magnitude.view(np.uint32)
    half -= power  # the significand, whose leading 1 adds to the exponent
    power -= (127 + 13 - 14) << 23
    power >>= 13
    half += power
    bits >>= 16
    bits &= 0x8000
    half |= bits
    out.view(np.uint16)[...] = half
