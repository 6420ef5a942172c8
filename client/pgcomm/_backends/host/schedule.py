"""A schedule: what one rank does in one collective, as data for the core to run.

It is a series of rounds. A round's strands go on side by side, and each does its steps in order. Every
message carries the operation's stamp, and a rank that meets a wrong one stops. So a rank that finishes a
schedule in which it hears from everybody, directly or not, knows that they all agree.
"""

import array
import enum
import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from pgcomm._native import core

SCRATCH_BUFFER = 0  # the caller's buffers count from 1
_KERNELS = core.KERNELS.split()
_NUMBERS = [name.rstrip("_") for name in core.NUMBERS.split()]


class Number(NamedTuple):
    name: str
    size: int


BYTE, FLOAT32 = Number("uint8", 1), Number("float32", 4)


class Piece(NamedTuple):
    """Elements that lie `stride` further on in each turn of a loop."""

    start: int
    length: int
    stride: int


class Span(NamedTuple):
    """Consecutive elements of a buffer. `offset` and `stride` are in bytes."""

    buffer: int
    length: int
    number: Number = BYTE
    offset: int = 0
    stride: int = 0

    @property
    def nbytes(self) -> int:
        return self.length * self.number.size

    def cut(self, start: int, length: int, stride: int = 0) -> "Span":
        size = self.number.size
        return Span(self.buffer, length, self.number, self.offset + start * size, self.stride + stride * size)

    def blocks(self, first: int, end: int, parts: int) -> "Span":
        """Those from `first` up to `end`, of `parts` nearly equal blocks."""
        start = self.length * first // parts
        return self.cut(start, self.length * end // parts - start)

    def split(self, parts: int) -> list["Span"]:
        return [self.blocks(part, part + 1, parts) for part in range(parts)]


NOTHING = Span(SCRATCH_BUFFER, 0)  # still a message, so that the stamps are compared


class Kind(enum.IntEnum):
    SEND, RECEIVE, FOLD, COPY, APPLY = range(5)


LENDABLE, THEIRS_FIRST, BEHIND = 1, 2, 4


class Step(NamedTuple):
    kind: Kind
    source: Span = NOTHING
    target: Span = NOTHING
    peer: int = 0  # or the divisor
    kernel: str = "sum"
    flags: int = 0


def send(peer: int, data: Span) -> Step:
    """To a peer that will `receive`. On one host, that may read it where it lies."""
    return Step(Kind.SEND, data, peer=peer, flags=LENDABLE)


def receive(peer: int, out: Span) -> Step:
    return Step(Kind.RECEIVE, target=out, peer=peer)


def contribute(peer: int, data: Span) -> Step:
    """To a peer that will `fold`."""
    return Step(Kind.SEND, data, peer=peer)


def fold(peer: int, ours: Span, out: Span, kernel: str, flags: int = 0) -> Step:
    """`out` gets `ours` combined with what arrives, straight from the link. It may be `ours` itself.

    With BEHIND it may also be what the round's first strand is sending, in its one step.
    """
    return Step(Kind.FOLD, ours, out, peer, kernel, flags)


def copy(source: Span, target: Span) -> Step:
    """It also goes between a 16-bit float and float32."""
    if source.number == target.number:
        return Step(Kind.COPY, source, target)
    return Step(Kind.APPLY, source, target, kernel="widen" if target.number == FLOAT32 else "narrow")


def divide(data: Span, divisor: int) -> Step:
    return Step(Kind.APPLY, data, data, divisor, "divide")


class Round(NamedTuple):
    strands: list[list[Step]]
    loop_start: int = 0  # the rounds from there to this one are run `turns` times
    turns: int = 1


class Schedule:
    def __init__(self) -> None:
        self.rounds: list[Round] = []
        self._scratch = 0
        self._looping = False

    def together(self, *strands: Iterable[Step]) -> None:
        self.rounds.append(Round([list(strand) for strand in strands]))

    def in_turn(self, *steps: Step) -> None:
        if steps:
            self.together(steps)

    def also(self, step: Step) -> None:
        """Beside the last round."""
        self.rounds[-1].strands.append([step])

    def scratch(self, length: int, number: Number = BYTE) -> Span:
        """Memory of the run's own. Inside `pieces` it lasts for one piece."""
        span = Span(SCRATCH_BUFFER, length, number, self._scratch)
        self._scratch += -(-span.nbytes // 64) * 64
        return span

    def pieces(self, length: int, most: int) -> Iterator[Piece]:
        """Goes over `length` elements, `most` at a time, and at least once.

        What is written for the first piece becomes a loop, so a schedule does not grow with its arrays.
        """
        most, start, scratch = max(most, 1), 0, self._scratch
        if length >= 2 * most and not self._looping:
            first_round, self._looping = len(self.rounds), True
            yield Piece(0, most, most)
            self._looping, self._scratch, start = False, scratch, length - length % most
            if len(self.rounds) > first_round:
                self.rounds[-1] = Round(self.rounds[-1].strands, first_round, length // most)
        for at in range(start, length or 1, most):
            yield Piece(at, min(most, length - at), 0)
            self._scratch = scratch

    def compile(self, buffers: int) -> core.Schedule:
        steps, rounds = array.array("q"), array.array("q")
        lengths: list[int] = []
        for strands, loop_start, turns in self.rounds:
            lengths += map(len, strands)
            rounds.extend((len(lengths), loop_start, turns))
            for kind, source, target, peer, kernel, flags in itertools.chain(*strands):
                sized = target if kind is Kind.RECEIVE or kernel == "narrow" else source
                number = _NUMBERS.index(sized.number.name) if kind in (Kind.FOLD, Kind.APPLY) else 0
                steps.extend((kind, flags, peer, _KERNELS.index(kernel), number, sized.nbytes))
                steps.extend(
                    (source.buffer, source.offset, source.stride, target.buffer, target.offset, target.stride)
                )
        ends = array.array("q", itertools.accumulate(lengths))
        return core.Schedule(steps.tobytes(), ends.tobytes(), rounds.tobytes(), 1 + buffers)
