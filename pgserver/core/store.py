"""One key space: values, queues, barriers and watches, and the requests that wait on them."""

from __future__ import annotations  # else each closure pays for its annotations

import heapq
import itertools
import re
from collections.abc import Callable
from dataclasses import dataclass

from pgproto import messages as m
from pgproto.errors import Code
from pgserver.core.clock import Timer
from pgserver.core.context import Context
from pgserver.core.index import unfile
from pgserver.core.journal import Key
from pgserver.core.quota import Quota, size_of
from pgserver.core.refusal import Refusal, refusal, withdrawn
from pgserver.core.session import Request, Session
from pgserver.core.watches import JobWatchers, Watches

STORE_WEIGHT = 2048  # roughly what an empty store takes

_INTEGER = re.compile(rb"\s*[+-]?[0-9]{1,19}\s*")


@dataclass(slots=True)
class Entry:
    value: bytes
    expiry: Timer | None = None
    owner: Session | None = None


@dataclass(slots=True, eq=False)
class Reader:
    """A `get` that waits. It is filed under the last of the keys that it has not seen yet."""

    request: Request
    message: m.Get
    unseen: list[str]


class Store:
    def __init__(self, context: Context, quota: Quota, watchers: JobWatchers, path: Key) -> None:
        self.entries: dict[str, Entry] = {}
        self.queues: dict[str, list[tuple[int, int, bytes]]] = {}  # heaps of (ticket, serial, item)
        self.quota = quota
        self.watches = Watches(context, quota, watchers, path)
        # Called with the name of each key set and each queue pushed to. They must change nothing.
        self.observers: list[Callable[[str], object]] = []
        self._context = context
        self._journal = context.journal
        self._path = path
        self._owned: dict[Session, dict[str, None]] = {}
        self._readers: dict[str, dict[Reader, None]] = {}
        self._poppers: dict[str, dict[Request, None]] = {}
        self._barriers: dict[str, dict[Request, int]] = {}  # arrival -> the size that it asked for
        quota.pending += STORE_WEIGHT

    @property
    def empty(self) -> bool:
        return not self.entries and not self.queues

    def handle(self, request: Request, message: m.StoreRequest) -> m.Message | None:
        """Returns the reply, or None if the request waits or has been answered."""
        match message:
            case m.Barrier():
                return self._arrive(request, message)
            case m.Get():
                for key in message.keys:
                    self.quota.check_name(key)
                return self._read(Reader(request, message, []))
            case m.Set():
                self._set(message.items, message.ttl, request.session if message.ephemeral else None)
            case m.CompareSet():
                if self.peek(message.key) != message.expected:
                    return m.Ok(False)
                owner = request.session if message.ephemeral else None
                self._set({message.key: message.value}, message.ttl, owner)
                return m.Ok(True)
            case m.Add():
                return m.Ok(self._add(message.key, message.amount))
            case m.Append():
                self._update(message.key, (self.peek(message.key) or b"") + message.value)
            case m.Delete():
                return m.Ok(self.delete(message.key))
            case m.Peek():
                return m.Ok(self.peek(message.key))
            case m.Keys():
                keys = self._keys(message.prefix)
                self.quota.check_reply(sum(map(len, keys)))
                return m.Ok(keys)
            case m.Push():
                self._push(message)
            case m.Pop():
                return self._pop(request, message.key)
            case m.Watch():
                present = (m.Change(key, self.peek(key)) for key in self._keys(message.prefix))
                self.watches.open(request.session, message, present)
            case m.Poll():
                return self.watches.poll(request, message)
            case m.Unwatch():
                self.watches.close(request.session, message.watch)
        return m.Ok()

    def peek(self, key: str) -> bytes | None:
        entry = self.entries.get(key)
        return None if entry is None else entry.value

    def delete(self, key: str) -> bool:
        if key not in self.entries:
            return False
        self._unlink(key)
        self.watches.publish(key, None)
        return True

    def drop_ephemeral(self, session: Session) -> None:
        for key in list(self._owned.get(session, ())):
            self.delete(key)

    def close(self, reply: m.Message) -> None:
        """End the store, answering every wait with `reply`."""
        for key in list(self.entries):
            self._unlink(key)
        while self.queues:
            self._dequeue(next(reversed(self.queues)))
        waiting = [reader.request for readers in self._readers.values() for reader in readers]
        for request in itertools.chain(waiting, *self._poppers.values(), *self._barriers.values()):
            request.answer(reply)
        self.watches.close_all(reply)
        self.quota.pending -= STORE_WEIGHT

    def link(self, key: str, value: bytes, expires: float | None, owner: Session | None) -> None:
        """Make an entry where there is none. Nobody is told."""
        entry = self.entries[key] = Entry(value, None, owner)
        if expires is not None:
            entry.expiry = self._context.clock.at(expires, lambda: self.delete(key), fixed=True)
        if owner is not None:
            self._owned.setdefault(owner, {})[key] = None
        self.quota.grow(1, size_of(key) + len(value))
        self._save(key, entry)

    def enqueue(self, queue: str, ticket: int, serial: int, value: bytes) -> None:
        """Add an item. Nobody is told."""
        heapq.heappush(self.queues.setdefault(queue, []), (ticket, serial, value))
        self.quota.grow(1, size_of(queue) + len(value))
        self._journal.put(("item", self._path, queue, serial), (ticket, value))

    def _save(self, key: str, entry: Entry) -> None:
        record = entry.value, entry.expiry and entry.expiry.when, entry.owner and entry.owner.id
        self._journal.put(("key", self._path, key), record)

    def _keys(self, prefix: str) -> list[str]:
        return sorted(key for key in self.entries if key.startswith(prefix))

    def _check_room(self, items: dict[str, bytes]) -> None:
        keys = size = 0
        for key, value in items.items():
            self.quota.check_value(key, len(value))
            if (entry := self.entries.get(key)) is None:
                keys += 1
                size += size_of(key) + len(value)
            else:
                size += len(value) - len(entry.value)
        self.quota.check_growth(keys, size)

    def _set(self, items: dict[str, bytes], ttl: float | None, owner: Session | None) -> None:
        self._check_room(items)
        for key, value in items.items():
            if key in self.entries:
                self._unlink(key)
            self.link(key, value, None if ttl is None else self._context.clock.now + ttl, owner)
        for key in items:  # only now, so that no reader sees half of the write
            self._announce(key)

    def _update(self, key: str, value: bytes) -> None:
        """Change a value, committing its expiry and owner."""
        self._check_room({key: value})
        if (entry := self.entries.get(key)) is None:
            self.link(key, value, None, None)
        else:
            self.quota.grow(0, len(value) - len(entry.value))
            entry.value = value
            self._save(key, entry)
        self._announce(key)

    def _add(self, key: str, amount: int) -> int:
        text = self.peek(key)
        if text is not None and not _INTEGER.fullmatch(text):
            raise refusal(Code.INVALID, f"cannot add to key {key!r}: it holds {text[:40]!r}, not an integer")
        total = int(text or b"0") + amount
        if not -(2**63) <= total < 2**63:
            raise refusal(Code.INVALID, f"cannot add {amount} to key {key!r}: the sum needs over 64 bits")
        self._update(key, b"%d" % total)
        return total

    def _unlink(self, key: str) -> None:
        entry = self.entries.pop(key)
        if entry.expiry is not None:
            entry.expiry.cancel()
        if entry.owner is not None:
            unfile(self._owned, entry.owner, key)
        self.quota.grow(-1, -size_of(key) - len(entry.value))
        self._journal.put(("key", self._path, key), None)

    def _announce(self, key: str) -> None:
        self.watches.publish(key, self.entries[key].value)
        for observer in self.observers:
            observer(key)
        for reader in self._readers.pop(key, ()):
            if reply := self._read(reader):
                reader.request.answer(reply)

    def _read(self, reader: Reader) -> m.Message | None:
        keys = reader.message.keys
        while reader.unseen and reader.unseen[-1] in self.entries:
            reader.unseen.pop()
        # All must be present at one moment, and a key that was seen may have gone since.
        reader.unseen = reader.unseen or self._missing(keys)
        if not reader.unseen:
            return self._values(keys) if reader.message.values else m.Ok()

        def withdraw() -> Callable[[], m.Message]:
            unfile(self._readers, reader.unseen[-1], reader)
            missing = self._missing(keys)
            more = f" and {len(missing) - 10} more" if len(missing) > 10 else ""
            return withdrawn(f"nobody has set {', '.join(map(repr, missing[:10]))}{more}", missing)

        self._readers.setdefault(reader.unseen[-1], {})[reader] = None
        reader.request.wait(withdraw)
        return None

    def _values(self, keys: list[str]) -> m.Message:
        values = [self.entries[key].value for key in keys]
        try:
            self.quota.check_reply(sum(map(len, values)))
        except Refusal as refused:  # it is the reader's to hear, not that of the writer who woke it
            return refused.reply
        return m.Ok(values)

    def _missing(self, keys: list[str]) -> list[str]:
        return [key for key in keys if key not in self.entries]

    def _push(self, message: m.Push) -> None:
        self.quota.check_value(message.key, len(message.value))
        serial = next(self._context.serials)
        ticket = serial if message.ticket is None else message.ticket
        if message.ticket is not None:  # an item that is put back must not be lost to a limit
            self.quota.check_return()
        if poppers := self._poppers.get(message.key):
            request = next(iter(poppers))
            unfile(self._poppers, message.key, request)
            request.answer(m.Item(message.value, ticket))
        else:
            if message.ticket is None:
                self.quota.check_growth(1, size_of(message.key) + len(message.value))
            self.enqueue(message.key, ticket, serial, message.value)
            for observer in self.observers:
                observer(message.key)

    def _dequeue(self, queue: str) -> m.Item:
        ticket, serial, value = heapq.heappop(self.queues[queue])
        if not self.queues[queue]:
            del self.queues[queue]
        self.quota.grow(-1, -size_of(queue) - len(value))
        self._journal.put(("item", self._path, queue, serial), None)
        return m.Item(value, ticket)

    def _pop(self, request: Request, key: str) -> m.Message | None:
        if key in self.queues:
            return self._dequeue(key)
        self.quota.check_name(key)

        def withdraw() -> Callable[[], m.Message]:
            unfile(self._poppers, key, request)
            return withdrawn(f"queue {key!r} is empty", [key])

        self._poppers.setdefault(key, {})[request] = None
        request.wait(withdraw)
        return None

    def _arrive(self, request: Request, message: m.Barrier) -> m.Message | None:
        name, size = message.name, message.size
        self.quota.check_name(name)
        if size < 1:
            raise refusal(Code.INVALID, f"barrier {name!r} needs a size of at least 1, not {size}")
        arrivals = self._barriers.setdefault(name, {})
        if (theirs := next(iter(arrivals.values()), size)) != size:
            raise refusal(Code.INVALID, f"others wait at barrier {name!r} with size {theirs}, not {size}")
        arrivals[request] = size

        def withdraw() -> Callable[[], m.Message]:
            count = len(arrivals)
            unfile(self._barriers, name, request)
            return withdrawn(f"only {count} of {size} arrived at barrier {name!r}")

        if len(arrivals) < size:
            request.wait(withdraw)
        else:
            release = m.Ok()
            for arrival in self._barriers.pop(name):
                arrival.answer(release)
        return None
