"""One key space: values, queues, barriers and watches, and the requests that wait on them."""

import heapq
import itertools
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from pgproto import messages as m
from pgproto.errors import Code
from pgproto.limits import MAX_VALUE
from pgserver.core.clock import Clock, Timer
from pgserver.core.session import Request, Session, refusal, withdrawn
from pgserver.core.watches import Watches

K = TypeVar("K")
V = TypeVar("V")
W = TypeVar("W")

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
    def __init__(self, clock: Clock) -> None:
        self.entries: dict[str, Entry] = {}
        self.queues: dict[str, list[tuple[int, bytes]]] = {}  # heaps of (ticket, item)
        self.watches = Watches()
        # Called with the name of each key set and each queue pushed to. They must change nothing.
        self.observers: list[Callable[[str], object]] = []
        self._clock = clock
        self._tickets = 0
        self._owned: dict[Session, dict[str, None]] = {}
        self._readers: dict[str, dict[Reader, None]] = {}
        self._poppers: dict[str, dict[Request, None]] = {}
        self._barriers: dict[str, dict[Request, int]] = {}  # arrival -> the size that it asked for

    @property
    def empty(self) -> bool:
        return not self.entries and not self.queues

    def handle(self, request: Request, message: m.StoreRequest) -> m.Message | None:
        """Returns the reply, or None if the request waits or has been answered."""
        match message:
            case m.Barrier():
                return self._arrive(request, message)
            case m.Get():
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
                return m.Ok(self._keys(message.prefix))
            case m.Push():
                self._push(message)
            case m.Pop():
                return self._pop(request, message.key)
            case m.Watch():
                present = [m.Change(key, self.peek(key)) for key in self._keys(message.prefix)]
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
        waiting = [reader.request for readers in self._readers.values() for reader in readers]
        waiting += itertools.chain(*self._poppers.values(), *self._barriers.values())
        for request in waiting + self.watches.polls():
            request.answer(reply)

    def _keys(self, prefix: str) -> list[str]:
        return sorted(key for key in self.entries if key.startswith(prefix))

    def _set(self, items: dict[str, bytes], ttl: float | None, owner: Session | None) -> None:
        for key, value in items.items():
            _check_size(key, value)
        for key, value in items.items():
            if key in self.entries:
                self._unlink(key)
            expiry = None if ttl is None else self._clock.after(ttl, self._expiry_of(key))
            self.entries[key] = Entry(value, expiry, owner)
            if owner is not None:
                self._owned.setdefault(owner, {})[key] = None
        for key in items:  # only now, so that no reader sees half of the write
            self._announce(key)

    def _expiry_of(self, key: str) -> Callable[[], object]:
        return lambda: self.delete(key)

    def _update(self, key: str, value: bytes) -> None:
        """Change a value, keeping its expiry and owner."""
        _check_size(key, value)
        self.entries.setdefault(key, Entry(value)).value = value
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
            _discard(self._owned, entry.owner, key)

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
            return m.Ok([self.entries[key].value for key in keys] if reader.message.values else None)

        def withdraw() -> Callable[[], m.Message]:
            _discard(self._readers, reader.unseen[-1], reader)
            missing = self._missing(keys)
            more = f" and {len(missing) - 10} more" if len(missing) > 10 else ""
            return withdrawn(f"nobody has set {', '.join(map(repr, missing[:10]))}{more}", missing)

        self._readers.setdefault(reader.unseen[-1], {})[reader] = None
        reader.request.wait(withdraw)
        return None

    def _missing(self, keys: list[str]) -> list[str]:
        return [key for key in keys if key not in self.entries]

    def _push(self, message: m.Push) -> None:
        _check_size(message.key, message.value)
        self._tickets += 1
        ticket = self._tickets if message.ticket is None else message.ticket
        if poppers := self._poppers.get(message.key):
            request = next(iter(poppers))
            _discard(self._poppers, message.key, request)
            request.answer(m.Item(message.value, ticket))
        else:
            heapq.heappush(self.queues.setdefault(message.key, []), (ticket, message.value))
            for observer in self.observers:
                observer(message.key)

    def _pop(self, request: Request, key: str) -> m.Message | None:
        if queue := self.queues.get(key):
            ticket, value = heapq.heappop(queue)
            if not queue:
                del self.queues[key]
            return m.Item(value, ticket)

        def withdraw() -> Callable[[], m.Message]:
            _discard(self._poppers, key, request)
            return withdrawn(f"queue {key!r} is empty", [key])

        self._poppers.setdefault(key, {})[request] = None
        request.wait(withdraw)
        return None

    def _arrive(self, request: Request, message: m.Barrier) -> m.Message | None:
        name, size = message.name, message.size
        if size < 1:
            raise refusal(Code.INVALID, f"barrier {name!r} needs a size of at least 1, not {size}")
        arrivals = self._barriers.setdefault(name, {})
        if (theirs := next(iter(arrivals.values()), size)) != size:
            raise refusal(Code.INVALID, f"others wait at barrier {name!r} with size {theirs}, not {size}")
        arrivals[request] = size

        def withdraw() -> Callable[[], m.Message]:
            count = len(arrivals)
            _discard(self._barriers, name, request)
            return withdrawn(f"only {count} of {size} arrived at barrier {name!r}")

        if len(arrivals) < size:
            request.wait(withdraw)
        else:
            release = m.Ok()
            for arrival in self._barriers.pop(name):
                arrival.answer(release)
        return None


def _check_size(key: str, value: bytes) -> None:
    if len(value) > MAX_VALUE:
        raise refusal(Code.LIMIT, f"the value for {key!r} has {len(value)} bytes; the limit is {MAX_VALUE}")


def _discard(index: dict[K, dict[V, W]], key: K, item: V) -> None:
    del index[key][item]
    if not index[key]:
        del index[key]
