"""What the caller gives together goes out as one NCCL group."""

import asyncio
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import pgcomm
from pgcomm._backends.gpu.survey import Survey
from tests.gpu import machine, standin
from tests.gpu.machine import down, up


async def counted(work):
    before = 0 if machine.real else standin.visits("launch")
    result = await work()
    return result, None if machine.real else standin.visits("launch") - before


async def many(g):
    def arrays():
        return [up([g.rank] * 3), up(np.full((2, 2), g.rank), "i2").T, up([]), up(g.rank, bool)]

    for _ in range(2):
        result, launches = await counted(lambda: g.broadcast_many(arrays(), 1))
        assert [down(each).tolist() for each in result] == [[1] * 3, [[1, 1]] * 2, [], True]
        assert launches in (1, None)
    with pytest.raises(TypeError, match="on the host and on a GPU"):
        g.broadcast_many([up([1]), np.ones(1)])


def test_broadcast_many(rig):
    rig.ranks(3).run(many)


async def exchanges(g, steps):
    """Two arrays to the rank at each of these distances. Patience decides only how many groups there are."""
    sends = [(up([g.rank, step, part]), (g.rank + step) % g.size) for step in steps for part in range(2)]
    receives = [(up([0, 0, 0]), (g.rank - step) % g.size) for step in steps for _ in range(2)]
    with mock.patch.multiple("pgcomm._backends.gpu.messages", MIRROR_WAIT=60, OTHER_PEERS_WAIT=60):
        result, launches = await counted(lambda: g.exchange(sends, receives))
    expected = [[(g.rank - step) % g.size, step, part] for step in steps for part in range(2)]
    assert [down(each).tolist() for each in result] == expected
    assert launches in (1, None)


@pytest.mark.parametrize(("size", "steps"), [(2, [1]), (4, [1]), (4, [2]), (4, [1, 2, 3])])
def test_an_exchange(rig, size, steps):
    rig.ranks(size).run(exchanges, steps)


async def relay(g):
    """Each rank's second peer comes only when the first has been served."""
    x, spare = up([1]), [up([0]) for _ in range(3)]
    if g.rank == 0:
        await g.exchange([(x, 1), (x, 1)], [(spare[0], 2)])
        await g.exchange([(x, 1)], [(spare[1], 1)])
        await g.exchange([(x, 1)], [(spare[2], 2)])
    elif g.rank == 1:
        await g.recv(spare[0], 0), await g.recv(spare[1], 0)
        await g.send(spare[1], 2)
        await g.send(await g.recv(spare[2], 0), 0)
        await g.exchange([(x, 2)], [(spare[0], 0)])
        await g.store.set("served", b"")
    else:
        await g.send(await g.recv(spare[0], 1), 0)
        await g.recv(spare[1], 1)
        await g.store.get("served")
        await g.exchange([(x, 0)])
        spare.pop()
    return {down(each)[0] for each in spare}


def test_the_parts_of_an_exchange_still_progress_alone(rig):
    assert rig.ranks(3).run(relay) == [{1}] * 3


async def late_to_a_ring(g):
    """Rank 3 comes only when rank 1, which is not its peer, is done."""
    if g.rank == 3:
        await g.store.get("done")
    (y,) = await g.exchange([(up([g.rank]), (g.rank + 1) % 4)], [(up([9]), (g.rank - 1) % 4)])
    if g.rank == 1:
        await g.store.set("done", b"")
    return down(y)[0]


def test_an_exchange_does_not_wait_for_ranks_that_are_not_its_peers(rig):
    assert rig.ranks(4).run(late_to_a_ring) == [3, 0, 1, 2]


@given(st.data())
def test_all_neighbours_of_a_survey_come_to_one_answer(data):
    size = data.draw(st.integers(2, 6))
    ranks = [*range(size), *data.draw(st.lists(st.integers(0, size - 1), max_size=1))]  # of each operation
    pairs = st.sets(st.sampled_from(range(len(ranks))), min_size=2, max_size=2).map(
        lambda ends: tuple(sorted(ends))
    )
    edges = [edge for edge in data.draw(st.sets(pairs)) if ranks[edge[0]] != ranks[edge[1]]]
    edges = [
        (a, b)
        for a, b in edges
        if not any(
            (ranks[c], ranks[d]) in ((ranks[a], ranks[b]), (ranks[b], ranks[a])) and (c, d) < (a, b)
            for c, d in edges
        )
    ]
    unwilling, mail = data.draw(st.sets(st.integers(0, size), max_size=1)), {}

    def neighbours(own):
        def swap_with(other):
            def swap(numbers):
                mail.setdefault((own, other), []).append(numbers)
                while not mail.get((other, own)):
                    yield ()
                return mail[other, own].pop(0)

            return swap

        others = [a + b - own for a, b in edges if own in (a, b)]
        return [(ranks[other], other + 1, swap_with(other)) for other in others]

    running = {
        own: Survey(range(size), rank, own + 1, 10 + own).run(neighbours(own), own not in unwilling)
        for own, rank in enumerate(ranks)
    }
    answers = {}
    for _ in range(100):
        for own in set(running) - set(answers):
            try:
                next(running[own])
            except StopIteration as stop:
                answers[own] = stop.value
    assert not any(mail.values())
    for own in running:
        reached = {own}
        for _ in ranks:
            reached |= {end for edge in edges if reached & set(edge) for end in edge}
        in_order = sorted(reached, key=ranks.__getitem__)
        whole = [ranks[each] for each in in_order] == list(range(size)) and not reached & unwilling
        assert answers[own] == ((in_order[0] + 1, [10 + each for each in in_order]) if whole else None)


async def uneven(g, make, read):
    sources = [make(np.full((g.rank + peer, 2), g.rank)) for peer in range(g.size)]
    outs = [
        make(np.full((2, g.rank + peer), 9)).T if peer == 1 else make(np.full((g.rank + peer, 2), 9))
        for peer in range(g.size)
    ]
    result = await g.all_to_all_v(sources, outs)
    assert all(got is out for got, out in zip(result, outs, strict=True))
    assert [read(out).tolist() for out in outs] == [[[peer] * 2] * (g.rank + peer) for peer in range(g.size)]
    for complaint, wrong in [
        ("one array for each", outs[1:]),
        ("overlaps", sources),
        ("first dimension", [make([1])] * 3),
    ]:
        with pytest.raises(ValueError, match=complaint):
            g.all_to_all_v(sources, wrong)
    if g.rank == 2:
        outs[0] = make(np.full((5, 2), 9))
    await asyncio.gather(g.all_to_all_v(sources, outs), g.barrier())


@pytest.mark.parametrize(("make", "read"), [(up, down), (np.array, np.array)], ids=["gpu", "host"])
def test_an_uneven_all_to_all_into_the_callers_arrays(rig, make, read):
    for error in rig.ranks(3).errors(uneven, make, read):
        assert (type(error), error.field, error.values) == (
            pgcomm.MismatchError,
            "rows from rank 0",
            {0: "2", 2: "5"},
        )
