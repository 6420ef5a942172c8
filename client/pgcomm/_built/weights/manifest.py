"""What a sender tells its receivers before any data, and the parcels that both sides derive from it."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from pgcomm._arrays import Array, Shape
from pgcomm._built import layout, memory
from pgcomm._built.layout import Index, Order

ALIGNMENT = 16  # of each array in a pack


class Limits(NamedTuple):
    pack: int  # small arrays are packed up to this; from half of it an array goes alone
    piece: int  # a large array is cut into pieces of this, which bounds any staging
    window: int  # no more is started while this much is under way


LIMITS = {"cpu": Limits(2**20, 2**23, 2**23), "cuda": Limits(2**24, 2**27, 2**27)}


class Entry(NamedTuple):
    name: str
    shape: Shape
    dtype: str
    itemsize: int
    device: str
    order: Order
    tied_to: str | None  # an earlier entry that is the same memory

    @property
    def nbytes(self) -> int:
        """Those that travel."""
        return 0 if self.tied_to is not None else math.prod(self.shape) * self.itemsize


class Part(NamedTuple):
    entry: Entry
    where: Index  # in the array, with its axes in the entry's order
    offset: int  # in the parcel


class Parcel(NamedTuple):
    """The bytes of one broadcast: a piece of a large array, or a pack of small ones."""

    parts: list[Part]
    nbytes: int

    @property
    def device(self) -> str:
        return self.parts[0].entry.device


def entry_for(name: str, array: Array, tied_to: str | None = None) -> Entry:
    data = array.data
    return Entry(
        name, data.shape, array.element.name, data.itemsize, array.device, memory.order_of(array), tied_to
    )


def entries_for(arrays: Mapping[str, Array]) -> list[Entry]:
    tied = ties(arrays)
    return [entry_for(name, array, tied.get(name)) for name, array in arrays.items()]


def ties(arrays: Mapping[str, Array]) -> dict[str, str]:
    """For each array that is the very memory of an earlier one, the name of the first."""
    firsts: dict[tuple[Any, ...], str] = {}
    tied = {}
    for name, array in arrays.items():
        data = array.data
        if data.size:
            address = data.ctypes.data if array.device == "cpu" else data.data.ptr
            identity = (array.device, address, data.shape, data.strides, array.element.name)
            if (first := firsts.setdefault(identity, name)) != name:
                tied[name] = first
    return tied


def encode(entries: Sequence[Entry]) -> list[list[Any]]:
    """Lists travel much faster than tuples."""
    return [[e.name, list(e.shape), e.dtype, e.itemsize, e.device, list(e.order), e.tied_to] for e in entries]


def decode(rows: list[list[Any]]) -> list[Entry]:
    return [
        Entry(name, tuple(shape), dtype, itemsize, device, tuple(order), tied_to)
        for name, shape, dtype, itemsize, device, order, tied_to in rows
    ]


@functools.lru_cache(16)  # a model is sent again and again
def parcels_for(entries: tuple[Entry, ...]) -> list[Parcel]:
    """A pack goes at the place of its first array, so that arrays can be handed over in their order."""
    travelling = [entry for entry in entries if entry.nbytes]
    sizes = [(entry.device, _aligned(entry.nbytes), LIMITS[entry.device].pack) for entry in travelling]
    parcels = []
    for positions in layout.bundles(sizes):
        members = [travelling[position] for position in positions]
        parcels.extend([_pack(members)] if members[1:] else _cut(members[0]))
    return parcels


def _pack(entries: list[Entry]) -> Parcel:
    parts, used = [], 0
    for entry in entries:
        parts.append(Part(entry, (), used))
        used += _aligned(entry.nbytes)
    return Parcel(parts, used)


def _cut(entry: Entry) -> list[Parcel]:
    stored = tuple(entry.shape[axis] for axis in entry.order)
    pieces = layout.pieces(stored, entry.itemsize, LIMITS[entry.device].piece)
    return [Parcel([Part(entry, where, 0)], nbytes) for where, nbytes in pieces]


def _aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT
