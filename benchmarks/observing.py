"""What it costs to watch a job, and how good the verdict on stragglers is.

    python benchmarks/observing.py [ring] [daemon] [verdict]

ring: an all-reduce of 8 bytes on two ranks, in turns on a group that records and on one that does not.
daemon: 10,000 connections that report as real ranks do, with one rank of each group late. The daemon's CPU is
taken over 25 s, after which the verdicts are counted. Then a launcher for each 8 ranks stops its job.
verdict: real jobs with steps of 20 ms, and whom the status names, looked at five times a second.
"""

import asyncio
import collections
import contextlib
import dataclasses
import itertools
import multiprocessing
import os
import resource
import statistics
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import uvloop
from status_stall import ping

import pgcomm
from pgcomm._membership import timeline
from pgcomm._membership.pace import STARTS_PER_SECOND
from pgcomm._runtime.ring import Ring
from pgproto import messages as m
from pgproto.framing import NO_LIMIT, PREAMBLE, Decoder, encode

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.server.web.browsing import status
from tests.support.daemon import Daemon
from tests.support.jobs import launched
from tests.support.steps import Simulation, late

PROCESSES = multiprocessing.get_context("spawn")
RANKS, PER_HOST = 10_000, 8
CALLS, TURNS = 10_000, 200


class NoRing(Ring):
    def __init__(self, native):
        super().__init__(type(native)())  # it is given to an engine that never runs


async def time_ring(url, rank):
    terms = {"job": "ring", "rank": rank, "size": 2}
    async with pgcomm.join(url, name="with", **terms) as recording:
        timeline.Ring = NoRing
        async with pgcomm.join(url, name="without", **terms) as plain:
            x, times = np.zeros(2, np.float32), {recording: [], plain: []}
            for _, g in itertools.product(range(TURNS), times):
                began = time.perf_counter()
                for _ in range(CALLS):
                    await g.all_reduce(x)
                times[g].append((time.perf_counter() - began) / CALLS * 1e6)
    return map(statistics.median, times.values())


def ring_rank(url, rank):
    with_ring, without = asyncio.run(time_ring(url, rank))
    if rank == 0:
        print(
            f"an all-reduce of 8 bytes takes {with_ring:.3f} us with the ring, and {without:.3f} us without"
        )


def ring():
    with Daemon("--log-level", "error") as daemon:
        ranks = [PROCESSES.Process(target=ring_rank, args=(daemon.url, rank)) for rank in range(2)]
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join()


class Client(asyncio.Protocol):
    def __init__(self, waits=()):
        self._waits, self._decoder = list(waits), Decoder(NO_LIMIT)
        self._ids, self._replies = itertools.count(1), {}

    async def open(self, daemon, job):
        loop = asyncio.get_running_loop()
        self.transport, _ = await loop.create_connection(lambda: self, daemon.host, daemon.port)
        self.transport.write(PREAMBLE)
        await self.call(m.Hello(job, os.urandom(16), 600))
        return self

    def call(self, message):
        number = next(self._ids)
        self.transport.write(encode(number, message))
        return self._replies.setdefault(number, asyncio.get_running_loop().create_future())

    def data_received(self, data):
        self._decoder.feed(data)
        while frame := self._decoder.next_frame():
            if isinstance(question := frame.message, m.Inquire):
                report = m.Report(0, inquiry=question.inquiry, waits=self._waits if question.waits else [])
                self.transport.write(encode(0, report))
            elif frame.id and not (reply := self._replies.pop(frame.id)).done():
                reply.set_result(frame.message)

    async def keep_pace(self, rank, pace):
        await asyncio.sleep(rank / STARTS_PER_SECOND)
        while True:
            await asyncio.sleep((await self.call(pace)).interval * np.random.uniform(0.8, 1.0))


class Meter(contextlib.ExitStack):
    """The daemon's CPU time, and the longest that it keeps another client waiting."""

    def __init__(self, daemon):
        super().__init__()
        self._process, self._longest = psutil.Process(daemon.process.pid), PROCESSES.Value("d")
        bystander = PROCESSES.Process(target=ping, args=((daemon.host, daemon.port), self._longest, 0.02))
        bystander.start()
        self.callback(bystander.join)
        self.callback(bystander.kill)

    def start(self):
        self._began, self._used, self._longest.value = time.monotonic(), self._cpu(), 0.0

    def read(self):
        return time.monotonic() - self._began, self._cpu() - self._used, self._longest.value

    def _cpu(self):
        return sum(self._process.cpu_times()[:2])


async def load(daemon, meter, size):
    steps, slow = Simulation(2).steps(2000, late({1: 0.003})), size - 1
    waits = [[dataclasses.replace(steps.waits(role)[0], ranks=f"0-{slow}")] for role in (0, 1)]
    jobs = [f"job-{number}" for number in range(RANKS // size)]
    clients, joins = {}, []
    for job, rank in itertools.product(jobs, range(size)):
        client = clients[job, rank] = await Client(waits[rank == slow]).open(daemon, job)
        endpoint = m.Endpoint(f"node{rank // PER_HOST}", rank, os.urandom(16), "127.0.0.1", 1)
        joins.append(client.call(m.Join("world", endpoint, size, size, rank)))
    await asyncio.gather(*joins)

    meter.start()
    paces = [steps.pace(role) for role in (0, 1)]
    tasks = [
        asyncio.create_task(each.keep_pace(rank, paces[rank == slow])) for (_, rank), each in clients.items()
    ]
    await asyncio.sleep(25)
    elapsed, used, longest = meter.read()
    groups = [job["groups"][0] for job in (await asyncio.to_thread(status, daemon))["jobs"] if job["groups"]]
    named = sum([each["rank"] for each in group["stragglers"]] == [slow] for group in groups)
    row = f"| {len(jobs):,} of {size:,} | {used / elapsed:.1%} | {longest * 1e3:.0f} ms | {named} |"
    for task in tasks:
        task.cancel()

    launchers = [(await Client().open(daemon, job), at) for job, at in clients if at % PER_HOST == 0]

    async def stop(launcher, first, exited):
        pids = list(range(first, first + PER_HOST))
        exits = [m.Exit(pid, "was killed by SIGTERM") for pid in pids if exited]
        await launcher.call(m.Stop(f"node{first // PER_HOST}", "it got SIGTERM", pids, exits))

    meter.start()
    await asyncio.gather(*(stop(*each, False) for each in launchers))
    for client in clients.values():
        client.transport.abort()
    await asyncio.sleep(2)
    await asyncio.gather(*(stop(*each, True) for each in launchers))
    _, used, longest = meter.read()
    print(f"{row} {used:.1f} s | {longest * 1e3:.0f} ms |", flush=True)


def daemon():
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    print(
        "| groups | CPU | longest stall | right verdicts | CPU to stop | longest stall |\n" + "|---" * 6 + "|"
    )
    for size in (RANKS, 16):
        with Daemon("--log-level", "error") as server, Meter(server) as meter:
            uvloop.run(load(server, meter, size))


JOBS = {
    "4 ranks, rank 2 is 3 ms late": (4, "--late", "2=0.003"),
    "4 ranks, rank 3 is 3 ms late for rank 2 in a subgroup": (4, "--late", "3=0.003", "--pair"),
    "2 ranks that compute, rank 1 for 3 ms more": (2, "--late", "1=0.003", "--spin"),
    "4 level ranks": (4,),
    "3 level ranks that compute": (3, "--spin"),
}


def verdict():
    print("| job | first verdict | looks from then on, by who is named | cost |\n|---|---|---|---|")
    with Daemon("--log-level", "error") as server:
        for number, (title, arguments) in enumerate(JOBS.items()):
            with launched(server.url, str(number), *arguments):
                began, first, looks, costs = time.monotonic(), "never", collections.Counter(), [0.0]
                while (elapsed := time.monotonic() - began) < 12:
                    found = status(server, job=number)["jobs"][0]["groups"][0]["stragglers"]
                    if found and first == "never":
                        first, looks, costs = f"after {elapsed:.1f} s", collections.Counter(), []
                    looks[" and ".join(f"rank {each['rank']}" for each in found) or "nobody"] += 1
                    costs += [each["cost"] for each in found]
                    time.sleep(0.2)
            named = ", ".join(f"{who} {count}" for who, count in looks.most_common())
            print(f"| {title} | {first} | {named} | {statistics.median(costs):.0%} |", flush=True)


if __name__ == "__main__":
    parts = {"ring": ring, "daemon": daemon, "verdict": verdict}
    for name in sys.argv[1:] or parts:
        parts[name]()
