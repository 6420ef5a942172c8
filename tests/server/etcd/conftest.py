import pytest

from tests.support.etcd import ETCD, Etcd, new_prefix


@pytest.fixture(scope="session")
def etcd(tmp_path_factory):
    """Three members that tests share, each with a prefix of its own. Leave them running."""
    if ETCD is None:
        pytest.skip("etcd is not installed")
    with Etcd(tmp_path_factory.mktemp("etcd")) as cluster:
        yield cluster


@pytest.fixture
def prefix():
    return new_prefix()
