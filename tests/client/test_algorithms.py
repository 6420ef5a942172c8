"""The algorithms' schedules, interpreted without the core: they keep its rules, give the right results, and
their rounds, bytes and links follow the known bounds."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from pgcomm._backends.host import algorithms, collectives
from pgcomm._backends.host.schedule import (
    BEHIND,
    NOTHING,
    Schedule,
    Span,
    contribute,
    copy,
    fold,
    receive,
    send,
)
from tests.support import delay
from tests.support.conformance import BFLOAT16
from tests.support.simulator import ROOTED, SYMMETRIC, Counts, count, hosts, schedule_of, simulate, smallest

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
KIB, MIB = 2**10, 2**20


def log2(size):
    return (size - 1).bit_length()


def passes(operation):
    """An all-reduce is a reduce-scatter and an all-gather."""
    return 2 if operation == "all_reduce" else 1


# The simulator


def written(*rounds):
    schedule = Schedule()
    for strands in rounds:
        schedule.together(*strands)
    return schedule


def test_rounds_count_the_critical_path_and_not_the_messages():
    def relay(rank):
        """A token goes from rank 0 to rank 4, which then sends to everybody."""
        token, data = Span(1, 1), Span(1, 10)
        steps = [receive(rank - 1, token)] if rank else []
        steps += [send(rank + 1, token), receive(4, data)] if rank < 4 else [send(p, data) for p in range(4)]
        return written([steps])

    counts = simulate([0, 0, 1, 2, 2], relay)
    assert counts == Counts(rounds=5, sent=40, received=11, links=4, leaving=30)


A, B, ASIDE = Span(1, 8), Span(2, 8), Span(0, 8)
# What the simulator says if each of two ranks has this round, given its peer.
FAULTS = [
    ("wait for ever", lambda p: [[receive(p, A)]]),
    ("wait for ever", lambda p: [[send(p, A)]]),
    ("wait for ever", lambda p: [[send(p, A), receive(p, B)]]),
    ("heard from everybody", lambda p: [[send(p, A) if p else receive(p, A)]]),
    ("sends 8 bytes, and rank . expects 0", lambda p: [[send(p, A)], [receive(p, NOTHING)]]),
    ("meets a fold", lambda p: [[send(p, A)], [fold(p, B, B, "sum")]]),
    ("another strand", lambda p: [[send(p, A)], [receive(p, A)]]),
    ("another strand", lambda p: [[contribute(p, A)], [fold(p, A, A, "sum")]]),
    ("another strand", lambda p: [[send(p, A)], [receive(p, B)], [copy(A, B)]]),
    (
        "another strand",
        lambda p: [[contribute(p, A.cut(0, 4))], [fold(p, B.cut(0, 4), A.cut(2, 4), "sum", BEHIND)]],
    ),
    ("no single send", lambda p: [[fold(p, B, B, "sum", BEHIND)], [contribute(p, A)]]),
    ("overwrites the source", lambda p: [[copy(A.cut(0, 4), A.cut(1, 4))]]),
    ("mix their bytes", lambda p: [[send(p, A)], [send(p, A)], [receive(p, B), receive(p, B)]]),
    ("has not written", lambda p: [[send(p, ASIDE)], [receive(p, B)]]),
    ("outside its buffer", lambda p: [[send(p, B.cut(1, 8))], [receive(p, A)]]),
]


@pytest.mark.parametrize(("complaint", "strands"), FAULTS)
def test_the_simulator_finds_each_kind_of_fault(complaint, strands):
    with pytest.raises(AssertionError, match=complaint):
        simulate(hosts(2), lambda rank: written(strands(1 - rank)), np.zeros((2, 2, 8), np.uint8))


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


@pytest.mark.parametrize("machines", [hosts(2), hosts(1, 5), hosts(9), hosts(4, 3), [0, 1, 0, 2, 0]], ids=str)
@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("operation", SYMMETRIC + ROOTED)
def test_a_schedule_does_not_grow_with_the_array(operation, dtype, machines):
    def longest(block):
        nbytes = len(machines) * block
        schedules = [schedule_of(operation, machines, rank, nbytes, dtype=dtype) for rank in (0, 1)]
        return max(sum(len(strand) for each in s.rounds for strand in each.strands) for s in schedules)

    tail = 1000 * KIB + 4
    assert longest(2**40 + tail) == longest(2**26 + tail)


# The results

PLACEMENTS = {
    **{str(size): hosts(size) for size in (1, 2, 3, 4, 5, 13, 35)},
    **{
        f"{count}x{each}": hosts(count, each)
        for count, each in [(1, 2), (1, 3), (1, 8), (1, 11), (5, 2), (2, 3)]
    },
    "interleaved": [0, 1, 2, 3] * 3,
    "uneven": [0, 1, 2, 0, 3, 4, 5, 1, 6],
}
# In elements of a rank's block. With `small_thresholds` they range from small to several turns and a tail.
WIDTHS = [0, 1, 7, 43, 701]


@pytest.fixture
def small_thresholds(monkeypatch):
    """So that small arrays take every algorithm, and loops of several turns."""
    for name, value in {"SMALL": 128, "SMALL_PER_RANK": 8, "RING_BLOCK": 256, "CHUNK": 128}.items():
        monkeypatch.setattr(collectives, name, value)
    monkeypatch.setattr(algorithms, "CHUNK", 1024)
    monkeypatch.setattr(algorithms, "SCRATCH", 400)


def run(operation, machines, buffers, nbytes, **options):
    def schedule(rank):
        ours = schedule_of(operation, machines, rank, nbytes(rank) if callable(nbytes) else nbytes, **options)
        ours.compile(len(buffers[rank]))  # the core must accept it too
        return ours

    simulate(machines, schedule, buffers)


def check(operation, machines, inputs, expected, *, in_place, root=0, **options):
    """Each list has an array for each rank, or None. In place, the smaller one lies within the larger."""
    size, buffers = len(machines), []
    for rank, (given, wanted) in enumerate(zip(inputs, expected, strict=True)):
        source = None if given is None else given.copy()
        target = None if wanted is None else np.full_like(wanted, 99)
        if in_place and source is not None and target is not None:
            if source.ndim < target.ndim:
                target[rank] = source
                source = target[rank]
            else:
                target = source if source.ndim == target.ndim else source[rank]
        buffers.append((source, target))
    nbytes = max(each.nbytes for each in (*inputs, *expected) if each is not None)
    run(operation, machines, buffers, nbytes, root=root % size, **options)
    for (source, target), given, wanted in zip(buffers, inputs, expected, strict=True):
        assert wanted is None or target.tobytes() == wanted.tobytes()
        assert given is None or (in_place and wanted is not None) or source.tobytes() == given.tobytes()


def only_on(root, size, value):
    return [value if rank == root else None for rank in range(size)]


def check_reductions(machines, data, total, **options):
    """`data[rank]` has a row for each rank."""
    size, root = len(machines), 3 % len(machines)
    options["dtype"] = data.dtype
    flat, flat_total = data.reshape(size, -1)[:, 1:], total.ravel()[1:]  # so that the blocks are unequal
    check("all_reduce", machines, flat, [flat_total] * size, **options)
    check("reduce", machines, flat, only_on(root, size, flat_total), root=root, **options)
    check("reduce_scatter", machines, data, total, **options)


def random_blocks(size, width, low=0, high=1000):
    return np.random.default_rng(0).integers(low, high, (size, size, width))


every_placement = pytest.mark.parametrize("machines", PLACEMENTS.values(), ids=PLACEMENTS)


def widths_for(size):
    return WIDTHS if size < 20 else WIDTHS[:3]


@every_placement
@pytest.mark.parametrize("in_place", [False, True], ids=["out", "in place"])
@pytest.mark.usefixtures("small_thresholds")
def test_every_rank_gets_the_right_reduction(machines, in_place):
    size = len(machines)
    for width in widths_for(size):
        data = random_blocks(size, width).astype("f")
        check_reductions(machines, data, data.sum(0) / size, op="avg", in_place=in_place)
    data = random_blocks(size, 43).astype("i2")
    check_reductions(machines, data, data.max(0), op="max", in_place=in_place)


@every_placement
@pytest.mark.parametrize(("dtype", "op", "in_place"), [(np.float16, "sum", True), (BFLOAT16, "avg", False)])
@pytest.mark.usefixtures("small_thresholds")
def test_16_bit_floats_are_rounded_once(machines, dtype, op, in_place):
    size = len(machines)
    for width in widths_for(size):
        data = random_blocks(size, width, -1000, 2000).astype(dtype)
        total = data.astype("f").sum(0) / (size if op == "avg" else 1)  # the sums are exact in float32
        check_reductions(machines, data, total.astype(dtype), op=op, in_place=in_place)


@every_placement
@pytest.mark.usefixtures("small_thresholds")
def test_all_ranks_get_the_same_bits(machines):
    """Sums depend on their order, and so does the minimum of two zeros."""
    size, random = len(machines), np.random.default_rng(0)
    for width in WIDTHS[1:-1]:
        shape = (size, size * width)
        for op, data in [("sum", random.normal(size=shape)), ("min", random.choice([0.0, -0.0], shape))]:
            run("all_reduce", machines, [(x, x) for x in data], data[0].nbytes, dtype="d", op=op)
            assert len({x.tobytes() for x in data}) == 1


@every_placement
@pytest.mark.usefixtures("small_thresholds")
def test_every_rank_gets_the_right_blocks(machines):
    size, root = len(machines), 3 % len(machines)
    for width in widths_for(size):
        data = random_blocks(size, width).astype("i4")
        rows, options = data[0], {"in_place": False, "root": root}
        check("all_gather", machines, rows, [rows] * size, in_place=False)
        check("all_gather", machines, rows, [rows] * size, in_place=True)
        check("gather", machines, rows, only_on(root, size, rows), **options)
        check("scatter", machines, only_on(root, size, rows), rows, **options)
        check("all_to_all", machines, data, data.swapaxes(0, 1).copy(), in_place=False)
        others = [None if rank == root else rows for rank in range(size)]
        check("broadcast", machines, only_on(root, size, rows), others, **options)


@every_placement
@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.usefixtures("small_thresholds")
def test_lists_of_unequal_arrays_arrive(machines, width):
    size, root = len(machines), 3 % len(machines)
    random = np.random.default_rng(0)

    def ragged(count):
        return [random.integers(256, size=random.integers(4) * width, dtype="B") for _ in range(count)]

    def blank(arrays):
        return [np.zeros_like(each) for each in arrays]

    def sizes(arrays):
        return tuple(each.nbytes for each in arrays)

    parts = ragged(size)
    buffers = [[part.copy(), *blank(parts)] for part in parts]
    run("all_gather_v", machines, buffers, sizes(parts))
    assert all(all(map(np.array_equal, each[1:], parts)) for each in buffers)

    sources = [ragged(size) for _ in range(size)]
    columns = list(zip(*sources, strict=True))
    buffers = [ours + blank(theirs) for ours, theirs in zip(sources, columns, strict=True)]
    run("all_to_all_v", machines, buffers, lambda rank: sizes(buffers[rank]))
    for each, theirs in zip(buffers, columns, strict=True):
        assert all(map(np.array_equal, each[size:], theirs))

    for arrays in (ragged(0), ragged(1), ragged(30)):
        buffers = [[a.copy() for a in arrays] if rank == root else blank(arrays) for rank in range(size)]
        run("broadcast_many", machines, buffers, sizes(arrays), root=root)
        assert all(all(map(np.array_equal, each, arrays)) for each in buffers)


@pytest.mark.parametrize("machines", [hosts(1, 2), hosts(3), hosts(2, 2)], ids=["1x2", "3", "2x2"])
def test_loops_at_the_real_thresholds(machines):
    data = random_blocks(len(machines), MIB + 1001, high=100).astype("f")
    check_reductions(machines, data, data.sum(0), in_place=True)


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
