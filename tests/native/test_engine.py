"""The engine's order, cancelling and deadlines, turn by turn and on a clock of the test's own."""

import asyncio
import gc
import math
import weakref

import numpy as np
import pytest

import pgcomm
from pgcomm._backends.host.schedule import Span, receive, send
from pgcomm._runtime.operation import ANY_PEER
from pgcomm._runtime.steps import Disagreement, LinkFailure
from pgcomm._runtime.work import when_done
from tests.native.rig import TIMEOUT, TURN, Rig, compiled

LARGE = 2**20  # lent in shared memory, and no message of this size goes before it is asked for


@pytest.fixture(params=["shared memory", "TCP"])
def rig(request):
    with Rig(2) as rig:
        yield rig.connect(tcp=request.param == "TCP")


def filled(value, size=8):
    return np.full(size, value, np.uint8)


def swapping(peer, size):
    return [send(peer, Span(1, size))], [receive(peer, Span(2, size))]


def swap(rank, value, size=8, **options):
    """A collective of two ranks, whose result is the other's value."""
    strands = swapping(1 - rank.lanes[0].rank, size)
    return rank.collective(strands, filled(value, size), filled(0, size), **options)


def value_of(work):
    assert work.done()
    (value,) = set(work.wait().tolist())
    return value


def error_of(work):
    assert work.done()
    with pytest.raises(BaseException) as caught:
        work.wait()
    return caught.type


# Order


def test_collectives_of_a_lane_run_and_end_in_the_order_of_their_calls(rig):
    sizes, ended = (LARGE, 8, 70_000, 8), []
    ours = [swap(rig[0], 10 + i, size) for i, size in enumerate(sizes)]
    for work in reversed(ours):
        when_done(work, lambda seq=work.seq: ended.append(seq))
    rig.run()
    assert [work.begun for work in ours] == [True, False, False, False]
    theirs = [swap(rig[1], 20 + i, size) for i, size in enumerate(sizes)]
    rig.run()
    assert ended == [0, 1, 2, 3]
    assert [value_of(work) for work in ours + theirs] == [20, 21, 22, 23, 10, 11, 12, 13]


def test_a_lane_that_waits_holds_up_neither_another_nor_its_own_messages(rig):
    stuck = swap(rig[0], 1, LARGE)
    beside, received = swap(rig[0], 2, lane=1), rig[0].recv(filled(0), 1)
    swap(rig[1], 3, lane=1)
    rig[1].send(filled(4), 0)
    rig.run()
    assert (stuck.done(), value_of(beside), value_of(received)) == (False, 3, 4)


def test_small_calls_in_quick_succession_do_not_starve_a_large_one_in_another_lane(rig):
    large = swap(rig[0], 1, LARGE, lane=1)
    swap(rig[1], 2, LARGE, lane=1)
    for _ in range(100):
        first, _ = swap(rig[0], 3), swap(rig[1], 4)
        first.drive(math.inf)
        rig.pass_time(20e-6)
    assert value_of(large) == 2


def test_a_body_keeps_its_turn_between_its_schedules(rig):
    def start_twice(rank, value):
        operation, schedule = rank.operation(), compiled(swapping(1 - rank.lanes[0].rank, 8), 2)

        def body():
            first, second = filled(0), filled(0)
            yield from operation.run(schedule, (filled(value), first))
            yield None
            yield from operation.run(schedule, (first + 1, second))
            return second

        return operation.start_body(body(), TIMEOUT)

    works = [start_twice(rig[0], 10), swap(rig[0], 1), start_twice(rig[1], 20), swap(rig[1], 2)]
    rig.run()
    assert [value_of(work) for work in works] == [11, 2, 21, 1]


@pytest.mark.parametrize("posted_first", [True, False])
def test_messages_keep_their_order_within_a_tag_and_pass_each_other_between_tags(rig, posted_first):
    plan = [(1, 0, LARGE), (2, 0, 8), (3, 7, 8), (4, 0, 8)]
    for value, tag, size in plan:
        rig[0].send(filled(value, size), 1, tag=tag)
    if not posted_first:
        rig.run()
    received = {value: rig[1].recv(filled(0, size), 0, tag=tag) for value, tag, size in plan if tag}
    rig.run(until=received[3])
    received |= {value: rig[1].recv(filled(0, size), 0, tag=tag) for value, tag, size in plan if not tag}
    rig.run()
    assert [value_of(received[value]) for value in (1, 2, 3, 4)] == [1, 2, 3, 4]


def test_a_link_is_asked_for_once_and_its_work_goes_on_when_it_opens():
    with Rig(2) as rig:
        first, second = swap(rig[0], 1), swap(rig[0], 2)
        rig[0].send(filled(3), 1)
        rig.run()
        assert rig[0].supervisor.wanted == [(0, False, 1), (0, True, 1)]
        rig.connect()
        swap(rig[1], 4)
        rig.run()
        assert (value_of(first), second.done()) == (4, False)


def test_another_collective_is_trouble_on_both_ranks_and_writes_nothing(rig):
    outs = filled(0), filled(0)
    works = [
        rig[number].collective(swapping(1 - number, 8), filled(9), outs[number], name=name)
        for number, name in enumerate(["all_reduce", "all_gather"])
    ]
    rig.run()
    for rank, work, out in zip(rig, works, outs, strict=True):
        assert rank.supervisor.troubles == [(work, Disagreement)]
        assert not work.done() and not out.any()


# Cancelling and failing


def test_a_cancelled_collective_ends_all_work_and_no_buffer_is_touched_again(rig):
    out = filled(0)
    running = rig[0].collective(swapping(1, 8), filled(1), out)
    queued, received = swap(rig[0], 2), rig[0].recv(out, 1)
    assert queued.cancel()
    swap(rig[1], 3)
    rig[1].send(filled(4), 0)
    rig.run()
    assert rig[0].supervisor.reasons == ["cancelled"]
    assert error_of(queued) is asyncio.CancelledError
    assert error_of(running) is error_of(received) is error_of(swap(rig[0], 5)) is pgcomm.PeerError
    assert not out.any()


@pytest.mark.parametrize("cancelled", [False, True])
def test_lent_memory_is_read_without_its_owner_but_never_counts_after_a_cancel(cancelled):
    with Rig(2).connect() as rig:
        size = 8 * LARGE  # more than the link holds
        sending = rig[0].collective([[send(1, Span(1, size))]], data := filled(1, size))
        rig.run(rig[0])
        if cancelled:
            sending.cancel()
            rig.run(rig[0], until=sending)
            data[:] = 2
        out = filled(0, size + 4096)
        out = out[(data.ctypes.data - out.ctypes.data) % 4096 :]  # a read is declined at some distances
        receiving = rig[1].collective([[receive(0, Span(1, size))]], out)
        rig.run(rig[1])
        assert receiving.done() != cancelled


def test_a_failure_spares_a_collective_whose_data_has_arrived(rig):
    complete, incomplete = swap(rig[0], 1), swap(rig[0], 2)
    rig.run()
    swap(rig[1], 3)
    rig[0].engine.fail(pgcomm.PeerError("gone", [1]))
    rig[0].engine.fail(pgcomm.Error("the first failure stands"))
    rig.run(rig[0])
    assert (value_of(complete), error_of(incomplete)) == (3, pgcomm.PeerError)


def test_a_peer_that_hangs_up_is_trouble_only_for_what_still_needs_it(rig):
    rig[1].send(filled(1), 0)
    rig.pop().close()
    rig.run()
    assert value_of(rig[0].recv(filled(0), 1)) == 1
    assert rig[0].supervisor.troubles == []
    works = [rig[0].recv(filled(0), 1), rig[0].recv(filled(0), ANY_PEER), swap(rig[0], 2)]
    rig.run()
    assert dict(rig[0].supervisor.troubles) == dict.fromkeys(works, LinkFailure)


def test_a_receive_that_is_cancelled_in_time_harms_nothing(rig):
    out = filled(0)
    cancelled = rig[0].recv(out, 1)
    rig.run()
    assert cancelled.cancel()
    rig[1].send(filled(1), 0)
    again = rig[0].recv(filled(0), 1)
    rig.run()
    assert (error_of(cancelled), value_of(again)) == (asyncio.CancelledError, 1)
    assert rig[0].engine.failure is None and not out.any()


def test_a_message_that_its_caller_never_got_is_put_back_before_later_ones(rig):
    for value in (1, 2):
        rig[1].send(filled(value), 0)
    unseen = rig[0].recv(filled(0), 1)
    rig.run()
    assert unseen.done() and unseen.withdraw(asyncio.CancelledError())
    assert error_of(unseen) is asyncio.CancelledError
    assert [value_of(rig[0].recv(filled(0), 1)) for _ in range(2)] == [1, 2]


def test_a_receive_from_anybody_never_skips_a_message_that_was_to_be_put_back(rig):
    rig[1].send(filled(1), 0)
    unseen = rig[0].recv(filled(0), 1)
    rig.run()
    later = rig[0].recv(filled(0), ANY_PEER)
    put_back = unseen.withdraw(asyncio.CancelledError())
    rig[1].send(filled(2), 0)
    rig.run()
    assert value_of(later) == (1 if put_back else 2)


def test_a_large_receive_that_has_accepted_its_message_cannot_be_taken_back(rig):
    rig[1].send(filled(1, LARGE), 0)
    received = rig[0].recv(filled(0, LARGE), 1)
    rig.run(rig[0])
    assert received.cancel()
    rig.run(rig[0])
    assert (error_of(received), rig[0].supervisor.reasons) == (asyncio.CancelledError, ["cancelled"])


def test_a_closed_lane_finishes_what_it_has_and_takes_no_more(rig):
    started = swap(rig[0], 1)
    rig[0].lanes[0].close()
    refused = swap(rig[0], 2)
    swap(rig[1], 3)
    rig.run()
    assert (value_of(started), error_of(refused)) == (3, pgcomm.Error)


@pytest.mark.parametrize("fails", [False, True])
def test_work_keeps_its_memory_while_it_runs_and_no_longer(rig, fails):
    data = filled(1, LARGE)
    alive = weakref.ref(data)
    work = rig[0].collective(swapping(1, LARGE), data, filled(0, LARGE))
    del data
    rig.run()
    gc.collect()
    assert alive() is not None
    work.cancel() if fails else swap(rig[1], 2, LARGE)
    rig.run()
    assert work.done() and alive() is None


def test_an_array_that_refers_to_its_own_receive_is_collected(rig):
    out = filled(0).view(type("Tagged", (np.ndarray,), {}))
    out.work, alive = rig[0].recv(out, 1), weakref.ref(out)
    rig[1].send(filled(1), 0)
    rig.run()
    assert value_of(out.work) == 1
    del out
    gc.collect()
    assert alive() is None


# Deadlines


@pytest.mark.parametrize("kind", ["collective", "message"])
def test_a_deadline_is_trouble_when_it_comes_and_the_verdict_ends_the_work(rig, kind):
    work = swap(rig[0], 1, timeout=8) if kind == "collective" else rig[0].recv(filled(0), 1, timeout=8)
    rig.pass_time(1)
    rig.pass_time(7 - TURN)
    assert rig[0].supervisor.troubles == []
    rig.pass_time(TURN)
    assert rig[0].supervisor.troubles == [(work, TimeoutError)]
    rig.pass_time(100)
    assert len(rig[0].supervisor.troubles) == 1 and not work.done()
    rig[0].engine.fail(pgcomm.PeerError("late", [1]))
    rig.pass_time(0)
    assert error_of(work) is pgcomm.PeerError


def test_a_deadline_counts_from_the_call_even_behind_other_work(rig):
    swap(rig[0], 1, timeout=math.inf)
    rig.pass_time(1000)
    queued = swap(rig[0], 2, timeout=4)
    rig.pass_time(3)
    assert rig[0].supervisor.troubles == []
    rig.pass_time(1)
    assert rig[0].supervisor.troubles == [(queued, TimeoutError)] and not queued.begun


def test_the_most_overdue_work_is_reported_first(rig):
    works = [rig[0].recv(filled(0), 1, timeout=timeout) for timeout in (3, 1, 2)]
    rig.pass_time(10)
    assert rig[0].supervisor.troubles[0] == (works[1], TimeoutError)


def test_work_that_ended_in_time_has_no_deadline(rig):
    work = swap(rig[0], 1, timeout=1)
    swap(rig[1], 2, timeout=1)
    rig.run(until=work)
    rig.pass_time(1000)
    assert value_of(work) == 2
    assert rig[0].supervisor.troubles == rig[0].supervisor.waits == []


def test_a_long_wait_is_reported_when_it_begins_and_when_it_ends(rig):
    running, _queued = swap(rig[0], 1), swap(rig[0], 2)
    rig.pass_time(TURN)
    assert rig[0].supervisor.waits == []
    for _ in range(3):
        rig.pass_time(1)
    assert rig[0].supervisor.waits == [[running]]
    for value in (3, 4):
        swap(rig[1], value)
    rig.run()
    assert rig[0].supervisor.waits == [[running], []]
