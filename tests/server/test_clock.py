"""The core's timers."""

import functools
import tracemalloc

from pgserver.core.clock import Clock, Timer, Timers


def test_timers_of_both_kinds_run_in_order_and_only_timeouts_are_postponed():
    clock, ran = Clock(0.0), []
    for name, when, fixed in [("a", 1, False), ("b", 2, True), ("c", 3, True), ("d", 4, True)]:
        Timers(clock, Timer.fire).at(when, functools.partial(ran.append, name), fixed)
    clock.postpone(2)
    assert clock.next_deadline == 2
    clock.advance(3)
    assert ran == ["b", "a", "c"]
    assert clock.next_deadline == 4


def test_a_pause_costs_nothing_for_each_fixed_timer():
    """Or making up for one pause causes the next, and the daemon never answers again."""
    clock = Clock(0.0)
    for when in range(20_000):
        Timers(clock, Timer.fire).at(when, print, fixed=True)
    Timers(clock, Timer.fire).after(1, print)
    tracemalloc.start()
    try:
        clock.postpone(1)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 20_000
