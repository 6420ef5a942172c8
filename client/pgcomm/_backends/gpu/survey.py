"""Finds out whether all ranks of a group are in one exchange, though each knows only its own peers.

In each round, neighbours tell each other all that they have heard. A rank knows the answer when it has heard
from every operation that anybody has named, or that somebody is unwilling. It then tells its neighbours once
more, so they all come to the same answer.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from pgcomm._runtime.steps import Steps, together

Swap = Callable[[Any], Steps[Any]]  # gives a neighbour our numbers, and returns its own

_UNHEARD = -1


class Found(NamedTuple):
    name: int  # of the first rank's operation
    devices: list[int]


class Survey:
    def __init__(self, ranks: Sequence[int], index: int, name: int, device: int) -> None:
        self._ranks, self._willing = ranks, True
        self._names, self._devices = [0] * len(ranks), [_UNHEARD] * len(ranks)
        self._names[index], self._devices[index] = name, device

    def refuse(self, swap: Swap) -> Steps[None]:
        self._willing = False
        yield from swap(self._numbers())

    def run(self, neighbours: Sequence[tuple[int, int, Swap]], willing: bool) -> Steps[Found | None]:
        """Of each neighbour: its rank, the name of its operation, which is not 0, and the way to it."""
        self._willing = willing
        for rank, name, _ in neighbours:
            self._names[self._ranks.index(rank)] = name
        swaps = [swap for _, _, swap in neighbours]

        def tell(swap: Swap, ours: list[int]) -> Steps[None]:
            theirs = yield from swap(ours)
            self._hear(*theirs[1:])
            if ours[0] or theirs[0]:
                swaps.remove(swap)

        while swaps:
            ours = self._numbers()
            yield from together([tell(swap, ours) for swap in swaps])
        whole = self._willing and _UNHEARD not in self._devices
        return Found(self._names[0], self._devices) if whole else None

    def _numbers(self) -> list[int]:
        awaited = any(
            name and device == _UNHEARD for name, device in zip(self._names, self._devices, strict=True)
        )
        return [not (self._willing and awaited), self._willing, *self._names, *self._devices]

    def _hear(self, willing: int, *numbers: int) -> None:
        size = len(self._ranks)
        self._willing &= bool(willing)
        for index, (name, device) in enumerate(zip(numbers[:size], numbers[size:], strict=True)):
            if name:  # one launch cannot be for two operations of a rank
                self._willing &= self._names[index] in (0, name)
                self._names[index], self._devices[index] = name, max(device, self._devices[index])
