"""What is known of a version before any data moves: its arrays, and who holds which block of each."""

import functools
import math
import threading
from collections.abc import Hashable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import msgpack
import numpy as np

from pgcomm._base.arrays import Shape
from pgcomm._sync.layout import Order
from pgcomm._sync.procedure import Turns

T = TypeVar("T")

REMEMBERED = 8 * 2**20  # bytes of manifests


class Block(NamedTuple):
    offset: Shape
    shape: Shape
    holders: tuple[int, ...]  # ranks, each with a copy


class Spec(NamedTuple):
    """All about an array but its name. A model has few of them."""

    shape: Shape
    dtype: str
    itemsize: int
    device: str
    order: Order
    blocks: tuple[Block, ...]


class Entry(NamedTuple):
    spec: Spec
    tied_to: str | None  # an earlier array that is the same memory


class Manifest(NamedTuple):
    encoded: bytes
    entries: dict[str, Entry]
    nbytes: int  # of the whole arrays, with tied ones once
    kinds: dict[tuple[str, str], str]  # for each dtype and device, the first array


class Writer:
    """Encodes a manifest, array by array: its name, its spec or the number of an earlier one, and its tie."""

    def __init__(self) -> None:
        self._packer = msgpack.Packer(autoreset=False)
        self._numbers: dict[Spec, int] = {}

    def add(self, name: str, spec: Spec, tied_to: str | None) -> None:
        number = self._numbers.get(spec)
        self._packer.pack((name, spec if number is None else number, tied_to))
        if number is None:
            self._numbers[spec] = len(self._numbers)

    def encoded(self) -> bytes:
        return self._packer.bytes()  # type: ignore[no-any-return]


class Memo(Generic[T]):
    """A model is sent again and again, so what follows from its manifest is kept for a while."""

    def __init__(self) -> None:
        self._kept: dict[Hashable, tuple[T, int]] = {}
        self._weight = 0
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> T | None:
        return self._kept.get(key, (None, 0))[0]

    def put(self, key: Hashable, value: T, weight: int) -> T:
        with self._lock:
            while self._kept and self._weight > REMEMBERED:
                self._weight -= self._kept.pop(next(iter(self._kept)))[1]
            if key not in self._kept:
                self._kept[key] = value, weight + 1024
                self._weight += weight + 1024
        return value


_decoded = Memo[Manifest]()


async def decode(encoded: bytes) -> Manifest:
    if known := _decoded.get(encoded):
        return known
    rows = msgpack.Unpacker(use_list=False, max_buffer_size=len(encoded) + 1)
    rows.feed(encoded)
    untied: list[Entry] = []  # one for each spec
    entries, nbytes, kinds, turns = {}, 0, dict[tuple[str, str], str](), Turns()
    for name, spec, tied_to in rows:
        if not isinstance(spec, int):
            untied.append(Entry(Spec(*spec)._replace(blocks=tuple(Block(*each) for each in spec[-1])), None))
            kinds.setdefault((untied[-1].spec.dtype, untied[-1].spec.device), name)
        entry = untied[spec if isinstance(spec, int) else -1]
        entries[name] = entry if tied_to is None else Entry(entry.spec, tied_to)
        nbytes += math.prod(entry.spec.shape) * entry.spec.itemsize * (tied_to is None)
        if turns.over():
            await turns.next()
    return _decoded.put(encoded, Manifest(encoded, entries, nbytes, kinds), len(encoded))


async def merge(manifests: Sequence[Manifest]) -> Manifest:
    """From each rank's own. A ValueError unless the blocks of each array cover it exactly."""
    writer, specs, turns = Writer(), dict[str, Spec](), Turns()
    for manifest in manifests:
        for name in manifest.entries:
            if name in specs:
                continue
            found = [
                (rank, entry) for rank, each in enumerate(manifests) if (entry := each.entries.get(name))
            ]
            try:
                spec = specs[name] = _merged(tuple([(rank, entry.spec) for rank, entry in found]))
            except ValueError as error:
                advice = "" if manifests[1:] else ". To push a part from each rank, pass group= to publish"
                raise ValueError(f"{name!r} {error}{advice}") from None
            ties = {entry.tied_to for _, entry in found if 0 not in entry.spec.blocks[0].shape}
            tied_to = ties.pop() if len(ties) == 1 else None
            writer.add(name, spec, tied_to if tied_to is not None and specs.get(tied_to) == spec else None)
            if turns.over():
                await turns.next()
    return await decode(writer.encoded())


@functools.lru_cache(1024)
def _merged(specs: tuple[tuple[int, Spec], ...]) -> Spec:
    first, lead = max(specs, key=lambda each: math.prod(each[1].blocks[0].shape))
    holders: dict[tuple[Shape, Shape], tuple[int, ...]] = {}
    for rank, spec in specs:
        for field in ("shape", "dtype", "device"):
            ours, theirs = getattr(lead, field), getattr(spec, field)
            if ours != theirs:
                raise ValueError(f"has the {field} {ours} on rank {first}, but {theirs} on rank {rank}")
        offset, shape, _ = spec.blocks[0]
        if 0 not in shape:
            holders[offset, shape] = (*holders.get((offset, shape), ()), rank)
    blocks = tuple(Block(*place, ranks) for place, ranks in holders.items())
    starts: Any = np.array([block.offset for block in blocks], np.int64)
    ends = starts + [block.shape for block in blocks]
    for at, block in enumerate(blocks):
        for other in np.flatnonzero(((starts[:at] < ends[at]) & (starts[at] < ends[:at])).all(axis=1)):
            raise ValueError(f"has parts that overlap: {_describe(blocks[other])} and {_describe(block)}")
    if sum(math.prod(block.shape) for block in blocks) < math.prod(lead.shape):
        listed = ", ".join(map(_describe, blocks[:8])) + ", ..." * (len(blocks) > 8)
        raise ValueError(
            f"has the shape {lead.shape}, and its parts leave a gap: {listed or 'all are empty'}"
        )
    return lead._replace(blocks=blocks)


def _describe(block: Block) -> str:
    ranges = ", ".join(f"{start}:{start + n}" for start, n in zip(block.offset, block.shape, strict=True))
    return f"[{ranges}] on rank {block.holders[0]}"
