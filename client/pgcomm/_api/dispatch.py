"""Turns a channel's calls into operations: checks them, picks the back end, and submits them."""

import asyncio
import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from pgcomm._api import arguments
from pgcomm._backends.host.backend import HostBackend, Repeat
from pgcomm._backends.host.conversation import Part
from pgcomm._backends.host.mailbox import Awaited, Mailbox
from pgcomm._backends.host.pair import collectives_for
from pgcomm._backends.host.topology import Topology
from pgcomm._backends.interface import Call
from pgcomm._base.arrays import Array, HostArray
from pgcomm._base.errors import Error
from pgcomm._base.log import log
from pgcomm._base.settings import integer, seconds, text
from pgcomm._base.signature import Signature, Site, call_site, signature_of, signature_of_many
from pgcomm._membership.generation import Generation
from pgcomm._runtime.operation import Operation
from pgcomm._runtime.steps import Steps
from pgcomm._runtime.work import Work
from pgcomm._transport.link import CHUNK, STRIDE
from pgproto import messages as m

if TYPE_CHECKING:
    from pgcomm._backends.gpu.backend import GpuBackend
    from pgcomm._backends.gpu.operation import GpuOperation

T = TypeVar("T")

LONGEST_LABEL = 200
MOST_REMEMBERED = 1024


class Dispatcher:
    def __init__(self, generation: Generation, name: str, ranks: Sequence[int]) -> None:
        self._generation = generation
        self._engine = generation.engine
        self._lane = generation.lane(name, ranks)
        wire = self._lane.wire
        self._place = arguments.Place(wire.rank, wire.size)
        topology = Topology([generation.machines[rank] for rank in ranks], wire.rank)
        self._host = HostBackend(collectives_for(wire, topology))
        self._mailbox = Mailbox(generation.wire(f"messages of {name}", ranks))
        self._accepted: dict[object, tuple[Signature, Repeat]] = {}
        self._closed = False
        self._last_task: int | None = None
        self._warned = False

    def _gpu_backend(self) -> "GpuBackend":
        raise TypeError("a channel takes host arrays only: run GPU operations on the group itself")

    def _collective(
        self,
        check: arguments.Check,
        x: Any,
        out: Any,
        op: str,
        root: int,
        label: str | None,
        timeout: float | None,
        stream: Any,
    ) -> Work[Any]:
        """One that has no `out`, `op` or `root` passes None, "" or 0."""
        site = call_site()
        # Where latency matters, the same call comes again and again. If its arrays are contiguous, writable
        # and apart, the checks depend on nothing but this key, so they are made once.
        key: tuple[Any, ...] | None = None
        options_are_plain = type(op) is str and type(root) is int and (label is None or type(label) is str)
        if type(x) is np.ndarray and x.flags.carray and options_are_plain:
            if out is None:
                key = (check, x.shape, x.dtype, op, root, label)
            elif type(out) is np.ndarray and out.flags.carray and out is not x and _apart(x, out):
                key = (check, x.shape, x.dtype, op, root, label, out.shape, out.dtype)
        try:
            if accepted := self._accepted.get(key):
                patience = self._generation.timeout if timeout is None else seconds(timeout, "timeout")
                signature, (steps, result) = accepted[0], accepted[1](x, out)
            else:
                call = check(self._place, x, out, op, root)
                operation = self._operation(call, check.__name__, label, timeout, stream, site)
                if key is not None and (repeat := self._host.repeat(check.__name__, call, x, out)):
                    if len(self._accepted) >= MOST_REMEMBERED:
                        self._accepted.clear()
                    self._accepted[key] = operation.signature, repeat
        except Exception as error:
            self._refuse(check.__name__, error, site)
            raise
        if not accepted:
            return self._submit(operation)
        small = x.nbytes <= CHUNK and not self._closed
        work = self._engine.perform(self._lane, signature, steps, site, patience, result) if small else None
        if work is None:
            operation = Operation(self._lane, signature, steps, site, patience, result)
            operation.nbytes = x.nbytes
            return self._submit(operation)
        if not work._done:
            self._last_task = _current_task()
        return work

    def _operation(
        self,
        call: Call,
        kind: str,
        label: str | None,
        timeout: float | None,
        stream: Any,
        site: Site,
    ) -> Operation[Any]:
        lead, patience = call.lead, self._patience(label, timeout)
        signature = signature_of(
            kind, label, lead.device, lead.element, call.shape, call.root, call.reduction
        )
        if lead.device == "cpu":
            on_host = Operation(self._lane, signature, self._host.collective(kind, call), site, patience)
            on_host.nbytes = lead.data.nbytes
            return on_host
        gpu = self._gpu_backend()
        operation = gpu.operation(self._lane, signature, site, patience, stream)
        gpu.collective(operation, call, self._host.collectives)
        return operation

    def _broadcast_many(
        self, xs: Any, root: int, label: str | None, timeout: float | None
    ) -> Work[list[Any]]:
        site = call_site()
        try:
            patience, root = self._patience(label, timeout), arguments.rank_in(self._place, root, "root")
            arrays = arguments.broadcast_many(self._place, xs, root)
        except Exception as error:
            self._refuse("broadcast_many", error, site)
            raise
        kinds = tuple([(array.element, array.data.shape) for array in arrays])
        signature = signature_of_many("broadcast_many", label, kinds, root)
        operation = Operation(self._lane, signature, self._host.broadcast_many(arrays, root), site, patience)
        operation.nbytes = sum([array.data.nbytes for array in arrays])
        operation.bulky = operation.nbytes > STRIDE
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

    def _message(
        self,
        kind: str,
        value: Any,
        peer: int,
        tag: int,
        label: str | None,
        timeout: float | None,
        stream: Any,
    ) -> Work[Any]:
        """A `send` or a `recv`."""
        site, patience, tag = call_site(), self._patience(label, timeout), _tag(tag)
        signature = signature_of(kind, label, None, None, None, None, None, tag)
        sending = kind == "send"
        array, peer = (arguments.outgoing if sending else arguments.incoming)(self._place, value, peer)
        if array.device != "cpu":
            on_gpu = self._gpu_backend().operation(self._lane, signature, site, patience, stream)
            if sending:
                return self._gpu_messages(on_gpu, [(array, peer)], [], tag, label, None)
            return self._gpu_messages(on_gpu, [], [(array, peer)], tag, label, value)
        part = _part(tag, label, array, peer)
        steps = self._mailbox.carry(part, sending, site, True)
        operation = Operation(self._lane, signature, steps, site, patience, None if sending else value)
        operation.peers, operation.nbytes = (self._lane.wire.ranks[peer],), array.data.nbytes
        if not sending:
            operation.withdraw = lambda: self._mailbox.withdraw([part])
        return self._submit(operation)

    def _exchange(
        self, send: Any, recv: Any, tag: int, label: str | None, timeout: float | None, stream: Any
    ) -> Work[list[Any]]:
        site, patience, tag = call_site(), self._patience(label, timeout), _tag(tag)
        signature = signature_of("exchange", label, None, None, None, None, None, tag)
        outgoing, incoming = arguments.exchange(self._place, send, recv)
        result = [array.original for array, _ in incoming]
        if any(array.device != "cpu" for array, _ in outgoing + incoming):
            on_gpu = self._gpu_backend().operation(self._lane, signature, site, patience, stream)
            return self._gpu_messages(on_gpu, outgoing, incoming, tag, label, result)
        sends, receives = ([_part(tag, label, *each) for each in side] for side in (outgoing, incoming))
        steps: Steps[Any] = self._mailbox.exchange(sends, receives, site)
        operation = Operation(self._lane, signature, steps, site, patience, result)
        operation.nbytes = sum([array.data.nbytes for array, _ in outgoing + incoming])
        operation.peers = Awaited(sends + receives, self._lane.wire.ranks)
        if not sends:
            operation.withdraw = lambda: self._mailbox.withdraw(receives)
        return self._submit(operation)

    def _gpu_messages(
        self,
        operation: "GpuOperation[Any]",
        outgoing: list[tuple[Array, int]],
        incoming: list[tuple[Array, int]],
        tag: int,
        label: str | None,
        result: Any,
    ) -> Work[Any]:
        operation.result = result
        make_part = functools.partial(_part, tag, label)
        self._gpu_backend().messages(operation, outgoing, incoming, self._mailbox, make_part)
        operation.peers = [self._lane.wire.ranks[peer] for _, peer in outgoing + incoming]
        return self._submit(operation)

    def _recv_from_any(self, y: Any, tag: int, timeout: float) -> Work[int]:
        """A `recv` of a host array from whichever rank sends first, as torch has it. Gives that rank."""
        site, array, tag = call_site(), arguments.writable(y, "the receiving array"), _tag(tag)
        if array.device != "cpu":
            raise TypeError("a receive into a GPU array needs its source")
        receives: list[Part] = []

        def steps() -> Steps[int]:
            sender = yield from self._mailbox.first_sender(tag)
            receives.append(_part(tag, None, array, sender))
            yield from self._mailbox.carry(receives[0], False, site)
            return sender

        operation = Operation(self._lane, signature_of("recv", tag=tag), steps(), site, timeout)
        operation.peers = [rank for rank in self._lane.wire.ranks if rank != self._generation.formed.rank]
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


def _apart(first: HostArray, second: HostArray) -> bool:
    return (first.flags.owndata and second.flags.owndata) or not np.may_share_memory(first, second)


def _tag(tag: Any) -> int:
    return tag if type(tag) is int and 0 <= tag < 2**63 else integer(tag, "tag")


def _part(tag: int, label: str | None, array: Array, peer: int, payload: Array | None = None) -> Part:
    """`payload` travels in the place of `array`, if there is one."""
    fit = signature_of(None, label, array.device, array.element, array.data.shape, None, None, tag)
    return Part(payload or array, peer, tag, fit)
