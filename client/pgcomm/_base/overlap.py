"""Whether arrays share memory."""

import functools
import math
import operator
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds

from pgcomm._base.arrays import HostArray, address_of


class _Extent(NamedTuple):
    start: int
    end: int
    written: bool
    array: HostArray


def overlaps_itself(extent: HostArray) -> bool:
    axes = sorted(
        (abs(step), count) for step, count in zip(extent.strides, extent.shape, strict=True) if count > 1
    )
    reach = extent.itemsize
    for step, count in axes:
        if step < reach:
            break
        reach += step * (count - 1)
    else:
        return False
    if not extent.size or axes[0][0] < extent.itemsize or extent.size > 2**16:
        return extent.size > 0
    # Axes that interleave need not collide.
    offsets = np.sort(
        functools.reduce(np.add.outer, (step * np.arange(count) for step, count in axes)), axis=None
    )
    return bool((np.diff(offsets) < extent.itemsize).any())


def overlap(first: HostArray, second: HostArray) -> bool:
    if not np.may_share_memory(first, second):
        return False
    try:
        return bool(np.shares_memory(first, second, max_work=10_000))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def any_overlap(written: Iterable[HostArray], read: Iterable[HostArray] = ()) -> bool:
    """Whether one of `written` overlaps any other array of either."""
    extents = []
    for writes, arrays in ((True, written), (False, read)):
        for array in arrays:
            if array.flags.c_contiguous:
                start = address_of(array)
                extents.append(_Extent(start, start + array.nbytes, writes, array))
            else:
                extents.append(_Extent(*byte_bounds(array), writes, array))
    return any(_any_pair(_folded(cluster)) for cluster in _clusters(extents))


def _clusters(extents: list[_Extent]) -> Iterator[list[_Extent]]:
    """The sets of two or more whose bounds overlap, directly or not."""
    extents.sort(key=operator.itemgetter(0))
    first, reach = 0, 0
    for at, extent in enumerate(extents):
        if extent.start >= reach:
            if at - first > 1:
                yield extents[first:at]
            first = at
        reach = max(reach, extent.end)
    if len(extents) - first > 1:
        yield extents[first:]


def _folded(cluster: list[_Extent]) -> list[_Extent]:
    """The bounds of a matrix's columns all overlap. Modulo the length of its rows, they do not."""
    if any(extent.array.flags.c_contiguous for extent in cluster):
        return cluster
    outer = [
        max(
            (abs(step), count)
            for step, count in zip(each.array.strides, each.array.shape, strict=True)
            if count > 1
        )
        for each in cluster
    ]
    period, folded = math.gcd(*(step for step, _ in outer)), []
    for extent, (step, count) in zip(cluster, outer, strict=True):
        width = extent.end - extent.start - step * (count - 1)
        if width >= period:
            return cluster
        start = extent.start % period
        folded += [extent._replace(start=start - shift, end=start + width - shift) for shift in (0, period)]
    return sorted(folded, key=operator.itemgetter(0))


def _any_pair(extents: list[_Extent]) -> bool:
    earlier: dict[bool, list[_Extent]] = {True: [], False: []}
    for extent in extents:
        for written in (True, False) if extent.written else (True,):
            earlier[written] = [each for each in earlier[written] if each.end > extent.start]
            if any(overlap(extent.array, each.array) for each in earlier[written]):
                return True
        earlier[extent.written].append(extent)
    return False


def coincide(first: HostArray, second: HostArray) -> bool:
    """Whether two arrays of one shape have each element at the same address."""
    steps = zip(first.strides, second.strides, first.shape, strict=True)
    return address_of(first) == address_of(second) and all(a == b or count == 1 for a, b, count in steps)
