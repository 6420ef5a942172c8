"""The body of an operation that needs Python between its schedules, such as one on objects or on a GPU.

A body is a generator that never blocks. It yields None when it has more to do, and otherwise a tuple of the
work that it waits for. That is its own operation while it runs a schedule, and empty if something else will
wake the engine.
"""

from collections.abc import Generator
from typing import Any, TypeVar

from pgcomm._runtime.work import Work, succeeded

T = TypeVar("T")
Awaited = tuple[Work[Any], ...] | None
Steps = Generator[Awaited, None, T]

ELSEWHERE: Awaited = ()


class Disagreement(Exception):
    """A peer is in another operation, or has other arguments."""

    def __init__(self, peer: int | None = None, ours: Any = None, theirs: Any = None) -> None:
        """If the daemon cannot see it for itself: the peer, and each end's fields and call site."""
        self.peer, self.ours, self.theirs = peer, ours, theirs


class LinkFailure(Exception):
    """Data cannot move to or from `peer`, a rank of the joined group; None if nobody is named."""

    def __init__(self, peer: int | None, text: str) -> None:
        self.peer, self.text = peer, text


def success_of(work: Work[T]) -> Steps[T]:
    """For work whose failure ends the generation, and so the body."""
    awaited = (work,)
    while not succeeded(work):
        yield ELSEWHERE if work.done() else awaited
    return work.wait()


def together(bodies: list[Steps[None]]) -> Steps[None]:
    """Steps several bodies as one."""
    states: dict[Steps[None], Awaited] = dict.fromkeys(bodies)
    awaited = ELSEWHERE
    while True:
        before = states.copy()
        for body in before:
            try:
                states[body] = next(body)
            except StopIteration:
                del states[body]
        if not states:
            return
        if states != before:
            awaited = tuple(work for state in states.values() for work in state or ())
        # One that has ended may be what an earlier one waits for.
        yield None if len(states) < len(before) or None in states.values() else awaited
