"""The limits that connections share: how many there are, their deadlines, and their memory."""

import logging
import resource
from collections.abc import Iterator
from dataclasses import dataclass
from time import monotonic
from typing import Protocol

from pgproto.framing import LARGE
from pgproto.text import duration
from pgserver.core.counters import Counters
from pgserver.core.limits import Limits

log = logging.getLogger("pgserver")

SURPLUS = 32  # connections over the limit that are let in, to be told so or to ask about health
SPARE_DESCRIPTORS = 64  # for the surplus, storage and listeners
DAWDLING = 1.0  # at the limit, a connection whose handshake has taken this long makes way
LOGGED_DROPS = 100  # in a minute


class Limited(Protocol):
    """What the limits need to know of a connection."""

    surplus: bool
    moved: int
    queued: int

    @property
    def peer(self) -> str: ...

    def note_delay(self, seconds: float) -> None: ...

    def abort(self) -> None: ...


@dataclass(slots=True)
class Holding:
    """A connection's buffers, from when they were last empty."""

    since: float
    moved_before: int
    size: int = 0


class ConnectionLimits:
    def __init__(self, limits: Limits, counters: Counters) -> None:
        descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        self.capacity = max(1, min(limits.max_connections, descriptors - SPARE_DESCRIPTORS))
        self.buffered = 0
        self._limits = limits
        self._most_buffered = limits.memory_of_buffers
        self._counters = counters
        self._all: dict[Limited, None] = {}
        self._surplus = 0
        self._on_the_clock: dict[Limited, float] = {}  # -> since when, oldest first
        self._holdings: dict[Limited, Holding] = {}
        self._pins: dict[int, int] = {}  # id of a large piece -> the queues that have it. It counts once
        self._logged = 0
        self._log_resets = 0.0

    def __len__(self) -> int:
        return len(self._all)

    def __iter__(self) -> Iterator[Limited]:
        return iter(list(self._all))

    def add(self, connection: Limited) -> None:
        self._counters.accepted += 1
        if self._full and (oldest := self._late(DAWDLING)) is not None:
            self._drop(oldest, "handshake", "its handshake was slow, and another connection needed its place")
        connection.surplus = self._full
        self._surplus += connection.surplus
        self._all[connection] = None
        self.set_deadline(connection)
        if self._surplus > SURPLUS:
            self._drop(connection, "connections", self.refusal())

    def refusal(self) -> str:
        if self.capacity < self._limits.max_connections:
            return f"it has too many connections; its limit on open files (ulimit -n) allows {self.capacity}"
        return self._limits.exceeded("max_connections", "it has too many connections")

    def remove(self, connection: Limited) -> None:
        if connection in self._all:
            self.account(connection, 0, False)
            self.clear_deadline(connection)
            self._surplus -= connection.surplus
            del self._all[connection]

    @property
    def _full(self) -> bool:
        return len(self._all) - self._surplus >= self.capacity

    # Deadlines

    def set_deadline(self, connection: Limited) -> None:
        self.clear_deadline(connection)
        self._on_the_clock[connection] = monotonic()

    def clear_deadline(self, connection: Limited) -> None:
        self._on_the_clock.pop(connection, None)

    def postpone(self, seconds: float) -> None:
        for connection in self._on_the_clock:
            self._on_the_clock[connection] += seconds

    def drop_overdue(self) -> None:
        timeout = self._limits.handshake_timeout
        while (connection := self._late(timeout)) is not None:
            self._drop(
                connection, "handshake", f"it did not finish its handshake or close in {duration(timeout)}"
            )

    def note_delays(self) -> None:
        now = monotonic()
        for connection, holding in list(self._holdings.items()):
            connection.note_delay(now - holding.since)

    def _late(self, seconds: float) -> Limited | None:
        for connection, since in self._on_the_clock.items():
            return connection if monotonic() - since >= seconds else None
        return None

    # Memory

    def pin(self, piece: bytes) -> None:
        count = self._pins[id(piece)] = self._pins.get(id(piece), 0) + 1
        if count == 1:
            self.buffered += len(piece)

    def unpin(self, piece: bytes) -> None:
        self._pins[id(piece)] -= 1
        if not self._pins[id(piece)]:
            del self._pins[id(piece)]
            self.buffered -= len(piece)

    def account(self, connection: Limited, size: int, holds: bool) -> None:
        """`size` is what the connection holds besides large pieces."""
        holding = self._holdings.get(connection)
        if not holds:
            if holding is not None:
                self.buffered -= self._holdings.pop(connection).size
            return
        if holding is None:
            if connection not in self._all:
                return
            holding = self._holdings[connection] = Holding(monotonic(), connection.moved)
        self.buffered += size - holding.size
        holding.size = size
        if self.buffered > self._most_buffered:
            self._make_room()

    def _make_room(self) -> None:
        """Cut the slowest of those that hold much. Their clients send the same requests again."""
        now = monotonic()

        def worth(connection: Limited) -> tuple[bool, float]:
            holding = self._holdings[connection]
            pace = (LARGE + connection.moved - holding.moved_before) / max(now - holding.since, 1e-6)
            return holding.size + connection.queued < LARGE, pace

        limit = "max_buffered" if self._most_buffered == self._limits.max_buffered else "max_memory"
        why = self._limits.exceeded(limit, "it was the slowest when buffers ran out")
        for connection in sorted(self._holdings, key=worth):
            self._drop(connection, "memory", why)
            if self.buffered <= 0.9 * self._most_buffered:
                break

    # Cutting

    def note_drop(self, connection: Limited, reason: str, why: str) -> None:
        self._counters.dropped[reason] += 1
        if monotonic() >= self._log_resets:
            self._logged, self._log_resets = 0, monotonic() + 60
        self._logged += 1
        if self._logged <= LOGGED_DROPS:
            more = ". Further ones in this minute are not logged" if self._logged == LOGGED_DROPS else ""
            log.warning("dropped the connection from %s: %s%s", connection.peer, why, more)

    def _drop(self, connection: Limited, reason: str, why: str) -> None:
        self.note_drop(connection, reason, why)
        connection.abort()
