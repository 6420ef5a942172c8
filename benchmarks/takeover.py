"""How long clients wait for a standby, and what etcd costs beside SQLite.

    python benchmarks/takeover.py [takeovers] [barrier] [state]

Three etcd members run on loopback, with etcd's default settings.
"""

import argparse
import asyncio
import contextlib
import os
import random
import resource
import signal
import statistics
import tempfile
import time

import uvloop
from daemon import PGSERVER, Server, group_barrier, join_all, time_barriers, write_rate
from daemon import daemon as local_daemon

import pgcomm
from tests.server.web.browsing import fetch
from tests.support.daemon import Restartable
from tests.support.etcd import Etcd, new_prefix


@contextlib.asynccontextmanager
async def pair(etcd):
    """Two daemons, and a client of both with default settings."""
    flags = ("--etcd", etcd.url, "--etcd-prefix", new_prefix(), "--log-level", "error")
    with Restartable(*flags) as first, Restartable(*flags) as second:
        async with pgcomm.connect(f"{first.url},{second.url}", job="takeover") as store:
            yield (first, second), store


async def outage(etcd, daemons, store, number, members=()):
    """Seconds from the signal until the other daemon has acknowledged a write."""
    await asyncio.sleep(random.uniform(0, 0.5))  # to any point between two renewals of the lease
    count = await store.add("n", 1)
    (active,) = (daemon for daemon in daemons if fetch(daemon, "/readyz").status == 200)
    started = time.perf_counter()
    active.process.send_signal(number)
    etcd.kill(*members)
    while number == signal.SIGTERM and is_ready(active):
        pass
    assert await store.add("n", 1) == count + 1
    seconds = time.perf_counter() - started
    active.restart()
    etcd.start(*members)
    return seconds


def is_ready(daemon):
    with contextlib.suppress(OSError):
        return fetch(daemon, "/readyz").status == 200
    return False


async def takeovers(etcd, options):
    print("| the active daemon gets | median, s | longest, s |\n|---|---|---|")
    async with pair(etcd) as (daemons, store):
        for name, number, leader_too in [
            ("SIGTERM", signal.SIGTERM, False),
            ("SIGKILL", signal.SIGKILL, False),
            ("SIGSTOP", signal.SIGSTOP, False),
            ("SIGKILL, and so does etcd's leader", signal.SIGKILL, True),
        ]:
            times = [
                await outage(etcd, daemons, store, number, [etcd.leader()] * leader_too)
                for _ in range(options.rounds)
            ]
            print(f"| {name} | {statistics.median(times):.2f} | {max(times):.2f} |", flush=True)


async def state(etcd, options, mebibytes=64):
    async with pair(etcd) as (daemons, store):
        started = time.perf_counter()
        await store.set("large", os.urandom(mebibytes * 2**20))
        writing = time.perf_counter() - started
        seconds = await outage(etcd, daemons, store, signal.SIGTERM)
    print(f"A value of {mebibytes} MiB: written in {writing:.1f} s, handed over in {seconds:.1f} s")


async def barrier(etcd, options, size=1000):
    flags = ("--etcd", etcd.url, "--etcd-prefix", prefix := new_prefix())
    with local_daemon(durable=True) as sqlite, Server(*PGSERVER, *flags) as shared:
        while not etcd.under(prefix + "head"):
            await asyncio.sleep(0.05)
        for server in (sqlite, shared):
            join_all(server, size)
        times = time_barriers(
            100, sqlite=(group_barrier, sqlite.sockets), etcd=(group_barrier, shared.sockets)
        )
        rates = {"sqlite": await write_rate(sqlite), "etcd": await write_rate(shared)}
    for what, figures in [(f"A barrier of {size}, ms", times), ("Writes a second from 100 clients", rates)]:
        ratio = figures["etcd"] / figures["sqlite"]
        print(f"{what}: SQLite {figures['sqlite']:.1f}, etcd {figures['etcd']:.1f} ({ratio:.2f} times)")


def main():
    parts = {part.__name__: part for part in (takeovers, barrier, state)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(parts)} (default: all)")
    parser.add_argument("--rounds", type=int, default=4, help="of each kind of takeover")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(parts):
        parser.error(f"there is no part {unknown.pop()!r}")
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with tempfile.TemporaryDirectory(dir=".") as folder, Etcd(folder, flags=()) as etcd:
        for name in options.parts or parts:
            uvloop.run(parts[name](etcd, options))


if __name__ == "__main__":
    main()
