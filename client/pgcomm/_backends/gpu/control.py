"""Small messages between the ranks of an operation, which are steps of it."""

import hashlib
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from pgcomm._backends.host.messages import part_for, start_quietly
from pgcomm._backends.interface import Transfer
from pgcomm._base.arrays import HostArray, of_numpy
from pgcomm._membership.generation import Generation
from pgcomm._runtime.engine import AnyOperation
from pgcomm._runtime.operation import Lane
from pgcomm._runtime.steps import Steps, success_of


class Control:
    """Ranks are those of the joined group. A group has a positive tag here, and a message a negative one."""

    def __init__(self, generation: Generation) -> None:
        formed = generation.formed
        self.rank = formed.rank
        self.lane = generation.lane("steps of GPU operations", range(formed.size))
        self.new_tags = itertools.count(-1 - formed.rank, -formed.size)

    @staticmethod
    def tag_of(lane: Lane) -> int:
        return int.from_bytes(hashlib.blake2b(lane.name.encode(), digest_size=7).digest())

    def move(self, operation: AnyOperation, tag: int, *transfers: tuple[bool, HostArray, int]) -> Steps[None]:
        parts = [
            part_for(Transfer(sending, of_numpy(data), peer), tag, None, operation.site)
            for sending, data, peer in transfers
        ]
        yield from success_of(start_quietly(operation, self.lane, parts))

    def swap(self, operation: AnyOperation, tag: int, peer: int, numbers: Any) -> Steps[Any]:
        """The peer's numbers for ours, in a list of the same shape."""
        ours = np.array(numbers, np.int64)
        theirs = np.empty_like(ours)
        yield from self.move(operation, tag, (True, ours, peer), (False, theirs, peer))
        return theirs.tolist()

    def largest(self, operation: AnyOperation, tag: int, ranks: Sequence[int], number: int) -> Steps[int]:
        """The largest of the numbers of all `ranks`, in log N rounds."""
        index, distance = ranks.index(self.rank), 1
        while distance < len(ranks):
            ours, heard = np.array(number, np.int64), np.zeros((), np.int64)
            after, before = ranks[(index + distance) % len(ranks)], ranks[index - distance]
            yield from self.move(operation, tag, (True, ours, after), (False, heard, before))
            number = max(number, int(heard))
            distance *= 2
        return number
