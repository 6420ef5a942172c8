"""Moves objects: first a record of fixed size, then the encoding if that did not fit, then the bulk."""

import asyncio
import functools
import os
import struct
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from pgcomm._backends.host.messages import Part, part_of, start_quietly
from pgcomm._backends.host.schedule import Schedule, Span, Step, receive, send
from pgcomm._backends.host.staging import BULKY, stage_all
from pgcomm._backends.interface import Options
from pgcomm._base.arrays import Array, of_numpy
from pgcomm._base.signature import Signature, signature_of
from pgcomm._native import core
from pgcomm._runtime import objects
from pgcomm._runtime.engine import AnyOperation
from pgcomm._runtime.operation import Lane, Operation
from pgcomm._runtime.steps import ELSEWHERE, Steps, success_of
from pgcomm._runtime.work import succeeded

# The length of the encoding, the tag of what follows or else 0, and the encoding's beginning.
_MESSAGE = struct.Struct("<Qq496s")


class Packed(NamedTuple):
    encoded: bytes
    bulk: list[Array]


def pack(value: object) -> Packed:
    bulk: list[Array] = []
    return Packed(objects.encode(value, bulk), bulk)


class ObjectCollectives:
    """Bodies of operations. A rank's own object comes back as a copy, like the others."""

    def __init__(self, lane: Lane, schedule: Callable[..., core.Schedule]) -> None:
        self._lane = lane
        self._schedule = schedule
        # An object that fits in a record travels with its length, which saves a round.
        self._room = max(7, min(247, 2**14 // lane.size))
        self._record = struct.Struct(f"<Q?{self._room}s")  # the flag: it has bulk

    def all_gather(self, operation: AnyOperation, ours: Packed) -> Steps[list[Any]]:
        record = self._record
        records = bytearray(self._lane.size * record.size)
        yield from operation.run(self._schedule("all_gather", record.size), (self._record_of(ours), records))
        lengths, encodings, any_bulk = [], [], False
        for length, has_bulk, beginning in record.iter_unpack(records):
            lengths.append(length)
            encodings.append(beginning[:length])
            any_bulk |= has_bulk
        if max(lengths) > self._room:
            encodings = [np.empty(length, np.uint8) for length in lengths]
            yield from operation.run(
                self._schedule("all_gather_v", tuple(lengths)), (ours.encoded, *encodings)
            )
        elif not any_bulk:
            return objects.decode_each(encodings)
        values = []
        for rank, encoded in enumerate(encodings):
            values.append((yield from self._spread(operation, encoded, rank, ours)))
            yield None
        return values

    def broadcast(self, operation: AnyOperation, ours: Packed, root: int) -> Steps[Any]:
        record = bytearray(self._record_of(ours))
        yield from operation.run(self._schedule("broadcast", len(record), root), (record, record))
        length, has_bulk, beginning = self._record.unpack(record)
        encoded = beginning[:length]
        if length > self._room:
            encoded = ours.encoded if root == self._lane.rank else np.empty(length, np.uint8)
            yield from operation.run(self._schedule("broadcast", length, root), (encoded, encoded))
        elif not has_bulk:
            return objects.decode(encoded)
        return (yield from self._spread(operation, encoded, root, ours))

    def gather(self, operation: AnyOperation, ours: Packed, root: int) -> Steps[list[Any] | None]:
        record, here = self._record, root == self._lane.rank
        records = bytearray(self._lane.size * record.size if here else 0)
        yield from operation.run(
            self._schedule("gather", record.size, root), (self._record_of(ours), records)
        )
        if not here:
            rest = [_of_bytes(ours.encoded)] if len(ours.encoded) > self._room else []
            yield from _move(operation, send, [(root, array) for array in rest + ours.bulk])
            return None
        encodings: list[Any] = []
        long = []
        for rank, (length, _, beginning) in enumerate(record.iter_unpack(records)):
            encodings.append(ours.encoded if rank == root else beginning[:length])
            if len(encodings[rank]) < length:
                encodings[rank] = np.empty(length, np.uint8)
                long.append((rank, of_numpy(encodings[rank])))
        yield from _move(operation, receive, long)
        values, bulks = [], [list[Array]() for _ in encodings]
        for encoded, bulk in zip(encodings, bulks, strict=True):
            values.append((yield from objects.decode_in_turns(encoded, bulk)))
            yield None
        theirs = [(rank, array) for rank, bulk in enumerate(bulks) if rank != root for array in bulk]
        yield from _move(operation, receive, theirs, _copies(ours.bulk, bulks[root]))
        return values

    def _record_of(self, packed: Packed) -> bytes:
        return self._record.pack(len(packed.encoded), bool(packed.bulk), packed.encoded)

    def _spread(self, operation: AnyOperation, encoded: Any, root: int, ours: Packed) -> Steps[Any]:
        """Decode the object of `root`, and broadcast its bulk."""
        bulk: list[Array] = []
        value = yield from objects.decode_in_turns(encoded, bulk)
        if bulk:
            here, sizes = root == self._lane.rank, tuple([array.data.nbytes for array in bulk])
            memories, packing, unpacking = stage_all(ours.bulk if here else bulk)
            copies = (packing, _copies(ours.bulk, bulk)) if here else ((), unpacking)
            operation.bulky = sum(sizes) > BULKY
            yield from operation.run(self._schedule("broadcast_many", sizes, root), memories, *copies)
        return value


def _move(
    operation: AnyOperation,
    step: Callable[[int, Span], Step],
    arrays: Sequence[tuple[int, Array]],
    also: tuple[Any, ...] = (),
) -> Steps[None]:
    """Send or receive each `(peer, array)`, in order for each peer."""
    if arrays or also:
        strands = defaultdict[int, list[Step]](list)
        for buffer, (peer, array) in enumerate(arrays, 1):
            strands[peer].append(step(peer, Span(buffer, array.data.nbytes)))
        schedule = Schedule()
        schedule.together(*strands.values())
        memories, packing, unpacking = stage_all([array for _, array in arrays])
        copies = (packing, ()) if step is send else ((), unpacking + also)
        operation.bulky = sum(array.data.nbytes for _, array in arrays) > BULKY
        yield from operation.run(schedule.compile(len(arrays)), memories, *copies)


def _copies(sources: Iterable[Array], targets: Iterable[Array]) -> tuple[Any, ...]:
    return tuple([(source.data, target.data, False) for source, target in zip(sources, targets, strict=True)])


def _of_bytes(data: bytes | bytearray) -> Array:
    return of_numpy(np.frombuffer(data, np.uint8))


def send_object(lane: Lane, ours: Packed, peer: int, tag: int, options: Options) -> AnyOperation:
    """Only the first message has the caller's tag, so that objects which share one cannot mix."""
    operation = _message("send_object", lane, tag, options)
    rest = [_of_bytes(ours.encoded)] if len(ours.encoded) > _MESSAGE.size - 16 else []
    own_tag = int.from_bytes(os.urandom(8), signed=True) | 1 if rest or ours.bulk else 0
    first = _of_bytes(_MESSAGE.pack(len(ours.encoded), own_tag, ours.encoded))
    parts = _parts(operation, True, peer, tag, [first], options)
    operation.load_messages(parts + _parts(operation, True, peer, own_tag, rest + ours.bulk, options))
    operation.bulky = sum(array.data.nbytes for array in rest + ours.bulk) > BULKY
    return operation.start(options.timeout, None, ordered=False)


def recv_object(lane: Lane, peer: int, tag: int, options: Options) -> AnyOperation:
    operation, record = _message("recv_object", lane, tag, options), bytearray(_MESSAGE.size)
    operation.peers = [peer]
    claim: dict[None, str] = {}  # the first message can be put back until the rest is asked for

    def start(tag: int, arrays: list[Array]) -> Operation[None]:
        return start_quietly(operation, lane, _parts(operation, False, peer, tag, arrays, options))

    def body(first: Operation[None]) -> Steps[Any]:
        awaited = (first,)
        while not succeeded(first):  # not its `wait`, after which it could not be put back
            yield ELSEWHERE if first.done() else awaited
        length, own_tag, beginning = _MESSAGE.unpack(record)
        encoded = beginning[:length]
        if not own_tag:
            return objects.decode(encoded)
        while claim.setdefault(None, "body") != "body":
            yield ELSEWHERE
        if len(encoded) < length:
            encoded = np.empty(length, np.uint8)
            yield from success_of(start(own_tag, [of_numpy(encoded)]))
        bulk: list[Array] = []
        value = yield from objects.decode_in_turns(encoded, bulk)
        if bulk:
            yield from success_of(start(own_tag, bulk))
        return value

    if lane.closed:
        return operation.start(options.timeout, None, ordered=False)  # and is refused
    first = start(tag, [_of_bytes(record)])
    operation.undo = lambda: (
        claim.setdefault(None, "undo") == "undo" and first.withdraw(asyncio.CancelledError())
    )
    return operation.start_body(body(first), options.timeout, ordered=False)


def _message(kind: str, lane: Lane, tag: int, options: Options) -> AnyOperation:
    operation: AnyOperation = Operation(lane, signature_of(kind, options.label), 0)
    operation.tag = tag
    return operation


def _parts(
    operation: AnyOperation, sending: bool, peer: int, tag: int, arrays: list[Array], options: Options
) -> tuple[Part, ...]:
    fit = _fit(options.label)
    return tuple([part_of(sending, peer, tag, fit, operation.site, array) for array in arrays])


@functools.lru_cache(256)
def _fit(label: str | None) -> Signature:
    return Signature(signature_of(None, label, "cpu").fields | {"shape": "an object"})
