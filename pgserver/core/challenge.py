"""The question to a group's occupants whether they are still there, when somebody else wants their place."""

import functools

from pgserver.core.clock import Timers
from pgserver.core.member import Member, inquire

GRACE = 2.0  # for an occupant to answer, or to come back


class Challenge:
    __slots__ = ("_grace", "_rivals", "_started", "alive")

    def __init__(self, clock: Timers, rivals: list[Member]) -> None:
        self.alive: Member | None = None  # one that has answered
        self._rivals = rivals
        self._started = clock.now
        # A timer and not a time, so that it does not run while the daemon is away.
        self._grace = clock.after(GRACE, lambda: None)
        for rival in rivals:
            inquire(clock, [rival], GRACE, functools.partial(self._note, rival))

    @property
    def over(self) -> bool:
        return self._grace.action is None

    def take_losers(self) -> list[Member]:
        """Those to expel, once it is over and nobody has answered. A second call gets none."""
        rivals, self._rivals = self._rivals, []
        # One that has not been back since a restart may not know of it. A probe or its liveness decides.
        return [rival for rival in rivals if not rival.session.restored]

    def _note(self, rival: Member, silent: list[Member]) -> None:
        if not silent or rival.session.pulsed > self._started:
            self.alive = rival
