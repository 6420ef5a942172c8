"""Which of the core's kernels a reduction takes, and in which type its partial results are kept."""

from typing import NamedTuple

import numpy as np

from pgcomm._backends.host.schedule import FLOAT32, Number, Schedule, Span, copy, divide
from pgcomm._base.arrays import Element


class Reduction(NamedTuple):
    number: Number  # of the arrays
    partial: Number  # float32 for 16-bit floats, so that a result is rounded only once
    kernel: str
    divisor: int

    def room_for(self, schedule: Schedule, result: Span) -> Span:
        """Where to gather what `finish` will put in `result`."""
        return result if result.number == self.partial else schedule.scratch(result.length, self.partial)

    def widened(self, schedule: Schedule, data: Span, room: Span | None = None) -> Span:
        """`data` in the type of the partial results."""
        if data.number == self.partial:
            return data
        room = self.room_for(schedule, data) if room is None else room.cut(0, data.length)
        schedule.in_turn(copy(data, room))
        return room

    def finish(self, schedule: Schedule, partial: Span, result: Span) -> None:
        if self.divisor > 1:
            schedule.in_turn(divide(partial, self.divisor))
        if partial != result:
            schedule.in_turn(copy(partial, result))


def reduction_of(element: Element, op: str, ranks: int) -> Reduction:
    name, dtype = element.name, element.storage
    if element.kind == "c" and op != "prod":
        dtype = np.finfo(dtype).dtype
        name = dtype.name
    number = Number({"g": "longdouble", "G": "clongdouble"}.get(dtype.char, name), dtype.itemsize)
    if ranks <= 2:  # one kernel does it all
        return Reduction(number, number, "mean" if op == "avg" else op, 1)
    widens = element.kind == "f" and number.size == 2 and op not in ("min", "max")
    return Reduction(
        number, FLOAT32 if widens else number, "sum" if op == "avg" else op, ranks if op == "avg" else 1
    )
