"""What collectives.py can measure, and the survey: the cases that have a target."""

from dataclasses import dataclass

from pgcomm._cli.options import byte_size, byte_sizes

ARRAY_OPS = ("all_reduce", "broadcast", "all_gather", "reduce_scatter", "all_to_all", "send_recv")
OPS = (*ARRAY_OPS, "all_gather_object", "barrier")
SIZES = "8,4K,256K,4M,64M"

OURS, MPI, GLOO = "pgcomm", "Open MPI", "gloo"
AWAITED, ROUND_TRIP, MEMORY_LIMIT = "pgcomm, awaited", "uvloop round trip", "memory limit"


@dataclass(frozen=True)
class Case:
    op: str = "all_reduce"
    nbytes: int = 0  # 0 if the operation takes no array
    ranks: int = 2
    dtype: str = "float32"
    tensor: bool = False
    tcp: bool = False
    busy: bool = False

    @property
    def title(self) -> str:
        notes = {
            self.dtype: self.dtype != "float32",
            "torch tensor": self.tensor,
            "TCP": self.tcp,
            "callers busy": self.busy,
        }
        return ", ".join([self.op, *(note for note, applies in notes.items() if applies)])

    @property
    def peer(self) -> str:
        return AWAITED if self.busy else ROUND_TRIP if self.op == "barrier" else MPI


_sizes = byte_sizes(SIZES)

# For each case, the most that our time may be over its peer's.
SURVEY: dict[str, dict[Case, float]] = {
    "all_reduce": {Case(nbytes=n): most for n, most in zip(_sizes, (1.5, 1, 0.65, 0.8, 0.6), strict=True)},
    "tensor": {Case(nbytes=8, tensor=True): 3},
    "float16": {Case(nbytes=byte_size("4M"), dtype=dtype): 1.2 for dtype in ("float16", "bfloat16")},
    **{op: {Case(op, n): 2 if n <= 4096 else 1.1 for n in _sizes} for op in ARRAY_OPS[1:]},
    "object": {Case("all_gather_object"): 2},
    "oversubscribed": {Case(nbytes=n, ranks=ranks): 1.2 for ranks in (4, 8) for n in _sizes},
    "tcp": {
        Case(op, n, tcp=True): 1.2
        for op in ARRAY_OPS
        for n in (_sizes if op == "all_reduce" else byte_sizes("4K,4M"))
    },
    "busy": {Case(nbytes=byte_size("16M"), busy=True): 4},
    "barrier": {Case("barrier"): 3},
}
TARGETS = {case: most for part in SURVEY.values() for case, most in part.items()}
