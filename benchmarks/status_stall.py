"""How long a status or a scrape keeps the daemon from its other clients.

One group waits for one straggler. Another process sends the daemon one request after another, and
notes the longest that it waited while each route was fetched.

    python benchmarks/status_stall.py [RANKS...]
"""

import multiprocessing
import os
import socket
import statistics
import sys
import time
import urllib.request
from pathlib import Path

from pgproto import messages as m
from pgproto.framing import PREAMBLE, encode

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.support.daemon import Daemon
from tests.support.scripted_ranks import ScriptedGroup

ROUTES = ("/healthz", "/status", "/status?job=big", "/metrics")
ROUNDS = 5


def ping(address, longest, pause=0.001):
    with socket.create_connection(address) as connection:
        connection.sendall(PREAMBLE + encode(1, m.Hello("bystander", os.urandom(16))))
        time.sleep(0.5)
        connection.recv(4096)
        while True:
            began = time.perf_counter()
            connection.sendall(encode(2, m.Heartbeat()))
            connection.recv(4096)
            longest.value = max(longest.value, time.perf_counter() - began)
            time.sleep(pause)


def measure(daemon, route, longest):
    time.sleep(0.6)  # so that the ranks' reports are old, and are asked for again
    longest.value = 0.0
    with urllib.request.urlopen(f"http://{daemon.host}:{daemon.port}{route}") as response:
        size = len(response.read())
    time.sleep(0.02)
    return longest.value, size


def main():
    processes = multiprocessing.get_context("spawn")
    print("| ranks | route | longest stall, median | response |\n|---|---|---|---|")
    for ranks in map(int, sys.argv[1:] or (1000, 10000)):
        with Daemon() as daemon, ScriptedGroup(daemon, "big", ranks) as group:
            group.hold_up([ranks // 2], depth=8)
            longest = processes.Value("d")
            bystander = processes.Process(
                target=ping, args=((daemon.host, daemon.port), longest), daemon=True
            )
            bystander.start()
            for route in ROUTES:
                stalls, sizes = zip(*(measure(daemon, route, longest) for _ in range(ROUNDS)), strict=True)
                print(f"| {ranks} | {route} | {statistics.median(stalls) * 1e3:.0f} ms | {sizes[-1]} bytes |")
            bystander.kill()
            bystander.join()


if __name__ == "__main__":
    main()
