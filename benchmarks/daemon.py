"""One daemon under many light clients, beside a bare uvloop server and torch's TCPStore.

    python benchmarks/daemon.py [ranks] [torch] [writes] [jobs]

The clients are sockets in one process that speak each server's real protocol.
"""

import argparse
import asyncio
import contextlib
import os
import resource
import socket
import statistics
import struct
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import uvloop

from pgproto import messages as m
from pgproto.address import parse_address
from pgproto.framing import NO_LIMIT, PREAMBLE, Decoder, encode
from pgproto.schema import Ranks

PGSERVER = ["-m", "pgserver", "--listen", "127.0.0.1:0", "--log-level", "warning"]
PEERS = str(Path(__file__).with_name("daemon_peers.py"))
ACK_EVERY = 32  # as the real client does
HEARTBEAT = 9.0  # the real client's mean interval at the default liveness


class Server:
    def __init__(self, *arguments):
        self._process = subprocess.Popen([sys.executable, *arguments], stdout=subprocess.PIPE, text=True)
        self.address = tuple(parse_address(self._process.stdout.readline().split()[-1]))
        self.sockets = []

    def connect(self):
        sock = socket.create_connection(self.address)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))  # no TIME_WAIT
        return sock

    def open(self, count):
        self.sockets = [self.connect() for _ in range(count)]
        return self.sockets

    def cpu(self):
        tasks = Path(f"/proc/{self._process.pid}/task").iterdir()
        return sum(int((task / "schedstat").read_text().split()[0]) for task in tasks) / 1e9

    def megabytes(self):
        pages = int(Path(f"/proc/{self._process.pid}/statm").read_text().split()[1])
        return pages * resource.getpagesize() / 1e6

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._process.kill()
        self._process.wait()
        for sock in self.sockets:
            sock.close()


@contextlib.contextmanager
def daemon(durable):
    with tempfile.TemporaryDirectory(dir=".") as folder:  # /tmp may be in memory
        flags = ["--state", f"{folder}/state.db"] if durable else []
        with Server(*PGSERVER, *flags) as server:
            yield server


def hello(job):
    return PREAMBLE + encode(1, m.Hello(job, os.urandom(16), liveness=600.0))


def join(rank, size):
    host = f"node-{rank // 8}"
    endpoint = m.Endpoint(host, rank, os.urandom(16), "10.0.0.1", 40000, host)
    return m.Join("world", endpoint, size, size, rank, settings={"pgcomm": "0.1.0", "numpy": "2.0.0"})


def read_frames(sock, count):
    """The first `count` messages on a connection, and their bytes."""
    decoder, messages, size = Decoder(NO_LIMIT), [], 0
    while len(messages) < count:
        data = sock.recv(2**16)
        assert data, "the daemon hung up"
        size += len(data)
        decoder.feed(data)
        messages += [frame.message for frame in iter(decoder.next_frame, None)]
    return messages, size


def join_all(server, size):
    """Returns the bytes that the daemon sent."""
    for rank, sock in enumerate(server.open(size)):
        sock.sendall(hello("scale") + encode(2, join(rank, size)))
    replies = [read_frames(sock, 2) for sock in server.sockets]
    assert [messages[1].rank for messages, _ in replies] == list(range(size))
    return sum(size for _, size in replies)


def exchange(sockets, request, reply):
    for sock in sockets:
        sock.send(request)
    for sock in sockets:
        assert sock.recv(64) == reply


def group_barrier(sockets, number):
    request = 3 + number
    arrival = encode(request, m.Arrive(0, "", number, Ranks(f"0-{len(sockets) - 1}")))
    if number % ACK_EVERY == ACK_EVERY - 1:
        arrival += encode(0, m.Ack(list(range(request - ACK_EVERY, request))))
    exchange(sockets, arrival, encode(request, m.Ok()))


def bare_barrier(sockets, number):
    exchange(sockets, encode(3 + number, m.Barrier("b", len(sockets))), encode(3 + number, m.Ok()))


def torch_text(text):
    return struct.pack("<Q", len(text)) + text


def torch_add_and_wait(sockets, number):
    """torch.distributed's store barrier: all add, the last sets a key, and all wait for that."""
    add = b"\x04" + torch_text(b"/count%d" % number) + struct.pack("<q", 1)
    done = torch_text(b"/done%d" % number)
    wait, release = b"\x06" + struct.pack("<Q", 1) + done, b"\x01" + done + torch_text(b"1")
    last = struct.pack("<q", len(sockets))
    for sock in sockets:
        sock.send(add)
    for sock in sockets:
        sock.send(release + wait if sock.recv(64) == last else wait)
    for sock in sockets:
        assert sock.recv(64) == b"\0"


def torch_barrier(sockets, number):
    exchange(sockets, b"\x12" + torch_text(b"/b%d" % number) + struct.pack("<q", len(sockets)), b"\0")


def time_barriers(rounds, **contenders):
    """The median milliseconds of each, taking turns so that all see the same machine."""
    times = {name: [] for name in contenders}
    for number in range(rounds):
        for name, (barrier, sockets) in contenders.items():
            started = time.perf_counter()
            barrier(sockets, number)
            times[name].append(time.perf_counter() - started)
    return {name: 1000 * statistics.median(each) for name, each in times.items()}


def idle_share(server, seconds=3.0):
    """The share of a core that heartbeats take, when they come evenly and so wake it one by one."""
    sockets, request = server.sockets, encode(10**6, m.Heartbeat())
    beating = sockets[: int(len(sockets) * seconds / HEARTBEAT)]
    cpu, started = server.cpu(), time.perf_counter()
    for index, sock in enumerate(beating):
        time.sleep(max(0.0, started + index * HEARTBEAT / len(sockets) - time.perf_counter()))
        sock.send(request)
    share = (server.cpu() - cpu) / (time.perf_counter() - started)
    for sock in beating:
        assert sock.recv(64) == encode(10**6, m.Ok())
    return share


def ranks(options):
    print(
        "| ranks | state | join, CPU s | sent, kB | barrier, ms | bare server, ms | idle, % | MB (at start) |"
    )
    print("|---|---|---|---|---|---|---|---|")
    for size in options.sizes:
        with Server(PEERS, "bare") as bare:  # on its own: twice the sockets may be over the limit on files
            floor = time_barriers(options.rounds, bare=(bare_barrier, bare.open(size)))["bare"]
        for durable in (False, True):
            with daemon(durable) as server:
                empty, cpu = server.megabytes(), server.cpu()
                sent = join_all(server, size)
                joining = server.cpu() - cpu
                barrier = time_barriers(options.rounds, ours=(group_barrier, server.sockets))["ours"]
                memory = server.megabytes()
                idle = "" if durable else f"{100 * idle_share(server):.1f}"
            print(
                f"| {size} | {'SQLite' if durable else 'memory'} | {joining:.2f} | {sent / 1000:.0f} "
                f"| {barrier:.1f} | {floor:.1f} | {idle} | {memory:.0f} ({empty:.0f}) |"
            )


def torch(options):
    for size, rounds in ((1000, 8 * options.rounds), (2, 400 * options.rounds)):
        beside_torch(size, rounds)


def beside_torch(size, rounds):
    with daemon(durable=False) as ours, Server(PEERS, "bare") as bare, Server(PEERS, "torch") as stock:
        join_all(ours, size)
        for sock in stock.open(size):
            sock.sendall(bytes.fromhex("00cef7853c"))
        times = time_barriers(
            rounds,
            pgserver=(group_barrier, ours.sockets),
            bare_server=(bare_barrier, bare.open(size)),
            tcpstore_add_and_wait=(torch_add_and_wait, stock.sockets),
            tcpstore_barrier=(torch_barrier, stock.sockets),
        )
    print(f"A barrier of {size}, ms:", ", ".join(f"{name} {each:.3g}" for name, each in times.items()))


class Writer(asyncio.Protocol):
    """Sets its key again as soon as the last write is acknowledged."""

    def __init__(self, key):
        self.key, self.request, self.decoder = key, 1, Decoder(NO_LIMIT)

    def connection_made(self, transport):
        self.transport = transport
        transport.write(hello("writes"))

    def data_received(self, data):
        self.decoder.feed(data)
        if frame := self.decoder.next_frame():
            assert isinstance(frame.message, m.Ok | m.Welcome), frame
            self.request += 1
            data = encode(self.request, m.Set({self.key: b"%100d" % self.request}))
            if self.request % ACK_EVERY == 0:
                data += encode(0, m.Ack(list(range(self.request - ACK_EVERY, self.request))))
            self.transport.write(data)


async def write_rate(server, clients=100, seconds=0.8):
    loop, writers = asyncio.get_running_loop(), [Writer(f"key-{number}") for number in range(clients)]
    for writer in writers:
        await loop.create_connection(lambda writer=writer: writer, sock=server.connect())
    await asyncio.sleep(0.2)
    before, started = sum(writer.request for writer in writers), time.perf_counter()
    await asyncio.sleep(seconds)
    rate = (sum(writer.request for writer in writers) - before) / (time.perf_counter() - started)
    for writer in writers:
        writer.transport.abort()
    return rate


def writes(options):
    with daemon(durable=False) as first, daemon(durable=True) as second:
        rates = [(uvloop.run(write_rate(first)), uvloop.run(write_rate(second))) for _ in range(7)]
    memory, durable = map(statistics.median, zip(*rates, strict=True))
    print(f"Writes a second, 100 clients: memory {memory:.0f}, SQLite {durable:.0f} ({durable / memory:.2f})")


def jobs(options, at_once=100):
    """Each job joins a group, sets a key in its store, passes a barrier, and leaves."""
    steps = [
        join(0, 1),
        m.Set({"k": bytes(100)}, scope=m.Scope(0)),
        m.Arrive(0, "", 0, Ranks("0")),
        m.Goodbye(),
    ]
    life = b"".join(encode(request, step) for request, step in enumerate(steps, 2))
    with daemon(durable=True) as server:
        for done in range(at_once, options.jobs + 1, at_once):
            for number, sock in enumerate(server.open(at_once)):
                sock.sendall(hello(f"job-{done + number}") + life)
            for sock in server.sockets:
                assert read_frames(sock, 5)[0][2:] == [m.Ok()] * 3
                sock.close()
            if done % (options.jobs // 5) == 0:
                print(f"After {done} short jobs: {server.megabytes():.1f} MB")


def main():
    parts = {part.__name__: part for part in (ranks, torch, writes, jobs)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(parts)} (default: all)")
    parser.add_argument("--sizes", type=int, nargs="+", default=[1000, 10_000])
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--jobs", type=int, default=100_000)
    options = parser.parse_args()
    if unknown := set(options.parts) - set(parts):
        parser.error(f"there is no part {unknown.pop()!r}")
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    for name in options.parts or parts:
        parts[name](options)


if __name__ == "__main__":
    main()
