"""One socket, whatever is spoken on it: TLS, taking turns, back-pressure, and waiting for commits."""

import asyncio
import ssl
from collections import deque
from collections.abc import Callable
from time import monotonic
from typing import Protocol, cast

from pgproto.address import Address
from pgproto.errors import ProtocolError
from pgproto.framing import LARGE, PREAMBLE
from pgserver.core.access import Access
from pgserver.core.counters import Counters
from pgserver.net import tls
from pgserver.net.connection_limits import ConnectionLimits
from pgserver.net.conversation import Conversation
from pgserver.net.peer_user import peer_user

Accept = Callable[["Connection"], Conversation]

TURN = 0.002  # how long one connection's requests may keep the others waiting
MOST_QUEUED = 2**18  # with more than this unsent, its requests are not read
SLICE = 2**17  # of a large piece, handed to the transport at a time


class Commits(Protocol):
    """Says when output may leave: once `committed` has reached its ticket."""

    committed: int

    def ticket(self) -> int: ...

    def hold(self, send: Callable[[], object]) -> None: ...


class Host(Protocol):
    """What a connection needs from the server."""

    access: Access
    connections: ConnectionLimits
    counters: Counters
    tls: ssl.SSLContext | None

    @property
    def committer(self) -> Commits | None: ...

    def service_for(self, opening: bytes) -> Accept: ...

    def flush(self) -> None: ...


class Connection(asyncio.Protocol):
    __slots__ = (
        "_accept",
        "_closing",
        "_congested",
        "_conversation",
        "_copied",
        "_holding",
        "_host",
        "_limits",
        "_offset",
        "_paused",
        "_queue",
        "_tls",
        "_transport",
        "_turn_due",
        "_turn_ends",
        "moved",
        "queued",
        "surplus",
    )

    _transport: asyncio.Transport

    def __init__(self, host: Host, accept: Accept | None) -> None:
        self.surplus = False  # over the limit on connections: let in only to be told so
        self.moved = 0  # bytes, in both directions
        self._host = host
        self._limits = host.connections
        self._accept = accept
        self._conversation: Conversation | None = None
        self._tls: tls.Tls | None = None
        self._queue: deque[tuple[int, bytes]] = deque()  # (ticket, piece)
        self.queued = 0
        self._copied = 0  # of the queued bytes, those in pieces that are not large
        self._offset = 0  # into the first piece
        self._congested = self._paused = self._closing = self._holding = self._turn_due = False
        self._turn_ends = 0.0

    @property
    def peer(self) -> str:
        where = self._transport.get_extra_info("peername")
        return Address(*where[:2]).host_and_port if where else "an unknown address"

    def from_stranger(self) -> bool:
        """Whether the daemon is its owner's alone, and this is not known to be the owner."""
        if (owner := self._host.access.owner) is None:
            return False
        theirs, ours = map(self._transport.get_extra_info, ("peername", "sockname"))
        return not (theirs and ours) or peer_user(theirs[:2], ours[:2]) != owner

    @property
    def secure(self) -> bool:
        """Whether it uses TLS."""
        return self._tls is not None

    @property
    def busy(self) -> bool:
        """Take no more requests for now: the client is not reading, has had its turn, or is being closed."""
        return self._closing or self._congested or self.queued > MOST_QUEUED or monotonic() > self._turn_ends

    def write(self, *pieces: bytes, durable: bool = True) -> None:
        """Send, in order, once all state until now is committed. Large pieces are not copied.

        Bytes that reveal no state need not wait: `durable=False`.
        """
        if self._closing:
            return
        committer = self._host.committer
        ticket = committer.ticket() if committer is not None and durable else 0
        held = committer is not None and ticket > committer.committed
        for piece in pieces:
            if not (held or self._queue or self._congested or len(piece) >= LARGE):
                self._emit(piece)
                continue
            self._queue.append((ticket, piece))
            self.queued += len(piece)
            if len(piece) >= LARGE:
                self._limits.pin(piece)
            else:
                self._copied += len(piece)
        if self._queue:
            self.send()

    def established(self) -> None:
        """The handshake is over, so its deadline no longer holds."""
        if not (self.surplus or self._closing):
            self._limits.clear_deadline(self)

    def close(self) -> None:
        """Send what is queued and hang up. A client that does not read is cut off in the end."""
        if not self._closing:
            self._limits.set_deadline(self)
        self._closing = True
        self.send()

    def abort(self) -> None:
        self._forget_all()
        self._transport.abort()

    def send(self) -> None:
        """Hand the transport what is committed, for as long as it takes more."""
        committer, queue = self._host.committer, self._queue
        while queue and not self._congested:
            ticket, piece = queue[0]
            if committer is not None and ticket > committer.committed:
                committer.hold(self.send)
                break
            part = piece[self._offset : self._offset + SLICE]
            self._offset += SLICE
            self.queued -= len(part)
            if self._offset >= len(piece):
                self._drop_first()
            self._emit(part)
        if self._closing and not queue and not self._transport.is_closing():
            if self._tls is not None:
                self._transport.write(self._tls.farewell())
            self._transport.close()
        elif self._paused:
            self._ask_for_turn()
        self._account()

    # As the transport's protocol

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._limits.add(self)

    def data_received(self, data: bytes) -> None:
        self.moved += len(data)
        self._host.counters.bytes_received += len(data)
        self._take_turn(data)

    def eof_received(self) -> bool:
        self.close()
        return True

    def pause_writing(self) -> None:
        self._congested = True

    def resume_writing(self) -> None:
        self._congested = False
        asyncio.get_running_loop().call_soon(self.send)

    def connection_lost(self, exc: Exception | None) -> None:
        self._forget_all()
        conversation, self._conversation = self._conversation, None
        if conversation is not None:
            conversation.closed()
            self._host.flush()

    def _take_turn(self, data: bytes) -> None:
        if self._closing:
            return
        self._turn_ends = monotonic() + TURN
        try:
            if self._conversation is None or self._tls is not None:
                data = self._unwrap(data)
            if self._conversation is not None:
                self._conversation.received(data)
        except ProtocolError as error:
            self._limits.note_drop(self, "protocol", str(error))
            self.close()
        self._host.flush()
        if self._closing:
            return
        left_over = self._conversation is not None and self._conversation.buffered > 0
        if not (left_over or self._paused or self._queue or self._congested or self._holding):
            return
        if self.busy != self._paused:
            self._paused = not self._paused
            self._transport.pause_reading() if self._paused else self._transport.resume_reading()
        if self._paused and not self._congested and self.queued <= MOST_QUEUED:
            self._ask_for_turn()
        self._account()

    def _unwrap(self, data: bytes) -> bytes:
        """Take off TLS, and let the first byte inside pick the conversation."""
        if self._tls is None and data and data[0] == tls.FIRST_BYTE:
            if self._host.tls is None:
                self._emit(PREAMBLE)  # not TLS, which the client can tell from a daemon that is going down
                raise ProtocolError("it speaks TLS, and this daemon has no --tls-cert")
            self._tls = tls.Tls(self._host.tls)
        if self._tls is not None:
            try:
                data = self._tls.decrypt(data)
            finally:
                self._transport.write(self._tls.outgoing())
        if self._conversation is None and data:
            self._conversation = (self._accept or self._host.service_for(data))(self)
        return data

    def _ask_for_turn(self) -> None:
        if not self._turn_due:
            self._turn_due = True
            asyncio.get_running_loop().call_soon(self._next_turn)

    def _next_turn(self) -> None:
        self._turn_due = False
        try:
            self._take_turn(b"")
        except BaseException:
            self.abort()  # as the transport would, had it made the call
            raise

    def _emit(self, data: bytes) -> None:
        if not self._transport.is_closing():
            self.moved += len(data)
            self._host.counters.bytes_sent += len(data)
            self._transport.write(data if self._tls is None else self._tls.encrypt(data))

    def _drop_first(self) -> None:
        _, piece = self._queue.popleft()
        self._offset = 0
        if len(piece) >= LARGE:
            self._limits.unpin(piece)
        else:
            self._copied -= len(piece)

    def _account(self) -> None:
        received = 0 if self._conversation is None else self._conversation.buffered
        self._holding = bool(received or self._queue)
        self._limits.account(self, received + self._copied, self._holding)

    def _forget_all(self) -> None:
        self._closing = True
        while self._queue:
            self._drop_first()
        self._limits.remove(self)
