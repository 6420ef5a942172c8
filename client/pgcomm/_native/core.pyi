"""Every method may be called from any thread, and none calls Python while it holds the engine's lock."""

from collections.abc import Callable
from types import CodeType
from typing import Any, Generic, Self, TypeVar

from pgcomm._base.signature import Signature

_W = TypeVar("_W")  # what a call returns

LINK_FORMAT: int
NUMBERS: str  # their names, in the order of their codes
KERNELS: str
libraries: list[str]  # folders whose code calls on a program's behalf, and so is no call site

_Copies = tuple[tuple[Any, Any, bool], ...]  # NumPy arrays: source and target; and whether to swap bytes

def configure(
    operation_class: type[Operation],
    ndarray: type,
    describe: Callable[[Any], tuple[int, int, object, tuple[int, ...], object] | None],
    running_loop: Callable[[], Any],
    current_task: Callable[[Any], Any],
    origin_of: Callable[[Any], int],
    /,
) -> None: ...
def call_site() -> tuple[CodeType, int]: ...
def new_segment() -> int: ...
def end_turn_at(time: float, /) -> None:
    """Until then, an await on this thread need not give its loop a turn."""

def choose_kernels(portable: bool, /) -> None:
    """True: those for any processor. False, as at first: the fastest for this one."""

def is_plain(value: object, depth: int, bulky: int, /) -> bool:
    """Whether it has only msgpack's own types, at most `depth` deep, and no bytes as long as `bulky`."""

def checksum(arrays: tuple[Any, ...], seed: int, /) -> int:
    """Of the elements of host arrays, in row-major order, as one string of bytes."""

def find_changes(
    old: tuple[Any, ...], new: tuple[Any, ...], seed: int, out: Any, /
) -> tuple[int, int] | None:
    """Write what changed to `out`. Gives its length and the checksum of `new`, or None if it is too much."""

def apply_changes(arrays: tuple[Any, ...], seed: int, changes: Any, /) -> int | None:
    """Gives the checksum of the result, or None if the changes are garbled."""

class Schedule:
    def __new__(cls, steps: bytes, strand_ends: bytes, rounds: bytes, buffers: int, /) -> Self: ...

class Engine:
    def __new__(cls, clock: Any = ..., /) -> Self:
        """`clock` is a buffer of one double, to read the time from in place of the system."""
    def record_in(self, memory: Any, number: Callable[[Any, Signature, CodeType, int], int], /) -> None:
        """Before its first operation: keep a ring there. `number` gets a call's lane, signature and site."""
    def start(self) -> None:
        """Start its thread."""
    def serve(self) -> None:
        """One turn of that thread."""
    def hand_over(self) -> None:
        """Have the thread take up at once what callers have left."""
    def halt(self) -> None:
        """After this it touches no buffer or link, and its lanes refuse operations."""
    def stop(self) -> None:
        """Halt, end the thread, and close its descriptors."""
    def fileno(self) -> int:
        """Readable when `events`, `slow` or `next_wanted` may have news, or after `announce`."""
    def announce(self) -> None: ...
    def events(self) -> list[Any]:
        """Operations that have paused or met trouble, and watched ones that have ended."""
    def slow(self) -> list[Any] | None:
        """The operations that have begun and waited long. None if they are the same as last time."""
    def next_wanted(self) -> tuple[int, bool, int] | None:
        """A link to open: its lane's id, whether it is for messages, and the peer."""
    def pending(self) -> list[Any]: ...
    def idle(self) -> bool:
        """Whether it has neither pending operations nor events."""

class Lane(Generic[_W]):
    id: int
    size: int
    rank: int
    timeout: float
    closed: bool
    plans: dict[object, tuple[Any, ...] | Callable[..., _W]]
    def __new__(cls, engine: Engine, id: int, size: int, rank: int, timeout: float, /) -> Self: ...
    def call(
        self, kind: object, x: Any, out: Any, op: Any, root: Any, label: Any, timeout: Any, stream: Any, /
    ) -> _W:
        """Start a collective by its plan. Without one, return `self.prepare(key, ...)`."""
    def message(
        self, sending: bool, x: Any, peer: Any, tag: Any, label: Any, timeout: Any, stream: Any, /
    ) -> _W:
        """The same for a send or a receive, and `self.prepare_message`."""
    def attach(self, messages: bool, peer: int, fd: int, segment: int, side: bool, /) -> None:
        """Give it a link: over TCP if `segment` is -1, and one that has failed if `fd` is."""
    def trust(self, origins: int, /) -> None: ...
    def history(self) -> list[tuple[float, int, int, Signature, tuple[CodeType, int]]]:
        """The start, number, tag, signature and site of the latest collectives and messages."""
    def close(self) -> None:
        """Refuse new operations."""
    def free(self) -> None:
        """Let go of its links."""

class Operation:
    lane: Any
    signature: Signature
    site: tuple[CodeType, int]
    task: Any  # that called it, while it is pending and if its origin counts
    thread: int
    seq: int  # -1 for messages
    tag: int
    nbytes: int  # for the ring, in place of what its schedules and messages move
    sender: int  # of its first receive
    started: float
    deadline: float
    begun: bool
    paused: bool
    left_lane: bool
    quiet: bool
    time: int  # once it has parked
    halfway: bool  # the calling tasks are compared after a later schedule
    bulky: bool  # a caller that has a loop to run does not drive it
    receives: bool
    doubtful_origins: int  # or 0
    # Its kind, the peer, the link's error, and of a message that does not fit the tag and both descriptions.
    trouble: tuple[int, int, int, int, bytes | None, bytes | None] | None
    def __new__(cls, lane: Lane[Any], signature: Signature, digest: int, /) -> Self: ...
    def load(self, schedule: Schedule, buffers: tuple[Any, ...], before: _Copies, after: _Copies, /) -> bool:
        """Give it a schedule to run, before `submit` or when it has paused. False if that is too late."""
    def load_messages(self, parts: tuple[tuple[bool, int, int, int, bytes, Any, _Copies], ...], /) -> None:
        """Of each: whether it is a send, the peer, the tag, the digest, its description and its memory."""
    def submit(self, timeout: float, ordered: bool, scripted: bool, quiet: bool, by_task: bool, /) -> None:
        """Calls `self.refused()` if the lane takes no more."""
    def park(self, schedule: Schedule, time: int, timeout: float, by_task: bool, /) -> None:
        """Submit it, to leave its lane once the ranks have compared it, and pause until it is ended.

        `schedule` reduces the four int64 of `struct notes` to the largest.
        """
    def drive(self, until: float, /) -> bool:
        """Poll on this thread while it runs and things move. True if only the time ran out."""
    def finish(self, value: Any, /) -> bool: ...
    def fail(self, error: BaseException, /) -> bool:
        """False if it has ended, or if it is running and the engine has not halted."""
    def withdraw(self, error: BaseException, /) -> bool:
        """Undo its receives. True if that ends it with `error`, or if a small message is about to."""
    def leave_lane(self) -> None: ...
    def watch(self) -> None: ...
    def waits_for(self) -> list[int]: ...
    def wait(self) -> Any: ...

class Pulse:
    """A thread that needs no GIL. One thread at a time may use this object.

    In each `period` without a `beat`, it sends each (numeric host, port, message) on a new connection.
    """

    def __init__(self, period: float, targets: tuple[tuple[str, str, bytes], ...]) -> None: ...
    def beat(self) -> None: ...
    def close(self) -> None: ...
