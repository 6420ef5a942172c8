"""A signal can come anywhere in a blocking call. Its handler may raise, or may call pgcomm itself."""

import asyncio
import contextlib
import itertools
import signal
import sys

import numpy as np
import pytest

import pgcomm

LARGE = 2**17  # elements: enough to be read where they lie
MOST_POINTS = 150  # a rank that polls makes calls for as long as it waits


def at_each_point(g, attempt):
    """`attempt(g, with_signal)` in one generation after another, with the signal a Python call later in each.

    `with_signal(handler, call)` is for rank 0. It stops after a call that ended before its signal.
    """
    outcomes = []
    for point in range(MOST_POINTS):
        calls = itertools.count()

        def with_signal(handler, call, calls=calls, point=point):
            def trace(frame, *_):
                if frame.f_globals["__name__"].startswith("pgcomm") and next(calls) == point:
                    signal.raise_signal(signal.SIGUSR1)

            signal.signal(signal.SIGUSR1, handler)
            sys.settrace(trace)
            try:
                return call()
            finally:
                sys.settrace(None)

        outcomes.append(attempt(g, with_signal))
        g = g.regroup()
        if g.broadcast_object(next(calls) <= point):
            break
    return outcomes


def wait_a_little_for(g, key):
    with contextlib.suppress(pgcomm.StoreTimeout):
        g.store.get(key, timeout=0.01)


async def awaiting(call, x):
    return await call(x)


CALLS = {
    "broadcast": lambda g, x: g.broadcast(x),
    "broadcast_many": lambda g, x: g.broadcast_many([x])[0],
    "all_gather": lambda g, x: g.all_gather(x)[0],
    "send": lambda g, x: g.recv(x, 0) if g.rank else g.send(x, 1),
    "wait": lambda g, x: g.broadcast(x, wait=False).wait(),
    "await": lambda g, x: asyncio.run(awaiting(g.__wrapped__.broadcast, x)),
}


def overwrite_after_ctrl_c(g, kind, step):
    def attempt(g, with_signal):
        x, outcome = np.full(LARGE * step, 1.0 - g.rank)[::step], "failed"
        CALLS[kind](g, x)  # opens the link
        g.barrier()
        with contextlib.suppress(pgcomm.GroupError):
            if g.rank == 1:
                x[:] = 0
                wait_a_little_for(g, "overwritten")
                outcome = "right" if (CALLS[kind](g, x) == 1).all() else "wrong"
                g.store.set("received", b"")
                g.store.get("never")
            with contextlib.suppress(KeyboardInterrupt):
                with_signal(signal.default_int_handler, lambda: CALLS[kind](g, x))
            x[:] = -1
            g.store.set("overwritten", b"")
            wait_a_little_for(g, "received")
        return outcome

    return at_each_point(g, attempt)


@pytest.mark.parametrize(
    ("kind", "step", "env"),
    [
        *((kind, 1, {}) for kind in CALLS),
        ("broadcast", 2, {}),
        ("send", 1, {"PGCOMM_TRANSPORT": "tcp"}),
    ],
)
def test_after_ctrl_c_the_peer_has_the_right_data_or_an_error(ranks, kind, step, env):
    outcomes = ranks(2, env=env).run(overwrite_after_ctrl_c, kind, step)[1]
    assert len(outcomes) > 2 and "wrong" not in outcomes


def go_on_after_ctrl_c_behind_each_c_call(g, call=lambda g: g.all_gather_object(1)):
    """Python runs handlers there too, so that a `finally` can be cut short."""
    for point in range(1000):
        call(g)
        returns = itertools.count()

        def profile(frame, event, _, returns=returns, point=point):
            ours = event == "c_return" and frame.f_globals["__name__"].startswith("pgcomm")
            if ours and next(returns) == point:
                raise KeyboardInterrupt

        with contextlib.suppress(KeyboardInterrupt):
            sys.setprofile(profile)
            try:
                call(g)
            finally:
                sys.setprofile(None)
        g = g.regroup()
        if next(returns) <= point:
            break
    return point


def test_ctrl_c_behind_a_c_call_leaves_nothing_locked(ranks):
    assert ranks(1).run(go_on_after_ctrl_c_behind_each_c_call)[0] > 5


WAITS = {
    "barrier": lambda g: g.channel("side").barrier(),
    "all_reduce": lambda g: g.channel("side").all_reduce(np.ones(1)),
    "store": lambda g: g.store.set("key", b""),
}
INTERRUPTED = {
    "all_reduce": lambda g: g.all_reduce(np.ones(3)).tolist(),
    "object": lambda g: [sum(g.all_gather_object(1))] * 3,
}


def wait_in_a_handler(g, interrupted, wait):
    def attempt(g, with_signal):
        outcomes = []

        def handler(*_):
            try:
                WAITS[wait](g)
                outcomes.append("worked")
            except pgcomm.Error as error:
                outcomes.append(error)

        INTERRUPTED[interrupted](g)
        g.barrier()
        with contextlib.suppress(pgcomm.GroupError if g.rank else pgcomm.PeerError):
            if g.rank == 0:
                assert with_signal(handler, lambda: INTERRUPTED[interrupted](g)) == [2] * 3
                return outcomes
            WAITS[wait](g.__wrapped__)  # it starts, and nobody waits for it
            wait_a_little_for(g, "nothing")  # so that rank 0 goes through all of its waiting
            assert INTERRUPTED[interrupted](g) == [2] * 3
            g.store.get("never")
        return outcomes

    return at_each_point(g, attempt)


@pytest.mark.parametrize("wait", WAITS)
@pytest.mark.parametrize("interrupted", INTERRUPTED)
def test_a_handler_that_waits_either_works_or_is_refused(ranks, interrupted, wait):
    outcomes = list(itertools.chain(*ranks(2).run(wait_in_a_handler, interrupted, wait, timeout=20)[0]))
    assert "worked" in outcomes
    assert all(each == "worked" or "signal handler" in str(each) for each in outcomes), outcomes


def close_in_a_handler(url, job, rank, interrupted, point):
    """Returns whether the call got that far."""
    calls = itertools.count()

    def trace(frame, *_):
        if frame.f_globals["__name__"].startswith("pgcomm") and next(calls) == point:
            signal.raise_signal(signal.SIGUSR1)

    with (
        contextlib.suppress(pgcomm.Error),
        pgcomm.blocking.join(url, job=job, rank=rank, size=2, timeout=600) as g,
    ):
        INTERRUPTED[interrupted](g)
        signal.signal(signal.SIGUSR1, lambda *_: g.close())
        if rank == 1:
            wait_a_little_for(g, "nothing")
        sys.settrace(None if rank else trace)
        try:
            assert INTERRUPTED[interrupted](g) == [2] * 3
        finally:
            sys.settrace(None)
    return next(calls) > point


@pytest.mark.parametrize("interrupted", INTERRUPTED)
def test_a_handler_that_closes_the_group_never_hangs(url, job, spawn, interrupted):
    group = [spawn(), spawn()]
    for point in range(MOST_POINTS):
        for rank, process in enumerate(group):
            process.start(close_in_a_handler, url, f"{job}-{point}", rank, interrupted, point)
        got_that_far, _ = (process.result() for process in group)
        if not got_that_far:
            break
    assert point > 1


def handle_an_alarm_while_the_peer_waits_for_it(g):
    side = g.channel("side")
    if g.rank == 0:
        signal.signal(signal.SIGALRM, lambda *_: side.barrier())
        signal.setitimer(signal.ITIMER_REAL, 0.1)
    else:
        side.barrier()
    return g.all_reduce(np.ones(LARGE))[-1]


def test_a_handler_can_wait_while_its_thread_sleeps_in_a_collective(ranks):
    assert ranks(2).run(handle_an_alarm_while_the_peer_waits_for_it) == [2, 2]
