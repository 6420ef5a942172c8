"""A state that comes one array at a time.

It may reuse its memory for the next array. So an address that comes twice does not mean tied weights, and an
array is either copied, or sent before the next is asked for.
"""

import math
from collections import deque
from collections.abc import AsyncIterable, Callable
from typing import Any, NamedTuple

from pgcomm._sync import memory
from pgcomm._sync.procedure import pause, turn_is_over
from pgcomm._sync.weights.blocks import Arena, Blocks

LARGE = 2**23  # bytes on each rank. An array of that size is not copied, and ends its batch
LARGEST_BATCH = 2**25  # they grow to this, since nothing moves while the first is made
MOST_IN_A_BATCH = 1024
AHEAD = 2  # batches that may be on their way while the next is made

_END = object()


class Batch(NamedTuple):
    blocks: Blocks
    last: bool
    lag: int  # how many of the latest batches may still be in use when the next is taken


class Stream:
    """`arenas` are those of earlier batches, which the publisher keeps from push to push."""

    def __init__(self, state: Any, cast: str | None, ranks: int, arenas: deque[Arena]) -> None:
        self._asynchronous = isinstance(state, AsyncIterable)
        self._source: Any = aiter(state) if self._asynchronous else iter(state)
        self._cast = cast
        self._ranks = ranks
        self._arenas = arenas
        self._names: set[str] = set()
        self._limit = LARGE

    async def copy_all(self, arena: Arena, copied: Callable[[int], object]) -> Blocks:
        blocks = Blocks("state", self._cast)
        while (name := await self._pull(blocks)) is not None:
            await blocks.copy(name, arena)
            copied(blocks.nbytes)
        return blocks

    async def take(self) -> Batch:
        """Ranks that yield the same arrays, however those are cut, end their batches at the same places."""
        arena = Arena(self._arenas.popleft() if len(self._arenas) > AHEAD else None, LARGE, 2 * LARGE)
        self._arenas.append(arena)
        blocks, filled = Blocks("state", self._cast), 0
        limit, self._limit = self._limit, min(self._limit * 3 // 2, LARGEST_BATCH)
        while filled < limit and len(blocks) < MOST_IN_A_BATCH:
            if (name := await self._pull(blocks)) is None:
                return Batch(blocks, True, AHEAD)
            spec = blocks.spec_of(name)
            assert spec is not None
            filled += (share := math.prod(spec.shape) * spec.itemsize // self._ranks)
            if share >= LARGE:
                self._limit = LARGE
                return Batch(blocks, False, 0)
            await blocks.copy(name, arena)
        return Batch(blocks, False, AHEAD)

    async def _pull(self, blocks: Blocks) -> str | None:
        if turn_is_over():
            await pause()
        item = await anext(self._source, _END) if self._asynchronous else next(self._source, _END)
        if item is _END:
            return None
        name, value = memory.pair(item, "state")
        blocks.add(name, value, may_be_tied=False)
        if name in self._names:
            raise ValueError(f"state has the name {name!r} twice")
        self._names.add(name)
        return name  # type: ignore[no-any-return]
