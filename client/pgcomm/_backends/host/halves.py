"""Arithmetic on 16-bit floats, by way of float32.

NumPy has none for bfloat16, which is held as uint16 here, and converts float16 one element at a time.
"""

import functools
from collections.abc import Callable

import numpy as np

from pgcomm._base.arrays import HostArray

_WORTH_MANY_PASSES = 4096  # elements
_FITS_THE_CACHE = 2**15  # elements, with their temporaries
_TINY = np.uint32(1).view(np.float32)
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
    for start in range(0, out.size, _FITS_THE_CACHE):
        span = slice(start, start + _FITS_THE_CACHE)
        if fold is np.add and out.dtype.kind == "f" and _add_scaled(first[span], second[span], out[span]):
            continue
        wide = widen(first[span])
        fold(wide, widen(second[span]), wide)
        narrow(wide, out[span])


def _add_scaled(first: HostArray, second: HostArray, out: HostArray) -> bool:
    """Add float16 without converting: moved into a float32's fields, its bits are its value over 2**112.

    False if that would be wrong: near overflow, with a NaN, or where subnormal numbers are flushed to zero.
    """
    operands = first.view(np.int16), second.view(np.int16)
    if any((each & 0x7FFF).max() >= 0x7800 for each in operands) or not (_TINY + _TINY).view(np.uint32):
        return False
    bits, spare = (each.astype(np.int32).view(np.uint32) for each in operands)
    for each in (bits, spare):
        each <<= 13
        each &= 0x8FFFFFFF
    np.add(bits.view(np.float32), spare.view(np.float32), bits.view(np.float32))
    np.right_shift(bits, 13, spare)  # round to the nearest even
    spare &= 1
    spare += 0xFFF
    bits += spare
    np.right_shift(bits, 16, spare)
    spare &= 0x8000
    bits >>= 13
    bits |= spare
    out.view(np.uint16)[...] = bits
    return True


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
