"""Sends and receives of GPU arrays. In the place of each array, the core matches a tag from its sender.

NCCL's calls in one group start and end together, so a peer must make its side of them together too. Those
between two operations that mirror each other therefore go as one group. If all ranks are in such an
exchange, all its messages do. Any other message goes alone, and waits for nothing but its own other end.
"""

import asyncio
import collections
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from time import monotonic
from typing import Any, NamedTuple, cast

import numpy as np

from pgcomm._backends.gpu import plans
from pgcomm._backends.gpu.arrays import GpuArray
from pgcomm._backends.gpu.gpus import Gpus
from pgcomm._backends.gpu.launch import Launch, launch_of
from pgcomm._backends.gpu.operation import GpuOperation
from pgcomm._backends.gpu.survey import Survey
from pgcomm._backends.host.messages import part_for, start_quietly
from pgcomm._backends.interface import Options, Transfer
from pgcomm._base.arrays import of_numpy
from pgcomm._base.signature import signature_of
from pgcomm._runtime.operation import Lane, Operation
from pgcomm._runtime.steps import ELSEWHERE, Steps, success_of, together
from pgcomm._runtime.work import Promise, Work, succeeded, when_done

MIRROR_WAIT = (
    0.25  # for the rest of two operations that look alike. Both have started, so it is seldom needed.
)
OTHER_PEERS_WAIT = 0.02  # before an exchange goes on with the peers that have come
PASS_AFTER = 0.25  # before a message passes a collective whose kernel waits for its ranks
LARGEST_SURVEY = 16  # ranks. In a ring it takes a round for every two.


class _End(NamedTuple):
    """What each end of a message tells the other."""

    device: int
    operation: int
    messages: int  # of that operation, to and from this peer
    wide: int  # whether that could go as one group with the exchanges of all ranks


@dataclass(eq=False)
class _Message:
    sending: bool
    array: GpuArray
    peer: int  # in the joined group
    launch: Launch
    tag: int = 0
    theirs: _End | None = None


class Messages:
    """Starts one operation, and is its body."""

    def __init__(self, gpus: Gpus, lane: Lane, kind: str, options: Options) -> None:
        signature = signature_of(kind, options.label, "cuda")
        self._operation: GpuOperation[Any] = GpuOperation(lane, signature, signature.digest)
        self._gpus, self._control, self._lane, self._options = gpus, gpus.control, lane, options
        self._name = next(gpus.control.new_tags)
        self._by_peer: dict[int, list[_Message]] = collections.defaultdict(list)
        self._mirrored: dict[int, bool] = {}
        self._ready: dict[int, list[_Message] | None] = {}  # by peer; None if it will not go with the others
        self._surveying = False
        self._went_whole: bool | None = None

    def start(self, transfers: Sequence[Transfer], tag: int, result: Any) -> GpuOperation[Any]:
        operation, lane, (label, timeout, stream) = self._operation, self._lane, self._options
        operation.result, operation.tag, operation.peers = result, tag, [each.peer for each in transfers]
        operation.owner, operation.nbytes = None, sum(each.array.data.nbytes for each in transfers)
        messages = [
            _Message(sending, array, lane.ranks[peer], launch_of([array], stream, []))
            if isinstance(array, GpuArray)
            else None
            for sending, array, peer in transfers
        ]
        on_gpus = [message for message in messages if message is not None]
        for message in on_gpus:
            message.launch.queued = Promise()
            if message.peer != self._control.rank:
                self._by_peer[message.peer].append(message)
        operation.launches = [message.launch for message in on_gpus]
        one_gpu = len({message.array.gpu for message in on_gpus}) == 1
        self._wide = one_gpu and len(self._by_peer) > 1 and lane.size <= LARGEST_SURVEY

        tickets = [
            of_numpy(np.array(next(self._control.new_tags), np.int64)) if each else None for each in messages
        ]
        parts = [
            part_for(each, tag, label, operation.site, ticket)
            for each, ticket in zip(transfers, tickets, strict=True)
        ]
        matchings = [] if lane.closed else [start_quietly(operation, lane, [part]) for part in parts]
        if not any(each.sending for each in transfers):
            operation.undo = lambda: all(_withdrawn(each) for each in reversed(matchings))
        operation.host_parts = [
            each for each, message in zip(matchings, messages, strict=False) if not message
        ]

        def body() -> Steps[Any]:
            yield from together(list(map(self._move, matchings, messages, tickets)))
            operation.launches = ()
            return result

        return operation.start_body(body(), timeout, ordered=False)

    def _move(self, matching: Work[None], message: _Message | None, ticket: Any) -> Steps[None]:
        yield from success_of(matching)
        if message is None:
            return
        message.tag = int(ticket.data)
        if message.peer == self._control.rank:
            yield from self._to_self(message)
            return
        all_with_peer = self._by_peer[message.peer]
        ours = _End(message.array.gpu, self._name, len(all_with_peer), self._wide)
        theirs = message.theirs = _End(*(yield from self._swap(message, ours)))
        whole = theirs.messages == len(all_with_peer)
        if whole and len(all_with_peer) > 1:
            whole = yield from self._is_mirrored(message)
        bundle = sorted(all_with_peer, key=lambda each: each.tag) if whole else [message]
        if message is bundle[0]:
            yield from self._move_bundle(bundle, whole and self._wide and bool(theirs.wide))

    def _is_mirrored(self, message: _Message) -> Steps[bool]:
        """Whether all this operation's messages with that peer, and no others, are those of one there."""
        bundle = self._by_peer[message.peer]
        yield None  # the others may have been waiting for this one
        met = yield from self._within(MIRROR_WAIT, lambda: all(each.theirs for each in bundle))
        alike = len({(each.array.gpu, each.theirs) for each in bundle}) == 1
        ours = self._mirrored.setdefault(message.peer, met and alike)
        return bool((yield from self._swap(message, ours))) and ours

    def _move_bundle(self, bundle: list[_Message], wide: bool) -> Steps[None]:
        gpus, first = self._gpus, bundle[0]
        gpus.unordered.add(first.launch)
        while gpus.starting:
            yield None
        ahead = gpus.ahead()
        for operation in ahead:
            operation.watch()  # its leaving its lane then wakes the engine
        clear = yield from self._within(PASS_AFTER, lambda: all(each.left_lane for each in ahead))
        clear = bool((yield from self._swap(first, clear))) and clear
        if clear:
            yield from gpus.after(ahead)
        del ahead[:]
        if not (clear and wide):
            self._ready[first.peer] = None
            yield None
        elif (yield from self._go_whole(bundle)):
            return
        if not clear:
            gpus.unordered.discard(first.launch)
            yield from together([self._through_the_host(message) for message in bundle])
            return
        ends = [(self._control.rank, first.array.gpu), (first.peer, cast(_End, first.theirs).device)]
        ranks, devices = zip(*sorted(ends), strict=True)
        yield from self._launch(bundle, first.tag, ranks, devices)

    def _go_whole(self, bundle: list[_Message]) -> Steps[bool]:
        """Launch it with all others, if every rank of the group can do the same."""
        first, lane = bundle[0], self._lane
        survey = Survey(lane.ranks, lane.rank, self._name, first.array.gpu)
        if self._surveying:  # this peer is late
            yield from survey.refuse(functools.partial(self._swap, first))
            return False
        leading = not any(self._ready.values())
        self._ready[first.peer] = bundle
        if not leading:
            yield None
            while self._went_whole is None:
                yield ELSEWHERE
            return self._went_whole
        ready = self._ready
        yield from self._within(
            OTHER_PEERS_WAIT, lambda: len(ready) == len(self._by_peer) or None in ready.values()
        )
        self._surveying = True
        bundles = [each for each in ready.values() if each]
        neighbours = [
            (each[0].peer, cast(_End, each[0].theirs).operation, functools.partial(self._swap, each[0]))
            for each in bundles
        ]
        found = yield from survey.run(neighbours, willing=len(bundles) == len(self._by_peer))
        self._went_whole = found is not None
        yield None
        if found is not None:
            everything = [message for each in bundles for message in each]
            ranks, devices = zip(*sorted(zip(lane.ranks, found.devices, strict=True)), strict=True)
            yield from self._launch(everything, found.name, ranks, devices)
        return found is not None

    def _launch(
        self, messages: list[_Message], tag: int, ranks: tuple[int, ...], devices: tuple[int, ...]
    ) -> Steps[None]:
        """The first one's launch does for all."""
        gpus, launch = self._gpus, messages[0].launch
        launch.plan = plans.messages([Transfer(m.sending, m.array, ranks.index(m.peer)) for m in messages])
        others = [message.launch for message in messages[1:]]
        gpus.unordered.difference_update(others)
        launch.after = [event for message in messages for event in message.launch.after]
        queued = cast(Work[Any], launch.queued)
        for other in others:
            when_done(queued, functools.partial(cast(Promise[Any], other.queued).follow, queued))
        largest = functools.partial(self._control.largest, self._operation, tag, ranks)
        route = yield from gpus.devices.route("messages", ranks, devices)
        yield from gpus.launch_in_turn(launch, route, launch.gpu, largest)
        yield from _until_sound(launch)
        yield from largest(0)  # a peer's kernel that was aborted would have ended ours with garbage

    def _through_the_host(self, message: _Message) -> Steps[None]:
        """A collective that was launched at the call may hold up every other kernel until its ranks come,
        and one of them may be waiting for this message. Copies of contiguous arrays need no kernel."""
        array, launch = message.array, message.launch
        data = launch.buffers = np.empty(array.data.nbytes, np.uint8)
        launch.plan = (plans.copy_out if message.sending else plans.copy_in)(array, data.ctypes.data)
        moving = self._control.move(self._operation, message.tag, (message.sending, data, message.peer))
        if not message.sending:
            yield from moving
        self._gpus.devices.owner(array.gpu).copy_apart(launch)
        yield from _until_sound(launch)
        if message.sending:
            yield from moving

    def _to_self(self, message: _Message) -> Steps[None]:
        launch, sent = message.launch, self._gpus.sent_to_self
        if message.sending:
            held: list[Any] = []
            sent[message.tag], launch.plan = (launch, held), plans.set_aside(message.array, held)
        else:
            while message.tag not in sent or not sent[message.tag][0].sound:
                yield ELSEWHERE
            held = launch.buffers = sent.pop(message.tag)[1]
            launch.plan = plans.copy_in(message.array, held[0].ptr)
        owner = self._gpus.devices.owner(launch.gpu)
        owner.submit(launch, None)
        owner.hurry(launch)
        yield from _until_sound(launch)

    def _swap(self, message: _Message, numbers: Any) -> Steps[Any]:
        return self._control.swap(self._operation, message.tag, message.peer, numbers)

    def _within(self, seconds: float, condition: Callable[[], bool]) -> Steps[bool]:
        generation, deadline = self._gpus.generation, monotonic() + seconds
        if not condition():
            background = generation.session.background  # whose timers may be a millisecond early
            background.call(background.loop.call_later, seconds + 0.002, generation.engine.wake)
        while not (holds := condition()) and monotonic() < deadline:
            yield ELSEWHERE
        return holds


def _until_sound(launch: Launch) -> Steps[None]:
    while not launch.sound:  # which it never becomes after a failure
        yield ELSEWHERE


def _withdrawn(matching: Operation[None]) -> bool:
    """It is too late once the body has seen the ticket."""
    return matching.withdraw(asyncio.CancelledError()) and matching.done() and not succeeded(matching)
