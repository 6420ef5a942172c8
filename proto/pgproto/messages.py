"""Every message of the protocol. docs/protocol.md gives their meaning."""

import re
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

from pgproto.schema import NO_RANKS, Ranks

KINDS: dict[str, type["Message"]] = {}

Excess = Literal["nesting", "items", "size"]


class Message:
    """A frame's body. Its kind on the wire is its class name in snake case."""

    __slots__ = ()
    kind: ClassVar[str]
    # Whether the daemon keeps the reply until it is acknowledged, so that a resend does not act twice.
    once: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        cls.kind = re.sub(r"(?<!^)(?=[A-Z])", "_", cls.__name__).lower()
        KINDS[cls.kind] = cls


@dataclass(slots=True)
class Unknown:
    """A well-formed frame of a kind that this release does not have, or one that is too intricate to read."""

    kind: str
    excess: Excess | None = None


# Sessions


@dataclass(slots=True)
class Hello(Message):
    job: str
    session: bytes
    liveness: float = 60.0
    token: str | None = field(default=None, repr=False)
    instance: str | None = None
    pending: list[int] = field(default_factory=list)
    issued: int = 0


@dataclass(slots=True)
class Welcome(Message):
    instance: str
    version: str
    max_frame: int
    public: bool = False
    lapsed: bool = False
    pulse: bytes | None = field(default=None, repr=False)


@dataclass(slots=True)
class Heartbeat(Message):
    pass


@dataclass(slots=True)
class Ack(Message):
    requests: list[int]


@dataclass(slots=True)
class Withdraw(Message):
    request: int


@dataclass(slots=True)
class Goodbye(Message):
    reason: str | None = None


@dataclass(slots=True)
class Ok(Message):
    value: Any = None


@dataclass(slots=True)
class Refused(Message):
    code: str
    message: str
    missing: list[str] = field(default_factory=list)


# The store


@dataclass(slots=True)
class Scope:
    """One of the stores that belong to a generation of the session's group."""

    generation: int
    name: str = ""


@dataclass(slots=True)
class Set(Message):
    once = True
    items: dict[str, bytes]
    ttl: float | None = None
    ephemeral: bool = False
    scope: Scope | None = None


@dataclass(slots=True)
class CompareSet(Message):
    once = True
    key: str
    expected: bytes | None
    value: bytes
    ttl: float | None = None
    ephemeral: bool = False
    scope: Scope | None = None


@dataclass(slots=True)
class Add(Message):
    once = True
    key: str
    amount: int
    scope: Scope | None = None


@dataclass(slots=True)
class Append(Message):
    once = True
    key: str
    value: bytes
    scope: Scope | None = None


@dataclass(slots=True)
class Delete(Message):
    once = True
    key: str
    scope: Scope | None = None


@dataclass(slots=True)
class Get(Message):
    keys: list[str]
    values: bool = True
    scope: Scope | None = None


@dataclass(slots=True)
class Peek(Message):
    key: str
    scope: Scope | None = None


@dataclass(slots=True)
class Keys(Message):
    prefix: str = ""
    scope: Scope | None = None


@dataclass(slots=True)
class Push(Message):
    once = True
    key: str
    value: bytes
    ticket: int | None = None
    scope: Scope | None = None


@dataclass(slots=True)
class Pop(Message):
    once = True
    key: str
    scope: Scope | None = None


@dataclass(slots=True)
class Item(Message):
    value: bytes
    ticket: int


@dataclass(slots=True)
class Barrier(Message):
    once = True
    name: str
    size: int
    scope: Scope | None = None


@dataclass(slots=True)
class Watch(Message):
    once = True
    watch: int
    prefix: str = ""
    scope: Scope | None = None


@dataclass(slots=True)
class Poll(Message):
    watch: int
    seen: int
    scope: Scope | None = None


@dataclass(slots=True)
class Unwatch(Message):
    watch: int
    scope: Scope | None = None


@dataclass(slots=True)
class Change:
    key: str
    value: bytes | None


@dataclass(slots=True)
class Changes(Message):
    changes: list[Change]


StoreRequest = (
    Set
    | CompareSet
    | Add
    | Append
    | Delete
    | Get
    | Peek
    | Keys
    | Push
    | Pop
    | Barrier
    | Watch
    | Poll
    | Unwatch
)


# Groups


@dataclass(slots=True)
class Endpoint(Message):
    """Who a member is, and where its peers reach it."""

    host: str
    pid: int
    listener: bytes
    address: str
    port: int
    machine: str | None = None


@dataclass(slots=True)
class Join(Message):
    once = True
    name: str
    endpoint: Endpoint
    min_size: int
    max_size: int
    rank: int | None = None
    settle: float = 1.0
    join_timeout: float = 300.0
    run_id: str | None = None
    settings: dict[str, str] = field(default_factory=dict)


@dataclass(slots=True)
class Regroup(Message):
    once = True
    generation: int


@dataclass(slots=True)
class Block:
    """Consecutive ranks: `ranks` on each of `machines` machines, numbered from `first`."""

    first: int
    machines: int
    ranks: int


@dataclass(slots=True)
class Formed(Message):
    generation: int
    rank: int
    size: int
    secret: bytes = field(repr=False)
    layout: list[Block]
    newcomers: Ranks
    commits: int = 0
    differences: dict[str, dict[str, Ranks]] = field(default_factory=dict)


@dataclass(slots=True)
class Lookup(Message):
    generation: int
    rank: int


@dataclass(slots=True)
class Members(Message):
    generation: int


@dataclass(slots=True)
class Arrive(Message):
    once = True
    generation: int
    lane: str
    seq: int
    ranks: Ranks
    label: str | None = None
    commit: bool = False


@dataclass(slots=True)
class Committed(Message):
    commits: int
    waiting: int


@dataclass(slots=True)
class Step:
    """One operation of one rank. `seq` is None for a send or receive, whose `ranks` are its peers."""

    lane: str
    seq: int | None
    signature: dict[str, str]
    site: str
    age: float
    ranks: Ranks = NO_RANKS
    patient: bool = False


@dataclass(slots=True, weakref_slot=True)
class Call:
    """What the entries of a timeline that have this `number` share."""

    number: int
    lane: str
    signature: dict[str, str]
    site: str


@dataclass(slots=True)
class Reading:
    """One moment on a rank's clock and on the daemon's."""

    local: float
    daemon: float
    error: float


@dataclass(slots=True)
class Timeline:
    """One rank's latest operations. `pgproto.timeline` reads it."""

    group: str
    generation: int
    rank: int
    host: str
    pid: int
    clock: str
    now: float
    readings: list[Reading] = field(default_factory=list)
    entries: bytes = b""
    earlier: int = 0
    calls: list[Call] = field(default_factory=list)
    waiting: list[Step] = field(default_factory=list)


@dataclass(slots=True)
class Waits:
    """How a rank spent its time during the latest collectives of one lane."""

    lane: str
    ranks: Ranks
    first: int
    totals: bytes
    on_gpu: bool = False


@dataclass(slots=True)
class Report(Message):
    generation: int | None = None
    waiting: list[Step] = field(default_factory=list)
    history: list[Step] = field(default_factory=list)
    closed: list[str] = field(default_factory=list)
    inquiry: int = 0
    stacks: str | None = None
    closed_sizes: dict[str, int] = field(default_factory=dict)
    waits: list[Waits] = field(default_factory=list)
    timeline: Timeline | None = None


@dataclass(slots=True)
class Inquire(Message):
    inquiry: int
    stacks: bool = False
    waits: bool = False
    timeline: int = 0


@dataclass(slots=True)
class Pace(Message):
    generation: int
    waiting: float
    starved: float
    idle: float


@dataclass(slots=True)
class Paced(Message):
    now: float
    interval: float


@dataclass(slots=True)
class Exit:
    pid: int
    how: str


@dataclass(slots=True)
class Stop(Message):
    """From a launcher: it is stopping these processes of the job, or they have exited."""

    host: str
    reason: str
    stopping: list[int] = field(default_factory=list)
    exits: list[Exit] = field(default_factory=list)


@dataclass(slots=True)
class Fault(Message):
    generation: int
    cause: str
    text: str = ""
    step: Step | None = None
    peer: int | None = None
    peer_step: Step | None = None


@dataclass(slots=True)
class Ended(Message):
    cause: str
    message: str
    generation: int | None = None
    ranks: Ranks = NO_RANKS
    host: str | None = None
    pid: int | None = None
    text: str | None = None
    ends: Ranks = NO_RANKS
    differing: str | None = None
    values: dict[str, Ranks] = field(default_factory=dict)


@dataclass(slots=True)
class Probe(Message):
    endpoint: Endpoint


@dataclass(slots=True)
class Gone(Message):
    listener: bytes


@dataclass(slots=True)
class Explain(Message):
    pass


@dataclass(slots=True)
class Status(Message):
    job: str | None = None
    stacks: bool = False
    ranks: Ranks = NO_RANKS


@dataclass(slots=True)
class Trace(Message):
    job: str
    group: str
    ranks: Ranks
    most: int


@dataclass(slots=True)
class ListJobs(Message):
    pass


@dataclass(slots=True)
class DeleteJob(Message):
    once = True
    job: str
