"""What a sender tells its receivers before any data, and the parcels that both sides derive from it."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import msgpack

from pgcomm._base.arrays import Array, Element, Shape, address_of
from pgcomm._sync import layout
from pgcomm._sync.layout import Index, Order

ALIGNMENT = 16  # of each array in a pack
REMEMBERED = 16
_LEAST_WEIGHT = 2**16  # what a tiny array counts as, so that handling one pack does not stall the loop


class Limits(NamedTuple):
    copy: int  # a stream's arrays are copied into batches of up to this; from half of it one ends its batch
    pack: int  # small arrays go together up to this; from half of it an array goes alone
    piece: int  # a large array is cut into pieces of this, which bounds any staging
    window: int  # beyond two parcels, no more is started while this much is under way


LIMITS = {"cpu": Limits(2**20, 2**24, 2**25, 2**23), "cuda": Limits(2**24, 2**24, 2**27, 2**27)}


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
    offset: int  # in the parcel's staging
    nbytes: int


class Parcel(NamedTuple):
    """What one operation carries: a piece of a large array, or a pack of small ones."""

    parts: list[Part]
    nbytes: int  # with the gaps between the parts

    @property
    def device(self) -> str:
        return self.parts[0].entry.device


class Manifest:
    """A model is sent again and again, so `manifest_of` and `decode` keep the last few."""

    def __init__(self, entries: Sequence[Entry]) -> None:
        self.entries = entries
        self.encoded: bytes = msgpack.packb(entries, unicode_errors="surrogatepass")
        self.nbytes = sum(entry.nbytes for entry in entries)
        self.parcels = _parcels_for(entries)
        # For each array, how many parcels must have come before it is whole.
        self.needs = {part.entry.name: at + 1 for at, each in enumerate(self.parcels) for part in each.parts}


def entry_for(
    name: str, shape: Shape, strides: Shape, element: Element, device: str, tied_to: str | None = None
) -> Entry:
    order = layout.order_of(shape, strides)
    return Entry(name, shape, element.name, element.storage.itemsize, device, order, tied_to)


def manifest_of(arrays: Mapping[str, Array], tied: Mapping[str, str]) -> Manifest:
    facts = [
        (name, array.data.shape, array.data.strides, array.element, array.device, tied.get(name))
        for name, array in arrays.items()
    ]
    return _manifest(tuple(facts))


@functools.lru_cache(REMEMBERED)
def _manifest(facts: tuple[tuple[str, Shape, Shape, Element, str, str | None], ...]) -> Manifest:
    return Manifest([entry_for(*each) for each in facts])


@functools.lru_cache(REMEMBERED)
def decode(encoded: bytes) -> Manifest:
    return Manifest(
        [Entry(*row) for row in msgpack.unpackb(encoded, use_list=False, unicode_errors="surrogatepass")]
    )


def ties(arrays: Mapping[str, Array]) -> dict[str, str]:
    """For each array that is the very memory of an earlier one, the name of the first."""
    firsts: dict[tuple[Any, ...], str] = {}
    tied: dict[str, str] = {}
    addresses = [
        address_of(each.data) if each.device == "cpu" else each.data.data.ptr for each in arrays.values()
    ]
    if len(set(addresses)) == len(addresses):
        return tied
    for (name, array), address in zip(arrays.items(), addresses, strict=True):
        identity = (array.device, address, array.data.shape, array.data.strides, array.element.name)
        if array.data.size and (first := firsts.setdefault(identity, name)) != name:
            tied[name] = first
    return tied


def _parcels_for(entries: Sequence[Entry]) -> list[Parcel]:
    """A pack goes at the place of its first array, so that arrays can be handed over in their order."""
    travelling = [entry for entry in entries if entry.nbytes]
    sizes = [
        (entry.device, max(_aligned(entry.nbytes), _LEAST_WEIGHT), LIMITS[entry.device].pack)
        for entry in travelling
    ]
    parcels = []
    for positions in layout.bundles(sizes):
        members = [travelling[position] for position in positions]
        parcels.extend([_pack(members)] if members[1:] else _cut(members[0]))
    return parcels


def _pack(entries: list[Entry]) -> Parcel:
    parts, used = [], 0
    for entry in entries:
        parts.append(Part(entry, (), used, entry.nbytes))
        used += _aligned(entry.nbytes)
    return Parcel(parts, used)


def _cut(entry: Entry) -> list[Parcel]:
    stored = tuple(entry.shape[axis] for axis in entry.order)
    pieces = layout.pieces(stored, entry.itemsize, LIMITS[entry.device].piece)
    return [Parcel([Part(entry, where, 0, nbytes)], nbytes) for where, nbytes in pieces]


def _aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT
