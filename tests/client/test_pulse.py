"""A process that holds the GIL is alive. One that is stopped, killed or cut off is still not."""

import ctypes
import os
import signal
import socket
import subprocess
import sys
import sysconfig
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import trustme

import pgcomm
from pgcomm._native import core
from pgproto import messages as m
from pgproto.framing import PREAMBLE, encode
from pgproto.pulse import MAGIC
from tests.support.daemon import Daemon, Restartable
from tests.support.proxy import Proxy
from tests.support.ranks import Ranks, say

needs_a_gil = pytest.mark.skipif(bool(sysconfig.get_config_var("Py_GIL_DISABLED")), reason="there is no GIL")
LIVENESS = 1.5


def hold_the_gil(seconds):
    ctypes.PyDLL(None).sleep(seconds)


def sum_around_a_stall(g, seconds):
    g.all_reduce(np.ones(3))
    say()
    if g.rank == 1:
        hold_the_gil(seconds)
    g.barrier()
    return g.all_reduce(np.ones(3)).tolist()


def stall(group, seconds, **join):
    group.start(sum_around_a_stall, seconds, **{"liveness": LIVENESS} | join)
    for process in group:
        process.hear()


@pytest.mark.parametrize("tls", [False, True])
def test_a_rank_that_holds_the_gil_is_alive(spawn, tmp_path, tls):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "both.pem")
    with Daemon(*["--tls-cert", tmp_path / "both.pem"] * tls) as daemon:
        group = Ranks(daemon.url, [spawn(env={"PGCOMM_TLS_CA": str(tmp_path / "ca.pem")}) for _ in range(2)])
        stall(group, 4)
        assert [process.result() for process in group] == [[2, 2, 2]] * 2


@needs_a_gil
def test_a_rank_that_stays_stuck_is_named_by_the_status_and_the_timeout(ranks):
    group = ranks(2)
    stall(group, 600, timeout=4)
    status = [sys.executable, "-m", "pgcomm", "status", "--url", group.url, "--job", group.job]
    shown = subprocess.run(status, capture_output=True, text=True, timeout=60).stdout
    error = group[0].error()
    assert (type(error), error.ranks) == (pgcomm.GroupTimeout, [1])
    for text in (shown, str(error)):
        assert f"pid {group[1].pid}) does not answer (it is alive, but a call holds its GIL)" in text


def test_a_duplicate_does_not_take_the_place_of_a_rank_that_holds_the_gil(ranks):
    group = ranks(2)
    stall(group, 600, liveness=600)
    with pytest.raises(pgcomm.JoinError, match=str(group[1].pid)):
        pgcomm.blocking.join(group.url, job=group.job, rank=1, size=2, join_timeout=20)


def test_a_rank_that_is_stopped_while_it_holds_the_gil_is_dead(ranks):
    group = ranks(2)
    stall(group, 600)
    time.sleep(LIVENESS)  # by now only its pulse keeps it alive
    group[1].signal(signal.SIGSTOP)
    error = group[0].error()
    assert (type(error), error.ranks) == (pgcomm.PeerError, [1])
    assert "silent for 1.5 s" in str(error)


def own_keys_and_stall(urls, job, seconds):
    stores = [pgcomm.blocking.connect(url, job=job, liveness=LIVENESS) for url in urls]
    for number, store in enumerate(stores):
        store.set(f"mine/{number}", b"!", ephemeral=True)
    if not (child := os.fork()):  # the child's end must not end the parent's pulse
        pgcomm.blocking.connect(urls[0], job=job).close()
        os._exit(0)
    os.waitpid(child, 0)
    say()
    hold_the_gil(seconds)
    return [store.peek(f"mine/{number}") for number, store in enumerate(stores)]


def test_ephemeral_keys_stay_at_every_daemon_even_through_a_restart(spawn, url, job, tmp_path):
    with Restartable("--state", tmp_path / "state") as restarted, Daemon() as other:
        owner = spawn()
        owner.start(own_keys_and_stall, [url, other.url, url, restarted.url], job, 5)
        owner.hear()
        restarted.restart()
        assert owner.result() == [b"!"] * 4


@pytest.mark.parametrize("fate", ["killed", "cut off"])
def test_ephemeral_keys_go_when_the_pulse_does(spawn, daemon, job, fate):
    with Proxy(daemon.host, daemon.port) as proxy, pgcomm.blocking.connect(daemon.url, job=job) as store:
        owner = spawn()
        owner.start(own_keys_and_stall, [proxy.url], job, 600)
        owner.hear()
        changes = store.watch("mine/")
        assert next(changes) == ("mine/0", b"!")
        if fate == "killed":
            owner.kill()
        else:
            proxy.drop_requests = proxy.drop_replies = True
        assert next(changes) == ("mine/0", None)


async def flood(url, job):
    async with pgcomm.connect(url, job=job, liveness=LIVENESS) as store:
        await store.set("mine", b"!", ephemeral=True)
        for work in [store.add("n") for _ in range(30_000)]:
            await work
        return await store.peek("mine"), await store.get("n")


def test_a_flood_of_requests_starves_no_heartbeat(spawn, url, job):
    assert spawn().call(flood, url, job) == (b"!", b"30000")


def pulse_threads(url, job):
    def count():
        names = [Path(f"/proc/self/task/{each.id}/comm").read_text() for each in psutil.Process().threads()]
        return names.count("pgcomm-pulse\n")

    stores = [pgcomm.blocking.connect(url, job=job) for _ in range(3)]
    during = count()
    for store in stores:
        store.close()
    return during, count()


def test_one_thread_serves_all_sessions_and_ends_with_the_last(spawn, url, job):
    assert spawn().call(pulse_threads, url, job) == (1, 0)


def connect_and_stall(url):
    pgcomm.blocking.connect(url, job="job", liveness=LIVENESS)
    hold_the_gil(1)


@needs_a_gil
def test_a_daemon_that_gives_no_key_gets_no_pulse(spawn):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        client = spawn()
        client.start(connect_and_stall, f"127.0.0.1:{listener.getsockname()[1]}")
        with listener.accept()[0] as connection:
            connection.sendall(PREAMBLE + encode(1, m.Welcome("instance", "0.1.0", 2**20)))
            client.result()
            listener.setblocking(False)
            with pytest.raises(BlockingIOError):
                listener.accept()


def test_the_thread_is_silent_between_beats_and_no_lost_host_holds_it_up():
    with socket.create_server(("127.0.0.1", 0)) as listener, socket.socket() as lost:
        lost.bind(("127.0.0.1", 0))
        lost.listen(0)
        message = os.urandom(2**23)  # more than the sockets hold
        targets = tuple(("127.0.0.1", str(each.getsockname()[1]), message) for each in (lost, listener, lost))
        pulse = core.Pulse(1.0, targets)
        try:
            listener.settimeout(0.05)
            for _ in range(30):
                pulse.beat()
                with pytest.raises(TimeoutError):
                    listener.accept()
            listener.settimeout(30)
            with listener.accept()[0] as connection, connection.makefile("rb") as received:
                assert received.read() == message
        finally:
            pulse.close()


@pytest.mark.parametrize(
    "period, targets, error",
    [
        (float("nan"), (), OSError),
        (1, (("localhost", "1", b""),), OSError),
        (1, (("127.0.0.1", 1, b""),), TypeError),
        (1, (None,), TypeError),
    ],
)
def test_bad_arguments_are_refused(period, targets, error):
    with pytest.raises(error):
        core.Pulse(period, targets)


@pytest.mark.parametrize("data", [MAGIC[:2], b"\xc2 garbage", MAGIC + bytes(16 * 50_000 + 3)], ids=len)
def test_the_daemon_answers_no_pulse_and_outlives_bad_ones(daemon, job, data):
    with socket.create_connection((daemon.host, daemon.port), timeout=30) as connection:
        connection.sendall(data)
        connection.shutdown(socket.SHUT_WR)
        assert connection.recv(1) == b""
    with pgcomm.blocking.connect(daemon.url, job=job) as store:
        assert store.add("n") == 1
