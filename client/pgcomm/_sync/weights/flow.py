"""The broadcasts that carry one batch of arrays, on the sending side and on a receiving one."""

from collections import deque
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from pgcomm._api.group import Group
from pgcomm._base.arrays import Array
from pgcomm._runtime.work import Work
from pgcomm._sync import memory
from pgcomm._sync.memory import View
from pgcomm._sync.procedure import label, pause, settle
from pgcomm._sync.weights.destination import Destination
from pgcomm._sync.weights.manifest import LIMITS, Manifest, Parcel, Part

Progress = Callable[[int, int | None], object]

MOST_UNDER_WAY = 8


class Meter:
    """Tells the caller the bytes moved so far, and their total if that is known."""

    def __init__(self, progress: Progress | None, total: int | None = None) -> None:
        if progress is not None and not callable(progress):
            raise TypeError(f"progress must be a function of (done, total), not {type(progress).__name__}")
        self.total = total
        self.done = 0
        self._progress = progress

    def add(self, nbytes: int) -> None:
        self.done += nbytes
        if self._progress is not None:
            self._progress(self.done, self.total)


class _Buffers(NamedTuple):
    travelling: list[View]  # bytes: for each part on the host, and in one piece on a GPU
    staged: list[tuple[View, View]]  # each view that cannot travel from where it lies, and its place in those


class _UnderWay(NamedTuple):
    number: int
    work: Work[Any]
    staged: list[tuple[View, View]]  # what must be copied once it has ended: target and source


class Flow:
    """Keeps a few broadcasts under way, and ends with a step that tells the root that all have arrived.

    `attach` may be called again with another group, to carry on after a failure.
    """

    def __init__(self, manifest: Manifest, meter: Meter) -> None:
        self.parcels = manifest.parcels
        self.done = 0  # parcels that have gone through, on this rank
        self._meter = meter
        self._under_way: deque[_UnderWay] = deque()
        self._receipt: Work[Any] | None = None

    async def attach(
        self,
        group: Group,
        root: int,
        resumed: bool = False,
        time_left: Callable[[], float | None] = lambda: None,
    ) -> None:
        self._group, self._root, self._time_left = group, root, time_left
        self._next, self._receipt = 0, None
        if resumed:
            self._next = min(await group.all_gather_object(self.done, label="resume", timeout=time_left()))

    async def advance(self, until: int) -> None:
        """Go on until `until` parcels have gone through. What is under way then goes on by itself."""
        await self._start_more()
        while self.done < until:
            await self._finish_oldest()

    async def complete(self) -> None:
        await self._start_more()
        while self._under_way:
            await self._finish_oldest()
        assert self._receipt is not None
        await self._receipt

    async def release(self) -> None:
        """After the generation has ended: wait until nothing uses the arrays."""
        works = [each.work for each in self._under_way] + ([self._receipt] if self._receipt else [])
        self._under_way.clear()
        await settle(works)

    async def _start_more(self) -> None:
        while self._next < len(self.parcels) and self._has_room():
            number, parcel = self._next, self.parcels[self._next]
            buffers, staged = await self._buffers(number)
            title, timeout = label(parcel.parts[0].entry.name), self._time_left()
            if parcel.device == "cpu":
                arrays = [buffer.data for buffer in buffers]
                work: Work[Any] = self._group.broadcast_many(arrays, self._root, label=title, timeout=timeout)
            else:
                data, stream = buffers[0].data, buffers[0].stream
                work = self._group.broadcast(data, self._root, label=title, timeout=timeout, stream=stream)
            self._under_way.append(_UnderWay(number, work, staged))
            self._next += 1
            await pause()
        # Host operations end in their order, but one on a GPU lets later ones pass.
        if (
            self._next == len(self.parcels)
            and self._receipt is None
            and all(self.parcels[each.number].device == "cpu" for each in self._under_way)
        ):
            # Unlike a barrier, this does not go through the daemon.
            self._receipt = self._group.all_reduce(np.zeros(1), label="receipt", timeout=self._time_left())

    def _has_room(self) -> bool:
        if len(self._under_way) < 2:
            return True
        coming = self.parcels[self._next]
        nbytes = sum(self.parcels[each.number].nbytes for each in self._under_way)
        return len(self._under_way) < MOST_UNDER_WAY and nbytes < LIMITS[coming.device].window

    async def _finish_oldest(self) -> None:
        number, work, staged = self._under_way[0]
        await work
        self._under_way.popleft()
        if number == self.done:
            await memory.copy_in_turns(staged)
            self.done += 1
            self._meter.add(sum([part.nbytes for part in self.parcels[number].parts]))
        await self._start_more()

    async def _buffers(self, number: int) -> _Buffers:
        """What is staged is copied out once the broadcast has ended."""
        raise NotImplementedError


class Outflow(Flow):
    def __init__(self, manifest: Manifest, views: Mapping[str, View], meter: Meter) -> None:
        super().__init__(manifest, meter)
        self._views = views

    async def _buffers(self, number: int) -> _Buffers:
        parcel = self.parcels[number]
        sources = [self._views[part.entry.name].part(part.where) for part in parcel.parts]
        buffers, staged = _lay_out(parcel, sources)
        if parcel.device != "cpu" and sources[1:]:
            memory.clear(buffers[0])  # the gaps must not carry this process's old memory
        await memory.copy_in_turns((slot, source) for source, slot in staged)
        return _Buffers(buffers, [])


class Inflow(Flow):
    def __init__(self, manifest: Manifest, destination: Destination, meter: Meter) -> None:
        super().__init__(manifest, meter)
        self._destination = destination
        self._waiting = deque(manifest.entries)
        self._needs = manifest.needs

    @property
    def exhausted(self) -> bool:
        return not self._waiting

    async def take(self) -> list[tuple[str, Any]]:
        """The next arrays, once at least one is whole. After the last, an empty list."""
        waiting, arrived = self._waiting, []
        if waiting and self.done < (needed := self._needs.get(waiting[0].name, 0)):
            await self.advance(needed)
        while waiting and self._needs.get(waiting[0].name, 0) <= self.done:
            entry = waiting.popleft()
            arrived.append((entry.name, await self._destination.hand_over(entry)))
        return arrived

    async def _buffers(self, number: int) -> _Buffers:
        parcel, destination = self.parcels[number], self._destination
        if number >= self.done:
            targets = [_view(destination.array_for(part.entry), part) for part in parcel.parts]
            return _lay_out(parcel, targets, destination.overlapping)
        # It is sent again for another receiver, and ours may be in use by now.
        if parcel.device == "cpu":
            return _Buffers([View.scratch(part.nbytes, None) for part in parcel.parts], [])
        return _Buffers([View.scratch(parcel.nbytes, destination.some_gpu_array)], [])


def _lay_out(parcel: Parcel, views: list[View], stage_all: bool = False) -> _Buffers:
    if parcel.device != "cpu":
        if not views[1:] and (own := views[0].as_bytes()):
            return _Buffers([own], [])
        staging = View.scratch(parcel.nbytes, views[0].owner)
        slots = [staging.slot(part.offset, view) for part, view in zip(parcel.parts, views, strict=True)]
        return _Buffers([staging], list(zip(views, slots, strict=True)))
    buffers, staged = [], []
    for view in views:
        if not (own := view.as_bytes() if view.owner.device == "cpu" and not stage_all else None):
            own = View.scratch(view.data.nbytes, None)
            staged.append((view, own.slot(0, view)))
        buffers.append(own)
    return _Buffers(buffers, staged)


def _view(array: Array, part: Part) -> View:
    return View.of(array, part.entry.order).part(part.where)
