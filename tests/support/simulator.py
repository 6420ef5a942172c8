"""Interprets the schedules of thousands of ranks in one process, with NumPy and without the core.

Every send waits for its receiver, so schedules that finish here finish over links of any capacity. The clock
leaves that wait out: a message arrives one round after it was sent, so the rounds count the latencies on the
critical path. A schedule that breaks one of the core's rules is an AssertionError.
"""

import dataclasses
import itertools
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from pgcomm._backends.host.backend import write
from pgcomm._backends.host.collectives import Collectives
from pgcomm._backends.host.reductions import reduction_of
from pgcomm._backends.host.schedule import (
    BEHIND,
    LENDABLE,
    SCRATCH_BUFFER,
    THEIRS_FIRST,
    Kind,
    Schedule,
    Span,
    Step,
)
from pgcomm._backends.host.topology import Topology
from pgcomm._base.arrays import HostArray, element_of

# In these every host does what the first does, shifted round the ring; but not in a small all-reduce.
SYMMETRIC = ("all_reduce", "reduce_scatter", "all_gather", "all_gather_v", "all_to_all")
ROOTED = ("broadcast", "reduce", "gather", "scatter")
ROOT = 1

Strands = list[list[Step]]
Buffers = Sequence[HostArray | None]  # of one rank; they may share memory

_KERNELS = {
    "sum": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "mean": lambda first, second: (first + second) / 2,
}


class Counts(NamedTuple):
    rounds: int
    sent: int  # bytes, by the rank that sends most
    received: int  # bytes, by the rank that receives most
    links: int  # of the rank that has most
    leaving: int  # bytes, from the host that sends most to other hosts


def hosts(count: int, ranks_each: int = 1) -> tuple[int, ...]:
    """The machine of each rank."""
    return tuple(rank // ranks_each for rank in range(count * ranks_each))


def smallest(operation: str, size: int) -> int:
    """Eight bytes, for each rank if the operation has a block for each."""
    return 8 if operation in ("all_reduce", "broadcast", "reduce") else 8 * size


def schedule_of(
    operation: str,
    machines: Sequence[int],
    rank: int,
    nbytes: int | tuple[int, ...],
    root: int = ROOT,
    dtype: Any = np.float32,
    op: str = "sum",
) -> Schedule:
    """`nbytes` is the size of the largest array that a rank passes or gets, or of each one in a list."""
    size = len(machines)
    if isinstance(nbytes, int) and operation in ("all_gather", "gather", "scatter"):
        nbytes //= size
    elif isinstance(nbytes, int) and operation == "all_gather_v":
        nbytes = (nbytes // size,) * size
    how = reduction_of(element_of(np.dtype(dtype)), op, size) if "reduce" in operation else None
    return write(Collectives(Topology(machines, rank)), operation, nbytes, root, how)[0]


def count(operation: str, machines: Sequence[int], nbytes: int, *, mirrored: bool = False) -> Counts:
    return simulate(machines, lambda rank: schedule_of(operation, machines, rank, nbytes), mirrored=mirrored)


def simulate(
    machines: Sequence[int],
    schedules: Callable[[int], Schedule],
    buffers: Sequence[Buffers] | None = None,
    *,
    mirrored: bool = False,
) -> Counts:
    """Run each rank's schedule on its `buffers`. Without those, messages are matched and no data moves.

    `mirrored` runs only the ranks of the first of `hosts(...)`, and takes every other host to do the same:
    what they send to the host d places on comes back from the host d places before. That makes a pattern
    of N² messages cost N. It is only for patterns that have that symmetry.
    """
    running = machines.count(machines[0]) if mirrored else len(machines)
    ranks = []
    for number in range(running):
        schedule = schedules(number)
        memory = None if buffers is None else _Memory(number, schedule, buffers[number])
        ranks.append(_Rank(number, _unrolled(schedule), memory, heard=1 << number))
    return _World(machines, ranks).run()


def _unrolled(schedule: Schedule) -> Iterator[tuple[Strands, int]]:
    """Each round as often as it is run, with the turn of its loop."""
    for end, last in enumerate(schedule.rounds, 1):
        yield last.strands, 0
        for turn in range(1, last.turns):
            for each in schedule.rounds[last.loop_start : end]:
                assert each is last or each.turns == 1, "a loop lies inside another"
                yield each.strands, turn


class _Memory:
    """One rank's buffers, and what the steps do to them."""

    def __init__(self, rank: int, schedule: Schedule, arrays: Buffers) -> None:
        steps = (step for each in schedule.rounds for step in itertools.chain(*each.strands))
        spans = [span for step in steps for span in (step.source, step.target)]
        scratch = max(
            (span.offset + span.nbytes for span in spans if span.buffer == SCRATCH_BUFFER), default=0
        )
        self.rank, self.written = rank, np.zeros(scratch, bool)
        self.buffers = [np.zeros(scratch, np.uint8)]
        self.buffers += [np.empty(0, np.uint8) if a is None else a.reshape(-1).view(np.uint8) for a in arrays]
        self.addresses = [buffer.ctypes.data for buffer in self.buffers]

    def read(self, span: Span, turn: int) -> HostArray:
        place = self._place(span, turn)
        if span.buffer == SCRATCH_BUFFER:
            assert self.written[place].all(), f"rank {self.rank} reads scratch that it has not written"
        return self.buffers[span.buffer][place].copy()

    def run(self, step: Step, turn: int, arrived: HostArray | None = None) -> None:
        result = arrived if step.kind is Kind.RECEIVE else self.read(step.source, turn)
        if step.kind in (Kind.FOLD, Kind.APPLY):
            result = _compute(step, result, arrived).view(np.uint8)
        assert result.size == step.target.nbytes, f"the two sides of {step} differ in size"
        place = self._place(step.target, turn)
        self.buffers[step.target.buffer][place] = result
        if step.target.buffer == SCRATCH_BUFFER:
            self.written[place] = True

    def check_for_races(self, strands: Strands, turn: int) -> None:
        """A round's strands go on at any pace, so one may not write what another uses."""
        uses = []
        for number, strand in enumerate(strands):
            for step in strand:
                source, target = self._extent(step.source, turn), self._extent(step.target, turn)
                if step.kind is Kind.COPY and source == target:
                    continue
                apart = max(source[0], target[0]) >= min(source[1], target[1])
                assert apart or source == target, f"rank {self.rank} overwrites the source of {step}"
                uses += [(*source, number, False, step), (*target, number, True, step)]
        open_uses: list[tuple[int, int, int, bool, Step]] = []
        for use in sorted((use for use in uses if use[0] < use[1]), key=lambda use: use[0]):
            open_uses = [each for each in open_uses if each[1] > use[0]]
            for other in open_uses:
                for (start, _, strand, writes, step), used in ((use, other), (other, use)):
                    behind = step.flags & BEHIND and used[2] == 0 and start <= used[0]
                    assert not writes or strand == used[2] or behind, (
                        f"rank {self.rank} overwrites what another strand may still use: {step}, {used[4]}"
                    )
            open_uses.append(use)

    def _place(self, span: Span, turn: int) -> slice:
        start = span.offset + turn * span.stride
        assert 0 <= start <= start + span.nbytes <= self.buffers[span.buffer].size, (
            f"rank {self.rank} goes outside its buffer: {span} in turn {turn}"
        )
        return slice(start, start + span.nbytes)

    def _extent(self, span: Span, turn: int) -> tuple[int, int]:
        start = self.addresses[span.buffer] + span.offset + turn * span.stride
        return start, start + span.nbytes


def _compute(step: Step, ours: HostArray, theirs: HostArray | None) -> HostArray:
    """Each step rounds its result to the type of its target."""
    given, wanted = (
        np.dtype(getattr(ml_dtypes, span.number.name, span.number.name))
        for span in (step.source, step.target)
    )
    exact = np.float32 if given.name in ("float16", "bfloat16") else given
    result = ours.view(given).astype(exact)
    with np.errstate(over="ignore", invalid="ignore"):
        if theirs is not None:
            operands = [result, theirs.view(given).astype(exact)]
            result = _KERNELS[step.kernel](*operands[:: -1 if step.flags & THEIRS_FIRST else 1])
        elif step.kernel == "divide":
            result /= step.peer
        return result.astype(wanted)


@dataclasses.dataclass(slots=True)
class _Rank:
    number: int
    rounds: Iterator[tuple[Strands, int]]
    memory: _Memory | None
    heard: int  # a bit for each rank that it has heard from, directly or not
    clock: int = 0
    turn: int = 0
    unfinished: int = 0  # strands of its round
    sent: int = 0
    received: int = 0
    peers: set[int] = dataclasses.field(default_factory=set)


@dataclasses.dataclass(slots=True)
class _Strand:
    rank: _Rank
    steps: Iterator[Step]
    heard: int
    clock: int


class _Message(NamedTuple):
    sender: _Strand
    step: Step
    data: HostArray | None
    heard: int


class _World:
    def __init__(self, machines: Sequence[int], ranks: list[_Rank]) -> None:
        self.machines, self.ranks = machines, ranks
        self.everybody = (1 << len(machines)) - 1
        self.ready: deque[_Strand] = deque()
        self.leaving = Counter[int]()
        # What waits for its other half, by sender and receiver.
        self.sends: dict[tuple[int, int], _Message] = {}
        self.receives: dict[tuple[int, int], tuple[_Strand, Step]] = {}

    def run(self) -> Counts:
        for rank in self.ranks:
            self._begin_round(rank)
        while self.ready:
            self._advance(self.ready.popleft())
        stuck = [rank.number for rank in self.ranks if rank.unfinished]
        assert not stuck, f"{len(stuck)} ranks wait for ever, among them rank {stuck[0]}"
        for rank in self.ranks:
            assert rank.heard == self.everybody, f"rank {rank.number} ends before it has heard from everybody"
        return Counts(
            max(rank.clock for rank in self.ranks),
            max(rank.sent for rank in self.ranks),
            max(rank.received for rank in self.ranks),
            max(len(rank.peers) for rank in self.ranks),
            max(self.leaving.values(), default=0),
        )

    def _begin_round(self, rank: _Rank) -> None:
        strands, rank.turn = next((each for each in rank.rounds if each[0]), ([], 0))
        if len(strands) > 1 and not rank.turn:
            _check_strands(rank.number, strands)
        if rank.memory is not None:
            rank.memory.check_for_races(strands, rank.turn)
        rank.unfinished = len(strands)
        # In this order, so that a send has its data before a fold behind it.
        self.ready.extend([_Strand(rank, iter(steps), rank.heard, rank.clock) for steps in strands])

    def _advance(self, strand: _Strand) -> None:
        rank = strand.rank
        for step in strand.steps:
            if step.kind <= Kind.FOLD:
                assert step.peer != rank.number and 0 <= step.peer < len(self.machines), f"no peer: {step}"
                rank.peers.add(step.peer)
                link = self._send(strand, step) if step.kind is Kind.SEND else self._receive(strand, step)
                if link in self.sends and link in self.receives:
                    self._deliver(self.sends.pop(link), *self.receives.pop(link))
                return
            if rank.memory is not None:
                rank.memory.run(step, rank.turn)
        rank.heard, rank.clock = rank.heard | strand.heard, max(rank.clock, strand.clock)
        rank.unfinished -= 1
        if not rank.unfinished:
            self._begin_round(rank)

    def _send(self, strand: _Strand, step: Step) -> tuple[int, int]:
        rank, size, heard = strand.rank, len(self.machines), strand.heard
        rank.sent += step.source.nbytes
        if self.machines[step.peer] != self.machines[rank.number]:
            self.leaving[self.machines[rank.number]] += step.source.nbytes
        receiver = step.peer % len(self.ranks)  # the peer itself, unless the world is mirrored
        if shift := (receiver - step.peer) % size:
            heard = (heard << shift | heard >> size - shift) & self.everybody
        link = (rank.number + shift) % size, receiver
        self.sends[link] = _Message(
            strand, step, rank.memory and rank.memory.read(step.source, rank.turn), heard
        )
        return link

    def _receive(self, strand: _Strand, step: Step) -> tuple[int, int]:
        link = step.peer, strand.rank.number
        self.receives[link] = strand, step
        return link

    def _deliver(self, message: _Message, strand: _Strand, step: Step) -> None:
        rank, nbytes = strand.rank, message.step.source.nbytes
        assert nbytes == step.target.nbytes, (
            f"rank {step.peer} sends {nbytes} bytes, and rank {rank.number} expects {step.target.nbytes}"
        )
        assert step.kind is Kind.RECEIVE or not message.step.flags & LENDABLE, (
            f"a lendable send of rank {step.peer} meets a fold"
        )
        if rank.memory is not None:
            rank.memory.run(step, rank.turn, message.data)
        rank.received += nbytes
        strand.heard |= message.heard
        strand.clock = max(strand.clock, message.sender.clock + 1)
        self.ready += (message.sender, strand)


def _check_strands(rank: int, strands: Strands) -> None:
    users: dict[tuple[bool, int], int] = {}
    for number, strand in enumerate(strands):
        for step in strand:
            if step.kind <= Kind.FOLD:
                user = users.setdefault((step.kind is Kind.SEND, step.peer), number)
                assert user == number, f"two strands of rank {rank} would mix their bytes on one link"
            if step.flags & BEHIND:
                assert [each.kind for each in strands[0]] == [Kind.SEND], f"no single send is before {step}"
