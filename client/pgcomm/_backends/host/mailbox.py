"""Messages between ranks, matched by tag and in order."""

from collections.abc import Iterator, Sequence

from pgcomm._backends.host import staging
from pgcomm._backends.host.conversation import Conversation, Part
from pgcomm._base.signature import Site
from pgcomm._runtime.steps import ELSEWHERE, LinkFailure, Steps, together
from pgcomm._transport.link import BYTE, CHUNK, Link
from pgcomm._transport.wire import Wire


class Awaited:
    """The peers, as ranks of the joined group, that some parts still wait for."""

    __slots__ = ("_parts", "_ranks")

    def __init__(self, parts: list[Part], ranks: Sequence[int]) -> None:
        self._parts, self._ranks = parts, ranks

    def __iter__(self) -> Iterator[int]:
        return (self._ranks[part.peer] for part in self._parts if not part.done)


class Mailbox:
    def __init__(self, wire: Wire) -> None:
        self.wire = wire
        self._peers = _Conversations(wire)

    def carry(self, part: Part, sending: bool, site: Site, may_nap: bool = False) -> Steps[None]:
        """Send or receive. The first step fixes the part's order among all others.

        With `may_nap`, it leaves the polling to a part that is at it already, so that a thousand waiting
        receives cost no more than one.
        """
        conversation, staged = self._peers[part.peer], part.flat is None
        part.site = site
        stuck: tuple[Link, ...] = ELSEWHERE
        try:
            if sending:
                conversation.offer(part)
                if part.flat is None:
                    part.flat = yield from staging.pack(part.array, BYTE)
            else:
                if staged:
                    part.flat = staging.blank(part.array, BYTE)
                conversation.expect(part)
            while not part.done:
                if part.loan is not None:
                    if part.array.data.nbytes > CHUNK or not may_nap:
                        yield  # within the call, only a lone part may copy, and only a little
                    conversation.borrow(part)
                elif conversation.pump(part):
                    if not part.done:
                        yield
                elif may_nap and (nap := conversation.nap(part)):
                    yield nap
                else:
                    if not stuck and conversation.link is not None:
                        stuck = (conversation.link,)
                    yield stuck
        except GeneratorExit:  # the queues of a failed generation must not keep the caller's memory
            del part.array, part.flat
            raise
        finally:
            if conversation.attendant is part:
                conversation.relieve()
            elif not part.done:
                conversation.forget_nap(part)
        if staged and not sending:
            assert part.flat is not None
            yield from staging.unpack(part.flat, part.array)

    def exchange(self, sends: list[Part], receives: list[Part], site: Site) -> Steps[None]:
        sides = ((True, sends), (False, receives))
        return together([self.carry(part, sending, site) for sending, side in sides for part in side])

    def first_sender(self, tag: int) -> Steps[int]:
        """Wait for a message with `tag` that no receive expects, and return its sender."""
        others = {peer: self._peers[peer] for peer in range(self.wire.size) if peer != self.wire.rank}
        stuck: tuple[Link | None, ...] = ELSEWHERE
        while True:
            moved = False
            for peer, conversation in list(others.items()):
                try:
                    moved |= conversation.listen()
                except LinkFailure:
                    del others[peer]  # it may have left in good order, and a death ends the generation anyway
                    if not others and not conversation.holds(tag):
                        raise
                if conversation.holds(tag):
                    return peer
            if (links := tuple(each.link for each in others.values())) != stuck:
                stuck = links if any(links) else ELSEWHERE
            yield None if moved else stuck

    def withdraw(self, receives: list[Part]) -> bool:
        """Undo receives as if they had never been made, if that can still be done."""
        if not all(self._peers[part.peer].can_withdraw(part) for part in receives):
            return False
        for part in reversed(receives):
            self._peers[part.peer].withdraw(part)
        return True


class _Conversations(dict[int, Conversation]):
    def __init__(self, wire: Wire) -> None:
        self._wire = wire

    def __missing__(self, peer: int) -> Conversation:
        return self.setdefault(peer, Conversation(self._wire, peer))
