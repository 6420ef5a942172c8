"""What the core records of its operations, on a clock that only the test moves."""

import gc
import mmap

import numpy as np
import pytest

import pgcomm
from pgcomm._backends.host.schedule import Span, receive, send
from pgcomm._runtime.ring import CAPACITY, Ring, size_for
from pgproto.timeline import read_entries
from tests.native.rig import TURN, Rig


@pytest.fixture
def rig():
    with Rig(2) as made:
        yield made.connect()


def swap(rank, peer, size=8, **which):
    strands = [send(peer, Span(1, size))], [receive(peer, Span(2, size))]
    return rank.collective(strands, np.zeros(size, np.uint8), np.zeros(size, np.uint8), **which)


def alone(rank, name="all_reduce"):
    return rank.collective([], np.zeros(1), name=name)


def entries(ring):
    return list(read_entries(ring.latest().tobytes()))


def test_an_entry_has_the_times_the_bytes_and_the_call(rig):
    ring = Ring(rig[0].engine.core)
    first = swap(rig[0], 1, 48, name="all_to_all")
    rig.clock[0] += 3
    swap(rig[1], 0, 48, name="all_to_all")
    rig.run(until=first)
    rig[1].send(np.zeros(5), 0, tag=7)
    rig.run(until=rig[0].recv(np.zeros(5), 1, tag=7))

    collective, message = entries(ring)
    assert collective.started == 1 and 4 <= collective.ended <= 4 + 2 * TURN
    assert (collective.number, collective.bytes, collective.peer, collective.ordered) == (0, 48, -1, True)
    assert (message.number, message.bytes, message.peer, message.ordered) == (7, 40, 1, False)
    assert [ring.calls[each.call].signature["operation"] for each in (collective, message)] == [
        "all_to_all",
        "recv",
    ]
    assert ring.calls[collective.call].site.rpartition(":")[0].endswith(".py")


def test_overlapping_waits_count_once_and_the_time_between_them_not_at_all(rig):
    ring = Ring(rig[0].engine.core)
    works = [swap(rig[0], 1, lane=lane) for lane in (0, 1)]
    rig.clock[0] += 2
    for lane, work in enumerate(works):
        swap(rig[1], 0, lane=lane)
        rig.run(until=work)
    rig.clock[0] += 100
    rig.run(until=alone(rig[0]))
    assert entries(ring)[-1].waited == pytest.approx(2, abs=8 * TURN)


def test_a_failed_operation_is_marked(rig):
    ring = Ring(rig[0].engine.core)
    work = swap(rig[0], 1)
    rig[0].engine.fail(pgcomm.Error("over"))
    rig.run(until=work)
    assert [each.failed for each in entries(ring)] == [True]


def test_it_keeps_the_latest_and_their_calls_however_many_kinds_there_are(rig):
    ring = Ring(rig[0].engine.core)
    total = 5 * CAPACITY
    for number in range(total):
        assert alone(rig[0], "steady" if number % 8 == 0 else f"once {number}").done()
    gc.collect()
    kept = entries(ring)
    assert ring.count == total
    assert [each.number for each in kept] == list(range(total - CAPACITY + 1, total))
    names = [ring.calls[each.call].signature["operation"] for each in kept]
    assert names == ["steady" if each.number % 8 == 0 else f"once {each.number}" for each in kept]
    assert len(ring.calls) <= 2 * CAPACITY


@pytest.mark.parametrize("size", [64, size_for(3), size_for(4) + 1])
def test_memory_of_the_wrong_size_is_refused(rig, size):
    with pytest.raises(ValueError, match="cannot record"):
        Ring(rig[0].engine.core, mmap.mmap(-1, size))
