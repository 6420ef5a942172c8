"""An array whose elements do not lie as they travel goes by way of a packed copy, which the core makes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pgcomm._base.arrays import Array, HostArray, fields_beside_gaps

BULKY = 4 * 2**20  # a server's loop has better things to do than to move more than this

Copies = tuple[tuple[HostArray, HostArray, bool], ...]  # source, target, and whether to swap the bytes


class Staged(NamedTuple):
    memory: HostArray | None  # contiguous
    packing: Copies = ()
    unpacking: Copies = ()


def stage(array: Array | None) -> Staged:
    if array is None:
        return Staged(None)
    data: HostArray = array.data
    runs = data.dtype.names and fields_beside_gaps(data.dtype)
    if data.flags.c_contiguous and array.in_native_order and not runs:
        return Staged(data)
    swap = not array.in_native_order
    packed = (np.zeros if runs else np.empty)(data.shape, data.dtype)
    if runs:  # a gap may be a field that this view leaves out
        pairs = [(data.getfield(*run), packed.getfield(*run)) for run in runs]
    elif swap and array.element.kind == "c":
        pairs = [(data.real, packed.real), (data.imag, packed.imag)]
    else:
        pairs = [(data, packed)]
    return Staged(packed, tuple((a, b, swap) for a, b in pairs), tuple((b, a, swap) for a, b in pairs))


def stage_all(arrays: Sequence[Array]) -> tuple[tuple[HostArray | None, ...], Copies, Copies]:
    staged = [stage(array) for array in arrays]
    return (
        tuple([each.memory for each in staged]),
        tuple([copy for each in staged for copy in each.packing]),
        tuple([copy for each in staged for copy in each.unpacking]),
    )
