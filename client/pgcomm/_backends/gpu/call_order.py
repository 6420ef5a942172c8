"""Finds ranks that share several groups, and call their GPU collectives in different orders."""

import hashlib
import math
from collections.abc import Callable, Iterable, Mapping
from time import monotonic
from typing import Any, NamedTuple

import msgpack

from pgcomm._backends.gpu.ledger import Ledger
from pgcomm._backends.gpu.operation import GpuOperation
from pgcomm._base.signature import describe_site
from pgcomm._control.store import Store
from pgcomm._membership.generation import Generation
from pgcomm._runtime.background import Task
from pgcomm._runtime.operation import Lane
from pgcomm._runtime.steps import Disagreement
from pgcomm._runtime.work import Work, unlogged
from pgcomm.errors import Error

SUSPECT_AFTER = 0.2
POST_LIFE = 60.0  # long enough: a rank that comes later is noticed by the one that is still looking


class _Watch(NamedTuple):
    number: int  # of a group's oldest collective
    since: float
    inquiries: list[Work[None]]


class CallOrder:
    """Such ranks wait for each other, on the host or on the GPU. One that has waited a moment posts how far
    it was in the two groups at the call, and looks for a rank that was equally far but chose the other."""

    def __init__(self, generation: Generation, store: Store, groups: Callable[[], Iterable[Lane]]) -> None:
        self._generation, self._store, self._groups = generation, store, groups
        self._watches: dict[Lane, _Watch] = {}
        self._shared: dict[tuple[str, str], int] = {}

    def shared_ranks(self, first: Lane, second: Lane) -> int:
        pair = (first.name, second.name)
        if pair not in self._shared:
            self._shared[pair] = len(set(first.ranks).intersection(second.ranks))
        return self._shared[pair]

    def binds(self, first: Lane, second: Lane) -> bool:
        """Whether the rule holds between these two groups."""
        return first is not second and self.shared_ranks(first, second) > 1

    def crosses(self, lane: Lane) -> bool:
        """Whether this rank has another group that neither contains this one nor lies within it."""
        return any(self.shared_ranks(lane, other) < min(lane.size, other.size) for other in self._groups())

    def watch(self, ledgers: Mapping[Lane, Ledger]) -> None:
        """Call it now and then while anything is pending, and with no ledgers at the end."""
        now, watches = monotonic(), {}
        for lane, ledger in ledgers.items():
            if (operation := ledger.oldest()) is None:
                continue
            watch = self._watches.get(lane)
            if watch is None or watch.number != operation.number:
                watches[lane] = _Watch(operation.number, now, [])
                continue
            if now - watch.since >= SUSPECT_AFTER:
                watch = _Watch(watch.number, math.inf, self._inquiries(operation, ledgers))
            watches[lane] = watch
            del self._watches[lane]
        outdated, self._watches = self._watches, watches
        for watch in outdated.values():
            for inquiry in watch.inquiries:
                inquiry.cancel()

    def _inquiries(self, operation: GpuOperation[Any], ledgers: Mapping[Lane, Ledger]) -> list[Work[None]]:
        def place(lane: Lane) -> str:
            count = ledgers[lane].called_before(operation.number) if lane in ledgers else 0
            return f"{hashlib.blake2b(lane.name.encode(), digest_size=16).hexdigest()}.{count}"

        return [
            Task(self._inquire(operation, place(operation.lane), place(other)))
            for other in self._groups()
            if self.binds(other, operation.lane)
        ]

    async def _inquire(self, operation: GpuOperation[Any], here: str, there: str) -> None:
        ours, site = operation.title, describe_site(*operation.site)
        post = msgpack.packb([self._generation.formed.rank, ours, site])
        try:
            await unlogged(self._store.set(f"waits/{here}/{there}", post, ttl=POST_LIFE))
            answer = await unlogged(self._store.get(f"waits/{there}/{here}", math.inf))
        except Error:  # the generation is over anyway
            return
        peer, theirs, their_site = msgpack.unpackb(answer)
        field = "order of GPU collectives"
        breach = Disagreement(
            peer,
            ({"operation": ours, field: f"{ours} before {theirs}"}, site),
            ({"operation": theirs, field: f"{theirs} before {ours}"}, their_site),
        )
        self._generation.trouble(operation, breach)
