"""What a benchmark sends in each operation, and what must come back. It knows no communication library."""

import importlib
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

# Data repeats with a prime period, so a piece that lands in the wrong place shows, and checking a huge
# result needs no second huge array.
_PERIOD = 65521
_LARGEST_VALUE = 3
_MOST_CALLS = 1000
_MOST_ROUNDING = 0.02
_LARGEST_REFILL = 32 * 1024  # bytes

DTYPES = ("float32", "float64", "float16", "bfloat16", "int8", "int32", "int64", "uint8")
ROOT = 0

Pattern = NDArray[np.int64]


class WrongResult(ValueError):
    pass


@dataclass(frozen=True)
class Operation:
    # From a workload and the number of calls, the pattern of each row of the result. No rows: no result.
    expected: Callable[["Workload", int], list[Any]]
    # Bus bandwidth over algorithm bandwidth for a group size, as nccl-tests defines it.
    bus_factor: Callable[[int], float] = lambda size: (size - 1) / size
    row_in_for_each_rank: bool = False
    row_out_for_each_rank: bool = False
    in_place: bool = False
    reduces: bool = False
    trips: int = 1


def _sum(w: "Workload", row: int = 0) -> Pattern:
    return sum((w.pattern(rank, row) for rank in range(1, w.size)), start=w.pattern(0, row))


def _summed_again_and_again(w: "Workload", calls: int) -> list[Any]:
    growth = w.size ** (calls - 1)
    return [_sum(w) * (float(growth) if w.is_float else growth)]


def _added_to_root(w: "Workload", calls: int) -> list[Any]:
    own = w.pattern(w.rank)
    return [own + calls * (_sum(w) - own) if w.rank == ROOT else own]


def _gathered(w: "Workload", calls: int) -> list[Any]:
    return [w.pattern(rank) for rank in range(w.size)]


def _transposed(w: "Workload", calls: int) -> list[Any]:
    return [w.pattern(rank, w.rank) for rank in range(w.size)]


def _whole(size: int) -> float:
    return 1.0


OPERATIONS = {
    "all_reduce": Operation(
        _summed_again_and_again, lambda size: 2 * (size - 1) / size, in_place=True, reduces=True
    ),
    "reduce": Operation(_added_to_root, _whole, in_place=True, reduces=True),
    "broadcast": Operation(lambda w, _: [w.pattern(ROOT)], _whole, in_place=True),
    "all_gather": Operation(_gathered, row_out_for_each_rank=True),
    "gather": Operation(lambda w, n: _gathered(w, n) if w.rank == ROOT else [], row_out_for_each_rank=True),
    "scatter": Operation(lambda w, _: [w.pattern(ROOT, w.rank)], row_in_for_each_rank=True),
    "reduce_scatter": Operation(lambda w, _: [_sum(w, w.rank)], row_in_for_each_rank=True, reduces=True),
    "all_to_all": Operation(_transposed, row_in_for_each_rank=True, row_out_for_each_rank=True),
    "all_gather_v": Operation(_gathered, row_out_for_each_rank=True),
    "all_to_all_v": Operation(_transposed, row_in_for_each_rank=True, row_out_for_each_rank=True),
    # There and back between ranks 0 and 1, 2 and 3, and so on.
    "send_recv": Operation(lambda w, _: [] if w.partner is None else [w.pattern(w.partner)], _whole, trips=2),
    # Round a ring: every rank sends to the next while it receives from the one before.
    "exchange": Operation(lambda w, _: [w.pattern((w.rank - 1) % w.size)], _whole),
}


def find_dtype(name: str) -> np.dtype[Any]:
    if name == "bfloat16":
        try:
            importlib.import_module("ml_dtypes")
        except ImportError:
            raise ValueError("NumPy has no bfloat16 of its own: pip install ml_dtypes") from None
    return np.dtype(name)


class Checked:
    """What `measure` needs of a workload. As it stands, it is that of a call without a result."""

    trips = 1  # the time of one call is divided by this
    can_refill = True  # so cheaply that a timed batch can include it, and be longer than `most_calls`

    def most_calls(self) -> int:
        """How many calls in a row leave a result that can be checked."""
        return _MOST_CALLS

    def reset(self) -> None:
        """Put all back as it was, so that a call that does nothing cannot pass the check."""

    def refill(self) -> None:
        """Put the input back as it was."""

    def check(self, calls: int, library: str) -> None:
        """Raise `WrongResult`, unless the result is that of so many calls."""


class Workload(Checked):
    """One rank's arrays for one operation at one size.

    As in nccl-tests, `nbytes` is the size of the larger of the two arrays. `cupy` is that module, for arrays
    on its current device, or None.
    """

    def __init__(self, op: str, nbytes: int, dtype: str, rank: int, size: int, cupy: Any = None) -> None:
        self.op = op
        self.rank: int = rank
        self.size: int = size
        self.operation = operation = OPERATIONS[op]
        self.dtype = find_dtype(dtype)
        self.is_float = "float" in dtype
        self.partner: int | None = rank ^ 1 if rank ^ 1 < size else None
        self._cupy = cupy

        rows = size if operation.row_in_for_each_rank or operation.row_out_for_each_rank else 1
        self._count = count = max(1, nbytes // self.dtype.itemsize // rows)
        self.nbytes = rows * count * self.dtype.itemsize
        self.trips = operation.trips
        self.can_refill = cupy is None and self.nbytes <= _LARGEST_REFILL
        empty = (cupy or np).empty
        self.x: Any = empty((size, count) if operation.row_in_for_each_rank else count, self.dtype)
        self.out: Any = self.x
        if not operation.in_place:
            self.out = empty((size, count) if operation.row_out_for_each_rank else count, self.dtype)
        # What is checked. An operation that allocates its result puts a list of rows here.
        self.result: Any = self.out

        rows_in = size if operation.row_in_for_each_rank else 1
        self._inputs = [self.pattern(rank, row).astype(self.dtype) for row in range(rows_in)]
        self._expected: dict[int, list[NDArray[Any]]] = {}
        self._fill(self.x, self._inputs)

    def pattern(self, rank: int, row: int = 0) -> Pattern:
        """One period of that row of that rank's input."""
        generator = np.random.default_rng([rank, row])
        return generator.integers(1, _LARGEST_VALUE, min(self._count, _PERIOD), endpoint=True)

    def most_calls(self) -> int:
        """An in-place sum keeps growing."""
        if not (self.operation.reduces and self.operation.in_place) or self.size == 1:
            return _MOST_CALLS
        largest = float(self._limits().max)
        before_overflow = int(math.log(largest / _LARGEST_VALUE, self.size))
        before_blur = int(_MOST_ROUNDING / self._rounding()) if self.is_float else _MOST_CALLS
        return max(1, min(before_overflow, before_blur, _MOST_CALLS))

    def reset(self) -> None:
        if self.operation.in_place:
            self._fill(self.x, self._inputs)
        else:
            self._fill(self.out, [np.zeros_like(self._inputs[0])] * (self.out.size // self._count))
        self.result = self.out

    def refill(self) -> None:
        if self.operation.in_place:
            self.x[...] = self._inputs[0]

    def check(self, calls: int, library: str) -> None:
        if calls not in self._expected:
            self._expected[calls] = [row.astype(self.dtype) for row in self.operation.expected(self, calls)]
        if not self._expected[calls]:
            return
        rows = self.result if isinstance(self.result, list) else self.result.reshape(-1, self._count)
        tolerance = self._rounding() * calls if self.is_float and self.operation.reduces else 0
        for number, (row, period) in enumerate(zip(rows, self._expected[calls], strict=True)):
            values = row.get() if self._cupy else row
            for start in range(0, self._count, _PERIOD):
                got, expected = values[start : start + _PERIOD], period[: self._count - start]
                if (index := _first_difference(got, expected, tolerance)) is not None:
                    raise WrongResult(
                        f"{library}'s {self.op} of {self.nbytes} bytes is wrong on rank {self.rank}: "
                        f"element {start + index} of row {number} is {got[index]}, not {expected[index]}"
                    )

    def _limits(self) -> Any:
        if not self.is_float:
            return np.iinfo(self.dtype)
        return (importlib.import_module("ml_dtypes") if self.dtype.name == "bfloat16" else np).finfo(
            self.dtype
        )

    def _rounding(self) -> float:
        """The most that one sum over the group can be off, relatively."""
        return float(self._limits().eps) * self.size

    def _fill(self, array: Any, periods: list[NDArray[Any]]) -> None:
        on_host = np.empty(array.shape, self.dtype) if self._cupy else array
        for row, period in zip(on_host.reshape(-1, self._count), periods, strict=True):
            for start in range(0, self._count, _PERIOD):
                row[start : start + _PERIOD] = period[: self._count - start]
        if self._cupy:
            array.set(on_host)
            self._cupy.cuda.get_current_stream().synchronize()


def _first_difference(got: NDArray[Any], expected: NDArray[Any], tolerance: float) -> int | None:
    if got.tobytes() == expected.tobytes():
        return None
    if tolerance:
        right = np.isclose(got.astype(np.float64), expected.astype(np.float64), rtol=tolerance, atol=0)
    else:
        right = got == expected
    return None if right.all() else int(right.argmin())
