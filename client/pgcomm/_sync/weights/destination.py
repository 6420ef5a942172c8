"""Where received arrays go: into the caller's own, or into new ones."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from pgcomm._base.arrays import Array
from pgcomm._base.overlap import any_overlap
from pgcomm._sync import memory
from pgcomm._sync.memory import View
from pgcomm._sync.weights.manifest import Entry, Manifest, manifest_of, ties


class Misfit(NamedTuple):
    """Why an array cannot be received."""

    name: str
    field: str
    sent: str
    here: str


class Destination:
    def __init__(self, into: dict[str, Array] | None, like: Array | None) -> None:
        self.in_place = into is not None
        self.touched = False
        self._like = like
        self._arrays = dict(into or {})
        self._expected = dict.fromkeys(self._arrays)
        self._tied = ties(self._arrays)
        # Such as a flat buffer and views of it. Those must be written one by one.
        self.overlapping = any_overlap(
            [
                each.data
                for name, each in self._arrays.items()
                if each.device == "cpu" and name not in self._tied
            ]
        )
        self._twins_to_come: Counter[str] = Counter()
        candidates = [like] if into is None else self._arrays.values()
        self.some_gpu_array = next((each for each in candidates if each and each.device != "cpu"), None)

    def admit(self, manifest: Manifest, last: bool, whole: bool = True) -> Misfit | None:
        """Check a batch before any of it is written. Only a `whole` state shows its ties."""
        entries = manifest.entries
        if whole and self.in_place and manifest_of(self._arrays, self._tied).encoded == manifest.encoded:
            return None
        misfits = map(self._misfit_in_place, entries) if self.in_place else self._misfits_of_new(entries)
        if misfit := next(filter(None, misfits), None):
            return misfit
        # A stream sends each of two tied arrays.
        self.overlapping |= bool(self._tied) and not whole
        for entry in entries:
            self._expected.pop(entry.name, None)
        if last and self._expected:
            return Misfit(next(iter(self._expected)), "presence", "absent", "present")
        self._twins_to_come.update(entry.tied_to for entry in entries if entry.tied_to is not None)
        return self._misfit_of_ties(entries) if self.in_place and whole else None

    def array_for(self, entry: Entry) -> Array:
        self.touched = True
        if entry.name not in self._arrays:
            self._arrays[entry.name] = memory.new(self._like, entry.dtype, entry.shape, entry.order)
        return self._arrays[entry.name]

    async def hand_over(self, entry: Entry) -> Any:
        """The caller's form of an array that has arrived. A new one is forgotten as soon as it can be."""
        if self.in_place:
            array = self._arrays[entry.name]
            if entry.tied_to is not None and not ties({"": self._arrays[entry.tied_to], "twin": array}):
                await memory.copy_in_turns([(View.of(array), View.of(self._arrays[entry.tied_to]))])
            return array.original
        if entry.tied_to is None:
            name, array = entry.name, self.array_for(entry)
        else:
            name, array = entry.tied_to, self._arrays[entry.tied_to]
            self._twins_to_come[name] -= 1
        if not self._twins_to_come[name]:
            del self._arrays[name]
        return array.original if self._like is None else self._like.convert(array.original)

    def _misfit_in_place(self, entry: Entry) -> Misfit | None:
        array = self._arrays.get(entry.name)
        if array is None:
            return Misfit(entry.name, "presence", "present", "absent")
        if array.data.shape != entry.shape:
            return Misfit(entry.name, "shape", str(entry.shape), str(array.data.shape))
        if (array.element.name, array.data.itemsize) != (entry.dtype, entry.itemsize):
            return Misfit(entry.name, "dtype", entry.dtype, array.element.name)
        source = self._arrays.get(entry.name if entry.tied_to is None else entry.tied_to, array)
        if array.device == "cpu" and (entry.device != "cpu" or source.device != "cpu"):
            return Misfit(entry.name, "device", "cuda", "cpu (GPU arrays are received into GPU arrays)")
        return None

    def _misfits_of_new(self, entries: Sequence[Entry]) -> list[Misfit | None]:
        kinds = {(entry.dtype, entry.device): entry for entry in reversed(entries)}
        return [self._misfit_of_new(entry) for entry in kinds.values()]

    def _misfit_of_new(self, entry: Entry) -> Misfit | None:
        if entry.device != "cpu" and self.some_gpu_array is None:
            return Misfit(entry.name, "device", entry.device, "cpu (pass a GPU array as like=)")
        try:
            memory.new(self._like, entry.dtype, (0,), (0,))
        except (TypeError, ValueError) as error:
            return Misfit(entry.name, "dtype", entry.dtype, f"impossible ({error})")
        return None

    def _misfit_of_ties(self, entries: Sequence[Entry]) -> Misfit | None:
        """Two arrays that may differ cannot both be received into one."""
        origins = {entry.name: entry.name if entry.tied_to is None else entry.tied_to for entry in entries}
        for name, first in self._tied.items():
            if origins[name] != origins[first]:
                return Misfit(name, "memory", "its own", f"tied to {first!r}")
        return None
