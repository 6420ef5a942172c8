"""The operations that groups and channels share."""

import asyncio
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from pgcomm import _arguments, _objects
from pgcomm._arrays import Array, Shape, element_of
from pgcomm._call import Call
from pgcomm._engine.operation import Operation
from pgcomm._errors import Error
from pgcomm._generation import Generation
from pgcomm._host.backend import HostBackend
from pgcomm._host.collectives import Collectives
from pgcomm._host.mailbox import Awaited, Mailbox, Part
from pgcomm._host.reductions import Reduction, reduction_of
from pgcomm._host.topology import Topology
from pgcomm._log import log
from pgcomm._settings import integer, seconds, text
from pgcomm._signature import Signature, Site, call_site, signature_of
from pgcomm._steps import Steps
from pgcomm._work import Work
from pgproto import messages as m

if TYPE_CHECKING:
    from pgcomm._gpu.backend import GpuBackend

A = TypeVar("A")
T = TypeVar("T")

LONGEST_LABEL = 200


class Channel:
    """Operations among a group's ranks, in an order of their own. A `Group` is one too.

    Each method starts its operation at the call, and returns a `Work`. All ranks call a channel's
    collectives in one order, with the same shape, dtype, root, reduction and `label`. An array must be left
    alone until its work has ended. `timeout` counts from the call; None means the group's. `stream` is the
    CUDA stream that an operation on GPU arrays follows, if not the current one.
    """

    def __init__(self, generation: Generation, name: str, ranks: Sequence[int]) -> None:
        self._generation = generation
        self._engine = generation.engine
        self._lane = generation.lane(name, ranks)
        wire = self._lane.wire
        self._place = _arguments.Place(wire.rank, wire.size)
        topology = Topology([generation.machines[rank] for rank in ranks], wire.rank)
        self._host = HostBackend(Collectives(wire, topology))
        self._mailbox = Mailbox(generation.wire(f"messages of {name}", ranks))
        self._closed = False
        self._last_task: int | None = None
        self._warned = False

    @property
    def rank(self) -> int:
        """This process's rank in the group."""
        return self._place.rank

    @property
    def size(self) -> int:
        """The number of ranks."""
        return self._place.size

    def all_reduce(
        self,
        x: A,
        op: str = "sum",
        out: A | None = None,
        *,
        label: str | None = None,
        timeout: float | None = None,
        stream: Any = None,
    ) -> Work[A]:
        """Reduce `x` over all ranks, in place or into `out`. `op` is sum, avg, prod, min or max.

        Cancelling ends the generation.
        """
        # Where latency matters, the same call comes again and again, and needs checking only once.
        array: Any = x
        plain = type(array) is np.ndarray and out is None and label is None and timeout is None
        if plain and type(op) is str and array.flags.carray and (plan := _plan(array.shape, array.dtype, op)):
            flat = array if array.ndim == 1 else array.ravel()
            steps: Steps[Any] = self._host.collectives.all_reduce(flat, flat, plan[1])
            return self._submit(
                Operation(self._lane, plan[0], steps, call_site(), self._generation.timeout, x)
            )
        return self._collective(_arguments.all_reduce, (x, op, out), label, timeout, stream)

    def reduce(
        self,
        x: A,
        root: int = 0,
        op: str = "sum",
        *,
        label: str | None = None,
        timeout: float | None = None,
        stream: Any = None,
    ) -> Work[A]:
        """Reduce `x` in place on `root`. It is untouched elsewhere. Cancelling ends the generation."""
        return self._collective(_arguments.reduce, (x, root, op), label, timeout, stream)

    def broadcast(
        self,
        x: A,
        root: int = 0,
        *,
        label: str | None = None,
        timeout: float | None = None,
        stream: Any = None,
    ) -> Work[A]:
        """Copy the root's `x` into everybody's. Cancelling ends the generation."""
        return self._collective(_arguments.broadcast, (x, root), label, timeout, stream)

    def all_gather(
        self,
        x: A,
        out: A | None = None,
        *,
        label: str | None = None,
        timeout: float | None = None,
        stream: Any = None,
    ) -> Work[A]:
        """Every rank's `x`, in an array of shape `(size, *x.shape)`.

        `out` may also be flat, `(size * n, ...)`, and `x` may be this rank's slice of it.
        Cancelling ends the generation.
        """
        return self._collective(_arguments.all_gather, (x, out), label, timeout, stream)

    def gather(
        self,
        x: A,
        root: int = 0,
        out: A | None = None,
        *,
        label: str | None = None,
        timeout: float | None = None,
        stream: Any = None,
    ) -> Work[A | None]:
        """Every rank's `x`, stacked, on `root`; None elsewhere. Cancelling ends the generation."""
        return self._collective(_arguments.gather, (x, root, out), label, timeout, stream)

    def scatter(
        self,
        x: A | None,
        root: int = 0,
        out: A | None = None,
        *,
        label: str | None = None,
        timeout: float | None = None,
        stream: Any = None,
    ) -> Work[A]:
        """Rank r gets the root's `x[r]`. The others pass None and `out`. Cancelling ends the generation."""
        return self._collective(_arguments.scatter, (x, root, out), label, timeout, stream)

    def reduce_scatter(
        self,
        x: A,
        op: str = "sum",
        out: A | None = None,
        *,
        label: str | None = None,
        timeout: float | None = None,
        stream: Any = None,
    ) -> Work[A]:
        """Rank r gets the reduction of everybody's `x[r]`.

        With `out`, `x` may also be flat, `(size * n, ...)`, and `out` may be this rank's slice of it.
        Cancelling ends the generation.
        """
        return self._collective(_arguments.reduce_scatter, (x, op, out), label, timeout, stream)

    def all_to_all(
        self,
        x: A,
        out: A | None = None,
        *,
        label: str | None = None,
        timeout: float | None = None,
        stream: Any = None,
    ) -> Work[A]:
        """Row s of the result is `x[rank]` of rank s. Cancelling ends the generation."""
        return self._collective(_arguments.all_to_all, (x, out), label, timeout, stream)

    def all_gather_v(
        self, x: A, *, label: str | None = None, timeout: float | None = None, stream: Any = None
    ) -> Work[list[A]]:
        """A list of every rank's `x`. First dimensions may differ. Cancelling ends the generation."""
        return self._collective(_arguments.all_gather_v, (x,), label, timeout, stream)

    def all_to_all_v(
        self, xs: Sequence[A], *, label: str | None = None, timeout: float | None = None, stream: Any = None
    ) -> Work[list[A]]:
        """Item s of the result is `xs[rank]` of rank s. First dimensions may differ.

        Cancelling ends the generation.
        """
        return self._collective(_arguments.all_to_all_v, (xs,), label, timeout, stream)

    def all_gather_object(
        self, obj: Any, *, label: str | None = None, timeout: float | None = None
    ) -> Work[list[Any]]:
        """A list of every rank's `obj`: plain data, encoded at the call in one go, so keep it small.

        Cancelling ends the generation.
        """

        def prepare() -> tuple[Steps[list[Any]], None]:
            return self._host.all_gather_object(_objects.encode(obj)), None

        return self._plain("all_gather_object", prepare, label, timeout)

    def broadcast_object(
        self, obj: Any = None, root: int = 0, *, label: str | None = None, timeout: float | None = None
    ) -> Work[Any]:
        """A copy of the root's `obj`: plain data, encoded at the call in one go, so keep it small.

        Cancelling ends the generation.
        """

        def prepare() -> tuple[Steps[Any], int]:
            origin = _arguments.rank_in(self._place, root, "root")
            encoded = _objects.encode(obj) if origin == self.rank else None
            return self._host.broadcast_object(encoded, origin), origin

        return self._plain("broadcast_object", prepare, label, timeout)

    def barrier(self, *, label: str | None = None, timeout: float | None = None) -> Work[None]:
        """Wait for all ranks, through the daemon. It never touches a GPU. Cancelling ends the generation."""

        def steps() -> Steps[None]:
            yield from self._generation.ask(self._arrival(label), m.Ok)

        return self._plain("barrier", lambda: (steps(), None), label, timeout)

    def send(
        self,
        x: Any,
        dst: int,
        tag: int = 0,
        *,
        label: str | None = None,
        timeout: float | None = None,
        stream: Any = None,
    ) -> Work[None]:
        """Send `x` to the `recv` of `dst` with the same tag, in order. It may wait for that `recv`.

        Cancelling ends the generation.
        """
        return self._messages("send", [(x, dst)], (), tag, None, label, timeout, stream)

    def recv(
        self,
        y: A,
        src: int,
        tag: int = 0,
        *,
        label: str | None = None,
        timeout: float | None = None,
        stream: Any = None,
    ) -> Work[A]:
        """Receive into `y`, which has the shape and dtype that `src` sends. Waiting holds up nothing else.

        Cancelling is harmless before it is matched. After that, the message is either put back for the next
        `recv` (up to 32 KiB) or the generation ends; it is never lost in silence.
        """
        return self._messages("recv", (), [(y, src)], tag, y, label, timeout, stream)

    def exchange(
        self,
        send: Iterable[tuple[Any, int]] = (),
        recv: Iterable[tuple[Any, int]] = (),
        tag: int = 0,
        *,
        label: str | None = None,
        timeout: float | None = None,
        stream: Any = None,
    ) -> Work[list[Any]]:
        """Sends and receives, as `(array, rank)`, that progress together. Gives the received arrays.

        Cancelling ends the generation, unless there are only receives and none is matched.
        """
        return self._messages("exchange", send, recv, tag, [], label, timeout, stream)

    def _gpu_backend(self) -> "GpuBackend":
        raise TypeError("a channel takes host arrays only: run GPU operations on the group itself")

    def _collective(
        self,
        check: Callable[..., Call],
        arguments: tuple[Any, ...],
        label: str | None,
        timeout: float | None,
        stream: Any,
    ) -> Work[Any]:
        kind, site = check.__name__, call_site()
        try:
            call = check(self._place, *arguments)
            lead = call.lead
            patience = self._patience(label, timeout)
            signature = signature_of(
                kind, label, lead.device, lead.element, call.shape, call.root, call.reduction
            )
            if lead.device == "cpu":
                steps = self._host.collective(kind, call)
                operation = Operation(self._lane, signature, steps, site, patience)
            else:
                gpu = self._gpu_backend()
                operation = gpu.operation(self._lane, signature, site, patience, stream)
                gpu.collective(operation, call, self._host.collectives)
        except Exception as error:
            self._refuse(kind, error, site)
            raise
        return self._submit(operation)

    def _plain(
        self,
        kind: str,
        prepare: Callable[[], tuple[Steps[T], int | None]],
        label: str | None,
        timeout: float | None,
    ) -> Operation[T]:
        """A collective without arrays. `prepare` gives its body and its root."""
        site = call_site()
        try:
            patience = self._patience(label, timeout)
            steps, root = prepare()
        except Exception as error:
            self._refuse(kind, error, site)
            raise
        return self._submit(
            Operation(self._lane, signature_of(kind, label, root=root), steps, site, patience)
        )

    def _messages(
        self,
        kind: str,
        send: Any,
        recv: Any,
        tag: Any,
        result: Any,
        label: str | None,
        timeout: float | None,
        stream: Any,
    ) -> Work[Any]:
        site, patience = call_site(), self._patience(label, timeout)
        tag = tag if type(tag) is int and 0 <= tag < 2**63 else integer(tag, "tag")
        outgoing, incoming = _arguments.messages(self._place, send, recv)
        if kind == "exchange":
            result = [array.original for array, _ in incoming]

        def part(array: Array, peer: int, payload: Array | None = None) -> Part:
            fit = signature_of(None, label, array.device, array.element, array.data.shape, None, None, tag)
            return Part(payload or array, peer, tag, fit)

        signature, both = signature_of(kind, label, None, None, None, None, None, tag), outgoing + incoming
        if all(array.device == "cpu" for array, _ in both):
            sends, receives = [part(*each) for each in outgoing], [part(*each) for each in incoming]
            operation = Operation(
                self._lane,
                signature,
                self._mailbox.exchange(sends, receives, site, True),
                site,
                patience,
                result,
            )
            operation.peers = Awaited(sends + receives, self._lane.wire.ranks)
            if not sends:
                operation.withdraw = lambda: self._mailbox.withdraw(receives)
        else:
            gpu = self._gpu_backend()
            operation = gpu.operation(self._lane, signature, site, patience, stream)
            operation.result = result
            gpu.messages(operation, outgoing, incoming, self._mailbox, part)
            operation.peers = [self._lane.wire.ranks[peer] for _, peer in both]
        return self._submit(operation)

    def _recv_from_any(self, y: Any, tag: int, timeout: float) -> Work[int]:
        """A `recv` of a host array from whichever rank sends first, as torch has it. Gives that rank."""
        site, array, tag = call_site(), _arguments.writable(y, "the receiving array"), integer(tag, "tag")
        if array.device != "cpu":
            raise TypeError("a receive into a GPU array needs its source")
        signature = signature_of(None, None, array.device, array.element, array.data.shape, tag=tag)
        receives: list[Part] = []

        def steps() -> Steps[int]:
            sender = yield from self._mailbox.first_sender(tag)
            receives.append(Part(array, sender, tag, signature))
            yield from self._mailbox.exchange([], receives, site)
            return sender

        operation = Operation(self._lane, signature_of("recv", tag=tag), steps(), site, timeout)
        operation.peers = [rank for peer, rank in enumerate(self._lane.wire.ranks) if peer != self.rank]
        operation.withdraw = lambda: self._mailbox.withdraw(receives)
        return self._submit(operation)

    def _arrival(self, label: str | None, commit: bool = False) -> m.Arrive:
        """For the body of the lane's current collective."""
        lane = self._lane
        seq = lane.queue[0].seq
        assert seq is not None
        return m.Arrive(self._generation.formed.generation, lane.name, seq, lane.ranks, label, commit)

    def _patience(self, label: str | None, timeout: float | None) -> float:
        if label is not None and len(text(label, "label")) > LONGEST_LABEL:
            raise ValueError(f"label has {len(label)} characters: keep it to {LONGEST_LABEL}")
        return self._generation.timeout if timeout is None else seconds(timeout, "timeout")

    def _refuse(self, kind: str, error: Exception, site: Site) -> None:
        """Use up the call's number, so that the next call cannot pair with the peers' present one."""

        def steps() -> Steps[None]:
            yield from ()

        signature = Signature({"operation": f"{kind}, which was refused there with {type(error).__name__}"})
        if not self._closed and self._engine.failure is None:
            operation = Operation(self._lane, signature, steps(), site, float("inf"))
            self._engine.submit(operation)
            operation._when_done(lambda: self._generation.post_history(self._lane))

    def _submit(self, operation: Operation[T]) -> Operation[T]:
        if self._closed and self._engine.failure is None:
            operation._fail(Error("this group is closed"))
            return operation
        if self._lane.queue:
            self._check_task(operation)
        self._engine.submit(operation)
        if not operation._done and operation.peers is None:
            self._last_task = _current_task()
        return operation

    def _check_task(self, operation: Operation[Any]) -> None:
        if self._warned or operation.peers is not None or _current_task() == self._last_task:
            return
        self._warned = True
        log.warning(
            "two tasks have collectives pending on %s (the second from %s). If their order can differ "
            "between ranks, their data will be mixed up: give each task its own group.channel(name)",
            self._lane.name or "one group",
            operation.step().site,
        )


def _current_task() -> int | None:
    loop = asyncio._get_running_loop()
    return None if loop is None else id(asyncio.current_task(loop))


@functools.lru_cache(1024)
def _plan(shape: Shape, dtype: np.dtype[Any], op: str) -> tuple[Signature, Reduction] | None:
    """To all-reduce a contiguous NumPy array in place. None if that needs staging, or is refused."""
    try:
        element = element_of(dtype)
        _arguments.check_reduction(op, element)
    except (TypeError, ValueError):
        return None
    reduction = reduction_of(element, op)
    direct = reduction.dtype == dtype and not reduction.widens
    return (signature_of("all_reduce", None, "cpu", element, shape, None, op), reduction) if direct else None
