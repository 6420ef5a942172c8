"""Which NCCL type and operator carry out a reduction. The numbers are those of nccl.h."""

from typing import NamedTuple

BYTE = 1  # ncclUint8: whatever is only moved travels as this

_TYPES = {
    "int8": 0,
    "uint8": 1,
    "int32": 2,
    "uint32": 3,
    "int64": 4,
    "uint64": 5,
    "float16": 6,
    "float32": 7,
    "float64": 8,
    "bfloat16": 9,
}
_OPERATORS = {"sum": 0, "prod": 1, "max": 2, "min": 3, "avg": 4}
_COMPLEX_PARTS = {"complex64": "float32", "complex128": "float64"}


class Reduction(NamedTuple):
    type: int
    operator: int
    parts: int = 1  # NCCL elements in one element of the array


def nccl_reduction(dtype: str, op: str) -> Reduction:
    """For a dtype and op that the host path accepts. Raises TypeError if NCCL cannot do the same."""
    if dtype in _TYPES:
        return Reduction(_TYPES[dtype], _OPERATORS[op])
    if dtype == "bool" and op in ("min", "max", "prod"):
        return Reduction(BYTE, _OPERATORS[op])
    if dtype in _COMPLEX_PARTS and op in ("sum", "avg"):
        return Reduction(_TYPES[_COMPLEX_PARTS[dtype]], _OPERATORS[op], parts=2)
    remedy = (
        "convert it to a 32-bit type" if dtype in ("int16", "uint16") else "all_gather it and reduce locally"
    )
    raise TypeError(f"NCCL cannot compute the {op} of {dtype} on a GPU: {remedy}")
