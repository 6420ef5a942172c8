"""Requests that wait for the daemon's reply."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from time import monotonic
from typing import Protocol, TypeVar

from pgcomm._runtime import fork
from pgcomm._runtime.background import Background
from pgcomm._runtime.work import Work
from pgcomm.errors import Error, ServerError, from_ending, from_refusal
from pgproto import messages as m

M = TypeVar("M", bound=m.Message)

POLL_FOR = 0.005  # a wait that is longer than this hardly notices two hops between threads


@dataclass(slots=True)
class Pending:
    """What a session keeps of a request until it has a reply."""

    id: int
    frame: bytes
    once: bool
    settle: Callable[[m.Message | Error], None]
    any_thread: bool  # may call `settle`, and more than once
    withdrawn: bool = field(default=False, kw_only=True)
    abandoned: bool = field(default=False, kw_only=True)  # nobody wants its reply, so it is not sent again


@dataclass(slots=True)
class Request(Pending):
    """A request that is awaited on the background thread."""

    reply: asyncio.Future[m.Message | Error]


class Source(Protocol):
    address: str
    background: Background

    def poll(self, done: Callable[[], bool], until: float) -> bool: ...


class Reply(Work[M]):
    """A reply that the thread which waits for it reads. Cancelling only ends the wait."""

    __slots__ = ("_expect", "_outcomes", "_poll_until", "_source")

    def __init__(self, source: Source, expect: type[M]) -> None:
        super().__init__()
        self._source = source
        self._expect = expect
        self._outcomes: list[M | BaseException] = []
        self._poll_until = 0.0

    def settle(self, reply: m.Message | Error) -> None:
        self._end(interpret(reply, self._expect, self._source.address))

    def _end(self, outcome: M | BaseException) -> None:
        """The first outcome stands. A later call completes an ending that a signal has cut short."""
        self._outcomes.append(outcome)
        if isinstance(first := self._outcomes[0], BaseException):
            self._fail(first)
        else:
            self._succeed(first)

    def _advance(self, until: float) -> bool:
        if self._source.background.inherited:
            self._end(Error(fork.MESSAGE))
        now = monotonic()
        limit = self._poll_until = self._poll_until or now + POLL_FOR
        if self._done or now >= limit:
            return False
        return self._source.poll(self.done, min(until, limit)) and until < limit

    def _interrupt(self, reason: str) -> None:
        self._end(asyncio.CancelledError())


def interpret(reply: m.Message | Error, expect: type[M], address: str) -> M | Error:
    """The reply if it is of the expected kind, and otherwise the error that it stands for."""
    if isinstance(reply, (expect, Error)):
        return reply
    if isinstance(reply, m.Refused):
        return from_refusal(reply, address)
    if isinstance(reply, m.Ended):
        return from_ending(reply)
    return ServerError(f"the daemon at {address} replied with {reply.kind}", address=address)
