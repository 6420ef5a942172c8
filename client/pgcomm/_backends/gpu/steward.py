"""Ends a generation's GPU operations: collectives that have finished everywhere, and all after a failure."""

import itertools
import math
from collections.abc import Callable
from time import monotonic
from typing import Any

from pgcomm._backends.gpu.call_order import CallOrder
from pgcomm._backends.gpu.devices import Devices
from pgcomm._backends.gpu.ledger import Ledger
from pgcomm._backends.gpu.operation import GpuOperation
from pgcomm._base.signature import signature_of
from pgcomm._membership.generation import Generation
from pgcomm._runtime.operation import Lane, Operation
from pgcomm._runtime.steps import ELSEWHERE, Awaited, LinkFailure, Steps
from pgcomm.errors import Error

ABORT_TIMEOUT = 10.0

# If kernels may be running. It gets the failure, and whether a stream of the caller's follows any of them.
BeforeAbort = Callable[[Error, bool], Steps[None]]


class Steward:
    """It is the body of an operation that nobody sees, so the engine steps it whenever it wakes."""

    def __init__(self, generation: Generation, lane: Lane, devices: Devices, call_order: CallOrder) -> None:
        self.ledgers: dict[Lane, Ledger] = {}
        self.before_abort: BeforeAbort | None = None
        self.captured = False  # a graph may run kernels of which it knows nothing
        self._generation, self._engine = generation, generation.engine
        self._devices, self._call_order = devices, call_order
        self._reported = False
        self._own: Operation[None] = Operation(lane, signature_of("steward"), 0)
        self._own.body = self._serve()
        self._own.submit(math.inf, False, True, True, False)

    def _serve(self) -> Steps[None]:
        awaited = ELSEWHERE
        try:
            while self._engine.failure is None:
                if (now_awaited := self._step()) != awaited:  # the engine looks at each new tuple's work
                    awaited = now_awaited
                yield awaited
            yield from self._until_halted()
            for ledger in self.ledgers.copy().values():  # what has arrived counts, as it did on the peers
                ledger.step(-math.inf)
        except Exception as error:  # the operations must end all the same
            self._engine.give_up(f"raised {type(error).__name__}: {error}")
            yield from self._until_halted()
        yield from self._end_all()

    def _until_halted(self) -> Steps[None]:
        self._own.shielded = True
        self._call_order.watch({})
        while not self._engine.failed:
            yield ELSEWHERE

    def _step(self) -> Awaited:
        ledgers = self.ledgers.copy()
        confirmed = sum(ledger.confirmed for ledger in ledgers.values())
        busy = {lane: ledger for lane, ledger in ledgers.items() if ledger.oldest()}
        awaited = [ledger.step(self._limit(lane, ledgers)) or () for lane, ledger in busy.items()]
        self._call_order.watch(ledgers)
        self._own.shielded = any(ledger.oldest() for ledger in ledgers.values())  # so that it sees the clock
        if len(busy) > 1 and sum(ledger.confirmed for ledger in ledgers.values()) > confirmed:
            self._engine.wake()  # the limits have moved
        for lane in ledgers:
            if lane.closed and not any(each.lane is lane for each in self._pending()):
                del self.ledgers[lane]
        self._report_fault()
        return tuple(itertools.chain(*awaited))

    def _limit(self, lane: Lane, ledgers: dict[Lane, Ledger]) -> float:
        """Kernels may finish in spite of a breach of the order, as a small broadcast's does on its root.
        Their confirmations must not."""
        others = [ledger.oldest() for other, ledger in ledgers.items() if self._call_order.binds(lane, other)]
        return min((each.number for each in others if each is not None), default=math.inf)

    def _report_fault(self) -> None:
        fault = self._devices.fault
        if fault is None or self._reported:
            return
        if pending := self._pending():
            culprit = next((each for each in pending if fault.launch in each.launches), pending[0])
            self._generation.trouble(culprit, LinkFailure(None, fault.text))
            self._reported = True
        elif self.captured:
            self._engine.give_up(f"had a CUDA graph when its GPU failed: {fault.text}")

    def _end_all(self) -> Steps[None]:
        failure, pending = self._engine.failure, self._pending()
        assert failure is not None
        if (
            self.before_abort is not None
            and (pending or self.captured)
            and not self._generation.left_in_order
        ):
            yield from self.before_abort(failure, self.captured or any(map(_is_followed, pending)))
        self._devices.end()
        for ledger in self.ledgers.values():
            ledger.clear()
        deadline = monotonic() + ABORT_TIMEOUT
        note = f"The GPU has not stopped after {ABORT_TIMEOUT:.0f} s, and may still write to the arrays"
        while pending:
            for operation in pending:
                if not any(launch.busy for launch in operation.launches):
                    operation.launches = ()
                    self._engine.refuse(operation)
                elif monotonic() >= deadline:  # their owner keeps the arrays alive
                    self._engine.refuse(operation, type(failure)(f"{failure}. {note}", **vars(failure)))
            if pending := [operation for operation in pending if not operation.done()]:
                yield ELSEWHERE

    def _pending(self) -> list[GpuOperation[Any]]:
        return [each for each in self._engine.pending() if isinstance(each, GpuOperation)]


def _is_followed(operation: GpuOperation[Any]) -> bool:
    return operation.followed and any(launch.busy or launch.end for launch in operation.launches)
