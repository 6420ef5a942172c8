"""The real algorithms over simulated links: their rounds, bytes and links follow the known bounds."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from pgcomm._backends.host import algorithms
from pgcomm._backends.host.reductions import reduction_of
from pgcomm._backends.host.transfer import NOTHING, receive, send
from pgcomm._base.arrays import element_of
from pgcomm._transport.link import BYTE
from tests.support import delay
from tests.support.simulator import ROOTED, SYMMETRIC, Counts, count, hosts, simulate, smallest

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
KIB, MIB = 2**10, 2**20


def log2(size):
    return (size - 1).bit_length()


def passes(operation):
    """An all-reduce is a reduce-scatter and an all-gather."""
    return 2 if operation == "all_reduce" else 1


# The simulator


def test_rounds_count_the_critical_path_and_not_the_messages():
    def relay(run):
        """Rank 0 sends to everybody, and then a token goes from rank 1 to rank 4."""
        wire, data = run.wire, np.zeros(10, BYTE)
        if wire.rank == 0:
            for peer in range(1, 5):
                yield from send(wire, peer, data)
            return
        yield from receive(wire, 0, data)
        if wire.rank > 1:
            yield from receive(wire, wire.rank - 1, data[:1])
        if wire.rank < 4:
            yield from send(wire, wire.rank + 1, data[:1])

    assert simulate([0, 0, 1, 1, 2], relay) == Counts(rounds=4, sent=40, received=11, links=4, leaving=31)


@pytest.mark.parametrize(("transfer", "complaint"), [(receive, "wait for ever"), (send, "never received")])
def test_an_unmatched_message_is_found(transfer, complaint):
    with pytest.raises(AssertionError, match=complaint):
        simulate(hosts(2), lambda run: transfer(run.wire, 1 - run.wire.rank, NOTHING))


@pytest.mark.parametrize("machines", [hosts(37), hosts(8, 2)], ids=["37", "8x2"])
@pytest.mark.parametrize("block", [8 * KIB, 128 * KIB])
@pytest.mark.parametrize("operation", SYMMETRIC)
def test_one_mirrored_host_counts_what_all_hosts_do(operation, block, machines):
    nbytes = block * len(machines)
    assert count(operation, machines, nbytes, mirrored=True) == count(operation, machines, nbytes)


# The bounds


@pytest.mark.parametrize(
    "machines",
    [hosts(2), hosts(3), hosts(17), hosts(33), hosts(300), hosts(1, 20), hosts(12, 8), [0, 1, 0, 2, 0] * 9],
    ids=["2", "3", "17", "33", "300", "1x20", "12x8", "uneven"],
)
@pytest.mark.parametrize("operation", SYMMETRIC + ROOTED)
def test_small_messages_take_logarithmic_rounds_and_links(operation, machines):
    size = len(machines)
    counts = count(operation, machines, smallest(operation, size))
    mixed = 1 < len(set(machines)) < size
    up_and_down = operation in ROOTED or (operation == "all_reduce" and mixed)
    assert counts.rounds <= (2 * log2(size) if up_and_down else log2(size) + 1)
    if size > 32:  # fewer ranks may talk to each other directly
        assert counts.links <= 2 * log2(size)


@pytest.mark.parametrize("operation", [*SYMMETRIC, "broadcast"])
def test_small_messages_among_4096_ranks(operation):
    mirrored = operation in SYMMETRIC and operation != "all_reduce"
    counts = count(operation, hosts(4096), smallest(operation, 4096), mirrored=mirrored)
    assert counts.rounds == (24 if operation == "broadcast" else 12)
    assert counts.links <= 24


@pytest.mark.parametrize("size", [5, 24, 1000, 4096])
@pytest.mark.parametrize("operation", ["all_reduce", "reduce_scatter", "all_gather", "all_gather_v"])
def test_medium_messages_take_logarithmic_rounds_and_the_least_bytes(operation, size):
    block = min(32 * KIB, 8 * MIB // size // 4 * 4)
    counts = count(operation, hosts(size), size * block, mirrored=size > 100)
    assert counts.rounds == passes(operation) * log2(size)
    assert counts.sent == counts.received == passes(operation) * (size - 1) * block
    assert counts.links <= 2 * log2(size)


@pytest.mark.parametrize("size", [2, 7, 1000, 4096])
@pytest.mark.parametrize("operation", SYMMETRIC)
def test_large_messages_send_the_least_bytes(operation, size):
    block = 256 * KIB
    counts = count(operation, hosts(size), size * block, mirrored=size > 100)
    assert counts.sent == counts.received == passes(operation) * (size - 1) * block
    if operation == "all_to_all" or size == 2:
        assert (counts.rounds, counts.links) == (1, size - 1)
    else:
        assert (counts.rounds, counts.links) == (passes(operation) * (size - 1), min(size - 1, 2))


@pytest.mark.parametrize(
    ("machines", "block"),
    [
        ([0, 1, 2] * 4, MIB // 2),
        ([0, 1, 0, 2, 0, 1], MIB),
        (hosts(12, 8), 16 * KIB),
        (hosts(512, 8), 4 * KIB),
    ],
    ids=["interleaved", "uneven", "12x8", "512x8"],
)
def test_a_host_sends_no_more_of_an_all_reduce_than_a_single_rank(machines, block):
    size = len(machines)
    counts = count("all_reduce", machines, size * block, mirrored=size > 100)
    assert counts.leaving <= counts.sent == 2 * (size - 1) * block
    assert counts.rounds <= 2 * (max(map(machines.count, machines)) + log2(size))


@pytest.mark.parametrize("machines", [hosts(9), hosts(300), hosts(25, 8)], ids=["9", "300", "25x8"])
@pytest.mark.parametrize("operation", ["broadcast", "reduce"])
def test_no_rank_handles_a_medium_rooted_message_more_than_twice(operation, machines):
    counts = count(operation, machines, MIB)
    assert max(counts.sent, counts.received) == 2 * MIB
    assert counts.leaving <= 4 * MIB
    assert counts.rounds <= 2 * log2(len(machines))


@pytest.mark.parametrize("size", [3, 20])
@pytest.mark.parametrize("operation", ROOTED)
def test_no_rank_handles_a_large_rooted_message_twice(operation, size):
    counts = count(operation, hosts(size), size * MIB)
    least = size * MIB if operation in ("broadcast", "reduce") else (size - 1) * MIB
    assert max(counts.sent, counts.received) == least


# The results, where only more ranks than other tests start would pick the algorithm


@pytest.mark.parametrize(
    "machines",
    [hosts(4), hosts(5), hosts(13), hosts(35), hosts(1, 11), hosts(5, 2), [0, 1, 2, 0, 3, 4, 5, 1, 6]],
    ids=["4", "5", "13", "35", "1x11", "5x2", "uneven"],
)
@pytest.mark.parametrize("width", [0, 1, 5003, 17001])
def test_every_rank_gets_the_right_result(machines, width, monkeypatch):
    monkeypatch.setattr(algorithms, "SCRATCH", 200_000)  # so that it takes several turns
    size, root = len(machines), 3
    average = reduction_of(element_of(np.dtype("f")), "avg")
    rows = np.random.default_rng(0).integers(1000, size=(size, width)).astype("f")
    mean = rows + (size - 1) / 2
    ragged = [row[: width * (rank % 3) // 2].view(BYTE) for rank, row in enumerate(rows)]

    def body(run):
        rank = run.wire.rank
        ours, out, row = rows + rank, np.empty_like(rows), np.empty(width, "f")
        # One element fewer, so that the blocks are unequal.
        yield from run.all_reduce(ours.ravel()[1:], out.ravel()[1:], average)
        assert np.array_equal(out.ravel()[1:], mean.ravel()[1:])
        yield from run.reduce_scatter(ours, row, average)
        assert np.array_equal(row, mean[rank])
        yield from run.all_gather(rows[rank].view(BYTE), out.view(BYTE))
        assert np.array_equal(out, rows)
        yield from run.all_to_all(ours.view(BYTE), out.view(BYTE))
        assert np.array_equal(out, rows[rank] + np.arange(size)[:, None])
        parts = [np.zeros_like(part) for part in ragged]
        yield from run.all_gather_uneven(ragged[rank], parts)
        assert all(map(np.array_equal, parts, ragged))
        yield from run.reduce(ours.ravel(), out.ravel() if rank == root else None, average, root)
        assert rank != root or np.array_equal(out, mean)
        yield from run.gather(rows[rank].view(BYTE), out.view(BYTE) if rank == root else None, root)
        assert rank != root or np.array_equal(out, rows)
        yield from run.scatter(ours.view(BYTE) if rank == root else None, row.view(BYTE), root)
        assert np.array_equal(row, rows[rank] + root)
        assert np.array_equal(ours, rows + rank)
        yield from run.broadcast(ours.ravel().view(BYTE), root)
        assert np.array_equal(ours, rows + root)

    simulate(machines, body)


# The benchmarks


def rows_of(script, *arguments):
    command = [sys.executable, BENCHMARKS / script, *arguments]
    printed = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, timeout=100).stdout
    return [line.strip("| ").split(" | ") for line in printed.splitlines() if line.startswith("| ")]


def test_the_table_of_counts():
    rows = rows_of("scale.py", "--ranks", "8,3x2")
    assert len(rows) == 3 * (1 + len(SYMMETRIC + ROOTED))
    assert [row[1] for row in rows if row[0] == "all_reduce"] == ["3 / 3 / 3", *["14 / 1.75 / 2"] * 2]


@pytest.mark.skipif(not delay.available(), reason="needs root, iproute2 and /dev/net/tun")
def test_every_candidate_gives_the_right_result_over_delayed_links():
    rows = rows_of("delayed_links.py", "--hosts", "3", "--delay", "0.1", "--sizes", "4K", "--calls", "1")
    assert {row[0] for row in rows[1:]} == {*SYMMETRIC, *ROOTED} - {"all_gather_v"}
