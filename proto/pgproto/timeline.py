"""How a timeline holds an operation that has ended. It is the layout of the client's ring."""

import struct
from collections.abc import Iterator
from typing import NamedTuple


class Entry(NamedTuple):
    started: float  # on the rank's own clock
    ended: float
    waited: float  # in all operations so far
    starved: float  # how long its callers have waited for a core so far
    number: int  # a collective's place in its lane, or a message's tag
    bytes: int
    call: int
    peer: int  # of a single message, as a rank of the lane, or -1
    ordered: bool  # whether it is a collective
    failed: bool


CODES = "ddddqQIi??"
ENTRY = struct.Struct(f"<{CODES}6x")


def read_entries(data: bytes) -> Iterator[Entry]:
    return map(Entry._make, ENTRY.iter_unpack(data[: len(data) - len(data) % ENTRY.size]))
