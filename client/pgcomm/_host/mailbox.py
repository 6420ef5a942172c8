"""Messages between two ranks, matched by tag and in order.

The sender offers. A small message rides in its offer; a large one follows when the receiver accepts.
The receiver says nothing until it has a match, so a receive that has none can be taken back.
"""

import functools
import struct
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from typing import TypeVar

import msgpack
import numpy as np

from pgcomm._arrays import Array, HostArray
from pgcomm._host import staging
from pgcomm._links.link import BYTE, Link
from pgcomm._links.wire import Wire
from pgcomm._signature import Signature, Site, describe_site
from pgcomm._steps import ELSEWHERE, Disagreement, LinkFailure, Nap, Steps

T = TypeVar("T")

EAGER = 32 * 1024

_OFFER, _ACCEPT, _DATA = 1, 2, 3  # the stamps
_OFFER_HEAD = struct.Struct(
    "<qQQI"
)  # tag, digest, number (0: the data follows here), size of the description


class Part:
    """One send or one receive. The two that match must have the same `signature`."""

    __slots__ = (
        "__weakref__",
        "array",
        "done",
        "flat",
        "matched",
        "moved",
        "offer",
        "peer",
        "signature",
        "site",
        "tag",
    )

    site: Site

    def __init__(self, array: Array, peer: int, tag: int, signature: Signature) -> None:
        self.array = array
        self.peer = peer
        self.tag = tag
        self.signature = signature
        self.flat = staging.flat_view(array, BYTE)
        self.moved = 0
        self.matched = self.done = False
        self.offer: bytes | None = None  # the offer that it matched, if the data came in it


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

    def exchange(
        self, sends: list[Part], receives: list[Part], site: Site, may_nap: bool = False
    ) -> Steps[None]:
        """Its first step fixes the order of its parts among all others.

        With `may_nap`, a single part leaves the polling to one that is at it already, so that a thousand
        waiting receives cost no more than one.
        """
        staged = []
        for part in sends:
            self._peers[part.peer].offer(part, site)
        for part in receives:
            if part.flat is None:
                part.flat = staging.blank(part.array, BYTE)
                staged.append(part)
            part.site = site
            self._peers[part.peer].expect(part)
        for part in sends:
            if part.flat is None:
                part.flat = yield from staging.pack(part.array, BYTE)
        parts = sends + receives
        try:
            if may_nap and len(parts) == 1:
                yield from self._peers[parts[0].peer].attend(parts[0])
            else:
                yield from self._attend_all(parts)
        except GeneratorExit:  # the queues of a failed generation must not keep the caller's memory
            for part in parts:
                del part.array, part.flat
            raise
        for part in staged:
            assert part.flat is not None
            yield from staging.unpack(part.flat, part.array)

    def _attend_all(self, parts: list[Part]) -> Steps[None]:
        unfinished = {part: self._peers[part.peer] for part in parts}
        stuck: tuple[Link | None, ...] = ELSEWHERE
        while True:
            moved = False
            for part, conversation in tuple(unfinished.items()):
                if not part.done and conversation.pump(part):
                    moved = True
                if part.done:
                    del unfinished[part]
                    stuck = ELSEWHERE
            if not unfinished:
                return
            if not moved and (not stuck or None in stuck):
                links = tuple([conversation.link for conversation in unfinished.values()])
                stuck = links if any(links) and links != stuck else stuck
            yield None if moved else stuck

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


class _Conversations(dict[int, "_Conversation"]):
    def __init__(self, wire: Wire) -> None:
        self._wire = wire

    def __missing__(self, peer: int) -> "_Conversation":
        return self.setdefault(peer, _Conversation(self._wire, peer))


class _Conversation:
    """All the traffic with one peer. Any of its operations moves it on for all of them."""

    def __init__(self, wire: Wire, peer: int) -> None:
        self.link: Link | None = None
        self._wire = wire
        self._peer = peer
        self._numbers = 0
        self._letters: deque[tuple[int, HostArray, Part | None]] = deque()  # to go before any more data
        self._offered: dict[int, Part] = {}
        self._sending: deque[Part] = deque()
        self._receiving: deque[Part] = deque()
        self._mid_chunk = False
        self._expected: dict[int, deque[Part]] = {}
        self._unexpected: dict[int, deque[bytes]] = {}
        self._last_match: weakref.WeakValueDictionary[int, Part] = weakref.WeakValueDictionary()  # by tag
        self._attendant: Part | None = None
        self._napping: dict[Part, Nap] = {}

    def offer(self, part: Part, site: Site) -> None:
        description = _description(part.signature, site)
        eager = part.array.data.nbytes <= EAGER
        data = b""
        if eager:
            if part.flat is None:
                part.flat = staging.pack_now(part.array)
            data = part.flat.tobytes()
        else:
            self._numbers += 1
            self._offered[self._numbers] = part
        head = _OFFER_HEAD.pack(
            part.tag, part.signature.digest, 0 if eager else self._numbers, len(description)
        )
        self._letters.append(
            (_OFFER, np.frombuffer(head + description + data, BYTE), part if eager else None)
        )

    def expect(self, part: Part) -> None:
        if part.tag in self._unexpected:
            self._match(part, _pop(self._unexpected, part.tag))
        else:
            self._expected.setdefault(part.tag, deque()).append(part)

    def can_withdraw(self, part: Part) -> bool:
        if not part.matched:
            return True
        return (
            part.offer is not None
            and self._last_match.get(part.tag) is part
            and part.tag not in self._expected
        )

    def withdraw(self, part: Part) -> None:
        if part.offer is not None:
            self._unexpected.setdefault(part.tag, deque()).appendleft(part.offer)
        elif part in self._expected.get(part.tag, ()):
            self._expected[part.tag].remove(part)
            if not self._expected[part.tag]:
                del self._expected[part.tag]

    def attend(self, part: Part) -> Steps[None]:
        """Until `part` is done, either poll for all the waiting parts or nap while another does."""
        stuck: tuple[Link, ...] = ELSEWHERE
        try:
            while not part.done:
                if self.pump(part):
                    if not part.done:
                        yield
                    continue
                self._attendant = self._attendant or part
                if self._attendant is not part:
                    yield self._napping.setdefault(part, Nap())
                elif self.link is not None:
                    stuck = stuck or (self.link,)
                    yield stuck
                else:
                    yield ELSEWHERE
        finally:
            self._napping.pop(part, None)
            if self._attendant is part:
                # The newest: messages tend to come in order, so it has the longest to wait.
                self._attendant = next(reversed(self._napping), None)
                if self._attendant is not None:
                    self._napping.pop(self._attendant).end()

    def pump(self, part: Part) -> bool:
        """Move at most one message each way. True if any moved."""
        link = self.link = self.link or self._wire.link(self._peer)
        if link is None:
            return False
        wrote = self._write(link)
        # A peer that has all it needs may leave, so a finished part must not look for more.
        return (not part.done and self._read(link)) or wrote

    def listen(self) -> bool:
        """Take in at most one message. True if there was one."""
        link = self.link = self.link or self._wire.link(self._peer)
        return link is not None and self._read(link)

    def holds(self, tag: int) -> bool:
        return tag in self._unexpected

    def _write(self, link: Link) -> bool:
        if self._letters and not self._mid_chunk:
            stamp, letter, finished = self._letters[0]
            if not link.put(stamp, letter):
                return False
            self._letters.popleft()
            if finished is not None:
                self._finish(finished)
            return True
        if not self._sending or (flat := self._sending[0].flat) is None:
            return False
        part = self._sending[0]
        count = link.pour(_DATA, flat[part.moved :])
        self._mid_chunk = count is None
        return self._advance(self._sending, flat, count)

    def _read(self, link: Link) -> bool:
        stamp = link.peek()
        if stamp is None:
            return False
        if stamp == _DATA:
            part = self._receiving[0]
            assert part.flat is not None
            return self._advance(self._receiving, part.flat, link.fill(_DATA, part.flat[part.moved :]))
        message = link.take(stamp, BYTE)
        if message is None:
            return False
        letter = message.tobytes()
        link.release()
        if stamp == _ACCEPT:
            self._sending.append(self._offered.pop(int.from_bytes(letter, "little")))
        elif (tag := _OFFER_HEAD.unpack_from(letter)[0]) in self._expected:
            self._match(_pop(self._expected, tag), letter)
        else:
            self._unexpected.setdefault(tag, deque()).append(letter)
        return True

    def _match(self, part: Part, offer: bytes) -> None:
        _, digest, number, described = _OFFER_HEAD.unpack_from(offer)
        data_at = _OFFER_HEAD.size + described
        part.matched = True
        self._last_match[part.tag] = part
        if digest != part.signature.digest:
            theirs = msgpack.unpackb(offer[_OFFER_HEAD.size : data_at])
            ours = (part.signature.fields, describe_site(*part.site))
            raise Disagreement(self._wire.ranks[self._peer], ours, theirs)
        if number:
            self._letters.append((_ACCEPT, np.frombuffer(number.to_bytes(8, "little"), BYTE), None))
            self._receiving.append(part)
        else:
            assert part.flat is not None
            part.flat[...] = np.frombuffer(offer, BYTE)[data_at:]
            part.offer = offer
            self._finish(part)

    def _advance(self, parts: deque[Part], flat: HostArray, count: int | None) -> bool:
        if count is None:
            return False
        parts[0].moved += count
        if parts[0].moved == flat.size:
            self._finish(parts.popleft())
        return True

    def _finish(self, part: Part) -> None:
        part.done = True
        if nap := self._napping.pop(part, None):
            nap.end()


def _pop(queues: dict[int, deque[T]], tag: int) -> T:
    first = queues[tag].popleft()
    if not queues[tag]:
        del queues[tag]
    return first


@functools.lru_cache(1024)
def _description(signature: Signature, site: Site) -> bytes:
    """What the receiver needs in order to say who passed what."""
    return msgpack.packb([signature.fields, describe_site(*site)])  # type: ignore[no-any-return]
