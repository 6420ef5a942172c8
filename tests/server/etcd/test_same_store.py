"""The store's own tests, against a daemon on etcd. The largest value is in test_storage.py."""

import pytest

from tests.client.test_store import *  # noqa: F403
from tests.support.daemon import Daemon
from tests.support.etcd import new_prefix

del test_the_largest_value_passes_and_a_larger_one_is_refused  # noqa: F821
del test_a_client_may_start_before_the_daemon_and_says_so_if_none_comes  # noqa: F821


@pytest.fixture(scope="module")
def daemon(etcd):
    with Daemon("--etcd", etcd.url, "--etcd-prefix", new_prefix()) as daemon:
        yield daemon
