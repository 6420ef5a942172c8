"""Turns the calls on one lane into operations: checks them, and gives them to a back end.

A call that the core has a plan for never gets here.
"""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from pgcomm._api import arguments
from pgcomm._backends.host import objects
from pgcomm._backends.host.backend import HostBackend
from pgcomm._backends.interface import Backend, Options, Transfer
from pgcomm._base.arrays import Array
from pgcomm._base.settings import integer, seconds, text
from pgcomm._base.signature import Signature, signature_of
from pgcomm._membership.generation import Generation
from pgcomm._runtime.operation import ANY_PEER, Lane, Operation
from pgcomm._runtime.steps import Steps
from pgcomm._runtime.work import Work, when_done
from pgproto import messages as m

if TYPE_CHECKING:
    from pgcomm._backends.gpu.backend import GpuBackend

T = TypeVar("T")
M = TypeVar("M", bound=m.Message)

LONGEST_LABEL = 200


class Dispatcher:
    def __init__(self, generation: Generation, lane: Lane, gpu: Callable[[], "GpuBackend"]) -> None:
        self.lane = lane
        self.place = arguments.Place(lane.rank, lane.size)
        self.host = HostBackend(lane, [generation.machines[rank] for rank in lane.ranks])
        self._generation = generation
        self._gpu = gpu
        lane.prepare, lane.prepare_message = self.collective, self._message
        lane.refuse = lambda error, check: self.refuse(check.__name__, error)

    def options(self, label: str | None, timeout: float | None, stream: Any = None) -> Options:
        return Options(self._label(label), self._timeout(timeout), stream)

    def collective(
        self, key: object, check: arguments.Check, x: Any, out: Any, op: str, root: int, *options: Any
    ) -> Work[Any]:
        """One that has no `out`, `op` or `root` passes None, "" or 0."""
        try:
            call = check(self.place, x, out, op, root)
            call.given = (x, out, op)
            return self._backend_for(call.lead).collective(check.__name__, call, self.options(*options), key)
        except Exception as error:
            self.refuse(check.__name__, error)
            raise

    def broadcast_many(self, xs: Any, root: int, *options: Any) -> Work[list[Any]]:
        try:
            root = arguments.rank_in(self.place, root, "root")
            arrays = arguments.broadcast_many(self.place, xs, root)
            return self._backend_for(*arrays[:1]).broadcast_many(arrays, root, self.options(*options))
        except Exception as error:
            self.refuse("broadcast_many", error)
            raise

    def coalesced(
        self, kind: str, arrays: list[tuple[Any, Any]], op: str, timeout: float | None
    ) -> Work[Any]:
        """For torch: collectives of one kind on GPU arrays, each with its `x` and `out`, as one operation."""
        try:
            calls = [getattr(arguments, kind)(self.place, x, out, op, 0) for x, out in arrays]
            return self._gpu().several(f"{kind}_coalesced", kind, calls, self.options(None, timeout))
        except Exception as error:
            self.refuse(kind, error)
            raise

    def without_arrays(
        self,
        kind: str,
        label: str | None,
        timeout: float | None,
        make_body: Callable[..., Steps[T]],
        *given: Any,
        root: Any = ...,
    ) -> Operation[T]:
        """A collective whose body is `make_body(operation, *given)`. That may refuse the call, too."""
        try:
            label, timeout = self._label(label), self._timeout(timeout)
            root = None if root is ... else arguments.rank_in(self.place, root, "root")
            signature = signature_of(kind, label, None, None, None, root)
            operation: Operation[T] = Operation(self.lane, signature, signature.digest)
            body = make_body(operation, *given)
        except Exception as error:
            self.refuse(kind, error)
            raise
        return operation.start_body(body, timeout, by_task=label is None)

    def arrive(self, operation: Operation[Any], label: str | None, expect: type[M]) -> Work[M]:
        """Tell the daemon that this rank is at a barrier, or at a commit."""
        lane, generation = self.lane, self._generation
        commit = expect is m.Committed
        arrival = m.Arrive(
            generation.formed.generation,
            lane.name,
            operation.seq,
            lane.ranks_text,
            self._label(label),
            commit,
        )
        return generation.session.ask(arrival, expect)

    def exchange(self, send: Any, recv: Any, tag: int, *options: Any) -> Work[list[Any]]:
        transfers = arguments.exchange(self.place, send, recv)
        result = [each.array.original for each in transfers if not each.sending]
        backend = self._backend_for(*(each.array for each in transfers))
        return backend.messages(
            "exchange", transfers, integer(tag, "tag"), result, self.options(*options), None
        )

    def send_object(self, obj: Any, dst: int, tag: int, *options: Any) -> Work[None]:
        peer, tag = arguments.rank_in(self.place, dst, "dst"), integer(tag, "tag")
        return objects.send_object(self.lane, objects.pack(obj), peer, tag, self.options(*options))

    def recv_object(self, src: int, tag: int, *options: Any) -> Work[Any]:
        peer, tag = arguments.rank_in(self.place, src, "src"), integer(tag, "tag")
        return objects.recv_object(self.lane, peer, tag, self.options(*options))

    def recv_from_any(self, y: Any, tag: int, timeout: float) -> Operation[Any]:
        """A `recv` of a host array from whichever rank sends first, as torch has it. `sender` tells which."""
        array = arguments.writable(y, "the receiving array")
        if array.device != "cpu":
            raise TypeError("a receive into a GPU array needs its source")
        transfers = [Transfer(False, array, ANY_PEER)]
        return self.host.messages(
            "recv", transfers, integer(tag, "tag"), y, self.options(None, timeout), None
        )

    def disagree(self, subject: str, field: str, ours: str) -> Work[Any]:
        """All ranks have found that they differ in `field`. It fails as any mismatched collective does."""
        signature = Signature({"operation": subject, field: ours})
        operation: Operation[Any] = Operation(self.lane, signature, signature.digest)
        return operation.start_body(self.host.all_gather_counts(operation, 0), self.lane.timeout)

    def refuse(self, kind: str, error: Exception) -> None:
        """Use up the call's number, so that the next call cannot pair with the peers' present one."""
        if self.lane.closed or self._generation.engine.failure is not None:
            return
        signature = Signature({"operation": f"{kind}, which was refused there with {type(error).__name__}"})
        operation: Operation[None] = Operation(self.lane, signature, signature.digest)
        operation.stands_in = True
        operation.start_body(_nothing(), math.inf)
        when_done(operation, lambda: self._generation.reports.post_history(self.lane))

    def _message(
        self, key: object, sending: bool, value: Any, peer: int, tag: int, *options: Any
    ) -> Work[Any]:
        transfer = (arguments.outgoing if sending else arguments.incoming)(self.place, value, peer)
        kind, result = ("send", None) if sending else ("recv", value)
        backend = self._backend_for(transfer.array)
        return backend.messages(kind, [transfer], integer(tag, "tag"), result, self.options(*options), key)

    @staticmethod
    def _label(label: str | None) -> str | None:
        if label is not None and len(label := text(label, "label")) > LONGEST_LABEL:
            raise ValueError(f"label has {len(label)} characters: keep it to {LONGEST_LABEL}")
        return label

    def _timeout(self, timeout: float | None) -> float:
        return self.lane.timeout if timeout is None else seconds(timeout, "timeout")

    def _backend_for(self, *arrays: Array) -> Backend:
        return self.host if all(array.device == "cpu" for array in arrays) else self._gpu()


def _nothing() -> Steps[None]:
    yield from ()
