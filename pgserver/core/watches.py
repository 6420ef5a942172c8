"""The changes that each watcher has yet to take. Watchers poll, so a slow one is never sent too much."""

from __future__ import annotations  # else each closure pays for its annotations

from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from pgproto import messages as m
from pgproto.errors import Code
from pgserver.core.agenda import SLICE, Steps
from pgserver.core.context import Context
from pgserver.core.index import unfile
from pgserver.core.journal import Journal, Key
from pgserver.core.quota import Quota
from pgserver.core.refusal import refusal, withdrawn
from pgserver.core.session import Request, Session

BATCH_BYTES = 2**20
CHANGE_WEIGHT = 256  # roughly what the objects behind a change take
SLOT_WEIGHT = 8


@dataclass(slots=True, eq=False)
class Logged:
    """A change, kept and stored once however many watchers have yet to take it."""

    serial: int
    key: str
    value: bytes | None
    live: bool  # False: no change, but a key that was present when a watch began
    holders: int = 0
    weight: int = CHANGE_WEIGHT


@dataclass(slots=True, eq=False)
class Watcher:
    session: Session
    id: int
    prefix: str
    since: int = 0  # it gets the live changes with a higher serial
    taken: int = 0  # changes that have left the backlog
    backlog: array[int] = field(default_factory=lambda: array("q"))  # serials: the collector skips an array
    poll: Request | None = None


JobWatchers = dict[Watcher, "Watches"]
"""Those who share one job's backlog, on all its stores."""


class Watches:
    def __init__(
        self, context: Context, journal: Journal, quota: Quota, watchers: JobWatchers, path: Key
    ) -> None:
        self.any = False
        self._context = context
        self._journal = journal
        self._quota = quota
        self._watchers = watchers
        self._path = path
        self._by_session: dict[Session, dict[int, Watcher]] = {}
        self._by_prefix: dict[str, dict[Watcher, None]] = {}
        self._polling: dict[str, dict[Watcher, None]] = {}  # by prefix
        self._lengths: Counter[int] = Counter()  # of the prefixes
        self._changes: dict[int, Logged] = {}
        self._current: dict[str, Logged] = {}  # those whose value is still the store's, and so costs nothing

    def open(
        self, session: Session, message: m.Watch, keys: list[str], values: Mapping[str, bytes]
    ) -> Steps[None]:
        self._quota.check_name(message.prefix)
        if (count := len(self._by_session.get(session, ()))) >= self._quota.limits.max_waiters:
            raise self._quota.over("max_waiters", f"this client has {count} watches already")
        new = 0
        for key in keys:
            new += 0 if key in self._current else CHANGE_WEIGHT + len(key) + len(values[key])
            yield 1
        self._quota.check_memory(CHANGE_WEIGHT * (1 + len(keys)))
        if new > BATCH_BYTES:  # less than that is like a read, which a full disk does not stop
            self._context.disk.claim(self._journal, new)
        yield from self.close(session, message.watch)
        watcher = Watcher(session, message.watch, message.prefix)
        self.add(watcher, ())
        first = next(self._context.serials)
        for key in keys:
            self._hold(watcher, self._current.get(key) or self._log(key, values[key], live=False))
            yield 2
        for serial in watcher.backlog:  # apart, so that the journal's table does not grow at the same step
            if serial > first:
                self._store(self._changes[serial])
            yield 1
        watcher.since = next(self._context.serials)
        if self._journal.enabled:
            self._save("watch", watcher, (watcher.prefix, watcher.since, 0, watcher.backlog.tobytes()))
        yield from self._shed()

    def add(self, watcher: Watcher, backlog: Iterable[int]) -> None:
        self._by_session.setdefault(watcher.session, {})[watcher.id] = watcher
        self._by_prefix.setdefault(watcher.prefix, {})[watcher] = None
        self._lengths[len(watcher.prefix)] += 1
        self._watchers[watcher] = self
        self.any = True
        self._quota.backlog += CHANGE_WEIGHT + len(watcher.prefix)
        for serial in backlog:
            self._hold(watcher, self._changes[serial])

    def close(self, session: Session, watch: int, reply: m.Message | None = None) -> Steps[None]:
        if (watcher := self._by_session.get(session, {}).get(watch)) is None:
            return
        if watcher.poll is not None:
            self._take_poll(watcher).answer(reply or m.Changes([]))
        unfile(self._by_session, session, watch)
        unfile(self._by_prefix, watcher.prefix, watcher)
        self._lengths[len(watcher.prefix)] -= 1
        if not self._lengths[len(watcher.prefix)]:
            del self._lengths[len(watcher.prefix)]
        del self._watchers[watcher]
        self.any = bool(self._by_prefix)
        self._quota.backlog -= CHANGE_WEIGHT + len(watcher.prefix)
        self._save("watch", watcher, None)
        self._save("taken", watcher, None)
        yield 5
        yield from self._release(watcher, len(watcher.backlog))

    def forget(self, session: Session) -> Steps[None]:
        for watch in list(self._by_session.get(session, ())):
            yield from self.close(session, watch)

    def close_all(self, reply: m.Message) -> Steps[None]:
        for session, own in list(self._by_session.items()):
            for watch in list(own):
                yield from self.close(session, watch, reply)

    def poll(self, request: Request, message: m.Poll) -> Steps[m.Message | None]:
        watcher = self._by_session.get(request.session, {}).get(message.watch)
        if watcher is None:
            what = "the watch is closed, or fell too far behind for the daemon's memory or the job's backlog"
            raise self._quota.over("max_job_backlog", what)
        if watcher.poll is not None or not 0 <= (count := message.seen - watcher.taken) <= len(
            watcher.backlog
        ):
            raise refusal(Code.INVALID, "a watch takes one poll at a time, in order")
        if count:
            watcher.taken, watcher.since = message.seen, max(watcher.since, watcher.backlog[count - 1])
            self._save("taken", watcher, (watcher.since, watcher.taken), urgent=False)
            yield from self._release(watcher, count)
        if watcher.backlog:
            return self._batch(watcher)

        def withdraw() -> Callable[[], m.Message]:
            self._take_poll(watcher)
            return withdrawn(f"nothing under {watcher.prefix!r} has changed")

        watcher.poll = request
        self._polling.setdefault(watcher.prefix, {})[watcher] = None
        request.wait(withdraw)
        return None

    def publish(self, key: str, value: bytes | None) -> Steps[None]:
        logged = None
        for length in self._lengths:
            yield 1
            if length > len(key) or (watchers := self._by_prefix.get(prefix := key[:length])) is None:
                continue
            if logged is None:
                self._store(logged := self._log(key, value, live=True))
            serial = logged.serial
            for watcher in watchers:
                watcher.backlog.append(serial)
            logged.holders += len(watchers)
            self._quota.backlog += SLOT_WEIGHT * len(watchers)
            yield 3 + len(watchers) // 16
            for watcher in list(self._polling.get(prefix, ())):
                self._take_poll(watcher).answer(self._batch(watcher))
                yield 4
        if logged is not None:
            yield from self._shed()

    def admit(self, logged: Logged) -> None:
        """Count a change. They come in the order of their serials."""
        logged.weight += len(logged.key)
        self._quota.backlog += logged.weight
        if superseded := self._current.get(logged.key):
            superseded.weight += len(superseded.value or b"")
            self._quota.backlog += len(superseded.value or b"")
        self._changes[logged.serial] = self._current[logged.key] = logged

    def _log(self, key: str, value: bytes | None, live: bool) -> Logged:
        logged = Logged(next(self._context.serials), key, value, live)
        self.admit(logged)
        return logged

    def _store(self, logged: Logged) -> None:
        self._journal.put(("change", self._path, logged.serial), (logged.key, logged.value, logged.live))

    def _hold(self, watcher: Watcher, logged: Logged) -> None:
        watcher.backlog.append(logged.serial)
        logged.holders += 1
        self._quota.backlog += SLOT_WEIGHT

    def _release(self, watcher: Watcher, count: int) -> Steps[None]:
        """Take that many changes off the front of its backlog."""
        for start in range(0, count, SLICE):
            serials = watcher.backlog[start : min(start + SLICE, count)]
            for serial in serials:
                logged = self._changes[serial]
                logged.holders -= 1
                if not logged.holders:
                    self._drop(logged)
            yield len(serials)
        del watcher.backlog[:count]
        self._quota.backlog -= SLOT_WEIGHT * count

    def _drop(self, logged: Logged) -> None:
        del self._changes[logged.serial]
        self._quota.backlog -= logged.weight
        if self._current.get(logged.key) is logged:
            del self._current[logged.key]
        self._journal.put(("change", self._path, logged.serial), None, urgent=False)

    def _take_poll(self, watcher: Watcher) -> Request:
        request, watcher.poll = watcher.poll, None
        assert request is not None
        unfile(self._polling, watcher.prefix, watcher)
        return request

    def _batch(self, watcher: Watcher) -> m.Changes:
        changes, size = [], 0
        for serial in watcher.backlog:
            logged = self._changes[serial]
            changes.append(m.Change(logged.key, logged.value))
            size += CHANGE_WEIGHT + len(logged.key) + len(logged.value or b"")
            if size >= BATCH_BYTES:
                break
        return m.Changes(changes)

    def _shed(self) -> Steps[None]:
        """Close the watches that hold most, on any of the job's stores, until it is within its limit."""
        quota, limit = self._quota, self._quota.backlog_limit()
        if quota.backlog <= limit:
            return
        weights = {}
        for watcher, owner in reversed(self._watchers.items()):  # of equals, the newest goes first
            weights[watcher] = yield from owner._weigh(watcher)
        for watcher in sorted(weights, key=weights.__getitem__, reverse=True):
            # Weighing is a pass over every backlog, so it makes room for more than the next change.
            if quota.backlog <= (0.9 * limit if watcher.backlog else limit):
                break
            yield from self._watchers[watcher].close(watcher.session, watcher.id)

    def _weigh(self, watcher: Watcher) -> Steps[int]:
        weight = 0
        for start in range(0, len(watcher.backlog), SLICE):
            serials = watcher.backlog[start : start + SLICE]
            weight += sum(self._changes[serial].weight for serial in serials)
            yield len(serials) // 4
        yield 1
        return weight

    def _save(self, kind: str, watcher: Watcher, record: object, urgent: bool = True) -> None:
        self._journal.put((kind, self._path, watcher.session.id, watcher.id), record, urgent)
