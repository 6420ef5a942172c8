"""Operations that park, as GPU collectives do behind their launch, are compared many at a time."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from pgcomm._backends.host.collectives import Collectives
from pgcomm._backends.host.reductions import reduction_of
from pgcomm._backends.host.schedule import Schedule, Span
from pgcomm._backends.host.topology import Topology
from pgcomm._base.arrays import element_of
from pgcomm._runtime.steps import Disagreement
from tests.native.rig import TIMEOUT, Rig


def exchange_of(rank):
    lane = rank.lanes[0]
    how, schedule = reduction_of(element_of(np.dtype(np.int64)), "max", lane.size), Schedule()
    topology = Topology([0] * lane.size, lane.rank)
    Collectives(topology).all_reduce(schedule, Span(1, 4, how.number), Span(2, 4, how.number), how)
    return schedule.compile(2)


def park(rank, exchange, name, time):
    operation = rank.operation(name)
    operation.park(exchange, time, TIMEOUT, False)
    return operation


@given(st.integers(2, 3), st.integers(0, 80), st.randoms(use_true_random=False))
def test_all_before_a_mismatch_pass_with_a_late_enough_time_and_none_after_it(size, odd_one, draw):
    names = [draw.choice(["all_reduce", "broadcast"]) for _ in range(60)]
    with Rig(size).connect() as rig:
        exchanges, parked = [exchange_of(rank) for rank in rig], [[] for _ in rig]
        times = [np.cumsum([draw.randint(1, 9) for _ in names]).tolist() for _ in rig]
        while late := [number for number in range(size) if len(parked[number]) < len(names)]:
            number = draw.choice(late)
            for index in range(len(parked[number]), len(names))[: draw.choice([1, 5, 40])]:
                name = "gather" if (number, index) == (1, odd_one) else names[index]
                parked[number].append(park(rig[number], exchanges[number], name, times[number][index]))
        for _ in range(8):
            rig.run()
        for operations in parked:
            assert [each.left_lane for each in operations] == [index < odd_one for index in range(len(names))]
            for index, operation in enumerate(operations[:odd_one]):
                assert operation.time >= max(own[index] for own in times) and not operation.done()
        troubles = {(each.seq, kind) for rank in rig for each, kind in rank.supervisor.troubles}
        assert troubles == ({(odd_one, Disagreement)} if odd_one < len(names) else set())


def test_a_backlog_takes_few_exchanges():
    with Rig(2).connect() as rig:
        exchanges = [exchange_of(rank) for rank in rig]
        last = [
            [park(rank, exchange, "all_reduce", time) for time in range(3000)][-1]
            for rank, exchange in zip(rig, exchanges, strict=True)
        ]
        rig.run()  # each of its 32 turns has room for two exchanges
        assert [(each.left_lane, each.time) for each in last] == [(True, 2999)] * 2
