"""The real algorithms over simulated links: their rounds, bytes and links follow the known bounds."""

import functools
import math
from collections import defaultdict, deque

import numpy as np
import pytest

from pgcomm._arrays import element_of
from pgcomm._host.collectives import Collectives
from pgcomm._host.reductions import reduction_of
from pgcomm._host.topology import Topology
from pgcomm._links.link import BYTE, Link
from pgcomm._links.wire import Wire

SUM = reduction_of(element_of(np.dtype("f")), "sum")


class Rank:
    """`rounds` is the length of the longest chain of messages that has led here."""

    def __init__(self):
        self.rounds = 0
        self.sent = defaultdict(int)


class SimulatedLink(Link):
    def __init__(self, owner, peer, outgoing, incoming):
        self.owner, self.peer, self.outgoing, self.incoming = owner, peer, outgoing, incoming

    def put(self, stamp, data):
        self.outgoing.append((self.owner.rounds + 1, data.copy()))
        self.owner.sent[self.peer] += data.nbytes
        return True

    def take(self, stamp, dtype):
        return self.incoming[0][1].view(dtype) if self.incoming else None

    def release(self):
        self.owner.rounds = max(self.owner.rounds, self.incoming.popleft()[0])

    peek = watch = unwatch = None


def simulate(machines, body):
    size, queues = len(machines), defaultdict(deque)
    ranks = [Rank() for _ in machines]

    def link(rank, _, peer):
        return SimulatedLink(ranks[rank], peer, queues[rank, peer], queues[peer, rank])

    wires = [Wire("", range(size), rank, functools.partial(link, rank)) for rank in range(size)]
    running = [body(Collectives(wire, Topology(machines, wire.rank)), wire.rank) for wire in wires]
    for _ in range(20 * size + 100):
        running = [steps for steps in running if next(steps, "ended") != "ended"]
    assert not running and not any(queues.values())
    return ranks


SMALL = {
    "all_reduce": lambda run, rank: run.all_reduce(np.ones(2, "f"), np.ones(2, "f"), SUM),
    "reduce": lambda run, rank: run.reduce(np.ones(2, "f"), np.ones(2, "f") if rank == 1 else None, SUM, 1),
    "reduce_scatter": lambda run, rank: run.reduce_scatter(
        np.ones((run.wire.size, 2), "f"), np.ones(2, "f"), SUM
    ),
    "broadcast": lambda run, rank: run.broadcast(np.ones(8, BYTE), 1),
    "all_gather": lambda run, rank: run.all_gather(np.ones(8, BYTE), np.ones((run.wire.size, 8), BYTE)),
    "gather": lambda run, rank: run.gather(
        np.ones(8, BYTE), np.ones((run.wire.size, 8), BYTE) if rank == 1 else None, 1
    ),
    "scatter": lambda run, rank: run.scatter(
        np.ones((run.wire.size, 8), BYTE) if rank == 1 else None, np.ones(8, BYTE), 1
    ),
    "all_to_all": lambda run, rank: run.all_to_all(*np.ones((2, run.wire.size, 8), BYTE)),
}


@pytest.mark.parametrize("size", [17, 64, 300])
@pytest.mark.parametrize("operation", SMALL)
def test_small_messages_take_logarithmic_rounds_and_links(operation, size):
    ranks = simulate(range(size), SMALL[operation])
    depth = math.ceil(math.log2(size))
    assert max(rank.rounds for rank in ranks) <= (
        2 * depth if operation in ("reduce", "broadcast", "scatter") else depth + 1
    )
    assert max(len(rank.sent) for rank in ranks) <= depth + 1


@pytest.mark.parametrize("machines", [range(2), range(7), range(48), [0, 1, 2] * 4, [0, 1, 0, 2, 0, 1]])
def test_a_large_all_reduce_sends_the_least_possible(machines):
    size, count = len(machines), 2**8 * 7 * 9 * 4
    arrays = [np.full(count, rank, "f") for rank in range(size)]
    ranks = simulate(machines, lambda run, rank: run.all_reduce(arrays[rank], arrays[rank], SUM))
    assert all((array == sum(range(size))).all() for array in arrays)
    least = 2 * (size - 1) * 4 * count // size
    assert [sum(rank.sent.values()) for rank in ranks] == [least] * size
    for machine in set(machines):
        local = [rank for rank, where in zip(ranks, machines, strict=True) if where == machine]
        assert sum(n for rank in local for peer, n in rank.sent.items() if machines[peer] != machine) <= least
