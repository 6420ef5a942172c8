"""A procedure that is cancelled, however early, or hit by Ctrl-C, ends the generation."""

import asyncio
import signal

import numpy as np
import pytest

import pgcomm


async def cancel_before_the_first_step(g, procedure):
    state = {"w": np.ones(3)}
    sync = await pgcomm.gradient_sync(g, state)
    if g.rank:
        await g.recv(np.zeros(1), 0, timeout=5)
    sync.ready("w", state["w"])
    begin = {
        "finish": sync.finish,
        "gradient_sync": lambda: pgcomm.gradient_sync(g, state),
        "broadcast_state": lambda: pgcomm.broadcast_state(g, state),
    }
    task = asyncio.create_task(begin[procedure]())
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    await g.barrier()


@pytest.mark.parametrize("procedure", ["finish", "gradient_sync", "broadcast_state"])
def test_a_cancel_before_the_first_step_ends_the_generation(ranks, procedure):
    for error in ranks(2).errors(cancel_before_the_first_step, procedure):
        assert isinstance(error, pgcomm.PeerError) and error.ranks == [0] and "cancelled" in str(error)


def press_ctrl_c_in_finish(g):
    sync = pgcomm.blocking.gradient_sync(g, {"w": np.ones(3)})
    if g.rank:
        g.recv(np.zeros(1), 0)
    sync.ready("w", np.ones(3))
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.5)
        sync.finish()
    finally:
        signal.signal(signal.SIGALRM, previous)


def test_ctrl_c_in_a_blocking_finish_stays_a_keyboard_interrupt(ranks):
    ours, peers = ranks(2).errors(press_ctrl_c_in_finish)
    assert isinstance(ours, KeyboardInterrupt) and isinstance(peers, pgcomm.PeerError)
