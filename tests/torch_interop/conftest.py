import pytest

from tests.support.ranks import Process
from tests.torch_interop import forking

# torch looks up the name of each address that it connects to, which would ask a name server.
LOCAL = {"RES_OPTIONS": "attempts:0", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


@pytest.fixture(autouse=True)
def stay_on_this_machine(monkeypatch):
    for name, value in LOCAL.items():
        monkeypatch.setenv(name, value)


@pytest.fixture(scope="session")
def warm_process():
    with Process(env=LOCAL) as process:
        yield process


@pytest.fixture
def run(warm_process, tmp_path_factory):
    """`run(function, size, *arguments)` gives what `function(rank, ...)` returned or raised in each rank."""

    def run(function, size, *arguments, **options):
        directory = tmp_path_factory.mktemp("ranks")
        return warm_process.call(forking.run, function, size, arguments, directory, **options)

    return run
