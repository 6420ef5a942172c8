"""The host path's tests of failures, with their arrays on GPUs."""

import itertools
import types

import numpy as np
import pytest

from tests.client import test_cancellation as cancellation
from tests.client import test_failures as failures
from tests.client import test_mismatch as mismatch
from tests.client import test_signals as signals
from tests.gpu.machine import up


def put_their_arrays_on_the_gpu():
    def ones(shape, dtype=float):
        return up(np.ones(shape), dtype)

    for suite in (cancellation, failures, mismatch):
        suite.np = types.SimpleNamespace(ones=ones)


@pytest.fixture
def ranks(rig):
    def make(size, env=None):
        group = rig.ranks(size)
        for process in group:
            process.call(put_their_arrays_on_the_gpu)
        return group

    return make


@pytest.mark.parametrize(
    "operation", ["small all_reduce", "large all_reduce", "broadcast", "all_to_all", "ring"]
)
def test_a_killed_rank_is_named_by_all(ranks, operation):
    failures.test_a_killed_rank_is_named_by_all(ranks, None, operation)


def test_a_frozen_rank_is_named_and_then_fenced_out(ranks):
    failures.test_a_frozen_rank_is_named_and_then_fenced_out(ranks, None)


def test_an_exception_is_shown_on_the_peers(ranks):
    failures.test_an_exception_is_shown_on_the_peers(ranks)


@pytest.mark.parametrize("warm", [False, True])
@pytest.mark.parametrize("operation", ["small all_reduce", "ring"])
def test_waiting_for_a_rank_that_left_names_it(ranks, operation, warm):
    failures.test_waiting_for_a_rank_that_left_names_it(ranks, operation, warm)


def test_a_timeout_names_the_absent_rank_and_what_it_did_last(ranks):
    failures.test_a_timeout_names_the_absent_rank_and_what_it_did_last(ranks, "all_reduce")


def test_every_rank_is_told_who_passed_what(ranks):
    mismatch.test_every_rank_is_told_who_passed_what(ranks, None)


def test_a_subgroup_blames_by_ranks_of_the_joined_group(ranks):
    mismatch.test_a_subgroup_blames_by_ranks_of_the_joined_group(ranks)


def test_a_message_that_does_not_fit(ranks):
    mismatch.test_a_message_that_does_not_fit(ranks, 1)


def test_cancelling_a_collective_ends_the_generation(ranks):
    cancellation.test_cancelling_a_collective_ends_the_generation(ranks)


@pytest.mark.parametrize("busy", [False, True])
@pytest.mark.parametrize("program", [cancellation.blocked, cancellation.blocked_in_a_loop])
def test_ctrl_c_takes_effect_and_is_told(ranks, program, busy):
    cancellation.test_ctrl_c_takes_effect_and_is_told(ranks, program, busy)


def test_a_failure_that_nobody_awaits_is_raised_by_close_or_logged(ranks):
    cancellation.test_a_failure_that_nobody_awaits_is_raised_by_close_or_logged(ranks)


def interrupt_all_reduces(g, repeated):
    arrays = itertools.cycle([up(np.ones(2)), up(np.ones(2 if repeated else 3))])
    return signals.go_on_after_ctrl_c_behind_each_c_call(g, lambda g: g.all_reduce(next(arrays)))


@pytest.mark.parametrize("repeated", [False, True])
def test_ctrl_c_behind_a_c_call_leaves_nothing_locked(ranks, repeated):
    assert ranks(1).run(interrupt_all_reduces, repeated)[0] > 5
