"""An operation of a group, and the lane that fixes its order."""

from collections import deque
from collections.abc import Callable, Iterable
from time import monotonic
from typing import Any, Protocol, TypeVar

from pgcomm._base.signature import Signature, Site, describe_site
from pgcomm._runtime.steps import Steps
from pgcomm._runtime.work import Work
from pgcomm._transport.wire import Wire
from pgproto import messages as m
from pgproto.schema import NO_RANKS, Ranks
from pgproto.text import ranges

T = TypeVar("T")

HISTORY = 8


class Driver(Protocol):
    def drive(self, operation: "Operation[Any]", until: float) -> bool: ...

    def wake(self) -> None: ...

    def interrupt(self, operation: "Operation[Any]", deed: str) -> None: ...

    def take_back(self, operation: "Operation[Any]") -> Work[None]: ...


class Lane:
    """A series of collectives that all its ranks call in one order: a group's, or a channel's."""

    __slots__ = ("driver", "history", "name", "next_seq", "queue", "ranks", "wire")

    def __init__(self, driver: Driver, name: str, wire: Wire) -> None:
        self.driver = driver
        self.name = name
        self.wire = wire
        self.ranks = Ranks(f"0-{wire.size - 1}" if isinstance(wire.ranks, range) else ranges(wire.ranks))
        self.next_seq = 0
        self.queue: deque[Operation[Any]] = deque()
        self.history: deque[tuple[int | None, Signature, Site, float]] = deque(maxlen=HISTORY)

    def past_steps(self, now: float) -> list[m.Step]:
        return [
            m.Step(self.name, seq, signature.fields, describe_site(*site), max(0.0, now - started), NO_RANKS)
            for seq, signature, site, started in list(self.history)
        ]


class Operation(Work[T]):
    """A collective takes the lane's next number and waits its turn. A message has `peers` instead."""

    __slots__ = (
        "begun",
        "bulky",
        "cancelled",
        "cause",
        "deadline",
        "lane",
        "nbytes",
        "peers",
        "seq",
        "shielded",
        "signature",
        "site",
        "started",
        "steps",
        "stuck",
        "withdraw",
    )

    def __init__(
        self,
        lane: Lane,
        signature: Signature,
        steps: Steps[T],
        site: Site,
        timeout: float,
        result: Any = None,
    ) -> None:
        """Its value is what `steps` returns, or else `result`."""
        Work.__init__(self)
        self._value = result
        self.lane = lane
        self.signature = signature
        self.steps = steps
        self.site = site
        self.started = now = monotonic()
        self.deadline = now + timeout
        self.seq: int | None = None
        self.peers: Iterable[int] | None = None  # as ranks of the joined group
        self.stuck: Any = None
        self.begun = self.shielded = self.cancelled = False
        self.nbytes = 0  # of its host arrays, roughly
        self.bulky = False  # so long that a hop between threads is nothing to it: its caller does not drive
        self.cause: Exception | None = None  # why it cannot go on
        # Asked, under the engine's lock, when it is cancelled. True means that the generation is unharmed.
        self.withdraw: Callable[[], bool] | None = None

    def __repr__(self) -> str:
        return f"<Work {self.title}: {'done' if self._done else 'pending'}>"

    @property
    def title(self) -> str:
        number = "" if self.seq is None else f" #{self.seq}"
        label = f" {self.signature.fields['label']}" if "label" in self.signature.fields else ""
        lane = f" on {self.lane.name}" if self.lane.name else ""
        return f"{self.signature.fields['operation']}{number}{label}{lane}"

    def step(self) -> m.Step:
        ranks = self.lane.ranks if self.peers is None else Ranks(ranges(self.peers))
        site = describe_site(*self.site)
        return m.Step(
            self.lane.name, self.seq, self.signature.fields, site, monotonic() - self.started, ranks
        )

    def _advance(self, until: float) -> bool:
        return self.lane.driver.drive(self, until)

    def _hand_over(self) -> None:
        self.lane.driver.wake()

    def _interrupt(self, deed: str) -> None:
        self.lane.driver.interrupt(self, deed)

    def _take_back(self) -> Work[None] | None:
        # A message or a commit that succeeded, and that its caller will never hear of, must not vanish.
        return None if self.withdraw is None else self.lane.driver.take_back(self)
