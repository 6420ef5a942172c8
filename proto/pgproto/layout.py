"""Which ranks share a machine, in a form whose size does not grow with a regular group."""

import itertools
from collections.abc import Hashable, Iterable

from pgproto.messages import Block


def to_blocks(machines: Iterable[Hashable]) -> list[Block]:
    """Compress each rank's machine. Machines are numbered in order of first appearance."""
    numbers: dict[Hashable, int] = {}
    blocks: list[Block] = []
    for machine, run in itertools.groupby(machines):
        number, ranks = numbers.setdefault(machine, len(numbers)), len(list(run))
        if blocks and blocks[-1].ranks == ranks and blocks[-1].first + blocks[-1].machines == number:
            blocks[-1].machines += 1
        else:
            blocks.append(Block(number, 1, ranks))
    return blocks


def from_blocks(blocks: Iterable[Block]) -> list[int]:
    """Each rank's machine number."""
    return [
        block.first + offset
        for block in blocks
        for offset in range(block.machines)
        for _ in range(block.ranks)
    ]
