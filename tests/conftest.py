import itertools
import os

import hypothesis
import pytest

from tests.support.daemon import Daemon

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=60
)
hypothesis.settings.load_profile("seeded")

for name in list(os.environ):
    if name.startswith("PGCOMM_") or name in ("RANK", "WORLD_SIZE", "LOCAL_RANK"):
        del os.environ[name]

_jobs = itertools.count()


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
