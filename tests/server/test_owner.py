"""A daemon without tokens serves only the user who started it."""

import os
import signal
import socket
import struct
import subprocess
import sys

import pytest

from pgproto import messages as m
from pgproto.framing import PREAMBLE, encode
from pgserver.net import peer_user
from pgserver.protocols.torchstore.wire import MAGIC, Op
from tests.support.daemon import Daemon, refusal_to_start
from tests.support.wire import Wire

STRANGER = 54321
HELLO = PREAMBLE + encode(1, m.Hello("", b"s" * 16))
TORCH_PING = struct.pack("<BIB", Op.VALIDATE, MAGIC, Op.PING) + b"PING"

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="it needs to act as another user")

_ASK = """
import os, socket, sys, encodings.idna
os.setuid(int(sys.argv[1]))
with socket.create_connection((sys.argv[2], int(sys.argv[3])), timeout=60) as connection:
    connection.sendall(sys.stdin.buffer.read())
    if sys.argv[4] == "wait":
        connection.shutdown(socket.SHUT_WR)
        sys.stdout.buffer.write(connection.makefile("rb").read())
"""


def ask_as(user, host, port, request, then="wait"):
    command = [sys.executable, "-c", _ASK, str(user), host, str(port), then]
    return subprocess.run(command, input=request, stdout=subprocess.PIPE, check=True, timeout=60).stdout


def get(path):
    return f"GET {path} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode()


def served(user, daemon, torch_port):
    def ask(request, port=daemon.port):
        return ask_as(user, daemon.host, port, request)

    assert all(ask(get(probe)).startswith(b"HTTP/1.1 200") for probe in ("/healthz", "/readyz"))
    return {
        "native": b"welcome" in ask(HELLO),
        "metrics": ask(get("/metrics")).startswith(b"HTTP/1.1 200"),
        "status": ask(get("/status")).startswith(b"HTTP/1.1 200"),
        "torch": ask(TORCH_PING) == b"PING",
        "torch port": ask(TORCH_PING, torch_port) == b"PING",
    }


@pytest.mark.parametrize("flags", [[], ["--allow-anonymous"]])
def test_another_user_is_refused_on_every_protocol_unless_all_are_allowed(flags):
    with Daemon("--torch-ports", "0", *flags, stderr=subprocess.PIPE) as daemon, daemon.process.stderr as log:
        torch_port = int(log.readline().partition(" port ")[2].partition(",")[0])
        assert set(served(0, daemon, torch_port).values()) == {True}
        assert set(served(STRANGER, daemon, torch_port).values()) == {bool(flags)}


def test_the_refusal_says_what_to_do(daemon):
    for request in (HELLO, get("/status")):
        assert b"only the user who started it" in (
            reply := ask_as(STRANGER, daemon.host, daemon.port, request)
        )
        assert b"--allow-anonymous" in reply


def test_another_user_who_has_hung_up_already_is_not_taken_for_root():
    with Daemon() as daemon, Wire(daemon, "job") as owner:
        owner.ask(m.Set({"k": b"v"}))
        daemon.process.send_signal(signal.SIGSTOP)
        ask_as(STRANGER, daemon.host, daemon.port, HELLO + encode(2, m.DeleteJob("job")), then="close")
        daemon.process.send_signal(signal.SIGCONT)
        with Wire(daemon, "job") as later:
            assert later.ask(m.Peek("k")) == m.Ok(b"v")


def test_a_torch_port_beyond_loopback_needs_tokens_or_the_flag():
    apart = ["unshare", "--net"]
    if subprocess.run([*apart, "true"], capture_output=True).returncode:
        pytest.skip("it needs a network namespace")
    assert "--allow-anonymous" in refusal_to_start("--torch-ports", "0.0.0.0:0", prefix=apart)


@pytest.mark.parametrize("find", [peer_user.peer_user, peer_user._search_table])
@pytest.mark.parametrize(
    ("listen", "dial"), [("127.0.0.1", "127.0.0.1"), ("::1", "::1"), ("127.0.0.1", "::ffff:127.0.0.1")]
)
def test_the_user_of_a_socket_is_found_until_it_is_closed(find, listen, dial):
    try:
        listener = socket.create_server(
            (listen, 0), family=socket.AF_INET6 if ":" in listen else socket.AF_INET
        )
        client = socket.create_connection((dial, listener.getsockname()[1]))
    except OSError:
        pytest.skip("it needs IPv6")
    with listener, client, listener.accept()[0] as accepted:
        ends = accepted.getpeername()[:2], accepted.getsockname()[:2]
        os.fchown(client.fileno(), STRANGER, -1)
        assert find(*ends) == STRANGER
        client.close()
        assert find(*ends) is None
