"""The arithmetic of each reduction."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from pgcomm._arrays import BFLOAT16, Element, HostArray, element_of

Fold = Callable[[HostArray, HostArray, HostArray], object]  # first, second, out

_UFUNCS: dict[str, Any] = {
    "sum": np.add,
    "avg": np.add,
    "prod": np.multiply,
    "min": lambda first, second, out: np.minimum(first, second, out=out),
    "max": lambda first, second, out: np.maximum(first, second, out=out),
}
FLOAT32 = element_of(np.dtype(np.float32))


@dataclass(frozen=True, slots=True)
class Reduction:
    dtype: np.dtype[Any]  # what the arrays are viewed as
    fold: Fold
    averages: bool
    # Whether two processors are sure to get the same bits from the same operands. If not, as with a
    # complex product (fused or not) or the lesser of two zeros, one rank computes each element for all.
    exact: bool
    # Whether it is done in float32, because a sum in 16 bits could overflow where the average does not.
    widens: bool


@functools.lru_cache(256)
def reduction_of(element: Element, name: str) -> Reduction:
    dtype, fold = element.storage, _UFUNCS[name]
    adds = name in ("sum", "avg")
    if element is BFLOAT16:
        fold = functools.partial(_fold_bfloat16, fold)
    elif element.kind == "c" and adds:
        dtype = np.finfo(dtype).dtype
    exact = adds or element.kind in "biu" or (name == "prod" and element.kind == "f")
    return Reduction(dtype, fold, name == "avg", exact, name == "avg" and element.storage.itemsize == 2)


def widen(data: HostArray) -> HostArray:
    """float16, or bfloat16 held as uint16, as a new float32 array."""
    if data.dtype.kind == "f":
        return data.astype(np.float32)
    bits = data.astype(np.uint32)
    bits <<= 16
    return bits.view(np.float32)


def narrow(data: HostArray, out: HostArray) -> None:
    """The reverse of `widen`, rounding to the nearest even. It uses up `data`."""
    if out.dtype.kind == "f":
        out[...] = data
        return
    # A NaN here has no low bits to carry upwards: it came from a bfloat16, or the processor made it.
    bits = data.view(np.uint32)
    bias = bits >> 16
    bias &= 1
    bias += 0x7FFF
    bits += bias
    bits >>= 16
    out[...] = bits


def _fold_bfloat16(fold: Fold, first: HostArray, second: HostArray, out: HostArray) -> None:
    wide = widen(first)
    fold(wide, widen(second), wide)
    narrow(wide, out)
