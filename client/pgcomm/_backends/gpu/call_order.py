"""The rule that ranks which share several groups call their GPU collectives in the same relative order."""

import collections
import hashlib
import math
from collections.abc import Callable, Iterable
from time import monotonic
from typing import TypeVar, cast

import msgpack

from pgcomm._base.errors import Error
from pgcomm._base.signature import describe_site
from pgcomm._control.store import Store
from pgcomm._membership.generation import Generation
from pgcomm._runtime.background import Task
from pgcomm._runtime.engine import AnyOperation
from pgcomm._runtime.operation import Lane
from pgcomm._runtime.steps import ELSEWHERE, Disagreement, Steps
from pgcomm._runtime.work import Work, when_done

T = TypeVar("T")

SUSPECT_AFTER = 0.25
POST_LIFE = 60.0  # long enough: a rank that comes later is noticed by the one that is still looking


class CallOrder:
    """A collective waits for the earlier ones that share another rank with it. Ranks that break the rule then
    wait for each other on the host, where they can find out: one that has waited a moment posts how far it is
    in the two groups, and looks for a rank that is equally far but waits in the other."""

    def __init__(self, generation: Generation, store: Store, lanes: Callable[[], Iterable[Lane]]) -> None:
        self._generation, self._store, self._lanes = generation, store, lanes
        self._unordered: dict[AnyOperation, None] = {}  # in call order
        self._ordered: collections.Counter[str] = collections.Counter()  # by lane
        self._overlaps: dict[tuple[str, str], bool] = {}

    def called(self, operation: AnyOperation) -> None:
        """On the caller's thread."""
        self._unordered[operation] = None
        when_done(operation, lambda: self._unordered.pop(operation, None))  # in case it fails

    def wait_for_earlier(self, operation: AnyOperation) -> Steps[None]:
        for earlier in list(self._unordered):
            if earlier is operation:
                return
            if earlier.lane is not operation.lane and self._overlap(earlier.lane, operation.lane):
                while earlier in self._unordered and not earlier.done():  # one of a closed group never starts
                    yield ELSEWHERE

    def watching(self, operation: AnyOperation, meeting: Steps[T]) -> Steps[T]:
        """Runs `meeting`, in which the ranks of `operation` wait for each other."""
        suspect_at = monotonic() + SUSPECT_AFTER
        breaches: list[Disagreement] = []
        inquiries: list[Work[None]] = []
        try:
            while not breaches:
                yield next(meeting)
                if monotonic() >= suspect_at:
                    suspect_at = math.inf
                    inquiries = [
                        Task(
                            self._inquire(
                                operation, self._place(operation.lane), self._place(other), breaches
                            )
                        )
                        for other in self._lanes()
                        if other is not operation.lane and self._overlap(other, operation.lane)
                    ]
        except StopIteration as stop:
            return cast(T, stop.value)
        finally:
            for inquiry in inquiries:
                inquiry.cancel()
        raise breaches[0]

    def ordered(self, operation: AnyOperation) -> None:
        self._ordered[operation.lane.name] += 1
        self._unordered.pop(operation, None)
        if self._unordered:
            self._generation.engine.wake()

    def _place(self, lane: Lane) -> str:
        return f"{hashlib.blake2b(lane.name.encode(), digest_size=16).hexdigest()}.{self._ordered[lane.name]}"

    async def _inquire(
        self, operation: AnyOperation, here: str, there: str, breaches: list[Disagreement]
    ) -> None:
        ours, site = operation.title, describe_site(*operation.site)
        post = msgpack.packb([self._generation.formed.rank, ours, site])
        try:
            await self._store.set(f"waits/{here}/{there}", post, ttl=POST_LIFE)
            peer, theirs, their_site = msgpack.unpackb(
                await self._store.get(f"waits/{there}/{here}", math.inf)
            )
        except Error:  # the generation is over anyway
            return
        field = "order of GPU collectives"
        breaches.append(
            Disagreement(
                peer,
                ({"operation": ours, field: f"{ours} before {theirs}"}, site),
                ({"operation": theirs, field: f"{theirs} before {ours}"}, their_site),
            )
        )
        self._generation.engine.wake()

    def _overlap(self, first: Lane, second: Lane) -> bool:
        pair = (first.name, second.name)
        if pair not in self._overlaps:
            self._overlaps[pair] = len(set(first.ranks).intersection(second.ranks)) > 1
        return self._overlaps[pair]
