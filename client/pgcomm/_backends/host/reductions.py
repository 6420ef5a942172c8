"""The arithmetic of each reduction."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from pgcomm._backends.host.halves import fold_wide
from pgcomm._base.arrays import Element, HostArray, element_of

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
    cheap: bool  # a fold takes no longer than a copy


@functools.lru_cache(256)
def reduction_of(element: Element, name: str) -> Reduction:
    dtype, fold = element.storage, _UFUNCS[name]
    adds = name in ("sum", "avg")
    if half := element.kind == "f" and dtype.itemsize == 2:
        fold = functools.partial(fold_wide, fold)
    elif element.kind == "c" and adds:
        dtype = np.finfo(dtype).dtype
    exact = adds or element.kind in "biu" or (name == "prod" and element.kind == "f")
    return Reduction(
        dtype, fold, name == "avg", exact, name == "avg" and half, not half and dtype.itemsize <= 8
    )
