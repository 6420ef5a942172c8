import pytest

from tests.server.web.browsing import TOKEN_FILE
from tests.support.daemon import Daemon


@pytest.fixture(scope="session")
def locked(tmp_path_factory):
    """A daemon that asks for tokens."""
    path = tmp_path_factory.mktemp("tokens") / "tokens"
    path.write_text(TOKEN_FILE)
    with Daemon("--token-file", str(path)) as daemon:
        yield daemon
