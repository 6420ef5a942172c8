"""A push as a series of batches: one for a whole state, and as many as it takes for a stream."""

from collections.abc import AsyncIterable, Collection, Iterable
from typing import Any, NamedTuple

from pgcomm._base.arrays import Array
from pgcomm._sync import layout, memory
from pgcomm._sync.memory import View
from pgcomm._sync.procedure import pause
from pgcomm._sync.weights.manifest import LIMITS, Entry, Manifest, entry_for, manifest_of, ties

_END = object()


class Batch(NamedTuple):
    manifest: Manifest
    views: dict[str, View]  # with the axes in each entry's order
    last: bool


class Header(NamedTuple):
    """What precedes a batch."""

    number: int
    manifest: bytes
    last: bool
    whole: bool  # the only batch, of a state that was all there at once
    resumed: bool  # it was begun in another group, so the ranks first tell each other how far they got


def whole_batch(arrays: dict[str, Array]) -> Batch:
    manifest = manifest_of(arrays, ties(arrays))
    views = {entry.name: View.of(arrays[entry.name], entry.order) for entry in manifest.entries}
    return Batch(manifest, views, True)


class Batches:
    """A stream may reuse its memory for the next array. So small ones are copied, a large one ends its batch,
    and an address that comes twice does not mean tied weights."""

    def __init__(self, state: Any) -> None:
        if not isinstance(state, Iterable | AsyncIterable):
            raise TypeError(
                f"state must map names to arrays, or yield such pairs, not be {type(state).__name__}"
            )
        self.whole = isinstance(state, Collection)
        self._asynchronous = isinstance(state, AsyncIterable)
        self._source: Any = state if self.whole else aiter(state) if self._asynchronous else iter(state)  # type: ignore[arg-type]
        self._names: set[str] = set()

    async def take(self) -> Batch:
        if self.whole:
            return whole_batch(memory.inspect_all(self._source, "state"))
        entries: list[Entry] = []
        views, packed = {}, 0
        while (named := await self._pull()) is not None:
            name, array = named
            entry = entry_for(name, array.data.shape, array.data.strides, array.element, array.device)
            view = View.of(array, entry.order)
            entries.append(entry)
            packed += entry.nbytes
            if layout.goes_alone(packed, LIMITS[entry.device].copy):
                views[name] = view
                return Batch(Manifest(entries), views, False)
            views[name] = await _copy_of(view)
        return Batch(Manifest(entries), views, True)

    async def _pull(self) -> tuple[str, Array] | None:
        await pause()
        item = await anext(self._source, _END) if self._asynchronous else next(self._source, _END)
        if item is _END:
            return None
        name, value = memory.pair(item, "state")
        array = memory.inspect(name, value)
        if name in self._names:
            raise ValueError(f"state has the name {name!r} twice")
        self._names.add(name)
        return name, array


async def _copy_of(view: View) -> View:
    copy = View.of(view.owner.new(view.data.shape))
    await memory.copy_in_turns([(copy, view)])
    return copy
