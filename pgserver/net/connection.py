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
from pgserver.core.agenda import Agenda
from pgserver.core.counters import Counters
from pgserver.core.writer import Ticket
from pgserver.net import tls
from pgserver.net.connection_limits import ConnectionLimits
from pgserver.net.conversation import Conversation
from pgserver.net.peer_user import peer_user
from pgserver.net.turns import TURN, Turns

Accept = Callable[["Connection"], Conversation]

MOST_QUEUED = 2**18  # with more than this unsent, its requests are not taken
SLICE = 2**17  # of a large piece, handed to the transport at a time


class Host(Protocol):
    """What a connection needs from the server."""

    access: Access
    connections: ConnectionLimits
    counters: Counters
    lobby: Agenda
    tls: ssl.SSLContext | None
    turns: Turns

    def service_for(self, opening: bytes) -> Accept: ...

    def ticket(self, agenda: Agenda) -> Ticket | None: ...

    def flush(self) -> None: ...


class Connection(asyncio.Protocol):
    __slots__ = (
        "_accept",
        "_answered",
        "_closing",
        "_congested",
        "_conversation",
        "_copied",
        "_counters",
        "_ended",
        "_held",
        "_holding",
        "_host",
        "_in_line",
        "_limits",
        "_offset",
        "_paused",
        "_queue",
        "_tls",
        "_transport",
        "_turn_ends",
        "_turns",
        "agenda",
        "moved",
        "queued",
        "surplus",
    )

    _transport: asyncio.Transport

    def __init__(self, host: Host, accept: Accept | None) -> None:
        self.agenda = host.lobby  # whose turns and commits it waits for: its job's, once that is known
        self.surplus = False  # over the limit on connections: let in only to be told so
        self.moved = 0  # bytes, in both directions
        self.queued = 0  # bytes, held or not
        self._host = host
        self._limits, self._turns, self._counters = host.connections, host.turns, host.counters
        self._accept = accept
        self._conversation: Conversation | None = None
        self._tls: tls.Tls | None = None
        self._held: deque[tuple[Ticket | None, tuple[bytes, ...]]] = deque()  # until their commits
        self._queue: deque[bytes] = deque()  # until the transport takes more
        self._copied = 0  # of the queued bytes, those in pieces that are not large
        self._offset = 0  # into the first piece
        self._congested = self._paused = self._closing = self._holding = self._in_line = False
        self._answered = False  # whether anything that was held has left
        self._ended = False  # whether the client has sent all that it will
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

    def busy(self) -> bool:
        """Take no more requests for now: the client is not reading, its job must wait, or it is closing."""
        if self._closing or self._congested or self.queued > MOST_QUEUED:
            return True
        if self.agenda in self._turns.lines or self.agenda.tasks or monotonic() > self._turn_ends:
            self._wait_for_turn()
            return True
        return False

    def write(self, *pieces: bytes, durable: bool = True) -> None:
        """Send, in order, once all the job's state until now is committed. Large pieces are not copied.

        Bytes that reveal no state need not wait, and may overtake all but the first answer: `durable=False`.
        """
        if self._closing:
            return
        ticket = self._host.ticket(self.agenda) if durable and self.agenda.journal.enabled else None
        if ticket is not None or (self._held and (durable or not self._answered)):
            self._held.append((ticket, pieces))
            if ticket is not None:
                ticket.waiting[self._wait_for_turn] = None
        else:
            self._answered |= durable
            if len(pieces) == 1 and len(pieces[0]) < LARGE and not (self._queue or self._congested):
                return self._emit(pieces[0])
            self._queue += pieces
        for piece in pieces:
            self.queued += len(piece)
            if len(piece) >= LARGE:
                self._limits.pin(piece)
            else:
                self._copied += len(piece)
        if self._queue:
            self._send(until=0.0)
        self._account()

    def established(self) -> None:
        """The handshake is over, so its deadline no longer holds."""
        if not (self.surplus or self._closing):
            self._limits.clear_deadline(self)

    def note_delay(self, seconds: float) -> None:
        """It has had bytes in its buffers for that long. If the daemon is the cause, the client is told."""
        if (self._in_line or self._held) and self._conversation is not None:
            self._conversation.delayed(seconds)

    def drop(self, error: ProtocolError) -> None:
        self._limits.note_drop(self, "protocol", str(error))
        self.close()

    def close(self) -> None:
        """Send what is queued and hang up. A client that does not read is cut off in the end."""
        if not self._closing:
            self._limits.set_deadline(self)
        self._closing = True
        self._send(until=0.0)

    def abort(self) -> None:
        self._forget_all()
        self._transport.abort()

    # As the transport's protocol

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._limits.add(self)

    def data_received(self, data: bytes) -> None:
        """Also called with no bytes, when its turn has come."""
        started = monotonic()
        self._turn_ends = started + TURN
        self.moved += len(data)
        self._counters.bytes_received += len(data)
        conversation, left_over = self._conversation, 0
        try:
            if (conversation is None or self._tls is not None) and not self._closing:
                data = self._unwrap(data)
                conversation = self._conversation
            if conversation is not None and not self._closing:
                left_over = conversation.received(data)
        except ProtocolError as error:
            self._host.flush()
            self.drop(error)
        agenda, spent = self.agenda, monotonic() - started
        agenda.used += spent
        if agenda.used > TURN:
            self._turns.overdrawn(agenda, spent)
        if left_over or self._holding:
            self._apply_back_pressure(left_over)

    def eof_received(self) -> bool:
        self._ended = True
        self._wait_for_turn()
        return True

    def pause_writing(self) -> None:
        self._congested = True

    def resume_writing(self) -> None:
        self._congested = False
        self._wait_for_turn()

    def connection_lost(self, exc: Exception | None) -> None:
        self._forget_all()
        conversation, self._conversation = self._conversation, None
        if conversation is not None:
            conversation.closed()
            self._host.flush()

    def _apply_back_pressure(self, left_over: int) -> None:
        pause = left_over >= LARGE and self.busy()
        if pause != self._paused and not self._transport.is_closing():
            self._paused = pause
            self._transport.pause_reading() if pause else self._transport.resume_reading()
        self._account()

    def _wait_for_turn(self) -> None:
        if not self._in_line:
            self._in_line = True
            self._turns.wait(self.agenda, self._take_turn)

    def _take_turn(self) -> None:
        self._in_line, started = False, monotonic()
        try:
            held = self._held
            while held and (held[0][0] is None or held[0][0].passed):
                self._queue += held.popleft()[1]
                self._answered = True
            self._send(until=started + TURN)
            self.agenda.used += monotonic() - started
            self.data_received(b"")
            if self._ended and not self._closing and not self.busy():
                self.close()
        except BaseException:
            self.abort()  # as the transport would, had it made the call
            raise

    def _unwrap(self, data: bytes) -> bytes:
        """Take off TLS, and let the first byte inside pick the conversation."""
        if self._tls is None and data and data[0] == tls.FIRST_BYTE:
            if self._host.tls is None:
                self._emit(PREAMBLE)  # not TLS, which the client can tell from a daemon that is going down
                raise ProtocolError("it speaks TLS, and this daemon has no --tls-cert")
            self._tls = tls.Tls(self._host.tls)
        if self._tls is not None and data:
            try:
                data = self._tls.decrypt(data)
            finally:
                self._transport.write(self._tls.outgoing())
        if self._conversation is None and data:
            self._conversation = (self._accept or self._host.service_for(data))(self)
        return data

    def _send(self, until: float) -> None:
        """Hand the transport a slice of the queue, and more while there is time and it takes them."""
        queue, sent = self._queue, 0
        while queue and not self._congested:
            if sent >= SLICE and monotonic() > until:
                return self._wait_for_turn()
            part = queue[0][self._offset : self._offset + SLICE]
            self._offset += SLICE
            self.queued -= len(part)
            sent += len(part) + 256  # a small piece takes its time too
            if self._offset >= len(queue[0]):
                self._offset = 0
                self._let_go(queue.popleft())
            self._emit(part)
        if self._closing and not (queue or self._held or self._transport.is_closing()):
            if self._tls is not None:
                self._transport.write(self._tls.farewell())
            self._transport.close()

    def _emit(self, data: bytes) -> None:
        if not self._transport.is_closing():
            self.moved += len(data)
            self._counters.bytes_sent += len(data)
            self._transport.write(data if self._tls is None else self._tls.encrypt(data))

    def _let_go(self, piece: bytes) -> None:
        if len(piece) >= LARGE:
            self._limits.unpin(piece)
        else:
            self._copied -= len(piece)

    def _account(self) -> None:
        received = 0 if self._conversation is None else self._conversation.buffered
        self._holding = bool(received or self._queue or self._held)
        self._limits.account(self, received + self._copied, self._holding)

    def _forget_all(self) -> None:
        self._closing = True
        while self._held:
            self._queue += self._held.pop()[1]
        while self._queue:
            self._let_go(self._queue.pop())
        self._limits.remove(self)
