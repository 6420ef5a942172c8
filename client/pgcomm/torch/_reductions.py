"""torch's reductions in terms of pgcomm's."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.distributed as dist

from pgcomm._api.channel import ReduceOp

_NAMES: dict[str, ReduceOp] = {
    "SUM": "sum",
    "PREMUL_SUM": "sum",
    "AVG": "avg",
    "PRODUCT": "prod",
    "MIN": "min",
    "MAX": "max",
}
# A ReduceOp's hash is the number of its kind. Asking for the name takes longer than a small all-reduce.
_KINDS = {int(kind): name for name, kind in dist.ReduceOp.RedOpType.__members__.items()}
_BITWISE = {"BAND": torch.bitwise_and, "BOR": torch.bitwise_or, "BXOR": torch.bitwise_xor}


class Reduction(NamedTuple):
    """`op` is pgcomm's reduction. If it has none, the inputs are gathered and given to `fold`."""

    op: ReduceOp | None
    factor: float | torch.Tensor | None = None  # each rank's input is multiplied by it first
    fold: Callable[[torch.Tensor], torch.Tensor] | None = None
    label: str | None = None  # so that ranks which gather in order to fold differently get an error

    def scaled(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor if self.factor is None else tensor.detach() * self.factor


def reduction_of(op: dist.ReduceOp, dtype: torch.dtype) -> Reduction:
    how = _reduction(hash(op), dtype)
    return how if how.factor is None else how._replace(factor=op.__getstate__()[1])


@functools.cache
def _reduction(kind: int, dtype: torch.dtype) -> Reduction:
    name = _KINDS[kind]
    whole = not (dtype.is_floating_point or dtype.is_complex)
    if name in _BITWISE:
        if not whole:
            raise TypeError(f"ReduceOp.{name} needs integer or bool tensors, not {dtype}")
        return Reduction(None, fold=lambda rows: functools.reduce(_BITWISE[name], rows), label=name)
    if name == "PREMUL_SUM":
        if whole:
            raise TypeError(f"ReduceOp.PREMUL_SUM needs floating-point tensors, not {dtype}")
        return Reduction("sum", factor=1.0)
    if dtype == torch.bool and name == "SUM":
        return Reduction("max")
    if whole and dtype != torch.bool and name == "AVG":
        return Reduction(
            None, fold=lambda rows: rows.sum(0).div(len(rows), rounding_mode="trunc"), label=name
        )
    return Reduction(_NAMES[name])
