"""What all groups of one generation share."""

import itertools
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from pgcomm._backends.gpu.call_order import CallOrder
from pgcomm._backends.gpu.communicators import Route
from pgcomm._backends.gpu.control import Control
from pgcomm._backends.gpu.devices import Devices
from pgcomm._backends.gpu.launch import Launch
from pgcomm._backends.gpu.launch_order import LaunchOrder
from pgcomm._backends.gpu.library import load_nccl
from pgcomm._backends.gpu.operation import GpuOperation
from pgcomm._backends.gpu.steward import Steward
from pgcomm._membership.generation import Generation
from pgcomm._runtime.operation import Lane
from pgcomm._runtime.steps import ELSEWHERE, Steps


class Gpus:
    def __init__(self, generation: Generation, groups: Callable[[], Iterable[Lane]]) -> None:
        load_nccl()
        store = generation.store("the GPU back end")
        self.generation = generation
        self.control = Control(generation)
        self.devices = Devices(generation, store)
        self.call_order = CallOrder(generation, store, groups)
        self.launch_order = LaunchOrder(generation.formed.rank)
        self.steward = Steward(generation, self.control.lane, self.devices, self.call_order)
        self.sent_to_self: dict[int, tuple[Launch, list[Any]]] = {}
        self.crossing: dict[Lane, bool] = {}  # to be replaced when this rank's groups change
        # Callers start collectives under this lock. Bodies never take it, since its holder may be in NCCL.
        self.lock = threading.RLock()
        self.starting = False
        self.numbers = itertools.count()
        self.unordered: set[object] = set()
        """What is on its way to a place in the launch order. Meanwhile nothing is ordered at the call."""

    def ahead(self, lane: Lane | None = None) -> list[GpuOperation[Any]]:
        """What must have its place before a collective of `lane`, or else a message, may ask for one."""
        ledgers = list(self.steward.ledgers.values())
        bound = [each.latest() for each in ledgers if lane and self.call_order.binds(lane, each.lane)]
        return [each for each in (*(each.latest_at_call() for each in ledgers), *bound) if each is not None]

    def after(self, earlier: Sequence[GpuOperation[Any]]) -> Steps[None]:
        for operation in earlier:
            if not operation.left_lane:
                operation.watch()  # its leaving then wakes the engine
            while not operation.left_lane:
                yield ELSEWHERE
            if operation.owner is not None:
                self.launch_order.hear(operation.time)

    def launch_in_turn(
        self, launch: Launch, route: Route, device: int, largest: Callable[[int], Steps[int]]
    ) -> Steps[None]:
        """For a launch that is `unordered`, and whose other parties are sure to answer."""
        owner = self.devices.owner(device)

        def submit() -> None:
            owner.submit(launch, route)
            owner.hurry(launch)
            self.unordered.discard(launch)

        proposed = self.launch_order.propose()
        self.launch_order.settle(proposed, (yield from largest(proposed)), submit)
