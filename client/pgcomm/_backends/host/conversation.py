"""All the messages between this rank and one peer.

The sender offers. A small message rides in its offer. Of a large one the receiver borrows what its link lets
it, and then accepts; the sender pours the rest. The receiver says nothing until it has a match, so a receive
that has none can be taken back.
"""

import functools
import struct
import weakref
from collections import deque
from typing import TypeVar

import msgpack
import numpy as np

from pgcomm._backends.host import staging
from pgcomm._base.arrays import Array, HostArray, address_of
from pgcomm._base.signature import Signature, Site, describe_site
from pgcomm._runtime.steps import Disagreement, Nap
from pgcomm._transport.link import BYTE, STRIDE, Link
from pgcomm._transport.wire import Wire

T = TypeVar("T")

EAGER = 32 * 1024

_OFFER, _ACCEPT, _DATA = 1, 2, 3  # the stamps
# The tag, the digest, the message's number (0: its data is here), its address, the description's size.
_OFFER_HEAD = struct.Struct("<qQQQI")
_ACCEPTANCE = struct.Struct("<QQ")  # the message's number, and how much of it was borrowed


class Part:
    """One send or one receive. The two that match must have the same `signature`."""

    __slots__ = (
        "__weakref__",
        "array",
        "done",
        "flat",
        "loan",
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
        self.loan: tuple[int, int] | None = None  # the number and address of a message that it may borrow
        self.offer: bytes | None = None  # the offer that it matched, if the data came in it


class Conversation:
    """Any of its parts moves it on for all of them."""

    def __init__(self, wire: Wire, peer: int) -> None:
        self.link: Link | None = None
        self.attendant: Part | None = None  # polls while the others nap
        self._wire = wire
        self._peer = peer
        self._numbers = 0
        self._letters: deque[tuple[int, HostArray, Part | None]] = deque()  # to go before any more data
        self._offered: dict[int, Part] = {}
        self._sending: deque[Part] = deque()
        self._receiving: deque[Part] = deque()
        self._lent = 0
        self._mid_chunk = False
        self._expected: dict[int, deque[Part]] = {}
        self._unexpected: dict[int, deque[bytes]] = {}
        self._last_match: weakref.WeakValueDictionary[int, Part] = weakref.WeakValueDictionary()  # by tag
        self._napping: dict[Part, Nap] = {}

    def offer(self, part: Part) -> None:
        description, flat = _description(part.signature, part.site), part.flat
        if part.array.data.nbytes <= EAGER:
            flat = part.flat = staging.pack_now(part.array) if flat is None else flat
            head = _OFFER_HEAD.pack(part.tag, part.signature.digest, 0, 0, len(description))
            self._letters.append((_OFFER, np.frombuffer(head + description + flat.tobytes(), BYTE), part))
            return
        number = self._numbers = self._numbers + 1
        self._offered[number] = part
        address = 0 if flat is None else address_of(flat)
        head = _OFFER_HEAD.pack(part.tag, part.signature.digest, number, address, len(description))
        self._letters.append((_OFFER, np.frombuffer(head + description, BYTE), None))

    def expect(self, part: Part) -> None:
        if part.tag in self._unexpected:
            self._match(part, _pop(self._unexpected, part.tag))
        else:
            self._expected.setdefault(part.tag, deque()).append(part)

    def holds(self, tag: int) -> bool:
        return tag in self._unexpected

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

    def nap(self, part: Part) -> Nap | None:
        """None if it is the one that must poll."""
        self.attendant = self.attendant or part
        return None if self.attendant is part else self._napping.setdefault(part, Nap())

    def forget_nap(self, part: Part) -> None:
        self._napping.pop(part, None)

    def relieve(self) -> None:
        """The attendant has ended. Messages tend to come in order, so the newest part waits longest."""
        self.attendant = None
        if self._napping:
            self.attendant, nap = self._napping.popitem()
            nap.end()

    def pump(self, part: Part) -> bool:
        """Move at most one chunk each way. True if anything moved."""
        link = self.link = self.link or self._wire.link(self._peer)
        if link is None:
            return False
        moved = self._write(link) if self._letters or self._sending else False
        # A peer that has all it needs may leave, so a finished part must not look for more.
        if not part.done and self._read(link):
            moved = True
        if self._offered and (lent := link.lent()) != self._lent:
            self._lent = lent
            return True  # the peer is reading, so its acceptance is worth staying awake for
        return moved

    def borrow(self, part: Part) -> None:
        """Read some more of the part's loan. Accept once all is read, or nothing more can be."""
        link, flat = self.link, part.flat
        assert link is not None and flat is not None and part.loan is not None
        (number, address), count = part.loan, min(flat.size - part.moved, STRIDE)
        if address and link.borrow([(address + part.moved, address_of(flat) + part.moved, count)]):
            part.moved += count
            if part.moved < flat.size:
                return
        else:
            self._receiving.append(part)
        part.loan = None
        acceptance = np.frombuffer(_ACCEPTANCE.pack(number, part.moved), BYTE)
        self._letters.append((_ACCEPT, acceptance, part if part.moved == flat.size else None))
        self._write(link)

    def listen(self) -> bool:
        """Take in at most one message. True if there was one."""
        link = self.link = self.link or self._wire.link(self._peer)
        return link is not None and self._read(link)

    def _write(self, link: Link) -> bool:
        if self._letters and not self._mid_chunk:
            stamp, letter, finished = self._letters[0]
            if not link.put(stamp, letter):
                return False
            self._letters.popleft()
            if finished is not None:
                self._finish(finished)
            return True
        if (flat := self._sending[0].flat) is None:
            return False
        count = link.pour(_DATA, flat[self._sending[0].moved :])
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
            number, borrowed = _ACCEPTANCE.unpack(letter)
            part = self._offered.pop(number)
            part.moved = borrowed
            if borrowed < part.array.data.nbytes:
                self._sending.append(part)
            else:
                self._finish(part)
        elif (tag := _OFFER_HEAD.unpack_from(letter)[0]) in self._expected:
            self._match(_pop(self._expected, tag), letter)
        else:
            self._unexpected.setdefault(tag, deque()).append(letter)
        return True

    def _match(self, part: Part, offer: bytes) -> None:
        _, digest, number, address, described = _OFFER_HEAD.unpack_from(offer)
        data_at = _OFFER_HEAD.size + described
        part.matched = True
        self._last_match[part.tag] = part
        if digest != part.signature.digest:
            theirs = msgpack.unpackb(offer[_OFFER_HEAD.size : data_at])
            ours = (part.signature.fields, describe_site(*part.site))
            raise Disagreement(self._wire.ranks[self._peer], ours, theirs)
        if number:
            part.loan = number, address
            self._wake(part)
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
        self._wake(part)

    def _wake(self, part: Part) -> None:
        if self._napping and (nap := self._napping.pop(part, None)):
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
