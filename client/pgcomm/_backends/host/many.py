"""Broadcasts a list of flat byte arrays as one operation, with little work for each array."""

from collections.abc import Iterator

import numpy as np

from pgcomm._backends.host import algorithms
from pgcomm._backends.host.topology import Tree
from pgcomm._backends.host.transfer import NOTHING, receive, send
from pgcomm._base.arrays import HostArray, address_of
from pgcomm._runtime.steps import Steps
from pgcomm._transport.link import BYTE, CHUNK, STRIDE
from pgcomm._transport.loans import MOST_PIECES, Piece
from pgcomm._transport.wire import Wire

_MOST_PACKED = 64  # arrays, since each takes time however small it is


def lend_to_all(wire: Wire, arrays: list[HostArray]) -> Steps[bool]:
    """The root's part: each peer reads the arrays where they lie. True if all could."""
    peers = [peer for peer in range(wire.size) if peer != wire.rank]
    addresses, answers = np.array([address_of(each) for each in arrays], np.uint64), np.ones(wire.size, BYTE)
    for peer in peers:
        yield from send(wire, peer, addresses)
    for peer in peers:
        yield from receive(wire, peer, answers[peer : peer + 1])
    verdict = answers.min(keepdims=True)
    for peer in peers if peers[1:] else ():
        yield from send(wire, peer, verdict)
    return bool(verdict[0])


def borrow_from(wire: Wire, root: int, arrays: list[HostArray]) -> Steps[bool]:
    """The part of every other rank."""
    addresses, verdict = np.empty(len(arrays), np.uint64), np.ones(1, BYTE)
    yield from receive(wire, root, addresses)
    for number, pieces in enumerate(_reads(addresses.tolist(), arrays)):
        if number:
            yield
        if not wire.links[root].borrow(pieces):
            verdict[0] = 0
            break
    yield from send(wire, root, verdict)
    if wire.size > 2:
        yield from receive(wire, root, verdict)
    yield
    return bool(verdict[0])


def _reads(addresses: list[int], arrays: list[HostArray]) -> Iterator[list[Piece]]:
    pieces: list[Piece] = []
    room = STRIDE
    for source, array in zip(addresses, arrays, strict=True):
        target, left = address_of(array), array.size
        while left:
            size = min(left, room)
            pieces.append((source, target, size))
            source, target, left, room = source + size, target + size, left - size, room - size
            if not room or len(pieces) == MOST_PIECES:
                yield pieces
                pieces, room = [], STRIDE
    if pieces:
        yield pieces


def pass_down(wire: Wire, tree: Tree, arrays: list[HostArray]) -> Steps[None]:
    """Large arrays go as they are, and neighbours that fit in a chunk go together."""
    for number, run in enumerate(_runs(arrays)):
        if number:
            yield
        if len(run) == 1:
            yield from algorithms.tree_broadcast(wire, tree, run[0])
        elif tree.parent is None:
            yield from algorithms.tree_broadcast(wire, tree, np.concatenate(run or [NOTHING]))
        else:
            packed, start = np.empty(sum(map(len, run)), BYTE), 0
            yield from algorithms.tree_broadcast(wire, tree, packed)
            for array in run:
                array[...] = packed[start : start + array.size]
                start += array.size


def _runs(arrays: list[HostArray]) -> Iterator[list[HostArray]]:
    """One even if there are no arrays, so that everybody hears from the root."""
    run: list[HostArray] = []
    room = CHUNK
    for array in arrays:
        if run and (array.size > room or len(run) == _MOST_PACKED):
            yield run
            run, room = [], CHUNK
        run.append(array)
        room -= array.size
    yield run
