"""One launch order that all ranks agree on, without a leader (Skeen's algorithm).

A GPU may run NCCL's kernels one after another, and each waits for its peers' kernels. If ranks launched
collectives and messages as they happened to be matched, the waits could form a cycle. So once all parties to
an operation have arrived, each proposes a time from its own logical clock, and the largest proposal is the
operation's time on all of them. Every rank launches by rising time: the earliest unfinished operation is then
first in line on all its GPUs.

A repeated collective may be launched at the call, before its time is known. This rank's proposal is then
later than all that it has launched, and its next proposal waits until that time is known.
"""

from collections.abc import Callable

_RANK_BITS = 24


class LaunchOrder:
    """One rank's part. A proposal holds later operations up until it is settled, so make it only once the
    other parties are sure to answer."""

    def __init__(self, rank: int) -> None:
        # The rank makes times unique. With its bits reversed, the messages of a ring alternate between early
        # and late, and go in two waves instead of one after another all the way round.
        self._tiebreak = int(f"{rank:0{_RANK_BITS}b}"[::-1], 2)
        self._clock = 0
        self._waiting: dict[int, Callable[[], None] | None] = {}  # by time; None while it is only proposed

    def next_time(self) -> int:
        """The proposal for what is launched at the call. Nothing else may be waiting for its time."""
        self._clock += 1
        return self._clock << _RANK_BITS | self._tiebreak

    def hear(self, time: int) -> None:
        self._clock = max(self._clock, time >> _RANK_BITS)

    def propose(self) -> int:
        time = self.next_time()
        self._waiting[time] = None
        return time

    def settle(self, proposed: int, time: int, launch: Callable[[], None]) -> None:
        """Move an operation to `time`, the largest of its proposals, and launch all that nothing can
        precede."""
        self.hear(time)
        del self._waiting[proposed]
        self._waiting[time] = launch
        while self._waiting and (earliest := self._waiting[first := min(self._waiting)]):
            del self._waiting[first]
            earliest()
