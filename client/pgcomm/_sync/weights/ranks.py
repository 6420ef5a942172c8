"""The ranks of a publisher among themselves. A lone process is a group of one."""

import contextlib
import hashlib
import math
from typing import Any

from pgcomm._api.group import Group
from pgcomm._sync import memory
from pgcomm._sync.procedure import Turns
from pgcomm._sync.weights.blocks import Blocks
from pgcomm._sync.weights.manifest import Block, Manifest, Memo, decode, merge
from pgcomm.errors import Error


class RankGroup:
    def __init__(self, group: Group | None, title: str) -> None:
        self.group = group
        self.rank, self.size = (0, 1) if group is None else (group.rank, group.size)
        self._channel = None if group is None or group.size == 1 else group.channel(title)
        self._merged = Memo[Manifest]()  # the same on all ranks, which make the same calls

    async def gather(self, value: Any, label: str) -> list[Any]:
        return [value] if self._channel is None else await self._channel.all_gather_object(value, label=label)

    async def decided(self, value: Any, label: str, timeout: float = math.inf) -> Any:
        """The first rank's `value`. That rank's own waits have deadlines."""
        if self._channel is None:
            return value
        return await self._channel.broadcast_object(value, label=label, timeout=timeout)

    async def merge(self, blocks: Blocks, last: bool, lag: int) -> tuple[Manifest, bool, int]:
        """Everybody's blocks, whether all were the last, and the least `lag`. All raise alike."""
        encoded = blocks.encoded()
        identity = encoded if self._channel is None else hashlib.sha256(encoded).digest()
        identities, lasts, lags = zip(*await self.gather([identity, last, lag], "push: arrays"), strict=True)
        if (manifest := self._merged.get(identities)) is None:
            everybody = await self.gather(encoded, "push: blocks")
            manifest = await merge([await decode(each) for each in everybody])
            if self._channel is not None:
                await self._compare_copies(manifest, blocks)
            self._merged.put(identities, manifest, len(manifest.encoded))
        return manifest, all(lasts), min(lags)

    def abort(self, reason: str) -> None:
        if self.group is not None and self._channel is not None:
            self.group.abort(reason)

    async def close(self) -> None:
        if self._channel is not None:
            with contextlib.suppress(Error):
                await self._channel.close()

    async def _compare_copies(self, manifest: Manifest, blocks: Blocks) -> None:
        """Local tensors that are pushed as if they were whole would deliver one rank's part as a success.

        Only scalars, and the statistics of batch normalisation, may differ from rank to rank.
        """
        copies: list[tuple[str, Block]] = []
        sums, turns = {}, Turns()
        for name, (spec, tied_to) in manifest.entries.items():
            for block in spec.blocks if tied_to is None else ():
                if block.holders[1:] and spec.shape and not name.endswith(("running_mean", "running_var")):
                    copies.append((name, block))
                    if self.rank in block.holders:
                        sums[name] = await memory.checksum(blocks.view(name, spec.order), 0)
            if turns.over():
                await turns.next()
        everybody = await self.gather(sums, "push: copies") if copies else []
        for name, (_, _, (first, *others)) in copies:
            if other := next((rank for rank in others if everybody[rank][name] != everybody[first][name]), 0):
                raise ValueError(
                    f"{name!r} has parts that overlap: ranks {first} and {other} give different values "
                    "for the same elements. Pass each rank's part as a DTensor or a pgcomm.Shard, "
                    "or pass the array on one rank only"
                )
