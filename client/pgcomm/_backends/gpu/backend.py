"""The steps of operations on GPU arrays. NCCL compares nothing, matches by order alone and has no deadlines,
so the ranks do this on the host around each launch:

1. meet, which checks the signatures, and learn each other's devices;
2. if these devices are new, set up a communicator;
3. agree on a place in the launch order, and launch;
4. tell each other that their kernels ran to the end.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, cast

import numpy as np

from pgcomm._backends.gpu import plans
from pgcomm._backends.gpu.arrays import GpuArray
from pgcomm._backends.gpu.call_order import CallOrder
from pgcomm._backends.gpu.devices import Devices
from pgcomm._backends.gpu.launch_order import LaunchOrder
from pgcomm._backends.gpu.library import load_nccl
from pgcomm._backends.gpu.operation import GpuOperation
from pgcomm._backends.gpu.owner import Launch
from pgcomm._backends.gpu.plans import Plan
from pgcomm._backends.host.collectives import Collectives
from pgcomm._backends.host.conversation import Part
from pgcomm._backends.host.mailbox import Mailbox
from pgcomm._backends.interface import Call
from pgcomm._base.arrays import Array, element_of
from pgcomm._base.signature import Signature, Site, signature_of
from pgcomm._membership.generation import Generation
from pgcomm._runtime.operation import Lane
from pgcomm._runtime.steps import ELSEWHERE, Signal, Steps, together
from pgcomm._runtime.work import Work

MakePart = Callable[
    [Array, int, Array | None], Part
]  # from the caller's array, the peer, and what travels instead

_INT64 = element_of(np.dtype(np.int64))
_NUMBER = signature_of("a step of a GPU operation")
_SITE = (together.__code__, 0)  # any will do: steps cannot disagree, so it is never shown


class GpuBackend:
    """Serves all groups of one generation. Its ranks are those of the joined group."""

    def __init__(self, generation: Generation, lanes: Callable[[], Iterable[Lane]]) -> None:
        load_nccl()
        store, formed = generation.store("the GPU back end"), generation.formed
        self._generation, self._rank = generation, formed.rank
        self._devices = Devices(generation, store)
        self._call_order = CallOrder(generation, store, lanes)
        self._launch_order = LaunchOrder(formed.rank)
        # Each operation has a tag of its own here: collectives positive ones, and messages negative ones.
        self._control = Mailbox(generation.wire("steps of GPU operations", range(formed.size)))
        self._message_tags = itertools.count(-1 - formed.rank, -formed.size)
        self._sent_to_self: dict[int, tuple[Launch, list[Any]]] = {}

    def operation(
        self, lane: Lane, signature: Signature, site: Site, timeout: float, stream: Any
    ) -> GpuOperation[Any]:
        """An empty one, for `collective` or `messages` to fill in. All three run on the caller's thread."""
        return GpuOperation(self._generation, self._devices, lane, signature, site, timeout, stream)

    def collective(self, operation: GpuOperation[Any], call: Call, host: Collectives) -> None:
        """Raises TypeError or ValueError for what NCCL cannot do."""
        kind, wire = operation.signature.fields["operation"], operation.lane.wire
        given = call.sources if kind == "all_to_all_v" else [call.source, call.target]
        arrays = [cast(GpuArray, array) for array in given if array is not None]
        ragged = kind in ("all_gather_v", "all_to_all_v")
        plan = None if ragged else plans.collective(kind, call, wire.rank, wire.size)
        result = operation.result = [] if ragged else call.result
        launch = operation.add_launch(arrays)

        def ragged_plan() -> Steps[Plan]:
            if kind == "all_gather_v":
                rows = yield from host.all_gather_counts(len(arrays[0].data))
                return plans.all_gather_v(arrays[0], wire.rank, rows, result)
            rows = yield from host.all_to_all_counts([len(array.data) for array in arrays])
            return plans.all_to_all_v(arrays, rows, result)

        def largest(number: int) -> Steps[int]:  # the lane is quicker than the mailbox
            return max((yield from host.all_gather_counts(number)))

        def steps() -> Steps[None]:
            yield from self._call_order.wait_for_earlier(operation)
            devices = yield from self._call_order.watching(operation, host.all_gather_counts(launch.device))
            chosen = plan or (yield from ragged_plan())
            ranks, tag = tuple(wire.ranks), int.from_bytes(wire.id[:7]) + cast(int, operation.seq)
            yield from self._launch_in_turn(launch, chosen, ranks, tuple(devices), largest)
            self._call_order.ordered(operation)
            yield Signal.DETACH
            yield from self._finish(launch, ranks, tag)

        operation.body = steps()
        self._call_order.called(operation)

    def messages(
        self,
        operation: GpuOperation[Any],
        outgoing: Sequence[tuple[Array, int]],
        incoming: Sequence[tuple[Array, int]],
        mailbox: Mailbox,
        make_part: MakePart,
    ) -> None:
        """In the place of a GPU array, the mailbox matches a ticket: the sender's device and a tag."""
        ranks, site = operation.lane.wire.ranks, operation.site
        bodies: list[Steps[None]] = []
        parts: list[Part] = []

        def on_host(matching: Steps[None], moved: Work[None]) -> Steps[None]:
            yield from matching
            moved._succeed(None)

        def on_gpu(matching: Steps[None], part: Part, moving: Callable[..., Steps[None]]) -> Steps[None]:
            yield from matching
            if not outgoing:
                operation.withdraw = _too_late
            yield from moving(ranks[part.peer], *part.array.data.tolist())

        for sending, side in ((True, outgoing), (False, incoming)):
            for array, peer in side:
                ticket = (
                    _numbers(array.gpu, next(self._message_tags)) if isinstance(array, GpuArray) else None
                )
                part = make_part(array, peer, ticket)
                matching = mailbox.carry(part, sending, site)
                parts.append(part)
                if isinstance(array, GpuArray):
                    launch = operation.add_launch([array])
                    moving = functools.partial(self._send if sending else self._receive, launch, array)
                    bodies.append(on_gpu(matching, part, moving))
                else:
                    operation.host_parts.append(Work())
                    bodies.append(on_host(matching, operation.host_parts[-1]))
        operation.body = together(bodies)
        if not outgoing:
            operation.withdraw = lambda: mailbox.withdraw(parts)

    def _send(self, launch: Launch, array: GpuArray, peer: int, device: int, tag: int) -> Steps[None]:
        if peer == self._rank:
            held: list[Any] = []
            self._sent_to_self[tag] = launch, held
            self._devices.owner(device).submit(launch, None, plans.set_aside(array, held))
            yield from self._finish(launch, (peer,), tag)
            return
        peer_device = yield from self._largest((self._rank, peer), tag, -1)
        plan = plans.send(array, int(peer > self._rank))
        yield from self._between(launch, plan, peer, peer_device, tag)

    def _receive(self, launch: Launch, array: GpuArray, peer: int, peer_device: int, tag: int) -> Steps[None]:
        if peer == self._rank:
            while tag not in self._sent_to_self or not self._sent_to_self[tag][0].released.done():
                yield ELSEWHERE
            sent, held = self._sent_to_self.pop(tag)
            yield from self._finish(sent, (peer,), tag)
            self._devices.owner(launch.device).submit(launch, None, plans.take_up(array, held))
            yield from self._finish(launch, (peer,), tag)
            return
        yield from self._largest((self._rank, peer), tag, launch.device)
        plan = plans.receive(array, int(peer > self._rank))
        yield from self._between(launch, plan, peer, peer_device, tag)

    def _between(self, launch: Launch, plan: Plan, peer: int, peer_device: int, tag: int) -> Steps[None]:
        """Over a communicator of these two ranks: making the group's would need all the others."""
        ranks, devices = zip(*sorted([(self._rank, launch.device), (peer, peer_device)]), strict=True)
        yield from self._launch_in_turn(
            launch, plan, ranks, devices, functools.partial(self._largest, ranks, tag)
        )
        yield from self._finish(launch, ranks, tag)

    def _launch_in_turn(
        self,
        launch: Launch,
        plan: Plan,
        ranks: tuple[int, ...],
        devices: tuple[int, ...],
        largest: Callable[[int], Steps[int]],
    ) -> Steps[None]:
        route = yield from self._devices.route(ranks, devices)
        proposed = self._launch_order.propose()
        time = yield from largest(proposed)
        owner = self._devices.owner(launch.device)
        self._launch_order.settle(proposed, time, lambda: owner.submit(launch, route, plan))

    def _finish(self, launch: Launch, ranks: tuple[int, ...], tag: int) -> Steps[None]:
        """An aborted NCCL kernel skips its copies but goes through its steps, so a peer's kernel can end with
        garbage and no error. A result is therefore good only once every rank says that its own kernel was."""
        released = launch.released
        while not (released.done() and released._value):  # after False, the generation is about to end
            yield ELSEWHERE
        yield from self._largest(ranks, tag, 0)

    def _largest(self, ranks: tuple[int, ...], tag: int, number: int) -> Steps[int]:
        """The largest of the numbers of all `ranks`, in log N rounds."""
        index, distance = ranks.index(self._rank), 1
        while distance < len(ranks):
            heard = _numbers(0)
            tell = Part(_numbers(number), ranks[(index + distance) % len(ranks)], tag, _NUMBER)
            yield from self._control.exchange(
                [tell], [Part(heard, ranks[index - distance], tag, _NUMBER)], _SITE
            )
            number = max(number, int(heard.data[0]))
            distance *= 2
        return number


def _numbers(*values: int) -> Array:
    return Array(np.array(values, np.int64), _INT64, None)


def _too_late() -> bool:
    return False
