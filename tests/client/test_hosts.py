"""Groups that span several hosts, with shared memory inside each and TCP between them."""

import ctypes
import socket

import numpy as np
import psutil
import pytest

from tests.support.conformance import MOVING, REDUCING, conform
from tests.support.daemon import Daemon
from tests.support.network import Network, needs_namespaces
from tests.support.ranks import Ranks

pytestmark = needs_namespaces

CLONE_NEWUTS = 0x04000000


@pytest.fixture(scope="module")
def network():
    with Network(3) as made, Daemon("--allow-anonymous", listen="[::]:0", prefix=made.prefix(0)) as daemon:
        made.port = daemon.port
        yield made


def take_a_loopback_name():
    assert ctypes.CDLL(None).unshare(CLONE_NEWUTS) == 0
    socket.sethostname("localhost")


async def conform_and_list_links(g, seeds):
    assert await conform(g, seeds, largest=2**20) == {*REDUCING, *MOVING}
    for op, expected in [("sum", g.size), ("avg", 1)]:  # over one segment of the ring
        assert (await g.all_reduce(np.ones(2**21 + 3), op) == expected).all()
    with open("/proc/self/maps") as maps:
        shares_memory = "memfd:pgcomm" in maps.read()
    peers = {
        each.raddr.ip.removeprefix("::ffff:") for each in psutil.Process().net_connections() if each.raddr
    }
    await g.barrier()
    return shares_memory, peers


@pytest.mark.parametrize(
    ("family", "placement"), [("ipv4", [0, 0, 1, 1, 2, 2]), ("ipv6", [1, 0, 1, 2, 1]), ("name", [0, 1, 0, 1])]
)
def test_every_operation_agrees_with_numpy(network, spawn, family, placement):
    addresses = network.ipv6 if family == "ipv6" else network.ipv4
    group = []
    for host in placement:
        name = "localhost" if family == "name" and host == 0 else addresses[0]
        url = f"[{name}]:{network.port}" if ":" in name else f"{name}:{network.port}"
        group.append(spawn(namespace=network.hosts[host], env={"PGCOMM_URL": url}))
        group[-1].call(take_a_loopback_name)
    results = Ranks(None, group).run(conform_and_list_links, range(100))
    for host, (shares_memory, peers) in zip(placement, results, strict=True):
        assert shares_memory == (placement.count(host) > 1)
        assert peers >= {addresses[other] for other in placement if other != host}


async def reduce_once(g):
    await g.all_reduce(np.ones(1))


def test_a_wrong_advertised_address_is_named(network, spawn):
    env = {"PGCOMM_ADVERTISE": network.ipv4[0]}
    group = Ranks(
        f"{network.ipv4[0]}:{network.port}", [spawn(namespace=host, env=env) for host in network.hosts[1:]]
    )
    for error in group.errors(reduce_once):
        assert (type(error).__name__, error.ends) == ("TransportError", [0, 1])
        assert f"cannot connect to {network.ipv4[0]}:" in str(error) and "PGCOMM_ADVERTISE" in str(error)


def test_a_connection_that_only_one_end_believes_in_is_found_out(network, spawn):
    group = Ranks(f"{network.ipv4[0]}:{network.port}", [spawn(namespace=host) for host in network.hosts[1:]])
    network.block(1, [2], spared="syn")
    try:
        errors = group.errors(reduce_once, liveness=3, timeout=600)
    finally:
        network.heal(1)
    assert [(type(error).__name__, error.ends) for error in errors] == [("TransportError", [0, 1])] * 2
