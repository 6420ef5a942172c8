"""The changes that each watcher has yet to take. Watchers poll, so a slow one is never sent too much."""

from __future__ import annotations  # else each closure pays for its annotations

from collections import Counter, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import takewhile

from pgproto import messages as m
from pgproto.errors import Code
from pgserver.core.context import Context
from pgserver.core.index import unfile
from pgserver.core.journal import Key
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
    change: m.Change
    live: bool  # False: no change, but a key that was present when a watch began
    holders: int = 0
    weight: int = CHANGE_WEIGHT


@dataclass(slots=True, eq=False)
class Watcher:
    session: Session
    id: int
    prefix: str
    since: int  # it gets the live changes with a higher serial
    taken: int = 0  # changes that have left the backlog
    backlog: deque[Logged] = field(default_factory=deque)
    poll: Request | None = None

    def weight(self) -> int:
        return sum(logged.weight for logged in self.backlog)

    def record(self) -> object:
        present = takewhile(lambda logged: logged.serial <= self.since, self.backlog)
        return self.prefix, self.since, self.taken, [logged.serial for logged in present]


JobWatchers = dict[Watcher, "Watches"]
"""Those who share one job's backlog, on all its stores."""


class Watches:
    def __init__(self, context: Context, quota: Quota, watchers: JobWatchers, path: Key) -> None:
        self._context = context
        self._quota = quota
        self._watchers = watchers
        self._path = path
        self._by_session: dict[Session, dict[int, Watcher]] = {}
        self._by_prefix: dict[str, dict[Watcher, None]] = {}
        self._lengths: Counter[int] = Counter()  # of the prefixes
        self._current: dict[str, Logged] = {}  # those whose value is still the store's, and so costs nothing

    def open(self, session: Session, message: m.Watch, present: Iterable[m.Change]) -> None:
        self._quota.check_name(message.prefix)
        if (count := len(self._by_session.get(session, ()))) >= self._quota.limits.max_waiters:
            raise self._quota.over("max_waiters", f"this client has {count} watches already")
        self.close(session, message.watch)
        backlog = [self._current.get(change.key) or self._log(change, live=False) for change in present]
        watcher = Watcher(session, message.watch, message.prefix, next(self._context.serials))
        self.add(watcher, backlog)
        self._save(watcher, watcher.record)
        self._shed()

    def add(self, watcher: Watcher, backlog: Iterable[Logged]) -> None:
        self._by_session.setdefault(watcher.session, {})[watcher.id] = watcher
        self._by_prefix.setdefault(watcher.prefix, {})[watcher] = None
        self._lengths[len(watcher.prefix)] += 1
        self._watchers[watcher] = self
        self._quota.backlog += CHANGE_WEIGHT + len(watcher.prefix)
        for logged in backlog:
            self._hold(watcher, logged)

    def close(self, session: Session, watch: int) -> None:
        if (watcher := self._by_session.get(session, {}).get(watch)) is None:
            return
        unfile(self._by_session, session, watch)
        unfile(self._by_prefix, watcher.prefix, watcher)
        self._lengths -= Counter([len(watcher.prefix)])
        del self._watchers[watcher]
        self._quota.backlog -= CHANGE_WEIGHT + len(watcher.prefix)
        while watcher.backlog:
            self._release(watcher.backlog.pop())
        self._save(watcher, None)
        if watcher.poll is not None:
            watcher.poll.answer(m.Changes([]))

    def forget(self, session: Session) -> None:
        for watch in list(self._by_session.get(session, ())):
            self.close(session, watch)

    def close_all(self, reply: m.Message) -> None:
        for watcher in [each for own in self._by_session.values() for each in own.values()]:
            if watcher.poll is not None:
                watcher.poll.answer(reply)
            self.close(watcher.session, watcher.id)

    def poll(self, request: Request, message: m.Poll) -> m.Message | None:
        watcher = self._by_session.get(request.session, {}).get(message.watch)
        if watcher is None:
            raise self._quota.over("max_job_backlog", "the watch is closed, or fell too far behind")
        if watcher.poll is not None or not 0 <= message.seen - watcher.taken <= len(watcher.backlog):
            raise refusal(Code.INVALID, "a watch takes one poll at a time, in order")
        while watcher.taken < message.seen:
            logged = watcher.backlog.popleft()
            watcher.taken += 1
            watcher.since = max(watcher.since, logged.serial)
            self._release(logged)
            self._save(watcher, watcher.record, urgent=False)
        if watcher.backlog:
            return _batch(watcher)

        def withdraw() -> Callable[[], m.Message]:
            watcher.poll = None
            return withdrawn(f"nothing under {watcher.prefix!r} has changed")

        watcher.poll = request
        request.wait(withdraw)
        return None

    def publish(self, key: str, value: bytes | None) -> None:
        if not self._by_prefix:
            return
        prefixes = (key[:length] for length in self._lengths if length <= len(key))
        watchers = [watcher for prefix in prefixes for watcher in self._by_prefix.get(prefix, ())]
        if not watchers:
            return
        logged = self._log(m.Change(key, value), live=True)
        for watcher in watchers:
            self._hold(watcher, logged)
            if watcher.poll is not None:
                watcher.poll.answer(_batch(watcher))
                watcher.poll = None
        self._shed()

    def admit(self, logged: Logged) -> None:
        """Count a change. They come in the order of their serials."""
        key = logged.change.key
        logged.weight += len(key)
        self._quota.backlog += logged.weight
        if superseded := self._current.get(key):
            superseded.weight += len(superseded.change.value or b"")
            self._quota.backlog += len(superseded.change.value or b"")
        self._current[key] = logged

    def _log(self, change: m.Change, live: bool) -> Logged:
        logged = Logged(next(self._context.serials), change, live)
        self.admit(logged)
        self._context.journal.put(("change", self._path, logged.serial), (change.key, change.value, live))
        return logged

    def _hold(self, watcher: Watcher, logged: Logged) -> None:
        watcher.backlog.append(logged)
        logged.holders += 1
        self._quota.backlog += SLOT_WEIGHT

    def _release(self, logged: Logged) -> None:
        logged.holders -= 1
        self._quota.backlog -= SLOT_WEIGHT
        if not logged.holders:
            self._quota.backlog -= logged.weight
            if self._current.get(logged.change.key) is logged:
                del self._current[logged.change.key]
            self._context.journal.put(("change", self._path, logged.serial), None, urgent=False)

    def _shed(self) -> None:
        """Close the watches that hold most, on any of the job's stores, until it is within its limit."""
        quota, limit = self._quota, self._quota.limits.max_job_backlog
        if quota.backlog <= limit:
            return
        newest_first = reversed(self._watchers.items())
        for watcher, owner in sorted(newest_first, key=lambda item: -item[0].weight()):
            # Weighing is a pass over every backlog, so it makes room for more than the next change.
            if quota.backlog <= (0.9 * limit if watcher.backlog else limit):
                break
            owner.close(watcher.session, watcher.id)

    def _save(self, watcher: Watcher, record: object, urgent: bool = True) -> None:
        self._context.journal.put(("watch", self._path, watcher.session.id, watcher.id), record, urgent)


def _batch(watcher: Watcher) -> m.Changes:
    changes, size = [], 0
    for logged in watcher.backlog:
        changes.append(logged.change)
        size += CHANGE_WEIGHT + len(logged.change.key) + len(logged.change.value or b"")
        if size >= BATCH_BYTES:
            break
    return m.Changes(changes)
