"""One process's blocks of a state, where they lie or in a copy."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds

from pgcomm._base.arrays import Array, Shape, address_of, describe, is_tensor, of_numpy, view_at
from pgcomm._base.settings import text
from pgcomm._sync import layout, memory
from pgcomm._sync.layout import Index, Order
from pgcomm._sync.memory import View
from pgcomm._sync.procedure import Turns
from pgcomm._sync.weights.manifest import Block, Spec, Writer
from pgcomm._sync.weights.shards import Shard, as_shard

ALIGNMENT = 64
CAST_AT_ONCE = 2**19  # on the host, so that the result is still in the cache when it is copied
LARGEST_STEP = 2**25

_HOST = of_numpy(np.empty(0, np.uint8))


class Arena:
    """Memory for copies. It reuses that of an `earlier` arena, since new pages cost more than the copying."""

    def __init__(self, earlier: "Arena | None" = None, small: int = 2**17, chunk: int = 2**20) -> None:
        """Copies of up to `small` bytes share allocations of `chunk`."""
        self._small, self._chunk_size = small, chunk
        self._chunks: dict[Hashable, list[View]] = defaultdict(list)
        self._spare = {} if earlier is None else earlier._chunks
        for kind, unused in ({} if earlier is None else earlier._spare).items():
            self._spare[kind] += unused
        self._rest: dict[Hashable, View] = {}  # of the latest shared chunk

    def take(self, nbytes: int, beside: Array | None) -> View:
        place = memory.place_of(beside)
        if nbytes > self._small:
            return self._chunk(nbytes, place, beside)
        rest = self._rest.get(place)
        if rest is None or len(rest.data) < nbytes:
            rest = self._chunk(self._chunk_size, place, beside)
        self._rest[place] = View(rest.data[aligned(nbytes) :], rest.owner)
        return View(rest.data[:nbytes], rest.owner)

    def finish(self) -> None:
        self._spare = {}

    def _chunk(self, nbytes: int, place: Hashable, beside: Array | None) -> View:
        spares = self._spare.get((place, nbytes))
        if spares:
            chunk = spares.pop()
        else:
            data, owner = View.scratch(nbytes + ALIGNMENT, beside, zeroed=False)
            chunk = View(data[-address_of(owner.extent()) % ALIGNMENT :][:nbytes], owner)
        self._chunks[place, nbytes].append(chunk)
        return chunk


class _Kind(NamedTuple):
    """What is the same for many arrays of a model."""

    number: int
    spec: Spec
    nbytes: int  # of the block, as it travels
    storage: np.dtype[Any]  # as it travels
    is_cast: bool
    is_flat: bool  # its bytes lie on the host, in one run and as they travel
    reach: tuple[int, int]  # of its memory, from its address


class Blocks:
    """`argument` is what the caller knows them as. `cast` is the dtype for floating-point arrays.

    Nothing moves until all have been added, so only the first array of each kind is looked at closely then.
    """

    def __init__(self, argument: str, cast: str | None = None, writable: bool = False) -> None:
        self.given: dict[str, Any] = {}  # until they are copied
        self.tied: dict[str, str] = {}  # to the first array that is the very same memory
        self.bounds: list[int] = []  # where the memory of each starts and ends
        self.nbytes = 0
        self._argument = argument
        self._cast = cast
        self._writable = writable
        self._writer = Writer()
        self._kinds: dict[object, _Kind] = {}
        self._kind_of: dict[str, _Kind] = {}
        self._firsts: dict[int, str] = {}
        self._addresses: dict[str, int] = {}
        self._owners: dict[str, object] = {}  # of the memory there
        self._arrays: dict[str, Array] = {}  # those that were looked at closely
        self._copies: dict[str, View] = {}  # of those that are not flat

    def __len__(self) -> int:
        return len(self._kind_of)

    def encoded(self) -> bytes:
        """Their manifest, as if this were rank 0."""
        return self._writer.encoded()

    async def add_all(self, state: Any) -> "Blocks":
        turns = Turns()
        for name, value in memory.pairs_of(state, self._argument):
            self.add(name, value)
            if turns.over():
                await turns.next()
        return self

    def add(self, name: Any, value: Any, may_be_tied: bool = True) -> None:
        if text(name, "the name of an array") in self._kind_of:
            raise ValueError(f"{self._argument} has the name {name!r} twice")
        shard = as_shard(name, value)
        local, place = (value, None) if shard is None else (shard.array, (shard.offset, shard.shape))
        self.given[name] = value
        on_host = type(local) is np.ndarray or (is_tensor(local) and local.is_cpu)
        if on_host and (described := describe(local)):
            address, key, self._owners[name] = described[0], (described[2], described[3], place), described[4]
        else:  # on this thread, whose current stream a GPU array must follow
            array = self._arrays[name] = self._owners[name] = self.array(name)
            data, address = array.data, address_of(array.extent())
            key = (type(array), array.element, data.dtype), (data.shape, data.strides), place
        kind = self._kinds.get(key) or self._kinds.setdefault(key, self._new_kind(name, shard))
        first = self._firsts.setdefault(address << 32 | kind.number, name) if may_be_tied else name
        if first is not name and kind.nbytes:
            self.tied[name] = first
        else:
            self.nbytes += kind.nbytes
        self._writer.add(name, kind.spec, self.tied.get(name))
        self._kind_of[name], self._addresses[name] = kind, address
        if self._writable:
            self.bounds += address + kind.reach[0], address + kind.reach[1]

    def spec_of(self, name: str) -> Spec | None:
        return kind.spec if (kind := self._kind_of.get(name)) else None

    def array(self, name: str) -> Array:
        """The caller's own."""
        if (array := self._arrays.get(name)) is not None:
            return array
        shard = as_shard(name, value := self.given[name])
        return memory.inspect(name, value if shard is None else shard.array, self._writable)

    def view(self, name: str, order: Order | None = None, index: Index = ()) -> View:
        """A part of a block, as it travels. `index` is for its axes in `order`."""
        kind = self._kind_of[name]
        if kind.is_flat:
            shape = kind.spec.blocks[0].shape
            data = view_at(self._addresses[name], shape, None, kind.storage, self._owners[name])
            return View(data, _HOST).transposed(order).part(index)
        if (copy := self._copies.get(name)) is not None:
            return copy.transposed(order).part(index)
        if kind.is_cast:
            axes = order or tuple(range(len(kind.spec.shape)))
            return memory.converted(self.array(name), axes, index, kind.spec.dtype)
        return View.of(self.array(name), order).part(index)

    async def copy_all(self, arena: Arena, copied: Callable[[int], object]) -> None:
        done = 0
        for name, kind in self._kind_of.items():
            await self.copy(name, arena)
            copied(done := done + kind.nbytes * (name not in self.tied))

    async def copy(self, name: str, arena: Arena) -> None:
        """From now on, the block is a copy in `arena`."""
        kind = self._kind_of[name]
        if (first := self.tied.get(name)) is not None:
            self._addresses[name], self._owners[name] = self._addresses[first], self._owners[first]
            if not kind.is_flat:
                self._copies[name] = self._copies[first]
        elif kind.is_flat:
            address = address_of(copy := arena.take(kind.nbytes, None).data)
            await memory.copy_bytes(address, self._addresses[name], kind.nbytes)
            self._addresses[name], self._owners[name] = address, copy
        else:
            target, order = _shaped(arena.take(kind.nbytes, self.array(name)), kind), kind.spec.order
            at_once = CAST_AT_ONCE if kind.is_cast and kind.spec.device == "cpu" else LARGEST_STEP
            for index, _ in layout.pieces(target.data.shape, kind.spec.itemsize, at_once):
                await memory.copy_in_turns([(target.part(index), self.view(name, order, index))])
            self._copies[name], self._owners[name] = target.transposed(layout.inverse(order)), None
        self._arrays.pop(name, None)
        del self.given[name]

    def _new_kind(self, name: str, shard: Shard | None) -> _Kind:
        array = self.array(name)
        own: Shape = array.data.shape
        offset, shape = ((0,) * len(own), own) if shard is None else (shard.offset, shard.shape)
        if not len(own) == len(offset) == len(shape) or not all(
            0 <= start <= whole - length for start, length, whole in zip(offset, own, shape, strict=True)
        ):
            raise ValueError(f"{name!r}: a block of shape {own} at {offset} does not lie within {shape}")
        is_cast = array.element.kind == "f" and self._cast not in (None, array.element.name)
        travelling = memory.new(array, str(self._cast), (0,), (0,)) if is_cast else array
        storage, extent = View.of(travelling).travelling_dtype(), array.extent()
        block, nbytes = Block(offset, own, (0,)), math.prod(own) * storage.itemsize
        spec = Spec(
            shape, travelling.element.name, storage.itemsize, array.device, memory.order_of(array), (block,)
        )
        start, end = (bound - address_of(extent) for bound in byte_bounds(extent)) if nbytes else (0, 0)
        is_flat = array.device == "cpu" and not is_cast and View.of(array).as_bytes() is not None
        return _Kind(len(self._kinds), spec, nbytes, storage, is_cast, is_flat, (start, end))


def _shaped(copy: View, kind: _Kind) -> View:
    """With its axes in the order in which they lie."""
    own = kind.spec.blocks[0].shape
    return View(copy.data.view(kind.storage).reshape([own[axis] for axis in kind.spec.order]), copy.owner)


def aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT
