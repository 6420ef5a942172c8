"""The exceptions, divided by what the caller can do about them."""

from collections.abc import Mapping, Sequence
from typing import Any

from pgproto import messages as m
from pgproto.errors import Cause, Code
from pgproto.text import parse_ranges, printable

_ANY_SIZE = 2**20


class Error(Exception):
    """The base of pgcomm's own exceptions. A bad argument is a TypeError or ValueError instead."""

    def __init__(self, message: str, **facts: Any) -> None:
        super().__init__(message)
        vars(self).update(facts)


class GroupError(Error):
    """The generation is over: regroup or exit."""

    ranks: list[int]
    """Those at fault, sorted, as ranks of the joined group. May be empty."""

    def __init__(self, message: str, ranks: Sequence[int] = (), **facts: Any) -> None:
        super().__init__(message, ranks=sorted(ranks), **facts)


class PeerError(GroupError):
    """A member died, froze, raised, cancelled, or left while it was needed."""

    host: str | None = None
    pid: int | None = None


class MismatchError(GroupError):
    """Members disagree. `ranks` is the minority, or all of them in a tie."""

    field: str = ""
    """What they disagree on, such as `"shape"`."""
    values: Mapping[int, str] = {}
    """What each rank that got there passed, as text."""


class GroupTimeout(GroupError):
    """An operation or a join ran out of time. `ranks` are those that never arrived."""


class TransportError(GroupError):
    """A link or NCCL failed between live ranks. It blames neither."""

    ends: Sequence[int] = ()
    """The ranks at its ends."""


class ExpelledError(Error):
    """The others went on without this process: join afresh or exit."""


class JoinError(Error):
    """The rank is held by a live process, or the sizes or run ids disagree. The first comer is unharmed."""


class StoreTimeout(Error, TimeoutError):
    """A store wait ran out. Nothing was changed, and the store goes on."""

    keys: Sequence[str] = ()
    """The keys that were missing."""


class ServerError(Error):
    """The daemon was unreachable past the deadline, or refused."""

    address: str = ""


class AuthError(ServerError):
    """The daemon did not accept the token."""


class LimitError(ServerError):
    """A request is over one of the daemon's limits. The client goes on."""


class InvalidRequest(ServerError, ValueError):
    """A bad argument that only the daemon could see, such as `add` on a key that holds no integer."""


def from_refusal(refused: m.Refused, address: str) -> Error:
    text = printable(refused.message)
    if refused.code == Code.WITHDRAWN:
        return StoreTimeout(f"timed out: {text}", keys=refused.missing)
    if refused.code == Code.JOIN:
        return JoinError(text)
    kinds: dict[str, type[ServerError]] = {
        Code.AUTH: AuthError,
        Code.LIMIT: LimitError,
        Code.INVALID: InvalidRequest,
    }
    return kinds.get(refused.code, ServerError)(f"the daemon at {address} refused: {text}", address=address)


def from_ending(ending: m.Ended) -> Error:
    text = "\n".join(printable(line) for line in ending.message.split("\n"))
    ranks = parse_ranges(ending.ranks, _ANY_SIZE)
    match ending.cause:
        case Cause.PEER:
            return PeerError(text, ranks, host=ending.host, pid=ending.pid)
        case Cause.MISMATCH:
            parties = ending.values.items()
            values = {rank: value for value, party in parties for rank in parse_ranges(party, _ANY_SIZE)}
            return MismatchError(text, ranks, field=ending.differing, values=dict(sorted(values.items())))
        case Cause.TIMEOUT:
            return GroupTimeout(text, ranks)
        case Cause.TRANSPORT:
            return TransportError(text, ends=parse_ranges(ending.ends, _ANY_SIZE))
        case Cause.EXPELLED:
            return ExpelledError(text)
    return GroupError(text, ranks)


def restate(error: Error, context: str = "") -> Error:
    """A new exception with the same facts, so that each raise has a traceback of its own."""
    return type(error)(f"{context}: {error}" if context else str(error), **vars(error))
