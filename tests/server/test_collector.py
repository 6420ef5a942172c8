"""The cycle collector leaves a large heap alone, but not for ever."""

import asyncio
import gc

import pytest

from pgserver.cli import collector


@pytest.fixture
def own_collector(monkeypatch):
    monkeypatch.setattr(collector, "REVIEW", 0)
    monkeypatch.setattr(collector, "SLOW", 0)
    threshold, callbacks = gc.get_threshold(), list(gc.callbacks)
    gc.collect()
    yield
    gc.callbacks[:] = callbacks
    gc.set_threshold(*threshold)
    gc.unfreeze()


async def test_survivors_of_a_slow_collection_are_left_out_until_the_jobs_hold_half_as_much(own_collector):
    held = [100]
    running = asyncio.create_task(collector.Collector(lambda: held[0]).run())
    await asyncio.sleep(0)
    gc.collect()
    gc.callbacks.pop()
    for held[0], frozen in [(100, True), (200, True), (101, True), (100, False)]:
        for _ in range(3):
            await asyncio.sleep(0)
        assert bool(gc.get_freeze_count()) == frozen
    running.cancel()
