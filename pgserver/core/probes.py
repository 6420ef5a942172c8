"""Finds out whether a disconnected member is dead, by having others try its listener."""

from collections.abc import Callable, Iterable

from pgproto import messages as m
from pgserver.core.clock import Alarms
from pgserver.core.member import Member

RETURN = 1.0  # after a restart, most members are back within this, so probes wait for it
MOST_PROBES = 64  # for one member in one round
FIRST_PAUSE = 0.01  # between rounds
LONGEST_PAUSE = 1.0


class Probes:
    def __init__(self, alarms: Alarms, everyone: Callable[[], Iterable[Member]]) -> None:
        """`everyone` gives the members that may be asked to probe."""
        self.suspects: dict[bytes, Member] = {}  # seated but disconnected, by listener
        self._alarms = alarms
        self._everyone = everyone
        self._round = 0

    def await_return(self, members: Iterable[Member]) -> None:
        """The daemon has restarted, so none of `members` is connected yet."""
        self.suspects = {member.join.endpoint.listener: member for member in members}
        self._alarms.set("return", RETURN, self._probe)

    def suspect(self, member: Member) -> None:
        self.suspects[member.join.endpoint.listener] = member
        self._round = 0
        self._alarms.cancel("probe", unless_within=FIRST_PAUSE)
        self._alarms.set("probe", 0, self._probe)

    def forget(self, member: Member) -> None:
        self.suspects.pop(member.join.endpoint.listener, None)

    def _probe(self) -> None:
        if not self.suspects or "return" in self._alarms:
            return
        probers = [member for member in self._everyone() if member.session.connected]
        suspects = list(self.suspects.values())
        most = MOST_PROBES * len(probers) // 2
        start = self._round * most % len(suspects)
        for index, member in enumerate((suspects[start:] + suspects[:start])[:most]):
            for turn in {(index + 2 * self._round + extra) % len(probers) for extra in (0, 1)}:
                probers[turn].session.send(m.Probe(member.join.endpoint))
        self._alarms.set("probe", min(FIRST_PAUSE * 2 ** min(self._round, 10), LONGEST_PAUSE), self._probe)
        self._round += 1
