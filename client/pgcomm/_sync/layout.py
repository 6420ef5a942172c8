"""How arrays lie in memory, and how they are bundled and cut up. Pure arithmetic."""

import functools
import math
from collections.abc import Hashable, Iterable, Iterator

from pgcomm._base.arrays import Shape

Order = tuple[int, ...]  # an array's axes, from the outermost in memory to the innermost
Index = tuple[int | slice, ...]


@functools.lru_cache(1024)
def order_of(shape: Shape, strides: Shape) -> Order:
    """Axes of length 1 keep their places, since their strides mean nothing."""
    if len(shape) < 2 or 0 in shape:
        return tuple(range(len(shape)))
    long = (axis for axis, length in enumerate(shape) if length > 1)
    return _filling_long_axes(shape, sorted(long, key=lambda axis: -abs(strides[axis])))


@functools.lru_cache(256)
def inverse(order: Order) -> Order:
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def describe(shape: Shape, order: Order) -> str:
    axes = tuple(range(len(shape)))
    if order == axes:
        return "row-major"
    named = {"channels-last": (0, *axes[2:], 1)} if len(shape) > 3 else {}
    for name, candidate in (named | {"column-major": axes[::-1]}).items():
        if order == _filling_long_axes(shape, (axis for axis in candidate if shape[axis] > 1)):
            return name
    return f"axes in the order {order}"


def _filling_long_axes(shape: Shape, long: Iterable[int]) -> Order:
    remaining = iter(long)
    return tuple(next(remaining) if length > 1 else axis for axis, length in enumerate(shape))


def goes_alone(nbytes: int, limit: int) -> bool:
    """Whether copying an array into a bundle would cost more than the operation that this saves."""
    return 2 * nbytes >= limit


def bundles(items: Iterable[tuple[Hashable, int, int]]) -> list[list[int]]:
    """Bundle `(kind, bytes, limit)` items of one kind, as they come. Gives positions, by first member."""
    found: list[list[int]] = []
    filling: dict[Hashable, tuple[list[int], int]] = {}
    for position, (kind, nbytes, limit) in enumerate(items):
        if goes_alone(nbytes, limit):
            found.append([position])
            continue
        members, used = filling.get(kind, ([], 0))
        if not members or used + nbytes > limit:
            members, used = [], 0
            found.append(members)
        members.append(position)
        filling[kind] = members, used + nbytes
    return found


def pieces(shape: Shape, itemsize: int, limit: int) -> Iterator[tuple[Index, int]]:
    """Cut a row-major array into runs of at most `limit` bytes, or one element. Gives index and bytes."""
    nbytes = math.prod(shape) * itemsize
    if nbytes <= limit or not shape:
        yield (), nbytes
        return
    row = nbytes // shape[0]
    if row > limit:
        for first in range(shape[0]):
            for rest, size in pieces(shape[1:], itemsize, limit):
                yield (first, *rest), size
        return
    step = limit // row
    for start in range(0, shape[0], step):
        yield (slice(start, start + step),), min(step, shape[0] - start) * row
