"""One key space: values, queues, barriers and watches, and the requests that wait on them."""

from __future__ import annotations  # else each closure pays for its annotations

import heapq
import itertools
import re
from collections.abc import Callable
from dataclasses import dataclass

from pgproto import messages as m
from pgproto.errors import Code
from pgserver.core.agenda import SLICE, Agenda, Steps
from pgserver.core.context import Context
from pgserver.core.expiry import Expiry
from pgserver.core.index import unfile
from pgserver.core.journal import Key
from pgserver.core.quota import Quota, size_of
from pgserver.core.refusal import Refusal, refusal, withdrawn
from pgserver.core.session import Request, Session
from pgserver.core.watches import JobWatchers, Watches

STORE_WEIGHT = 2048  # roughly what an empty store takes
AWAITED_KEY_WEIGHT = 80
RECORD_SIZE = 64  # roughly what storage takes for a record besides its key, twice, and its value
SORTED_AT_ONCE = 4096
LARGE_ITEM = 2**20  # to pop one, storage needs room for the reply that is kept

_INTEGER = re.compile(rb"\s*[+-]?[0-9]{1,19}\s*")


@dataclass(slots=True, eq=False)
class Reader:
    """A `get` that waits. It is filed under the last of the keys that it has not seen yet."""

    request: Request
    message: m.Get
    unseen: list[str]


class Store:
    """Whatever gives `Steps` must be part of a task on the job's agenda."""

    def __init__(
        self, context: Context, agenda: Agenda, quota: Quota, watchers: JobWatchers, path: Key
    ) -> None:
        self.entries: dict[str, bytes] = {}
        self.queues: dict[str, list[tuple[int, int, bytes]]] = {}  # heaps of (ticket, serial, item)
        self.quota = quota
        self.watches = Watches(context, agenda.journal, quota, watchers, path)
        self.expiry = Expiry(agenda, self.delete)
        # Called with the name of each key set and each queue pushed to. They must change nothing.
        self.observers: list[Callable[[str], object]] = []
        self._context = context
        self._journal = agenda.journal
        self._path = path
        self._record_size = RECORD_SIZE + 2 * len(repr(path))
        self._owners: dict[str, Session] = {}
        self._owned: dict[Session, dict[str, None]] = {}
        self._readers: dict[str, dict[Reader, None]] = {}
        self._poppers: dict[str, dict[Request, None]] = {}
        self._barriers: dict[str, dict[Request, int]] = {}  # arrival -> the size that it asked for
        quota.pending += STORE_WEIGHT

    @property
    def empty(self) -> bool:
        return not self.entries and not self.queues

    def handle(self, request: Request, message: m.StoreRequest) -> Steps[m.Message | None]:
        """Returns the reply, or None if the request waits or has been answered."""
        match message:
            case m.Set():
                yield from self.set(
                    message.items, message.ttl, request.session if message.ephemeral else None
                )
            case m.Get():
                for key in message.keys:
                    self.quota.check_name(key)
                    yield 1
                request.weight += AWAITED_KEY_WEIGHT * len(message.keys)
                return self._read(Reader(request, message, []))
            case m.Barrier():
                yield from self._arrive(request, message)
                return None
            case m.CompareSet():
                if self.peek(message.key) != message.expected:
                    return m.Ok(False)
                owner = request.session if message.ephemeral else None
                yield from self.set({message.key: message.value}, message.ttl, owner)
                return m.Ok(True)
            case m.Add():
                total = self._sum(message.key, message.amount)
                yield from self._update(message.key, b"%d" % total)
                return m.Ok(total)
            case m.Append():
                yield from self._update(message.key, (self.peek(message.key) or b"") + message.value)
            case m.Delete():
                return m.Ok((yield from self.delete(message.key)))
            case m.Peek():
                return m.Ok(self.peek(message.key))
            case m.Keys():
                return m.Ok((yield from self._keys(message.prefix, self.quota.check_reply)))
            case m.Push():
                self.push(message.key, message.value, message.ticket)
            case m.Pop():
                return self._pop(request, message.key)
            case m.Watch():
                keys = yield from self._keys(message.prefix, lambda size: None)
                yield from self.watches.open(request.session, message, keys, self.entries)
            case m.Poll():
                return (yield from self.watches.poll(request, message))
            case m.Unwatch():
                yield from self.watches.close(request.session, message.watch)
        return m.Ok()

    def peek(self, key: str) -> bytes | None:
        return self.entries.get(key)

    def set(
        self, items: dict[str, bytes], ttl: float | None = None, owner: Session | None = None
    ) -> Steps[None]:
        yield from self._check_room(items)
        expires = None if ttl is None else self._context.clock.now + ttl
        for key, value in items.items():
            if key in self.entries:
                self._unlink(key)
            self.link(key, value, expires, owner)
            yield 3
        for key in items:  # only now, so that no reader sees half of the write
            yield from self._announce(key)

    def delete(self, key: str) -> Steps[bool]:
        if key not in self.entries:
            return False
        self._unlink(key)
        self._journal.put(("key", self._path, key), None)
        yield 3
        yield from self.watches.publish(key, None)
        return True

    def push(self, queue: str, value: bytes, ticket: int | None = None) -> None:
        """With a `ticket`, the item is being put back, and must not be lost to a limit."""
        self.quota.check_value(queue, len(value))
        serial = next(self._context.serials)
        if ticket is not None:
            self.quota.check_return()
        else:
            if queue not in self._poppers:
                self.quota.check_growth(1, size_of(queue) + len(value))
            self._context.disk.claim(self._journal, self._record_size + 2 * len(queue) + len(value))
            ticket = serial
        if poppers := self._poppers.get(queue):
            request = next(iter(poppers))
            unfile(self._poppers, queue, request)
            request.answer(m.Item(value, ticket))
        else:
            self.enqueue(queue, ticket, serial, value)
            for observer in self.observers:
                observer(queue)

    def dequeue(self, queue: str) -> m.Item:
        ticket, serial, value = heapq.heappop(self.queues[queue])
        if not self.queues[queue]:
            del self.queues[queue]
        self.quota.grow(-1, -size_of(queue) - len(value))
        self._journal.put(("item", self._path, queue, serial), None)
        return m.Item(value, ticket)

    def drop_ephemeral(self, session: Session) -> Steps[None]:
        for key in list(self._owned.get(session, ())):
            yield from self.delete(key)

    def close(self, reply: m.Message) -> Steps[None]:
        """End the store, answering every wait with `reply`."""
        for readers in list(self._readers.values()):
            for reader in readers:
                reader.request.answer(reply)
                yield 3
        for request in itertools.chain(*self._poppers.values(), *self._barriers.values()):
            request.answer(reply)
            yield 3
        for waits in (self._readers, self._poppers, self._barriers):
            waits.clear()
        yield from self.watches.close_all(reply)
        yield from self.erase()
        self.expiry.close()
        self.quota.pending -= STORE_WEIGHT

    def erase(self) -> Steps[None]:
        """Delete all keys and queue items. Nobody is told."""
        if not self.empty:
            self._journal.erase_store(self._path)
        for key in list(self.entries):
            self._unlink(key)
            self._journal.discard(("key", self._path, key))
            yield 2
        while self.queues:
            queue, items = self.queues.popitem()
            while items:
                _, serial, value = items.pop()
                self.quota.grow(-1, -size_of(queue) - len(value))
                self._journal.discard(("item", self._path, queue, serial))
                yield 2
        yield from self.expiry.clear()

    def link(self, key: str, value: bytes, expires: float | None, owner: Session | None) -> None:
        """Make an entry where there is none. Nobody is told."""
        self.entries[key] = value
        if expires is not None:
            self.expiry.add(key, expires)
        if owner is not None:
            self._owners[key] = owner
            self._owned.setdefault(owner, {})[key] = None
        self.quota.grow(1, size_of(key) + len(value))
        self._journal.put(("key", self._path, key), (value, expires, owner and owner.id))

    def enqueue(self, queue: str, ticket: int, serial: int, value: bytes) -> None:
        """Add an item. Nobody is told."""
        heapq.heappush(self.queues.setdefault(queue, []), (ticket, serial, value))
        self.quota.grow(1, size_of(queue) + len(value))
        self._journal.put(("item", self._path, queue, serial), (ticket, value))

    def _unlink(self, key: str) -> None:
        self.quota.grow(-1, -size_of(key) - len(self.entries.pop(key)))
        self.expiry.times.pop(key, None)
        if owner := self._owners.pop(key, None):
            unfile(self._owned, owner, key)

    def _keys(self, prefix: str, check_size: Callable[[int], None]) -> Steps[list[str]]:
        """Sorted in runs and then merged, since one sort of them all could not be interrupted."""
        runs, size, remaining = [], 0, iter(self.entries)
        while some := list(itertools.islice(remaining, SORTED_AT_ONCE)):
            runs.append(sorted(key for key in some if key.startswith(prefix)))
            size += sum(map(len, runs[-1]))
            yield len(some) // 8 + len(runs[-1])
        check_size(size)
        keys: list[str] = []
        merged = heapq.merge(*runs)
        while some := list(itertools.islice(merged, SLICE)):
            keys += some
            yield len(some)
        return keys

    def _check_room(self, items: dict[str, bytes]) -> Steps[None]:
        keys = growth = written = 0
        for key, value in items.items():
            self.quota.check_value(key, len(value))
            if (old := self.entries.get(key)) is None:
                keys += 1
                growth += size_of(key) + len(value)
            else:
                growth += len(value) - len(old)
            written += self._record_size + 2 * len(key) + len(value)
            yield 1
        self.quota.check_growth(keys, growth)
        self._context.disk.claim(self._journal, written * (2 if self.watches.any else 1))

    def _update(self, key: str, value: bytes) -> Steps[None]:
        """Change a value, keeping its expiry and owner."""
        yield from self._check_room({key: value})
        if (old := self.entries.get(key)) is None:
            self.link(key, value, None, None)
        else:
            self.quota.grow(0, len(value) - len(old))
            self.entries[key], owner = value, self._owners.get(key)
            record = value, self.expiry.times.get(key), owner and owner.id
            self._journal.put(("key", self._path, key), record)
        yield from self._announce(key)

    def _sum(self, key: str, amount: int) -> int:
        text = self.peek(key)
        if text is not None and not _INTEGER.fullmatch(text):
            raise refusal(Code.INVALID, f"cannot add to key {key!r}: it holds {text[:40]!r}, not an integer")
        total = int(text or b"0") + amount
        if not -(2**63) <= total < 2**63:
            raise refusal(Code.INVALID, f"cannot add {amount} to key {key!r}: the sum needs over 64 bits")
        return total

    def _announce(self, key: str) -> Steps[None]:
        yield 1
        if self.watches.any:
            yield from self.watches.publish(key, self.entries[key])
        for observer in self.observers:
            observer(key)
        for reader in self._readers.pop(key, ()):
            if reply := self._read(reader):
                reader.request.answer(reply)
            yield 4 + len(reader.message.keys) // 4

    def _read(self, reader: Reader) -> m.Message | None:
        keys = reader.message.keys
        while reader.unseen and reader.unseen[-1] in self.entries:
            reader.unseen.pop()
        # All must be present at one moment, and a key that was seen may have gone since.
        reader.unseen = reader.unseen or self._missing(keys)
        if not reader.unseen:
            return self._values(keys) if reader.message.values else m.Ok()

        def reply() -> m.Message:
            missing = self._missing(keys)
            more = f" and {len(missing) - 10} more" if len(missing) > 10 else ""
            return withdrawn(f"nobody has set {', '.join(map(repr, missing[:10]))}{more}", missing)()

        def withdraw() -> Callable[[], m.Message]:
            unfile(self._readers, reader.unseen[-1], reader)
            return reply

        self._readers.setdefault(reader.unseen[-1], {})[reader] = None
        reader.request.wait(withdraw)
        return None

    def _values(self, keys: list[str]) -> m.Message:
        values = [self.entries[key] for key in keys]
        try:
            self.quota.check_reply(sum(map(len, values)))
        except Refusal as refused:  # it is the reader's to hear, not that of the writer who woke it
            return refused.reply
        return m.Ok(values)

    def _missing(self, keys: list[str]) -> list[str]:
        return [key for key in keys if key not in self.entries]

    def _pop(self, request: Request, key: str) -> m.Message | None:
        if key in self.queues:
            if (size := len(self.queues[key][0][2])) > LARGE_ITEM:
                self._context.disk.claim(self._journal, size)
            return self.dequeue(key)
        self.quota.check_name(key)

        def withdraw() -> Callable[[], m.Message]:
            unfile(self._poppers, key, request)
            return withdrawn(f"queue {key!r} is empty", [key])

        self._poppers.setdefault(key, {})[request] = None
        request.wait(withdraw)
        return None

    def _arrive(self, request: Request, message: m.Barrier) -> Steps[None]:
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
            return
        release = m.Ok()
        for arrival in self._barriers.pop(name):
            arrival.answer(release)
            yield 2
