"""The changes that each watcher has yet to take. Watchers poll, so a slow one is never sent too much."""

import itertools
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from pgproto import messages as m
from pgproto.errors import Code
from pgproto.limits import MAX_VALUE
from pgserver.core.session import Request, Session, refusal, withdrawn

MAX_BACKLOG = 4 * MAX_VALUE
BATCH_BYTES = 2**20


@dataclass(slots=True)
class Watcher:
    prefix: str
    backlog: deque[m.Change]
    weight: int = 0  # of the backlog, less the keys that were present at the start
    taken: int = 0  # changes that have left the backlog
    poll: Request | None = None


class Watches:
    def __init__(self) -> None:
        self._watchers: dict[Session, dict[int, Watcher]] = {}

    def open(self, session: Session, message: m.Watch, present: list[m.Change]) -> None:
        self.close(session, message.watch)
        self._watchers.setdefault(session, {})[message.watch] = Watcher(message.prefix, deque(present))

    def close(self, session: Session, watch: int) -> None:
        own = self._watchers.get(session, {})
        watcher = own.pop(watch, None)
        if watcher is not None and watcher.poll is not None:
            watcher.poll.answer(m.Changes([]))
        if not own:
            self._watchers.pop(session, None)

    def forget(self, session: Session) -> None:
        self._watchers.pop(session, None)

    def polls(self) -> list[Request]:
        return [watcher.poll for own in self._watchers.values() for watcher in own.values() if watcher.poll]

    def poll(self, request: Request, message: m.Poll) -> m.Message | None:
        watcher = self._watchers.get(request.session, {}).get(message.watch)
        if watcher is None:
            raise refusal(Code.LIMIT, f"the watch is closed, or fell over {MAX_BACKLOG} bytes behind")
        if watcher.poll is not None or not 0 <= message.seen - watcher.taken <= len(watcher.backlog):
            raise refusal(Code.INVALID, "a watch takes one poll at a time, in order")
        for _ in range(message.seen - watcher.taken):
            watcher.weight = max(0, watcher.weight - _weight(watcher.backlog.popleft()))
        watcher.taken = message.seen
        if watcher.backlog:
            return _batch(watcher)

        def withdraw() -> Callable[[], m.Message]:
            watcher.poll = None
            return withdrawn(f"nothing under {watcher.prefix!r} has changed")

        watcher.poll = request
        request.wait(withdraw)
        return None

    def publish(self, key: str, value: bytes | None) -> None:
        change = m.Change(key, value)
        overrun = []
        for session, own in self._watchers.items():
            for watch, watcher in own.items():
                if not key.startswith(watcher.prefix):
                    continue
                watcher.backlog.append(change)
                watcher.weight += _weight(change)
                if watcher.poll is not None:
                    watcher.poll.answer(_batch(watcher))
                    watcher.poll = None
                elif watcher.weight > MAX_BACKLOG:
                    overrun.append((session, watch))
        for session, watch in overrun:
            self.close(session, watch)


def _weight(change: m.Change) -> int:
    return 128 + len(change.key) + len(change.value or b"")


def _batch(watcher: Watcher) -> m.Changes:
    before = itertools.accumulate(map(_weight, watcher.backlog), initial=0)
    fitting = itertools.takewhile(
        lambda pair: pair[1] < BATCH_BYTES, zip(watcher.backlog, before, strict=False)
    )
    return m.Changes([change for change, _ in fitting])
