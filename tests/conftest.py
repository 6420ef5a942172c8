import asyncio
import contextlib
import functools
import inspect
import itertools
import os

import hypothesis
import pytest

from tests.support import leaks
from tests.support.daemon import Daemon
from tests.support.ranks import Process, Ranks

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=60
)
hypothesis.settings.load_profile("seeded")

for name in list(os.environ):
    if name.startswith(("PGCOMM_", "PGSERVER_")) or name in ("RANK", "WORLD_SIZE", "LOCAL_RANK"):
        del os.environ[name]

_jobs = itertools.count()


@pytest.fixture(autouse=True)
def _nothing_is_left():
    with leaks.watched():
        yield


class _SharedFixtures:
    """A test may be the first to ask for one. It is a plugin, since the session skips this file's hooks."""

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef):
        with leaks.kept(fixturedef.scope != "function"):
            return (yield)


def pytest_configure(config):
    config.pluginmanager.register(_SharedFixtures())


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    if inspect.iscoroutinefunction(test := item.obj):

        @functools.wraps(test)
        async def watched(**arguments):
            with leaks.tasks_watched(asyncio.get_running_loop()):
                await test(**arguments)

        item.obj = watched
    return (yield)


@pytest.fixture(scope="session")
def daemon():
    """A daemon that tests share, each with a job of its own."""
    with Daemon() as shared:
        yield shared
        assert shared.process.poll() is None


@pytest.fixture
def url(daemon):
    return daemon.url


@pytest.fixture
def job():
    return f"job-{next(_jobs)}"


@pytest.fixture
def spawn():
    """Makes processes that are killed when the test ends."""
    with contextlib.ExitStack() as stack:
        yield lambda **options: stack.enter_context(Process(**options))


@pytest.fixture
def ranks(url, spawn):
    """`ranks(4)` gives four fresh processes that can run a function as a group."""
    return lambda size, **options: Ranks(url, [spawn(**options) for _ in range(size)])
