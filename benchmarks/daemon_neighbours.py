"""What a quiet job notices of each kind of greedy one on the same daemon, under the default limits.

    python benchmarks/daemon_neighbours.py [--memory] [KIND...]

The quiet job passes one barrier after another in a process of its own. Meanwhile one rank after another
of its other groups falls silent, and it notes how long after that rank's liveness it is told.
"""

import argparse
import concurrent.futures
import contextlib
import itertools
import multiprocessing
import os
import resource
import socket
import statistics
import struct
import sys
import tempfile
import threading
import time
import urllib.request
from pathlib import Path
from types import SimpleNamespace

from pgproto import messages as m
from pgproto.framing import encode

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.support.daemon import Daemon
from tests.support.wire import Wire

LIVENESS = 1.0
MILLION = 990_000
AT_ONCE = 141_429  # keys in one request: close to --max-items


def answer(wire):
    while type(reply := wire.read()) in (m.Heartbeat, m.Inquire):
        pass
    assert reply is not None and not isinstance(reply, m.Refused), reply
    return reply


def ask(wire, message):
    wire.send(message)
    return answer(wire)


def join(wires, name):
    for rank, wire in enumerate(wires):
        wire.send(m.Join(name, m.Endpoint("host", rank, os.urandom(16), "", 1), len(wires), len(wires), rank))
    assert all(isinstance(answer(wire), m.Formed) for wire in wires)


def quiet_job(address, started, stop, results):
    def watch_deaths():
        for number in itertools.takewhile(lambda _: not stop.is_set(), itertools.count()):
            with Wire(address, "quiet") as survivor, Wire(address, "quiet", liveness=LIVENESS) as frozen:
                join([survivor, frozen], f"group-{number}")
                frozen.send(m.Heartbeat())
                silent = time.perf_counter()
                assert isinstance(answer(survivor), m.Ended)
                lateness.append(time.perf_counter() - silent - LIVENESS)

    barriers, lateness = [], []
    ranks = [Wire(address, "quiet"), Wire(address, "quiet")]
    join(ranks, "world")
    (watcher := threading.Thread(target=watch_deaths)).start()
    started.set()
    while not stop.wait(0.005):
        began = time.perf_counter()
        for rank in ranks:
            rank.send(m.Arrive(0, "", len(barriers), "0-1"))
        assert [answer(rank) for rank in ranks] == [m.Ok()] * 2
        barriers.append(time.perf_counter() - began)
    watcher.join()
    results.put((statistics.median(barriers), max(barriers), max(lateness)))


def client(daemon):
    return Wire(daemon, "greedy", liveness=600.0)


def fill(wire, **options):
    """Random keys, which are the hardest to sort and to store."""
    for _ in range(MILLION // AT_ONCE):
        ask(wire, m.Set({os.urandom(12).hex(): b"value" for _ in range(AT_ONCE)}, **options))


def wait_until_empty(wire):
    while ask(wire, m.ListJobs()).value[0]["keys"]:
        time.sleep(0.2)
    ask(wire, m.Set({"after": b""}))


def nothing(daemon):
    time.sleep(3)


def large_values(daemon):
    """Three clients rewrite and read 60 MB."""

    def rewrite(key):
        with client(daemon) as wire:
            for _ in range(3):
                ask(wire, m.Set({key: value}))
            ask(wire, m.Append(key, b"x"))
            assert len(ask(wire, m.Peek(key)).value) == len(value) + 1

    value = os.urandom(60_000_000)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        list(pool.map(rewrite, "abc"))


def many_watches(daemon):
    """1,000 watches, and one multi_set of 30,000 keys."""
    with client(daemon) as wire:
        for watch in range(1000):
            ask(wire, m.Watch(watch))
        ask(wire, m.Set({f"key-{number}": b"" for number in range(30_000)}))
        wire.send(*(m.Poll(watch, 0) for watch in range(200)))
        assert all(answer(wire).changes for _ in range(200))
        ask(wire, m.Goodbye())


def million_keys(daemon):
    """Set, listed and watched, and then deleted with their job."""
    with client(daemon) as wire, Wire(daemon, "") as admin:
        fill(wire)
        assert len(ask(wire, m.Keys()).value) > 0.8 * MILLION
        ask(wire, m.Watch(0))
        ask(admin, m.DeleteJob("greedy"))
    with client(daemon) as wire:
        ask(wire, m.Set({"after": b""}))


def expiring_keys(daemon):
    """A million keys expire or go with their client."""
    with client(daemon) as wire, client(daemon) as other:
        fill(wire, ttl=12.0, ephemeral=True)
        time.sleep(4)
        ask(wire, m.Goodbye())
        wait_until_empty(other)


def many_waiters(daemon):
    """One key wakes 300,000 waits, and 300 clients are sent 16 MB each."""
    with contextlib.ExitStack() as stack:
        wires = [stack.enter_context(client(daemon)) for _ in range(300)]
        for wire in wires:
            wire.send(*[m.Get(["small"])] * 1000, m.Get(["large"]))
            ask(wire, m.Peek("small"))
        with client(daemon) as writer:
            ask(writer, m.Set({"small": b"v", "large": bytes(16_000_000)}))
        for wire in wires:
            left = 16_000_000
            while left > 0:
                left -= len(wire.socket.recv(2**20))


def many_clients(daemon):
    """1,000 clients send 200 writes each without waiting."""
    with contextlib.ExitStack() as stack:
        wires = [stack.enter_context(client(daemon)) for _ in range(1000)]
        writes = b"".join(encode(request, m.Add("n", 1)) for request in range(1000, 1200))
        for wire in wires:
            wire.socket.sendall(writes)
        for wire in wires:
            for _ in range(200):
                answer(wire)


def large_reports(daemon):
    """64 ranks send reports of nearly 1 MiB while the status is asked for, and then disagree."""
    with contextlib.ExitStack() as stack:
        wires = [stack.enter_context(client(daemon)) for _ in range(64)]
        join(wires, "world")
        steps = [m.Step(f"lane {lane}", 1, {"operation": "barrier"}, "a.py:1", 1.0) for lane in range(10_000)]
        report = encode(0, m.Report(0, steps[:2000], steps[2000:]))
        assert 0.7 * 2**20 < len(report) < 2**20
        for wire in wires:
            wire.socket.sendall(report)
        for wire in wires:
            ask(wire, m.Heartbeat())
        for route in ("status", "status?job=greedy", "metrics"):
            urllib.request.urlopen(f"http://{daemon.host}:{daemon.port}/{route}").read()
        ask(wires[0], m.Fault(0, "timeout", "x" * 1_000_000, steps[0]))


def torch_keys(daemon):
    """Stock torch's protocol sets, awaits and lists a million keys."""

    def text(data):
        return struct.pack("<q", len(data)) + data

    with socket.create_connection((daemon.host, daemon.port)) as sock, sock.makefile("rb") as replies:
        sock.sendall(bytes.fromhex("00cef7853c"))
        for _ in range(MILLION // 123_750):
            keys = [text(os.urandom(12).hex().encode()) for _ in range(123_750)]
            sock.sendall(struct.pack("<Bq", 11, len(keys)) + b"".join(key + text(b"v") for key in keys))
            sock.sendall(struct.pack("<Bq", 6, len(keys)) + b"".join(keys))
            assert replies.read(1) == b"\0"
        sock.sendall(b"\x11")
        assert len(replies.read(8 + 32 * MILLION)) == 8 + 32 * MILLION


KINDS = [
    nothing,
    large_values,
    many_watches,
    million_keys,
    expiring_keys,
    many_waiters,
    many_clients,
    large_reports,
    torch_keys,
]


def measure(greedy, durable):
    processes = multiprocessing.get_context("spawn")
    started, stop, results = processes.Event(), processes.Event(), processes.Queue()
    with tempfile.TemporaryDirectory(dir=".") as folder:  # /tmp may be in memory
        flags = ["--state", f"{folder}/state.db"] if durable else []
        with Daemon("--log-level", "error", *flags) as daemon:
            address = SimpleNamespace(host=daemon.host, port=daemon.port)
            quiet = processes.Process(target=quiet_job, args=(address, started, stop, results), daemon=True)
            quiet.start()
            assert started.wait(60)
            began = time.perf_counter()
            greedy(daemon)
            took = time.perf_counter() - began
            time.sleep(1)
            stop.set()
            return took, *results.get(timeout=60)


def main():
    kinds = {kind.__name__: kind for kind in KINDS}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("kinds", nargs="*", help=f"of {', '.join(kinds)} (default: all)")
    parser.add_argument("--memory", action="store_true", help="run the daemon without --state")
    options = parser.parse_args()
    if unknown := set(options.kinds) - set(kinds):
        parser.error(f"there is no kind {unknown.pop()!r}")
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    print("| greedy job | it takes, s | barrier, median, ms | slowest, ms | a death is late by, ms |")
    print("|---|---|---|---|---|")
    for name in options.kinds or kinds:
        took, *times = measure(kinds[name], not options.memory)
        print(f"| {name} | {took:.1f} | {' | '.join(f'{1000 * each:.1f}' for each in times)} |", flush=True)


if __name__ == "__main__":
    main()
