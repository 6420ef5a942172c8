"""The daemon as a process: flags, signals, logs, and clients that misbehave."""

import contextlib
import json
import os
import resource
import signal
import socket
import subprocess

import psutil
import pytest

import pgcomm
from pgproto import messages as m
from pgproto.framing import PREAMBLE, encode
from pgserver.cli.flags import _parser, parse_flags
from tests.support.daemon import Daemon, refusal_to_start
from tests.support.wire import Wire

MIB = 2**20


def memory(daemon):
    return psutil.Process(daemon.process.pid).memory_info().rss


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_ends_it_cleanly_and_each_log_line_is_json(number):
    flags = {"env": os.environ | {"PGSERVER_LOG_FORMAT": "JSON"}, "stderr": subprocess.PIPE}
    with Daemon(**flags) as daemon, Wire(daemon, "job") as waiter, Wire(daemon, "line\nbreak") as admin:
        waiter.send(m.Get(["never"]))
        assert admin.ask(m.DeleteJob("line\nbreak")) == m.Ok(True)
        daemon.process.send_signal(number)
        output, logs = daemon.process.communicate(timeout=60)
        assert (daemon.process.returncode, output, waiter.read()) == (0, "", None)
    entries = [json.loads(line) for line in logs.splitlines()]
    assert {entry["level"] for entry in entries} == {"info"} and entries[-1]["message"] == "stopped"


def test_a_port_in_use_is_one_line(daemon):
    assert "Address already in use" in refusal_to_start("--listen", daemon.url)


def test_a_bad_host_among_the_torch_ports_is_one_line():
    assert "--torch-ports" in refusal_to_start("--torch-ports", "::1:0")


def test_every_flag_has_a_variable_and_the_flag_wins():
    environment = {
        "PGSERVER_LISTEN": " TCP://LocalHost:7\r\n",
        "PGSERVER_MAX_VALUE": "2 MiB",
        "PGSERVER_ALLOW_ANONYMOUS": "True",
        "PGSERVER_IDLE_JOB_TIMEOUT": "inf",
        "PGSERVER_STATE": "",
        "PGSERVER_MAX_KEY": "nonsense",
        "PGSERVER_VERSION": "1.0",
    }
    options = parse_flags(["--max-key=1k"], environment)
    assert (options.listen, options.allow_anonymous, options.state) == (("localhost", 7), True, None)
    limits = options.limits
    assert (limits.max_value, limits.max_key, limits.idle_job_timeout) == (2 * MIB, 1024, float("inf"))


@pytest.mark.parametrize(
    ("argv", "environment", "complaint"),
    [
        (["--max-value", "1.5G"], {}, "not a size"),
        (["--max-value", "2G"], {}, "512MiB at most"),
        (["--max-buffered", "1M"], {}, "at least --max-value"),
        (["--max-waiters", "0"], {}, "whole number over 0"),
        (["--handshake-timeout", "nan"], {}, "number of seconds"),
        (["--listen", "::1:80"], {}, "in brackets"),
        (["--tls-key", "key"], {}, "needs --tls-cert"),
        ([], {"PGSERVER_ALLOW_ANONYMOUS": "maybe"}, "PGSERVER_ALLOW_ANONYMOUS must be true or false"),
    ],
)
def test_a_bad_flag_is_named(capsys, argv, environment, complaint):
    with pytest.raises(SystemExit):
        parse_flags(argv, environment)
    assert complaint in capsys.readouterr().err


def test_every_flag_is_documented(request):
    manual = "".join(page.read_text() for page in (request.config.rootpath / "docs").glob("*.md"))
    flags = {action.option_strings[-1] for action in _parser()._actions} - {"--help", "--version"}
    assert not {flag for flag in flags if flag not in manual}


@pytest.mark.parametrize(
    "junk",
    [
        b"\xff\xfe\xfd",
        b"\x16\x03\x01\x02\x00",
        b"\xc1PGX\0\1\0\1",
        b"\xc1PGC\0\x09\0\x09",
        PREAMBLE + b"\xff\xff\xff\xff",
        PREAMBLE + b"\0\0\0\1\xc1",
        PREAMBLE + encode(1, m.Keys()),
        PREAMBLE + encode(1, m.Hello("job", "not bytes")),
    ],
)
def test_bytes_that_are_not_the_protocol_cost_only_their_sender(daemon, job, junk):
    with Wire(daemon, job) as bystander, Wire(daemon) as sender:
        bystander.send(m.Pop("q"))
        sender.socket.sendall(junk)
        assert sender.read() is None
        assert bystander.ask(m.Push("q", b"item")).value == b"item"


def test_a_request_that_is_too_intricate_or_unknown_is_refused_and_the_connection_goes_on(daemon, job):
    nested = []
    for _ in range(40):
        nested = [nested]
    with Wire(daemon, job) as wire:
        assert "--max-nesting" in wire.ask(m.Get(nested)).message
        assert "--max-items" in wire.ask(m.Get([[]] * 400_000)).message
        wire.socket.sendall(b"\0\0\0\x09\x93\xa5later\x63\x80")
        assert wire.read().code == "unsupported"
        assert wire.ask(m.Add("n", 1)) == m.Ok(1)


def test_a_long_pipeline_is_answered_in_order(daemon, job):
    with Wire(daemon, job) as wire:
        wire.send(*[m.Add("n", 1)] * 3000)
        wire.socket.shutdown(socket.SHUT_WR)
        assert [reply.value for reply in iter(wire.read, None)] == list(range(1, 3001))


def test_clients_that_do_not_read_share_one_copy_of_a_value_and_lose_nothing():
    value = os.urandom(16 * MIB)
    with Daemon() as daemon, contextlib.ExitStack() as stack, Wire(daemon, "job") as writer:
        deaf = [stack.enter_context(Wire(daemon, "job")) for _ in range(40)]
        for wire in deaf:
            wire.send(m.Get(["k"]), m.Get(["k"]), m.Heartbeat())
            assert wire.read() == m.Ok()
        before = memory(daemon)
        assert writer.ask(m.Set({"k": value})) == m.Ok()
        for wire in deaf:
            wire.send(*[m.Peek("k")] * 1000)
        assert writer.ask(m.Peek("k")) == m.Ok(value)
        assert memory(daemon) - before < 10 * len(value)
        assert [deaf[0].read() for _ in range(3)] == [m.Ok([value]), m.Ok([value]), m.Ok(value)]


def test_frames_that_are_never_finished_make_way_for_those_that_are():
    frame = encode(2, m.Set({"k": bytes(8 * MIB)}))
    flags = ("--max-value", "8MiB", "--max-buffered", "32MiB")
    with Daemon(*flags) as daemon, contextlib.ExitStack() as stack:
        before = memory(daemon)
        stalled = [stack.enter_context(Wire(daemon, "stalled")) for _ in range(40)]
        for wire in stalled:
            with contextlib.suppress(ConnectionError):
                wire.socket.sendall(frame[:-1])
        with pgcomm.blocking.connect(daemon.url, job="other", timeout=60) as store:
            store.set("k", bytes(8 * MIB))
        assert stalled[0].read() is None
        assert memory(daemon) - before < 160 * MIB


def test_a_handshake_has_a_deadline_and_a_session_has_none():
    with Daemon("--handshake-timeout", "1") as daemon, Wire(daemon, "job") as greeted:
        with Wire(daemon) as silent, Wire(daemon) as trickling:
            trickling.socket.sendall(PREAMBLE + b"\0\0\1\0")
            assert (silent.read(), trickling.read()) == (None, None)
        assert greeted.ask(m.Heartbeat()) == m.Ok()


def few_descriptors():
    resource.setrlimit(resource.RLIMIT_NOFILE, (66, 66))


@pytest.mark.parametrize(
    ("flags", "preexec", "remedy"),
    [(["--max-connections", "2"], None, "--max-connections"), ([], few_descriptors, "ulimit -n")],
)
def test_a_client_over_the_limit_on_connections_is_told_at_once(flags, preexec, remedy):
    with Daemon(*flags, preexec_fn=preexec) as daemon, Wire(daemon, "job") as first:
        with Wire(daemon, "job") as second:
            with pytest.raises(pgcomm.LimitError, match=remedy):
                pgcomm.blocking.connect(daemon.url, job="job", timeout=60)
            assert (second.ask(m.Goodbye()), second.read()) == (m.Ok(), None)
        with Wire(daemon, "job") as third:
            assert third.ask(m.Add("n", 1)) == m.Ok(1) and first.ask(m.Add("n", 1)) == m.Ok(2)


def test_running_out_of_descriptors_is_survived():
    with Daemon() as daemon, Wire(daemon, "job") as early:
        limit = resource.prlimit(daemon.process.pid, resource.RLIMIT_NOFILE)
        resource.prlimit(daemon.process.pid, resource.RLIMIT_NOFILE, (40, limit[1]))
        with contextlib.ExitStack() as stack:
            crowd = [stack.enter_context(Wire(daemon)) for _ in range(60)]
            assert crowd[-1].read() is None
            assert early.ask(m.Add("n", 1)) == m.Ok(1)
        with pgcomm.blocking.connect(daemon.url, job="job", timeout=60) as store:
            assert store.add("n") == 2
