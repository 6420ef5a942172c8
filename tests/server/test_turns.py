"""One job's long work holds up no other job, and does not pass for silence in its own."""

import itertools
import select

import pytest

import pgcomm
from pgproto import messages as m
from pgserver.cli import machine
from tests.support.daemon import Daemon
from tests.support.wire import Wire

KEYS = {f"key {number}": b"" for number in range(100_000)}


def answer(wire):
    return next(reply for reply in iter(wire.read, None) if reply != m.Heartbeat())


def answers_meanwhile(greedy, quiet):
    """How many requests of the quiet job are answered, in order, before the greedy one is."""
    for count in itertools.count():
        if select.select([greedy.socket], [], [], 0)[0]:
            return count
        assert quiet.ask(m.Barrier("b", 1)) == m.Ok()


@pytest.mark.parametrize(
    "request_", [m.Keys("none"), m.Watch(1), m.DeleteJob("greedy")], ids=lambda each: each.kind
)
def test_a_short_request_that_makes_long_work_takes_turns_with_other_jobs(request_):
    with Daemon() as daemon, Wire(daemon, "greedy") as greedy, Wire(daemon, "quiet") as quiet:
        for batch in range(3):
            assert greedy.ask(m.Set({f"{batch} {key}": b"" for key in KEYS})) == m.Ok()
        with Wire(daemon, "" if isinstance(request_, m.DeleteJob) else "greedy") as asker:
            asker.send(request_)
            assert answers_meanwhile(asker, quiet) > 3
            assert isinstance(answer(asker), m.Ok)


def test_a_long_request_takes_effect_at_one_moment(daemon, job):
    with Wire(daemon, job) as writer, Wire(daemon, job) as reader:
        writer.send(m.Set(KEYS))
        while (ends := (reader.ask(m.Peek("key 0")), reader.ask(m.Peek("key 99999"))))[0] == m.Ok():
            pass
        assert ends == (m.Ok(b""), m.Ok(b"")) and writer.read() == m.Ok()


def test_a_client_whose_own_job_keeps_the_daemon_busy_neither_lapses_nor_reconnects(job):
    with Daemon() as daemon, pgcomm.blocking.connect(daemon.url, job=job, liveness=0.9) as store:
        store.set("mine", b"", ephemeral=True)
        with Wire(daemon, job) as greedy, Wire(daemon) as scraper:
            for watch in range(400):
                greedy.ask(m.Watch(watch, "key"))
            greedy.ask(m.Set(dict(itertools.islice(KEYS.items(), 30_000))))
            greedy.ask(m.Goodbye())  # its watches take seconds to close
            assert store.peek("mine") == b""
            scraper.socket.sendall(b"GET /metrics HTTP/1.0\r\n\r\n")
            assert b"pgserver_connections_accepted_total 3.0" in scraper.socket.makefile("rb").read()


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/a/b\n", {"a/b/memory.max": "max\n", "a/memory.max": "1000\n"}),
        ("0::/\n", {"memory.max": "1000\n"}),
        ("3:cpu:/\n2:memory:/docker/unseen\n", {"memory/memory.limit_in_bytes": "1000\n"}),
    ],
)
def test_the_memory_of_a_container_is_its_limit(tmp_path, membership, files):
    for name, content in (files | {"cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    assert machine.memory(tmp_path, tmp_path / "cgroup") == 1000
    assert machine.memory(tmp_path, tmp_path / "absent") > 2**28
