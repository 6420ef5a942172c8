"""Blocks of larger arrays: `Shard`, and torch's DTensor."""

import functools
import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pgcomm._base.arrays import Shape
from pgcomm._base.settings import integer


@dataclass(frozen=True, slots=True, eq=False, init=False)
class Shard:
    """`array` is the block of a larger array of `shape` that starts at `offset`. A DTensor needs none."""

    array: Any
    offset: tuple[int, ...]
    shape: tuple[int, ...]

    def __init__(self, array: Any, offset: Sequence[int], shape: Sequence[int]) -> None:
        object.__setattr__(self, "array", array)
        for field, given in (("offset", offset), ("shape", shape)):
            if not isinstance(given, Sequence):
                raise TypeError(f"{field} must have an integer for each axis, not be {type(given).__name__}")
            object.__setattr__(self, field, tuple([integer(each, f"each of {field}") for each in given]))


def as_shard(name: Any, value: Any) -> Shard | None:
    if type(value) is Shard:
        return value
    dtensor = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())
    return _of_dtensor(name, value) if isinstance(value, dtensor) else None


def _of_dtensor(name: Any, value: Any) -> Shard:
    mesh, shape, local = value.device_mesh, tuple(value.shape), value._local_tensor
    try:
        offset, extent = _place(shape, value.placements, mesh.shape, tuple(mesh.get_coordinate() or ()))
    except ValueError as error:
        raise ValueError(f"{name!r} has the placements {value.placements}: {error}") from None
    if 0 in extent:
        local = local.new_empty(extent)
    elif local.shape != extent:
        raise ValueError(
            f"{name!r} has the local shape {tuple(local.shape)}, where its placements give {extent}: "
            "describe the local tensor with pgcomm.Shard"
        )
    return Shard(local, offset, shape)


@functools.lru_cache(1024)
def _place(shape: Shape, placements: tuple[Any, ...], mesh: Shape, coordinate: Shape) -> tuple[Shape, Shape]:
    """The offset and the shape of a DTensor's local tensor."""
    if not coordinate:  # this rank is outside the mesh
        return (0,) * len(shape), (0,) * len(shape)
    cuts: list[list[int]] = [[] for _ in shape]  # for each axis the dimensions of the mesh, outermost first
    for dimension, placement in reversed(list(enumerate(placements))):
        if placement.is_replicate():
            continue
        if not hasattr(placement, "dim"):
            raise ValueError("only sharded and replicated tensors can travel: redistribute it first")
        # FSDP2 over tensor parallelism names its cut first, and makes it last.
        later, before = cuts[placement.dim], int(getattr(placement, "split_factor", 1))
        counts = [math.prod(mesh[each] for each in later[:count]) for count in range(len(later) + 1)]
        if before not in counts:
            raise ValueError("its local tensor is not one block: redistribute it first")
        later.insert(counts.index(before), dimension)
    offset, extent = [0] * len(shape), list(shape)
    for axis, dimensions in enumerate(cuts):
        for dimension in dimensions:
            step = -(-extent[axis] // mesh[dimension])
            start = min(step * coordinate[dimension], extent[axis])
            offset[axis], extent[axis] = offset[axis] + start, min(step, extent[axis] - start)
    return tuple(offset), tuple(extent)
