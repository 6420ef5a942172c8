"""Runs the real host collectives for thousands of ranks in one process, over simulated links.

Time passes in rounds. In a round each rank runs until it has to wait, and what it sends arrives in the
next one. Links have no limit on rate or buffer, so the rounds count the latencies on the critical path.
"""

import dataclasses
import functools
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from pgcomm._backends.host.collectives import Collectives
from pgcomm._backends.host.pair import collectives_for
from pgcomm._backends.host.reductions import reduction_of
from pgcomm._backends.host.topology import Topology
from pgcomm._base.arrays import HostArray, element_of
from pgcomm._runtime.steps import Steps
from pgcomm._transport.link import BYTE, Link
from pgcomm._transport.wire import Wire

Body = Callable[[Collectives], Steps[None]]

SUM = reduction_of(element_of(np.dtype(np.float32)), "sum")
# In these every host does what the first does, shifted round the ring; but not in a small all-reduce.
SYMMETRIC = ("all_reduce", "reduce_scatter", "all_gather", "all_gather_v", "all_to_all")
ROOTED = ("broadcast", "reduce", "gather", "scatter")
ROOT = 1


class Counts(NamedTuple):
    rounds: int
    sent: int  # bytes, by the rank that sends most
    received: int  # bytes, by the rank that receives most
    links: int  # of the rank that has most
    leaving: int  # bytes, from the host that sends most to other hosts


def hosts(count: int, ranks_each: int = 1) -> tuple[int, ...]:
    """The machine of each rank."""
    return tuple(rank // ranks_each for rank in range(count * ranks_each))


def smallest(operation: str, size: int) -> int:
    """Eight bytes, for each rank if the operation has a block for each."""
    return 8 if operation in ("all_reduce", "broadcast", "reduce") else 8 * size


def simulate(machines: Sequence[int], body: Body, *, payloads: bool = True, mirrored: bool = False) -> Counts:
    """Run `body` on every rank. Without `payloads` the links count bytes and deliver none.

    `mirrored` runs only the ranks of the first of `hosts(...)`, and takes every other host to do the same:
    what they send to the host d places on comes back from the host d places before. That makes a pattern
    of N² messages cost N. It is only for patterns that have that symmetry.
    """
    return _World(tuple(machines), payloads, mirrored).run(body)


def count(operation: str, machines: Sequence[int], nbytes: int, *, mirrored: bool = False) -> Counts:
    """`nbytes` is the size of the largest array that a rank passes or gets.

    All ranks share the same arrays, and as links and arithmetic leave them alone they take little memory.
    """
    size = len(machines)
    whole, other = np.empty(nbytes, BYTE), np.empty(nbytes, BYTE)
    block = np.empty(nbytes // size, BYTE)
    idle = dataclasses.replace(SUM, fold=lambda *_: None)

    def body(run: Collectives) -> Steps[None]:
        is_root = run.wire.rank == ROOT
        match operation:
            case "all_reduce":
                numbers = whole.view(idle.dtype)
                return run.all_reduce(numbers, numbers, idle)
            case "reduce":
                numbers = whole.view(idle.dtype)
                return run.reduce(numbers, numbers if is_root else None, idle, ROOT)
            case "broadcast":
                return run.broadcast(whole, ROOT)
        rows = whole.reshape(size, -1)
        match operation:
            case "reduce_scatter":
                return run.reduce_scatter(rows.view(idle.dtype), block.view(idle.dtype), idle)
            case "all_gather":
                return run.all_gather(block, rows)
            case "all_gather_v":
                return run.all_gather_uneven(block, list(rows))
            case "all_to_all":
                return run.all_to_all(rows, other.reshape(size, -1))
            case "gather":
                return run.gather(block, rows if is_root else None, ROOT)
            case "scatter":
                return run.scatter(rows if is_root else None, block, ROOT)
        raise ValueError(f"there is no collective {operation!r}")

    return simulate(machines, body, payloads=False, mirrored=mirrored)


class _World:
    def __init__(self, machines: tuple[int, ...], payloads: bool, mirrored: bool) -> None:
        self.machines, self.payloads = machines, payloads
        self.running = machines.count(machines[0]) if mirrored else len(machines)
        self.round = self.events = 0
        self.woken = set(range(self.running))
        # By sender and receiver: the round in which each message was sent, and its bytes.
        self.queues: dict[tuple[int, int], deque[tuple[int, HostArray]]] = defaultdict(deque)
        self.links: list[_Link] = []

    def run(self, body: Body) -> Counts:
        ranks = range(len(self.machines))
        bodies = {}
        for rank in range(self.running):
            wire = Wire("", ranks, rank, functools.partial(self._open, rank))
            bodies[rank] = body(collectives_for(wire, Topology(self.machines, rank)))
        while True:
            awake, self.woken = self.woken, set()
            for rank in awake:
                if rank in bodies and self._ends(bodies[rank]):
                    del bodies[rank]
            if not self.woken:
                break
            self.round += 1
        assert not bodies, f"{len(bodies)} ranks wait for ever, among them rank {min(bodies)}"
        assert not any(self.queues.values()), "some messages were never received"
        return self._counts()

    def _open(self, rank: int, wire: bytes, peer: int) -> Link:
        self.links.append(_Link(self, rank, peer))
        return self.links[-1]

    def _ends(self, steps: Steps[None]) -> bool:
        """Step a rank until it has to wait."""
        try:
            while True:
                before = self.events
                if next(steps) is not None and self.events == before:
                    return False
        except StopIteration:
            return True

    def _counts(self) -> Counts:
        sent, received, links, leaving = (Counter[int]() for _ in range(4))
        for link in self.links:
            if link.peer != link.rank:
                sent[link.rank] += link.sent
                received[link.rank] += link.received
                links[link.rank] += 1
            if self.machines[link.peer] != self.machines[link.rank]:
                leaving[self.machines[link.rank]] += link.sent
        return Counts(
            self.round, *(max(each.values(), default=0) for each in (sent, received, links, leaving))
        )


class _Link(Link):
    def __init__(self, world: _World, rank: int, peer: int) -> None:
        self.rank, self.peer = rank, peer
        self.sent = self.received = 0
        self._world = world
        self._receiver = peer % world.running  # the peer itself, unless the world is mirrored
        sender = (rank - peer + self._receiver) % len(world.machines)
        self._outgoing, self._incoming = world.queues[sender, self._receiver], world.queues[peer, rank]

    def put(self, stamp: int, data: HostArray) -> bool:
        world = self._world
        self._outgoing.append((world.round, data.copy() if world.payloads else data))
        self.sent += data.nbytes
        world.woken.add(self._receiver)
        world.events += 1
        return True

    def take(self, stamp: int, dtype: np.dtype[Any]) -> HostArray | None:
        if not self._incoming or self._incoming[0][0] == self._world.round:
            return None
        return self._incoming[0][1].view(dtype)

    def release(self) -> None:
        self.received += self._incoming.popleft()[1].nbytes
        self._world.events += 1

    def pour(self, stamp: int, data: HostArray) -> int | None:
        self.put(stamp, data)
        return data.size

    def fill(self, stamp: int, out: HostArray) -> int | None:
        data = self.take(stamp, BYTE)
        if data is None:
            return None
        assert data.size <= out.size, f"rank {self.peer} sent {data.size} bytes, with room for {out.size}"
        if self._world.payloads:
            out[: data.size] = data
        self.release()
        return data.size

    peek = watch = unwatch = None
