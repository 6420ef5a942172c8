"""The steps of operations on GPU arrays. NCCL compares nothing, matches by order alone and has no deadlines,
so the ranks do this on the host around each launch:

1. meet, which checks the signatures, and learn each other's devices;
2. if these devices are new, set up a communicator;
3. agree on a place in the launch order, and launch;
4. tell each other that their kernels ran to the end.
"""

import asyncio
import functools
import hashlib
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
from pgcomm._backends.host.backend import HostBackend
from pgcomm._backends.host.messages import part_for, start_quietly
from pgcomm._backends.interface import Call, Options, Transfer
from pgcomm._base.arrays import Array, element_of
from pgcomm._base.signature import Signature, signature_of
from pgcomm._membership.generation import Generation
from pgcomm._runtime.operation import Lane, Operation
from pgcomm._runtime.steps import ELSEWHERE, Steps, success_of, together
from pgcomm._runtime.work import Work, succeeded

_INT64 = element_of(np.dtype(np.int64))


class Gpus:
    """What all groups of one generation share. Its ranks are those of the joined group."""

    def __init__(self, generation: Generation, lanes: Callable[[], Iterable[Lane]]) -> None:
        load_nccl()
        store, formed = generation.store("the GPU back end"), generation.formed
        self.generation = generation
        self.devices = Devices(generation, store)
        self.call_order = CallOrder(generation, store, lanes)
        self.launch_order = LaunchOrder(formed.rank)
        # Each operation has a tag of its own here: collectives positive ones, and messages negative ones.
        self.control = generation.lane("steps of GPU operations", range(formed.size))
        self.message_tags = itertools.count(-1 - formed.rank, -formed.size)
        self.sent_to_self: dict[int, tuple[Launch, list[Any]]] = {}


class GpuBackend:
    """Starts one operation, and is its body."""

    _operation: GpuOperation[Any]

    def __init__(self, gpus: Gpus, host: HostBackend) -> None:
        self._gpus, self._host, self._lane = gpus, host, host.lane
        self._devices, self._rank = gpus.devices, gpus.generation.formed.rank

    def collective(self, kind: str, call: Call, options: Options, key: object) -> Operation[Any]:
        lane, host, call_order = self._lane, self._host, self._gpus.call_order
        operation = self._begin(call.signature(kind, options.label), options)
        given = call.sources if kind == "all_to_all_v" else [call.source, call.target]
        arrays = [cast(GpuArray, array) for array in given if array is not None]
        ragged = kind in ("all_gather_v", "all_to_all_v")
        plan = None if ragged else plans.collective(kind, call, lane.rank, lane.size)
        result = operation.result = [] if ragged else call.result
        launch = operation.add_launch(arrays)

        def ragged_plan() -> Steps[Plan]:
            if kind == "all_gather_v":
                rows = yield from host.all_gather_counts(operation, len(arrays[0].data))
                return plans.all_gather_v(arrays[0], lane.rank, rows, result)
            rows = yield from host.all_to_all_counts(operation, [len(array.data) for array in arrays])
            return plans.all_to_all_v(arrays, rows, result)

        def largest(number: int) -> Steps[int]:  # a schedule is quicker than messages
            return max((yield from host.all_gather_counts(operation, number)))

        def steps() -> Steps[None]:
            yield from call_order.wait_for_earlier(operation)
            devices = yield from call_order.watching(
                operation, host.all_gather_counts(operation, launch.device)
            )
            chosen = plan or (yield from ragged_plan())
            tag = int.from_bytes(hashlib.blake2b(lane.name.encode(), digest_size=7).digest()) + operation.seq
            yield from self._launch_in_turn(launch, chosen, tuple(lane.ranks), tuple(devices), largest)
            call_order.ordered(operation)
            operation.leave_lane()
            yield from self._finish(launch, tuple(lane.ranks), tag)

        call_order.called(operation)
        return operation.start_body(
            operation.guarded(steps()), options.timeout, by_task=options.label is None
        )

    def messages(
        self, kind: str, transfers: Sequence[Transfer], tag: int, result: Any, options: Options, key: object
    ) -> Operation[Any]:
        """In the place of a GPU array, the core matches a ticket: the sender's device and a tag."""
        operation = self._begin(signature_of(kind, options.label), options)
        operation.result, operation.tag, operation.peers = result, tag, [each.peer for each in transfers]
        only_receives = not any(each.sending for each in transfers)
        launches = [
            operation.add_launch([array]) if isinstance(array, GpuArray) else None
            for _, array, _ in transfers
        ]
        tickets = [
            None if launch is None else _numbers(launch.device, next(self._gpus.message_tags))
            for launch in launches
        ]
        parts = [
            part_for(each, tag, options.label, operation.site, ticket)
            for each, ticket in zip(transfers, tickets, strict=True)
        ]
        usable = not self._lane.closed
        matchings = [start_quietly(operation, self._lane, [part]) for part in parts if usable]

        def move(transfer: Transfer, matching: Work[None], launch: Launch | None, ticket: Any) -> Steps[None]:
            yield from success_of(matching)
            if launch is not None:
                moving = self._send if transfer.sending else self._receive
                yield from moving(
                    launch,
                    cast(GpuArray, transfer.array),
                    self._lane.ranks[transfer.peer],
                    *ticket.data.tolist(),
                )

        if only_receives:
            operation.undo = lambda: all(_withdrawn(each) for each in reversed(matchings))
        operation.host_parts = [
            each for each, launch in zip(matchings, launches, strict=False) if launch is None
        ]
        body = together(list(map(move, transfers, matchings, launches, tickets)))
        return operation.start_body(operation.guarded(body), options.timeout, ordered=False)

    def _begin(self, signature: Signature, options: Options) -> GpuOperation[Any]:
        self._operation = GpuOperation(
            self._gpus.generation, self._devices, self._lane, signature, options.stream
        )
        return self._operation

    def _send(self, launch: Launch, array: GpuArray, peer: int, device: int, tag: int) -> Steps[None]:
        if peer == self._rank:
            held: list[Any] = []
            self._gpus.sent_to_self[tag] = launch, held
            self._devices.owner(device).submit(launch, None, plans.set_aside(array, held))
            yield from self._finish(launch, (peer,), tag)
            return
        peer_device = yield from self._largest((self._rank, peer), tag, -1)
        plan = plans.send(array, int(peer > self._rank))
        yield from self._between(launch, plan, peer, peer_device, tag)

    def _receive(self, launch: Launch, array: GpuArray, peer: int, peer_device: int, tag: int) -> Steps[None]:
        if peer == self._rank:
            while tag not in self._gpus.sent_to_self or not self._gpus.sent_to_self[tag][0].released.done():
                yield ELSEWHERE
            sent, held = self._gpus.sent_to_self.pop(tag)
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
        proposed = self._gpus.launch_order.propose()
        time = yield from largest(proposed)
        owner = self._devices.owner(launch.device)
        self._gpus.launch_order.settle(proposed, time, lambda: owner.submit(launch, route, plan))

    def _finish(self, launch: Launch, ranks: tuple[int, ...], tag: int) -> Steps[None]:
        """An aborted NCCL kernel skips its copies but goes through its steps, so a peer's kernel can end with
        garbage and no error. A result is therefore good only once every rank says that its own kernel was."""
        while not (yield from success_of(launch.released)):  # the generation is about to end
            yield ELSEWHERE
        yield from self._largest(ranks, tag, 0)

    def _largest(self, ranks: tuple[int, ...], tag: int, number: int) -> Steps[int]:
        """The largest of the numbers of all `ranks`, in log N rounds."""
        index, distance = ranks.index(self._rank), 1
        while distance < len(ranks):
            heard = _numbers(0)
            transfers = (
                Transfer(True, _numbers(number), ranks[(index + distance) % len(ranks)]),
                Transfer(False, heard, ranks[index - distance]),
            )
            parts = [part_for(each, tag, None, self._operation.site) for each in transfers]
            yield from success_of(start_quietly(self._operation, self._gpus.control, parts))
            number = max(number, int(heard.data[0]))
            distance *= 2
        return number


def _numbers(*values: int) -> Array:
    return Array(np.array(values, np.int64), _INT64, None)


def _withdrawn(matching: Operation[None]) -> bool:
    """It is too late once the body has seen the ticket."""
    return matching.withdraw(asyncio.CancelledError()) and matching.done() and not succeeded(matching)
