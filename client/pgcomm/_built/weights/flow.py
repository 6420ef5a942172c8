"""The broadcasts that carry one batch of arrays, on the sending side and on a receiving one."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from pgcomm._arrays import Array
from pgcomm._built import memory
from pgcomm._built.memory import View
from pgcomm._built.script import Script, label, settle
from pgcomm._built.weights.destination import Destination
from pgcomm._built.weights.manifest import LIMITS, Entry, Parcel, Part, parcels_for
from pgcomm._group import Group
from pgcomm._work import Work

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


class _UnderWay(NamedTuple):
    number: int
    work: Work[Any]
    staging: View | None


class Flow:
    """Keeps a few broadcasts under way, and ends with a step that tells the root that all have arrived.

    `attach` may be called again with another group, to carry on after a failure.
    """

    def __init__(self, entries: Sequence[Entry], meter: Meter) -> None:
        self.parcels = parcels_for(tuple(entries))
        self.done = 0  # parcels that have gone through, on this rank
        self._meter = meter
        self._under_way: deque[_UnderWay] = deque()
        self._receipt: Work[Any] | None = None

    def attach(
        self,
        group: Group,
        root: int,
        resumed: bool = False,
        patience: Callable[[], float | None] = lambda: None,
    ) -> Script[None]:
        self._group, self._root, self._patience = group, root, patience
        self._next, self._receipt = 0, None
        if resumed:
            self._next = min((yield group.all_gather_object(self.done, label="resume", timeout=patience())))

    def advance(self, until: int) -> Script[None]:
        """Go on until `until` parcels have gone through. What is under way then goes on by itself."""
        yield from self._start_more()
        while self.done < until:
            yield from self._finish_oldest()

    def complete(self) -> Script[None]:
        yield from self._start_more()
        while self._under_way:
            yield from self._finish_oldest()
        assert self._receipt is not None
        yield self._receipt

    def release(self) -> Script[None]:
        """After the generation has ended: wait until nothing uses the arrays."""
        works = [each.work for each in self._under_way] + ([self._receipt] if self._receipt else [])
        self._under_way.clear()
        yield from settle(works)

    def _start_more(self) -> Script[None]:
        while self._next < len(self.parcels) and self._has_room():
            number, parcel = self._next, self.parcels[self._next]
            buffer, staged = yield from self._buffer(number)
            work = self._group.broadcast(
                buffer.data,
                self._root,
                label=label(parcel.parts[0].entry.name),
                timeout=self._patience(),
                stream=buffer.stream,
            )
            self._under_way.append(_UnderWay(number, work, buffer if staged else None))
            self._next += 1
        # Host operations end in their order, but one on a GPU lets later ones pass.
        in_order = all(self.parcels[each.number].device == "cpu" for each in self._under_way)
        if self._next == len(self.parcels) and in_order and self._receipt is None:
            # Unlike a barrier, this does not go through the daemon.
            self._receipt = self._group.all_gather_object(None, label="receipt", timeout=self._patience())

    def _has_room(self) -> bool:
        if len(self._under_way) < 2:
            return True
        coming = self.parcels[self._next]
        nbytes = sum(self.parcels[each.number].nbytes for each in self._under_way)
        return len(self._under_way) < MOST_UNDER_WAY and nbytes < LIMITS[coming.device].window

    def _finish_oldest(self) -> Script[None]:
        number, work, staging = self._under_way[0]
        yield work
        self._under_way.popleft()
        if number == self.done:
            parcel = self.parcels[number]
            if staging is not None:
                yield from self._unpack(parcel, staging)
            self.done += 1
            self._meter.add(
                sum(part.entry.nbytes for part in parcel.parts) if parcel.parts[1:] else parcel.nbytes
            )
        yield from self._start_more()

    def _buffer(self, number: int) -> Script[tuple[View, bool]]:
        """The bytes to broadcast, and whether they are other than the array's own."""
        raise NotImplementedError

    def _unpack(self, parcel: Parcel, staging: View) -> Script[None]:
        yield from ()


class Outflow(Flow):
    def __init__(self, entries: Sequence[Entry], views: Mapping[str, View], meter: Meter) -> None:
        super().__init__(entries, meter)
        self._views = views

    def _buffer(self, number: int) -> Script[tuple[View, bool]]:
        parcel = self.parcels[number]
        sources = [self._views[part.entry.name].part(part.where) for part in parcel.parts]
        if len(sources) == 1 and (own := sources[0].as_bytes()) is not None:
            return own, False
        staging = View.scratch(parcel.nbytes, sources[0].owner)
        if sources[1:]:
            memory.clear(staging)  # the gaps must not carry this process's old memory
        yield from memory.copy_in_turns(
            (staging.slot(part.offset, source), source)
            for part, source in zip(parcel.parts, sources, strict=True)
        )
        return staging, True


class Inflow(Flow):
    def __init__(self, entries: Sequence[Entry], destination: Destination, meter: Meter) -> None:
        super().__init__(entries, meter)
        self._destination = destination
        self._waiting = deque(entries)
        self._needs = {part.entry.name: at + 1 for at, each in enumerate(self.parcels) for part in each.parts}

    @property
    def exhausted(self) -> bool:
        return not self._waiting

    def take(self) -> Script[tuple[str, Any] | None]:
        """The next array, once it is whole. None after the last."""
        if not self._waiting:
            return None
        entry = self._waiting[0]
        if self.done < (needed := self._needs.get(entry.name, 0)):
            yield from self.advance(needed)
        self._waiting.popleft()
        return entry.name, (yield from self._destination.hand_over(entry))

    def _buffer(self, number: int) -> Script[tuple[View, bool]]:
        yield from ()
        parcel = self.parcels[number]
        if number < self.done:  # sent again for another receiver; ours may be in use by now
            beside = None if parcel.device == "cpu" else self._destination.some_gpu_array
            return View.scratch(parcel.nbytes, beside), True
        target = _view(self._destination.array_for(parcel.parts[0].entry), parcel.parts[0])
        same_device = target.owner.device == parcel.device
        if len(parcel.parts) == 1 and same_device and (own := target.as_bytes()) is not None:
            return own, False
        return View.scratch(parcel.nbytes, target.owner if same_device else None), True

    def _unpack(self, parcel: Parcel, staging: View) -> Script[None]:
        targets = [_view(self._destination.array_for(part.entry), part) for part in parcel.parts]
        return memory.copy_in_turns(
            (target, staging.slot(part.offset, target))
            for part, target in zip(parcel.parts, targets, strict=True)
        )


def _view(array: Array, part: Part) -> View:
    return View.of(array, part.entry.order).part(part.where)
