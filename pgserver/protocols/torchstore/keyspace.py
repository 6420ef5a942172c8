"""One job's store with the semantics of torch's, shared by all the connections to one port."""

import contextlib
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from pgproto import messages as m
from pgproto.errors import ProtocolError
from pgproto.text import printable
from pgserver.core.access import Rights
from pgserver.core.index import unfile
from pgserver.core.refusal import Refusal
from pgserver.core.session import WAIT_WEIGHT
from pgserver.protocols.local import LocalSession
from pgserver.server import Server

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
    """Whatever the core refuses is a ProtocolError: closing is this protocol's only way to refuse."""

    def __init__(self, server: Server, job: str) -> None:
        self._clients: set[Client] = set()
        self._families: dict[str, Family] = {}
        self._waiting: dict[str, dict[Client, None]] = {}
        self._at_barrier: dict[str, dict[Client, None]] = {}
        self._pushing = False
        self._server, self._core = server, server.daemon
        try:
            self._session = LocalSession(server, job, Rights((job,)), on_end=self._close)
        except Refusal as refusal:
            raise _complaint(refusal.reply) from None
        self._store = self._session.store
        self._store.observers.append(self._written)
        self.closed = False

    @property
    def tidy(self) -> bool:
        """Whether no family's keys are left. A core that was loaded since may have any."""
        return not self._families and self._core is self._server.daemon

    def sweep(self) -> None:
        """Delete the families whose clients went with an earlier run of the daemon, or else close."""
        try:
            for key in list(filter(_family_of, self._store.entries)):
                self.delete(key)
        except ProtocolError:
            self._close()
            raise

    def enter(self, client: Client) -> None:
        self._clients.add(client)

    def leave(self, client: Client) -> None:
        if self.closed:
            return
        self.cancel_wait(client)
        self._clients.remove(client)
        for name in client.families:
            self._families[name].users -= 1
            if not self._families[name].users:
                with contextlib.suppress(ProtocolError):  # the daemon cannot write now: a sweep will follow
                    for key in list(self._families[name].keys):
                        self.delete(key)
                    del self._families[name]
        if not self._clients:
            self._close()

    def get(self, client: Client, key: str) -> bytes | None:
        self._use(client, key)
        entry = self._store.entries.get(key)
        return None if entry is None else entry.value

    def set(self, client: Client, items: dict[str, bytes]) -> None:
        families = {key: self._use(client, key) for key in items}
        self._call(m.Set(items))
        for key, family in families.items():
            if family is not None:
                family.keys.add(key)

    def compare_set(self, client: Client, key: str, expected: bytes, desired: bytes) -> bytes:
        current = self.get(client, key)
        if (current or b"") != expected:
            return expected if current is None else current
        self.set(client, {key: desired})
        return desired

    def append(self, client: Client, key: str, value: bytes) -> None:
        self.set(client, {key: (self.get(client, key) or b"") + value})

    def add(self, client: Client, key: str, amount: int) -> int:
        text = self.get(client, key)
        total = amount if text is None else amount + _number(key, text)
        total = (total + 2**63) % 2**64 - 2**63
        self.set(client, {key: b"%d" % total})
        return total

    def delete(self, key: str) -> bool:
        reply = self._call(m.Delete(key))
        if family := self._families.get(_family_of(key)):
            family.keys.discard(key)
        return isinstance(reply, m.Ok) and bool(reply.value)

    def keys(self) -> Iterable[str]:
        return self._store.entries

    def key_count(self) -> int:
        return len(self._store.entries)

    def missing(self, client: Client, keys: list[str]) -> list[str]:
        return [key for key in keys if self.get(client, key) is None and not self.queue_length(key)]

    def push(self, key: str, value: bytes) -> None:
        self._pushing = True
        try:
            self._call(m.Push(key, value))
        finally:
            self._pushing = False

    def pop(self, key: str) -> bytes:
        item = self._call(m.Pop(key))
        assert isinstance(item, m.Item)
        return item.value

    def queue_length(self, key: str) -> int:
        return len(self._store.queues.get(key, ()))

    def wait(self, client: Client, keys: list[str]) -> None:
        """Release the client once each key has been there. Deleting one later does not undo that."""
        if not (missing := {*self.missing(client, keys)}):
            client.release()
            return
        self._weigh(client, WAIT_WEIGHT + sum(KEY_WEIGHT + len(key) for key in missing))
        try:
            self._store.quota.check_pending()
        except Refusal as refusal:
            self._weigh(client, 0)
            raise _complaint(refusal.reply) from None
        client.awaited = missing
        for key in missing:
            self._waiting.setdefault(key, {})[client] = None

    def barrier(self, client: Client, key: str, size: int) -> None:
        """The count is the key's ordinary value, so it is never taken back, and latecomers pass."""
        count = self.add(client, key, 1)
        client.barrier = key
        self._at_barrier.setdefault(key, {})[client] = None
        if count >= size:
            for arrived in self._at_barrier.pop(key):
                arrived.barrier = None
                arrived.release()

    def cancel_wait(self, client: Client) -> None:
        self._weigh(client, 0)
        while client.awaited:
            unfile(self._waiting, client.awaited.pop(), client)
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

    def _call(self, request: m.Message) -> m.Message:
        reply = self._session.call(request)
        if isinstance(reply, m.Refused):
            raise _complaint(reply)
        return reply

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


def _complaint(reply: m.Message) -> ProtocolError:
    reason = reply.message if isinstance(reply, m.Refused) else reply.kind
    return ProtocolError(f"a TCPStore request was refused: {printable(reason)}")


def _number(key: str, text: bytes) -> int:
    if match := _NUMBER.match(text):
        number = int(match[1] + (match[2] or b"0"))
        if -(2**63) <= number < 2**63:
            return number
    raise ProtocolError(f"cannot add to key {key[:100]!r}: it holds {text[:40]!r}, not a 64-bit integer")
