"""One job's store with the semantics of torch's, shared by all the connections to one port."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from pgproto import messages as m
from pgproto.errors import ProtocolError
from pgserver.core.access import Rights
from pgserver.core.agenda import Steps
from pgserver.core.index import unfile
from pgserver.core.refusal import Refusal
from pgserver.core.session import WAIT_WEIGHT
from pgserver.protocols.local import Core, LocalSession

MAX_FAMILIES = 1000  # that one connection uses
KEY_WEIGHT = 384  # roughly what the objects behind an awaited key take

# Keys that torch writes for itself and never deletes. The match is the name of the key's family.
_FAMILY = re.compile(
    r"""
      init/                                   # the count of connections
    | /default_pg/                            # a process group made from an init_method
    | /torch\.rendezvous\.[^./]*              # torchrun's c10d rendezvous, and its rounds
    | /[^/]*/torchelastic/                    # torchrun's static rendezvous
    | /(?:[^/]*+/)*?0//                       # a process group made from a store
    """,
    re.VERBOSE,
)
# What std::stoll reads: it ignores what follows the digits.
_NUMBER = re.compile(rb"\s*+([+-]?)(?=[0-9])0*+([0-9]{0,19}+)(?![0-9])")


@dataclass(eq=False)
class Client:
    release: Callable[[], object]
    hang_up: Callable[[], object]
    awaited: set[str] = field(default_factory=set)
    weight: int = 0  # what its wait counts for in the job's quota
    barrier: str | None = None
    families: set[str] = field(default_factory=set)

    @property
    def waits(self) -> bool:
        return bool(self.awaited) or self.barrier is not None


@dataclass
class Family:
    """Keys that are deleted when the last client that used one of them has gone.

    So a job that is started again does not read its own old addresses, as it would on torch's server.
    """

    keys: set[str] = field(default_factory=set)
    users: int = 0


class Keyspace:
    """Whatever gives `Steps` must be part of a task on `agenda`, and may raise Refusal."""

    def __init__(self, core: Core, job: str) -> None:
        self._clients: set[Client] = set()
        self._families: dict[str, Family] = {}
        self._waiting: dict[str, dict[Client, None]] = {}
        self._at_barrier: dict[str, dict[Client, None]] = {}
        self._pushing = False
        self._core = core
        self._session = LocalSession(core, job, Rights((job,)), on_end=self._close)
        self.agenda, self._store = self._session.job.agenda, self._session.job.store
        self._store.observers.append(self._written)
        self.closed = False

    @property
    def tidy(self) -> bool:
        """Whether no family's keys are left. A core that was loaded since may have any."""
        return not self._families and self._session.daemon is self._core.daemon

    def sweep(self) -> Steps[None]:
        """Delete the families whose clients went with an earlier run of the daemon."""
        for key in list(self._store.entries):
            if _family_of(key):
                yield from self._store.delete(key)
            yield 1

    def enter(self, client: Client) -> None:
        self._clients.add(client)

    def leave(self, client: Client) -> Steps[None]:
        if self.closed:
            return
        yield from self.cancel_wait(client)
        self._clients.remove(client)
        for name in client.families:
            self._families[name].users -= 1
            if not self._families[name].users:
                for key in self._families.pop(name).keys:
                    yield from self._store.delete(key)
        if not self._clients:
            self._close()

    def get(self, client: Client, key: str) -> bytes | None:
        self._use(client, key)
        return self._store.peek(key)

    def set(self, client: Client, items: dict[str, bytes]) -> Steps[None]:
        self._session.daemon.admit_local_write(m.Set)
        for key in items:
            self._use(client, key)
            yield 1
        yield from self._store.set(items)
        for key in items:
            if (family := self._use(client, key)) is not None:
                family.keys.add(key)
            yield 1

    def compare_set(self, client: Client, key: str, expected: bytes, desired: bytes) -> Steps[bytes]:
        current = self.get(client, key)
        if (current or b"") != expected:
            return expected if current is None else current
        yield from self.set(client, {key: desired})
        return desired

    def append(self, client: Client, key: str, value: bytes) -> Steps[None]:
        return self.set(client, {key: (self.get(client, key) or b"") + value})

    def add(self, client: Client, key: str, amount: int) -> Steps[int]:
        text = self.get(client, key)
        total = amount if text is None else amount + _number(key, text)
        total = (total + 2**63) % 2**64 - 2**63
        yield from self.set(client, {key: b"%d" % total})
        return total

    def delete(self, key: str) -> Steps[bool]:
        self._session.daemon.admit_local_write(m.Delete)
        if family := self._families.get(_family_of(key)):
            family.keys.discard(key)
        return self._store.delete(key)

    def keys(self) -> Iterable[str]:
        return self._store.entries

    def key_count(self) -> int:
        return len(self._store.entries)

    def missing(self, client: Client, keys: list[str]) -> Steps[list[str]]:
        missing = []
        for key in keys:
            if self.get(client, key) is None and not self.queue_length(key):
                missing.append(key)
            yield 2
        return missing

    def push(self, key: str, value: bytes) -> None:
        self._session.daemon.admit_local_write(m.Push)
        self._pushing = True
        try:
            self._store.push(key, value)
        finally:
            self._pushing = False

    def pop(self, key: str) -> bytes:
        self._session.daemon.admit_local_write(m.Pop)
        return self._store.dequeue(key).value

    def queue_length(self, key: str) -> int:
        return len(self._store.queues.get(key, ()))

    def wait(self, client: Client, keys: list[str]) -> Steps[None]:
        """Release the client once each key has been there. Deleting one later does not undo that."""
        if not (missing := {*(yield from self.missing(client, keys))}):
            client.release()
            return
        self._weigh(client, WAIT_WEIGHT + sum(KEY_WEIGHT + len(key) for key in missing))
        try:
            self._store.quota.check_waits()
        except Refusal:
            self._weigh(client, 0)
            raise
        client.awaited = missing
        for key in missing:
            self._waiting.setdefault(key, {})[client] = None
            yield 1

    def barrier(self, client: Client, key: str, size: int) -> Steps[None]:
        """The count is the key's ordinary value, so it is never taken back, and latecomers pass."""
        count = yield from self.add(client, key, 1)
        client.barrier = key
        self._at_barrier.setdefault(key, {})[client] = None
        if count >= size:
            for arrived in self._at_barrier.pop(key):
                arrived.barrier = None
                arrived.release()
                yield 10

    def cancel_wait(self, client: Client) -> Steps[None]:
        self._weigh(client, 0)
        while client.awaited:
            unfile(self._waiting, client.awaited.pop(), client)
            yield 1
        if client.barrier is not None:
            unfile(self._at_barrier, client.barrier, client)
            client.barrier = None

    def _written(self, key: str) -> None:
        if key not in self._waiting:
            return
        is_item = self._pushing or key not in self._store.entries
        for client in [next(iter(self._waiting[key]))] if is_item else list(self._waiting[key]):
            unfile(self._waiting, key, client)
            client.awaited.remove(key)
            if not client.awaited:
                self._weigh(client, 0)
                client.release()

    def _weigh(self, client: Client, weight: int) -> None:
        self._store.quota.pending += weight - client.weight
        client.weight = weight

    def _use(self, client: Client, key: str) -> Family | None:
        """The key's family, of which the client now counts as a user."""
        if not (name := _family_of(key)):
            return None
        if name not in client.families:
            if len(client.families) >= MAX_FAMILIES:
                raise ProtocolError(f"it uses the keys of over {MAX_FAMILIES} torch jobs")
            self._families.setdefault(name, Family()).users += 1
            client.families.add(name)
        return self._families[name]

    def _close(self) -> None:
        if self.closed:
            return
        self.closed = True
        self._store.observers.remove(self._written)
        self._session.close()
        for client in self._clients:
            client.hang_up()


def _family_of(key: str) -> str:
    """Empty for a key that is the program's own."""
    if key == "/exception_dump":  # NCCL's watchdog writes it below all prefixes
        return "/default_pg/"
    return match[0] if (match := _FAMILY.match(key)) else ""


def _number(key: str, text: bytes) -> int:
    if match := _NUMBER.match(text):
        number = int(match[1] + (match[2] or b"0"))
        if -(2**63) <= number < 2**63:
            return number
    raise ProtocolError(f"cannot add to key {key[:100]!r}: it holds {text[:40]!r}, not a 64-bit integer")
