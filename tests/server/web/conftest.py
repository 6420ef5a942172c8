import pytest

from tests.server.web.browsing import TOKEN_FILE
from tests.server.web.chromium import open_page
from tests.support.daemon import Daemon


@pytest.fixture(scope="session")
def locked(tmp_path_factory):
    """A daemon that asks for tokens."""
    path = tmp_path_factory.mktemp("tokens") / "tokens"
    path.write_text(TOKEN_FILE)
    with Daemon("--token-file", str(path)) as daemon:
        yield daemon


@pytest.fixture
def page():
    """A browser for each test: Playwright keeps a loop running, which would break async tests meanwhile."""
    with open_page() as opened:
        yield opened
