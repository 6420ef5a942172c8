"""A push as a series of batches: one for a whole state, and as many as it takes for a stream."""

from collections.abc import AsyncIterable, Collection, Iterable
from typing import Any, NamedTuple

from pgcomm._arrays import Array
from pgcomm._built import layout, memory
from pgcomm._built.memory import View
from pgcomm._built.script import Script, pause, wait
from pgcomm._built.weights import manifest
from pgcomm._built.weights.manifest import LIMITS, Entry

_END = object()


class Batch(NamedTuple):
    entries: list[Entry]
    views: dict[str, View]  # with the axes in each entry's order
    last: bool


class Header(NamedTuple):
    """What precedes a batch."""

    number: int
    rows: list[list[Any]]
    last: bool
    whole: bool  # the only batch, of a state that was all there at once
    resumed: bool  # it was begun in another group, so the ranks first tell each other how far they got


def whole_batch(arrays: dict[str, Array]) -> Batch:
    entries = manifest.entries_for(arrays)
    return Batch(entries, {entry.name: View.of(arrays[entry.name], entry.order) for entry in entries}, True)


class Batches:
    """A stream may reuse its memory for the next array. So small ones are copied, a large one ends its batch,
    and an address that comes twice does not mean tied weights."""

    def __init__(self, state: Any) -> None:
        if not isinstance(state, Iterable | AsyncIterable):
            raise TypeError(
                f"state must map names to arrays, or yield such pairs, not be {type(state).__name__}"
            )
        self.whole = (
            whole_batch(memory.inspect_all(state, "state")) if isinstance(state, Collection) else None
        )
        self._asynchronous = isinstance(state, AsyncIterable)
        self._stream: Any = None if self.whole else aiter(state) if self._asynchronous else iter(state)  # type: ignore[arg-type]
        self._names: set[str] = set()

    def take(self) -> Script[Batch]:
        if self.whole is not None:
            return self.whole
        entries, views, packed = [], {}, 0
        while (named := (yield from self._pull())) is not None:
            name, array = named
            entry = manifest.entry_for(name, array)
            view, limit = View.of(array, entry.order), LIMITS[entry.device].pack
            packed += entry.nbytes
            ends_batch = layout.goes_alone(packed, limit)
            entries.append(entry)
            views[name] = view if ends_batch else (yield from _copy_of(view))
            if ends_batch:
                return Batch(entries, views, False)
        return Batch(entries, views, True)

    def _pull(self) -> Script[tuple[str, Array] | None]:
        yield from pause()
        item = (
            (yield from wait(anext(self._stream, _END))) if self._asynchronous else next(self._stream, _END)
        )
        if item is _END:
            return None
        name, value = memory.pair(item, "state")
        array = memory.inspect(name, value)
        if name in self._names:
            raise ValueError(f"state has the name {name!r} twice")
        self._names.add(name)
        return name, array


def _copy_of(view: View) -> Script[View]:
    copy = View.of(view.owner.new(view.data.shape))
    yield from memory.copy_in_turns([(copy, view)])
    return copy
