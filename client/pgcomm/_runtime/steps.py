"""How an operation's body talks to the engine that steps it.

A body is a generator that never blocks. It yields:
- None, when it got on and has more to do;
- a tuple of the links that it is stuck on; the same tuple object again means that nothing moved;
- `ELSEWHERE`, when it waits for something that will call the engine's `wake`;
- a `Nap`, when another body will get on for it;
- a `Signal`.
"""

import enum
import math
from collections.abc import Callable, Generator
from time import monotonic
from typing import Any, TypeVar

T = TypeVar("T")
Steps = Generator[Any, None, T]

STEP = 0.000125  # a series of steps that cannot be interrupted begins none later than this
ELSEWHERE: tuple[()] = ()
ENDED = object()  # for `next` to return


class Signal(enum.Enum):
    # The next collective of the lane may start. This one no longer uses the lane's wire.
    DETACH = enum.auto()
    # Keep stepping this body after a failure, a timeout or a cancel: it ends itself, by returning or
    # raising, when the party that has its buffers or its outcome is done. It must not use links again.
    SHIELD = enum.auto()


class Nap:
    """The body that yields it is not stepped until another calls `end`."""

    __slots__ = ("end",)
    end: Callable[[], None]


class Disagreement(Exception):
    """A peer is in another operation, or has other arguments."""

    def __init__(self, peer: int | None = None, ours: Any = None, theirs: Any = None) -> None:
        """For a message: the sender, and each end's signature and call site."""
        self.peer, self.ours, self.theirs = peer, ours, theirs


class LinkFailure(Exception):
    """Data cannot move to or from `peer`, a rank of the joined group; None if nobody is named."""

    def __init__(self, peer: int | None, text: str) -> None:
        self.peer, self.text = peer, text


def raising(error: Exception) -> Steps[None]:
    yield from ()
    raise error


def together(bodies: list[Steps[None]]) -> Steps[None]:
    """Steps several bodies as one. They may not yield a `Nap` or a `Signal`.

    Its first step is the first step of each, in the order given.
    """
    states: dict[Steps[None], Any] = dict.fromkeys(bodies)
    stuck: tuple[Any, ...] = ELSEWHERE
    pause_at = math.inf
    while states:
        moved = changed = False
        for body, before in list(states.items()):
            state = states[body] = next(body, ENDED)
            if state is ENDED:
                del states[body]
            changed |= state is not before
            if state is None or state is ENDED:
                moved = True
                if monotonic() > pause_at:
                    yield
                    pause_at = monotonic() + STEP
        if states:
            if changed:
                stuck = tuple([link for state in states.values() for link in state or ()])
            yield None if moved else stuck
            pause_at = monotonic() + STEP
