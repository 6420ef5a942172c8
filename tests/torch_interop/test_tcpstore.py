"""The daemon as a TCPStore server, with torch's own server as the oracle."""

import contextlib
import random
import re
import socket
import struct
import subprocess
import sys
import time
from datetime import timedelta

import pytest
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

import pgcomm
from pgproto.errors import ProtocolError
from pgserver.core.limits import Limits
from pgserver.protocols.torchstore.wire import Op, Parser
from tests.support.daemon import Daemon

OPENING = bytes.fromhex("00cef7853c")
PATIENCE = timedelta(seconds=30)
HAS_BARRIER = hasattr(dist.TCPStore, "barrier")  # from torch 2.12 on


def client(port):
    return dist.TCPStore("127.0.0.1", port, timeout=PATIENCE)


def stock_server():
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    return dist.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())


@contextlib.contextmanager
def daemon_with_ports(tmp_path, count, *flags):
    flags = ("--torch-ports", ",".join("0" * count), *flags)
    with open(tmp_path / "log", "w") as log, Daemon(*flags, stderr=log) as daemon:
        ports = re.findall(r"TCPStore on \S+ port (\d+)", (tmp_path / "log").read_text())
        yield daemon, [int(port) for port in ports]


def encode(op, *fields):
    def field(value):
        if isinstance(value, int):
            return struct.pack("<q", value)
        if isinstance(value, dict):
            return field(len(value)) + b"".join(field(key) + field(item) for key, item in value.items())
        return field(len(value)) + (b"".join(map(field, value)) if isinstance(value, list) else value)

    return bytes([op]) + b"".join(map(field, fields))


class Raw:
    """A connection that shows what torch's client hides: which waits are released, and when."""

    def __init__(self, port):
        self.socket = socket.create_connection(("127.0.0.1", port), timeout=30)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket.sendall(OPENING)

    def ask(self, request=b""):
        """All that the server has sent, until its answer to a ping; None if it hangs up."""
        received = b""
        with contextlib.suppress(ConnectionError):
            self.socket.sendall(request + bytes([Op.PING]) + b"PING")
            while data := self.socket.recv(65536):
                if (received := received + data).endswith(b"PING"):
                    return received[:-4]
        return None

    def close(self):
        self.socket.close()


def random_call(rng):
    key, queue = rng.choice(["a", "b", "", "é/中", "default_pg/k"]), rng.choice(["q", "a"])
    keys = rng.choices(["a", "b", "", "q"], k=rng.randrange(4))
    value, other = rng.choices(
        [b"", b"1", b" +12abc", b"-7", b"1.9", b"x", b"%d" % (2**63 - 1), b"9" * 20], k=2
    )
    amount = rng.choice([0, 1, -3, 2**63 - 1])
    big = rng.randbytes(rng.choice([3, 5000]))
    return rng.choice(
        [
            lambda store: store.set(key, value),
            lambda store: store.append(key, value),
            lambda store: store.multi_set(keys, [big + bytes([index]) for index in range(len(keys))]),
            lambda store: store.compare_set(key, value, other),
            lambda store: store.add(key, amount),
            lambda store: store.delete_key(key),
            lambda store: store.check([key]) and store.get(key),
            lambda store: store.check(keys) and store.multi_get(keys),
            lambda store: store.check(keys) or store.wait(keys, timedelta(milliseconds=1)),
            lambda store: HAS_BARRIER and store.barrier("gate", 1),
            lambda store: (store.num_keys(), sorted(store.list_keys())),
            lambda store: store.queue_push(queue, value),
            lambda store: store.queue_pop(queue, block=False),
            lambda store: store.queue_len(queue),
        ]
    )


def answers(port, seed):
    rng, store, keep_open, log = random.Random(seed), client(port), client(port), []
    keep_open.check(["default_pg/k"])
    for _ in range(400):
        try:
            log.append(random_call(rng)(store))
        except dist.DistError as error:
            log.append(type(error).__name__)
            if isinstance(error, dist.DistNetworkError):
                store = client(port)
    return log


def test_torchs_client_gets_the_same_answers_as_from_torchs_server(tmp_path):
    with daemon_with_ports(tmp_path, 4) as (_, ports):
        for seed, port in enumerate(ports):
            stock = stock_server()
            expected = answers(stock.port, seed)
            assert {"DistNetworkError", "DistStoreError", "QueueEmptyError"} <= set(map(str, expected))
            assert answers(port, seed) == expected


def wakings(port, seed):
    """Waits, queues and barriers of several clients. It avoids the cases where torch's server is at fault."""
    rng, log = random.Random(seed), []
    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(contextlib.closing(Raw(port))) for _ in range(4)]
        waiting = set()
        for step in range(500):
            index, key = rng.randrange(4), b"/%d" % rng.randrange(3)
            queue, gate = b"/q%d" % rng.randrange(2), b"/gate%d" % (step // 50)
            waits = [
                encode(Op.WAIT, rng.sample([b"/0", b"/1", b"/2"], rng.randrange(4))),
                encode(Op.WAIT, [queue]),
                encode(Op.BARRIER, gate, 3) if HAS_BARRIER else encode(Op.WAIT, [key]),
            ]
            others = [
                *[encode(Op.DELETE_KEY, key), encode(Op.QUEUE_POP, queue)] * 3,
                encode(Op.SET, key, b"1"),
                encode(Op.ADD, key, 1),
                encode(Op.APPEND, key, b"0"),
                encode(Op.MULTI_SET, {key: b"2"}),
                encode(Op.QUEUE_PUSH, queue, b"item"),
            ]
            request = encode(Op.CANCEL_WAIT) if index in waiting else rng.choice(waits * 2 + others)
            if index in waiting and len(waiting) < 4 and rng.random() < 0.9:
                continue
            log.append((index, request, clients[index].ask(request)))
            waiting.discard(index)
            if request in waits and not log[-1][-1]:
                waiting.add(index)
            for other in sorted(waiting):
                if released := clients[other].ask():
                    log.append((other, "released", released))
                    waiting.remove(other)
                    # Or torch's server would release its next wait too when that queue is pushed to.
                    clients[other].ask(encode(Op.CANCEL_WAIT))
    return log


def test_waits_are_released_as_by_torchs_server(tmp_path):
    with daemon_with_ports(tmp_path, 4) as (_, ports):
        for seed, port in enumerate(ports):
            stock = stock_server()
            expected = wakings(stock.port, seed)
            assert sum(entry[1] == "released" for entry in expected) > 5
            assert wakings(port, seed) == expected


def test_the_faults_of_torchs_server_are_not_copied(daemon):
    with contextlib.closing(Raw(daemon.port)) as waiter, contextlib.closing(Raw(daemon.port)) as other:
        assert waiter.ask(encode(Op.WAIT, [b"/fault"])) == b""
        other.ask(encode(Op.COMPARE_SET, b"/fault", b"old", b"new"))
        assert waiter.ask(encode(Op.CANCEL_WAIT) + encode(Op.BARRIER, b"/early", 5)) == b"\x01"
        other.ask(encode(Op.ADD, b"/early", 1))
        assert waiter.ask() == b""


def test_a_pgcomm_client_shares_the_keys_and_values_may_be_large(daemon):
    store, large = client(daemon.port), bytes(9 * 2**20)
    with pgcomm.blocking.connect(daemon.url, job="tcpstore") as ours:
        store.set("large", large)
        assert ours.get("/large") == large
        with contextlib.closing(Raw(daemon.port)) as waiter:
            assert waiter.ask(encode(Op.WAIT, [b"/from pgcomm"])) == b""
            ours.set("/from pgcomm", "hello")
            assert waiter.ask() == b"\x00"
        assert store.delete_key("large")


def test_torchs_own_keys_go_with_their_last_user_and_other_keys_stay(daemon):
    stale = ["default_pg/0//cpu//0/1", "exception_dump", "torch.rendezvous.id", "torch.rendezvous.id.0/x"]
    stale += ["none/torchelastic/role_info/0", "my job/0//cpu//0/1", "0//1//cpu//0/0"]
    launcher, reader = client(daemon.port), client(daemon.port)
    with contextlib.closing(Raw(daemon.port)) as writer:
        writer.ask(encode(Op.MULTI_SET, {f"/{key}".encode(): b"1" for key in [*stale, "kept"]}))
        assert reader.check(stale)
    assert reader.multi_get(stale) == [b"1"] * len(stale)
    del reader
    deadline = time.monotonic() + 30
    while set(stale) & set(launcher.list_keys()):
        assert time.monotonic() < deadline
    del launcher
    assert client(daemon.port).get("kept") == b"1"


def test_after_a_restart_with_state_only_the_programs_own_keys_are_there(tmp_path):
    with Daemon("--state", tmp_path / "state") as daemon:
        store = client(daemon.port)
        assert (store.add("default_pg/key", 1), store.add("kept", 1)) == (1, 1)
    with Daemon("--state", tmp_path / "state") as daemon:
        assert client(daemon.port).list_keys() == ["kept"]


def test_with_tokens_it_is_served_only_on_the_ports_named_and_each_has_its_own_keys(tmp_path):
    (tmp_path / "tokens").write_text("a-long-token\n")
    with daemon_with_ports(tmp_path, 2, "--token-file", tmp_path / "tokens") as (daemon, ports):
        with pgcomm.blocking.connect(daemon.url, job="secret", token="a-long-token") as ours:
            ours.set("/key", "secret")
        with contextlib.closing(Raw(daemon.port)) as refused:
            assert refused.ask() is None
        first, second = map(client, ports)
        assert first.add("key", 1) == 1
        assert (first.list_keys(), second.list_keys()) == (["key"], [])
    assert "--torch-ports" in (tmp_path / "log").read_text()


@pytest.mark.parametrize("ports", ["9-1", "70000", "1-5000", "x"])
def test_bad_ports_are_refused_in_one_line(ports):
    command = [sys.executable, "-m", "pgserver", "--listen", "127.0.0.1:0", "--torch-ports", ports]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (
        done.returncode and f"--torch-ports has {ports!r}" in done.stderr and "Traceback" not in done.stderr
    )


def test_deleting_the_job_hangs_up_and_the_port_goes_on(tmp_path):
    with daemon_with_ports(tmp_path, 1) as (daemon, [port]), contextlib.closing(Raw(port)) as raw:
        raw.ask(encode(Op.MULTI_SET, {b"/key": b"1", b"/default_pg/key": b"1"}))
        command = [
            sys.executable,
            "-m",
            "pgcomm",
            "jobs",
            "delete",
            "--force",
            "--url",
            daemon.url,
            f"tcpstore-{port}",
        ]
        subprocess.run(command, check=True, timeout=60)
        assert raw.ask() is None
        assert client(port).num_keys() == 0


strings = st.binary(max_size=12)
key_lists = st.lists(strings, max_size=3)
requests = st.one_of(
    st.tuples(st.sampled_from([Op.SET, Op.APPEND, Op.QUEUE_PUSH]), strings, strings),
    st.tuples(st.just(Op.COMPARE_SET), strings, strings, strings),
    st.tuples(st.sampled_from([Op.GET, Op.DELETE_KEY, Op.QUEUE_POP, Op.QUEUE_LEN]), strings),
    st.tuples(st.sampled_from([Op.ADD, Op.BARRIER]), strings, st.integers(-(2**63), 2**63 - 1)),
    st.tuples(st.sampled_from([Op.CHECK, Op.WAIT, Op.MULTI_GET]), key_lists),
    st.tuples(st.just(Op.MULTI_SET), st.dictionaries(strings, strings, max_size=3)),
    st.tuples(st.sampled_from([Op.GET_NUM_KEYS, Op.CANCEL_WAIT, Op.LIST_KEYS])),
)


def as_bytes(field):
    if isinstance(field, dict):
        return {as_bytes(key): value for key, value in field.items()}
    if isinstance(field, list):
        return [*map(as_bytes, field)]
    return field.encode("latin-1") if isinstance(field, str) else field


@given(st.lists(requests, max_size=8), st.integers(1, 40))
def test_the_parser_takes_input_split_anywhere(sent, piece):
    stream, parser, parsed = OPENING + b"".join(encode(*request) for request in sent), Parser(Limits()), []
    for start in range(0, len(stream), piece):
        parser.feed(stream[start : start + piece])
        parsed += [(request.op, *as_bytes(request.fields)) for request in iter(parser.next_request, None)]
    assert parsed == [(Op.VALIDATE,), *sent] and parser.buffered == 0


@pytest.mark.parametrize(
    ("stream", "complaint"),
    [
        (encode(0, b"/key of torch 2.1", b""), "2.2 or later"),
        (OPENING + bytes([19]), "unknown"),
        (OPENING + encode(Op.GET, 2**62), "bytes in a key"),
        (OPENING + encode(Op.SET, b"k", Limits().max_value + 1), "bytes in a value"),
        (OPENING + encode(Op.WAIT, -1), "keys"),
    ],
)
def test_the_parser_refuses_before_it_buffers(stream, complaint):
    parser = Parser(Limits())
    parser.feed(stream)
    with pytest.raises(ProtocolError, match=complaint):
        list(iter(parser.next_request, None))


def test_the_daemon_survives_mangled_requests(tmp_path):
    rng = random.Random(7)
    keys = [b"/k", b"init/", b"/default_pg/k", b"\xff\x00", b""]
    shapes = [
        [],
        ["key"],
        ["key", b"12"],
        ["key", b"", b"x"],
        ["key", 3],
        [keys],
        [dict.fromkeys(keys, b"1")],
    ]
    samples = [
        encode(op, *(key if field == "key" else field for field in shape))
        for op in Op
        for shape in shapes
        for key in keys
    ]

    def is_one_request(sample):
        parser = Parser(Limits())
        parser.feed(OPENING + sample)
        with contextlib.suppress(ProtocolError):
            return len(list(iter(parser.next_request, None))) == 2 and not parser.buffered

    valid = list(filter(is_one_request, samples))
    with daemon_with_ports(tmp_path, 1) as (_, [port]):
        for _ in range(1000):
            stream = bytearray(b"".join(rng.choices(valid, k=8)))
            for _ in range(rng.randrange(3)):
                stream[rng.randrange(len(stream))] = rng.choice([0, 1, 255, rng.randrange(256)])
            with contextlib.closing(Raw(port)) as raw, contextlib.suppress(OSError):
                raw.socket.sendall(stream)
                raw.socket.shutdown(socket.SHUT_WR)
                while raw.socket.recv(65536):
                    pass
        assert client(port).add("alive", 2) == 2
    assert "Traceback" not in (tmp_path / "log").read_text()
