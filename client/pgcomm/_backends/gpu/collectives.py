"""One group's collectives on GPU arrays.

On the host the ranks meet, which compares their signatures, and agree on a time in the launch order. On the
checked path those are two exchanges, and the launch follows them. A repeat is launched first, and the core
does both behind it, in one exchange for many (`parking.c`). Each rank chooses by itself: if any takes the
checked path, all exchange twice.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pgcomm._backends.gpu.communicators import Aborted, Route
from pgcomm._backends.gpu.gpus import Gpus
from pgcomm._backends.gpu.launch import Launch
from pgcomm._backends.gpu.ledger import Ledger
from pgcomm._backends.gpu.operation import Captured, GpuOperation
from pgcomm._backends.gpu.owner import Owner
from pgcomm._backends.gpu.plans import NcclCall, Plan
from pgcomm._backends.gpu.streams import mark_captured_stream, stream_handle
from pgcomm._backends.host.backend import HostBackend
from pgcomm._backends.host.collectives import Collectives as HostCollectives
from pgcomm._backends.host.reductions import reduction_of
from pgcomm._backends.host.schedule import Schedule, Span
from pgcomm._base.arrays import HostArray, element_of
from pgcomm._base.signature import Signature
from pgcomm._native import core
from pgcomm._runtime.operation import Operation
from pgcomm._runtime.steps import Steps
from pgcomm._runtime.work import Promise
from pgcomm.errors import Error

MOST_FORMS = 2**16
TIME_FOLLOWS = 2**63 - 1  # as in the core

PlanFor = Callable[[GpuOperation[Any]], Steps[Plan]]


class Form:
    """Calls that differ at most in their labels and their memory. All ranks have seen the same ones.

    NCCL connects at the first, and the repeats use its communicator, on whichever GPU their arrays are.
    """

    __slots__ = ("device", "owner", "route")
    route: Route  # these two once the first has its place in the launch order
    owner: Owner

    def __init__(self, device: int) -> None:
        self.device = device


class Collectives:
    def __init__(self, gpus: Gpus, host: HostBackend, name: str) -> None:
        """A subgroup that is closed and made again has the same `name`, and so its communicators."""
        self.forms: dict[int, Form] = {}  # by the digest of the signature without a label
        self._gpus, self._host, self._lane, self._name = gpus, host, host.lane, name
        self._ledger = gpus.steward.ledgers[host.lane] = Ledger(host.lane, gpus.control)
        self._largest = _all_reduce_to_largest(host)

    def start(
        self,
        signature: Signature,
        form: int | None,
        launch: Launch,
        nbytes: int,
        result: Any,
        timeout: float,
        plan_for: PlanFor | None = None,
    ) -> GpuOperation[Any]:
        """One without a `form` is never a repeat, and `plan_for` makes its plan when the ranks have met."""
        gpus, lane, ledger = self._gpus, self._lane, self._ledger
        operation: GpuOperation[Any] = GpuOperation(lane, signature, signature.digest)
        operation.launches, operation.result, operation.nbytes = (launch,), result, nbytes
        by_task = "label" not in signature.fields
        with gpus.lock:
            if gpus.starting:
                raise Error("a signal handler cannot start a GPU collective: it interrupted the start of one")
            try:
                gpus.starting = True  # before the look at `unordered`, since messages go the other way round
                operation.number = next(gpus.numbers)
                known = None if form is None else self.forms.get(form)
                if known is None or gpus.unordered or self._crosses():
                    self._start_checked(operation, form, known, plan_for, timeout, by_task)
                    return operation
                operation.owner = known.owner
                operation.park(self._largest, gpus.launch_order.next_time(), timeout, by_task)
                if not operation._done:  # or it was refused
                    ledger.running.append(operation)
                    ledger.latest = ledger.latest_at_call = weakref.ref(operation)
                    known.owner.launch(launch, known.route)
                return operation
            except BaseException as error:  # Ctrl-C, say, between the number and the launch
                if operation.seq >= 0:
                    lane.driver.give_up(f"was interrupted by {type(error).__name__}", operation)
                raise
            finally:
                gpus.starting = False

    def capture(
        self,
        signature: Signature,
        form: int,
        calls: Plan | list[NcclCall],
        stream: Any,
        streams: Sequence[Callable[[], Any]],
        result: Any,
        timeout: float,
    ) -> Operation[Any]:
        """Nothing runs yet, so the operation is over when the ranks have met."""
        known, latest = self.forms.get(form), self._ledger.latest()
        if known is None or (latest is not None and any(each.end is None for each in latest.launches)):
            raise ValueError(
                "NCCL must have connected before a CUDA graph is captured: "
                "first make the same call outside the capture, and await the group's earlier work"
            )
        if not isinstance(calls, list):
            raise ValueError(f"a CUDA graph can capture only contiguous arrays on GPU {known.device}")
        captured = Signature(signature.fields | {"CUDA graph": "one that is capturing"})
        operation: Captured[Any] = Captured(self._lane, captured, captured.digest)
        operation.load(self._largest, (_notes(0),) * 2, (), ())
        operation.start(timeout, result, ordered=True, by_task="label" not in signature.fields)
        self._gpus.steward.captured = True
        if calls and self._lane.driver.failure is None and not self._lane.closed:
            try:
                known.owner.capture(known.route, calls, handle := stream_handle(stream))
                operation.place = known.device, stream, mark_captured_stream(known.device, handle), streams
            except Aborted:
                pass
            except BaseException as error:  # the peers' graphs would wait for this rank's
                self._lane.driver.give_up(f"raised {type(error).__name__} in a capture: {error}", operation)
                raise
        return operation

    def _crosses(self) -> bool:
        """A kernel that is launched at the call holds up the GPU until its peers come. Groups that cross may
        be called in any order, so theirs could wait in a circle, unless the program keeps NCCL's own rule."""
        gpus, crossing = self._gpus, self._gpus.crossing
        if (crosses := crossing.get(self._lane)) is None:
            crosses = crossing[self._lane] = not gpus.devices.overlap and gpus.call_order.crosses(self._lane)
        return crosses

    def _start_checked(
        self,
        operation: GpuOperation[Any],
        form: int | None,
        known: Form | None,
        plan_for: PlanFor | None,
        timeout: float,
        by_task: bool,
    ) -> None:
        gpus, lane, (launch,) = self._gpus, self._lane, operation.launches
        chosen, earlier = known or Form(launch.gpu), gpus.ahead(lane)

        def largest(number: int) -> Steps[int]:
            notes, operation.halfway = _notes(number), number == TIME_FOLLOWS
            yield from operation.run(self._largest, (notes, notes))
            return int(notes[0])

        def body() -> Steps[Any]:
            while launch not in gpus.unordered:  # another thread may step it before the caller has noted it
                yield None
            yield from gpus.after(earlier)
            earlier.clear()
            if known is None:
                devices = yield from self._host.all_gather_counts(operation, launch.gpu)
                if plan_for is not None:
                    launch.plan = yield from plan_for(operation)
                chosen.route = yield from gpus.devices.route(self._name, tuple(lane.ranks), tuple(devices))
                chosen.owner = gpus.devices.owner(launch.gpu)
            else:
                yield from largest(TIME_FOLLOWS)
            yield from gpus.launch_in_turn(launch, chosen.route, chosen.device, largest)
            yield from operation.await_steward()

        launch.queued, operation.owner, operation.body = Promise(), None, body()
        operation.submit(timeout, True, True, False, by_task)
        if not operation.done():  # or it was refused
            self._ledger.running.append(operation)
            self._ledger.latest = weakref.ref(operation)
            if known is None and form is not None and len(self.forms) < MOST_FORMS:
                self.forms[form] = chosen
            gpus.unordered.add(launch)
            lane.driver.step(operation)


def _notes(time: int) -> HostArray:
    """The core's `struct notes`, of a rank that has nothing more to compare."""
    return np.array([time, 0, 0, 0], np.int64)


def _all_reduce_to_largest(host: HostBackend) -> core.Schedule:
    how, schedule = reduction_of(element_of(np.dtype(np.int64)), "max", host.lane.size), Schedule()
    source, target = (Span(buffer, len(_notes(0)), how.number) for buffer in (1, 2))
    HostCollectives(host.topology).all_reduce(schedule, source, target, how)
    return schedule.compile(2)
