"""One connection to a daemon: frames out, frames in.

It belongs to the background thread. But a hop between threads costs more than a round trip to the daemon,
so a caller may write its request and read the reply on its own thread.

One thread at a time has the claim on the socket. A caller never waits for the claim: it leaves the job to
the background thread. A signal can stop a caller at any point, with half a frame written or read. If the
handler raises there, or does not return soon, the connection is given up, and the session sends its
requests again on a new one.
"""

import asyncio
import contextlib
import select
import socket
import ssl
from collections import deque
from collections.abc import Callable, Iterable
from time import monotonic, sleep
from typing import Protocol, TypeVar

from pgcomm._control.tls import Tls
from pgcomm._runtime import sockets
from pgcomm._runtime.background import Background
from pgproto import messages as m
from pgproto.address import Address
from pgproto.errors import ProtocolError
from pgproto.framing import NO_LIMIT, PREAMBLE, Decoder, encode

T = TypeVar("T")

DIAL_TIMEOUT = 5.0
HELLO_ID = 1
SLICE = 2**18  # about the most bytes that are written or read at a time
SMALL = 2**14  # the most that a caller reads at a time. It leaves larger frames to the background thread
POLL_MS = 1  # the shortest wait that poll(2) has
CHECK_EVERY = 0.2  # how soon the background thread takes over from a caller that a signal has stopped
# The background thread's wait for the claim. It is counted, to leave out pauses of the whole process.
CLAIM_TRIES, CLAIM_PAUSE = 2500, 0.00005


class Receiver(Protocol):
    def receive(self, request_id: int, message: m.Message) -> None:
        """Gets the frames in order, on the background thread."""

    def receive_directly(self, request_id: int, message: m.Message) -> bool:
        """Is offered a frame on the thread that read it, unless earlier ones wait. True if it took it."""


class Connection:
    _socket: socket.socket
    # The loop watches the socket through this, since any thread may change what an epoll descriptor reports.
    _epoll: select.epoll

    def __init__(self, background: Background, receiver: Receiver) -> None:
        self.heard = monotonic()
        self.progress = 0  # grows when bytes arrive, and when bytes leave that had to wait for room
        self.lost: asyncio.Future[Exception] = background.loop.create_future()
        self.local_host = self.remote_host = ""
        self.remote_end = ("", "")  # the numeric host, with any IPv6 zone, and the port
        self._background = background
        self._receiver = receiver
        self._greeting: asyncio.Future[m.Message] = background.loop.create_future()
        self._preamble: asyncio.Future[None] = background.loop.create_future()
        self._listening = False
        self._outbox: deque[tuple[int, bytes | memoryview]] = deque()  # (request id or 0, piece)
        self._inbox: deque[tuple[int, m.Message]] = deque()
        self._resent: set[int] = set()
        self._claim: dict[None, object] = {}  # a lock that tells an interrupted thread whether it has it
        self._due = False  # the background thread is about to attend, and callers keep out of its way
        self._check_timer: asyncio.TimerHandle | None = None
        # These need the claim.
        self._tls: Tls | None = None
        self._decoder = Decoder(NO_LIMIT)
        self._unsent: bytes | memoryview = b""
        self._events = select.EPOLLIN
        self._broken: Exception | None = None

    # On the background thread

    async def open(self, address: Address, hello: m.Hello, trusted: str | None) -> m.Message:
        """Returns the reply to `hello`. Later frames are held back until `listen`."""
        sock = self._socket = await sockets.dial(address.host, address.port, DIAL_TIMEOUT)
        try:
            self.local_host, self.remote_host = sock.getsockname()[0], sock.getpeername()[0]
            self.remote_end = socket.getnameinfo(
                sock.getpeername(), socket.NI_NUMERICHOST | socket.NI_NUMERICSERV
            )
            if address.tls:
                self._tls = Tls(address.host, trusted)
                async with asyncio.timeout(2 * DIAL_TIMEOUT):
                    await self._tls.shake_hands(sock)
            self._epoll = select.epoll()
        except BaseException:
            sock.close()
            raise
        try:
            self._epoll.register(sock, self._events)
            self._background.loop.add_reader(self._epoll.fileno(), self._attend)
            self.write(PREAMBLE)
            # A daemon that takes only TLS says so with its preamble, and the token then stays off the wire.
            if hello.token and not address.tls:
                await self._hear(self._preamble)
            if not self._greeting.done():
                self.write(encode(HELLO_ID, hello))
            return await self._hear(self._greeting)
        except BaseException:
            self.abort()
            raise

    async def _hear(self, expected: asyncio.Future[T]) -> T:
        either: list[asyncio.Future[T] | asyncio.Future[Exception]] = [expected, self.lost]
        await asyncio.wait(either, timeout=2 * DIAL_TIMEOUT, return_when=asyncio.FIRST_COMPLETED)
        if not expected.done():
            raise self.lost.result() if self.lost.done() else TimeoutError()
        return expected.result()

    def listen(self, resend: Iterable[tuple[int, bytes]]) -> None:
        """Write these requests ahead of any that callers have queued, and begin to pass frames on."""
        pieces: list[tuple[int, bytes | memoryview]] = []
        for request_id, frame in resend:
            self._resent.add(request_id)  # its caller may be about to write it too
            pieces += _in_pieces(0, frame)
        self._outbox.extendleft(reversed(pieces))
        self._listening = True
        self._deliver()
        self._attend()

    def write(self, frame: bytes) -> None:
        """The first frame in a turn of the loop leaves at once, and the others together after it."""
        self._outbox.extend(_in_pieces(0, frame))
        if not self._due:
            self._due = True
            self._background.loop.call_soon(self._attend, False)
            if self._listening:  # until then, resends may yet go ahead of it
                self._exclusively(self._flush)

    def abort(self, cause: Exception | None = None) -> None:
        if self.lost.done():
            return
        self._background.loop.remove_reader(self._epoll.fileno())
        if self._check_timer is not None:
            self._check_timer.cancel()
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self.lost.set_result(cause or ConnectionError("the connection was closed"))
        self._close()

    def _attend(self, read: bool = True) -> None:
        if self.lost.done():
            return
        self._due = True
        for _ in range(CLAIM_TRIES):
            if self._exclusively(lambda: self._serve(read)):
                break
            sleep(CLAIM_PAUSE)
        else:
            self._broken = ConnectionError("a signal handler held the connection up")
        broken = self._broken  # first, so that all that came before the break is delivered
        self._deliver()
        if broken is not None:
            self.abort(broken)

    def _serve(self, read: bool) -> None:
        self._due = False
        self._send()
        if read:
            self._read(SLICE if self._decoder.buffered else SMALL)
        self._watch()

    def _deliver(self) -> None:
        inbox = self._inbox
        if not self._preamble.done() and self._decoder.version is not None:
            self._preamble.set_result(None)
        if inbox and not self._greeting.done():
            self._greeting.set_result(inbox.popleft()[1])
        while inbox and self._listening:
            try:
                self._receiver.receive(*inbox[0])
            finally:
                inbox.popleft()  # only now, so that no later frame overtakes it

    def _check(self) -> None:
        if self._check_timer is not None:
            self._check_timer.cancel()
        if not self.lost.done():
            self._check_timer = self._background.loop.call_later(CHECK_EVERY, self._check)
            self._attend(False)

    # On any thread

    def write_directly(self, request_id: int, frame: bytes) -> None:
        """Write what fits at once. The background thread writes the rest."""
        self._outbox.extend(_in_pieces(request_id, frame))
        self._as_caller(self._flush)

    def poll(self, done: Callable[[], bool], until: float) -> bool:
        """Read on this thread, while the background thread sleeps. True if only the time ran out.

        It may take `POLL_MS` longer. It sleeps in the kernel, as spinning would slow a daemon on this host.
        """
        descriptor = self._socket.fileno()
        if descriptor < 0:
            return False
        readable = select.poll()
        readable.register(descriptor, select.POLLIN)
        while True:
            try:
                if self._as_caller(self._stop_watching) and not done():
                    readable.poll(POLL_MS)
            finally:
                undisturbed = self._as_caller(self._read_as_caller)
            if done() or not undisturbed:
                return False
            if monotonic() >= until:
                return True

    def _as_caller(self, action: Callable[[], None]) -> bool:
        """False if the background thread has to go on from here."""
        if self._check_timer is None:
            self._background.call(self._check)
        if self._due:
            return False
        acted = self._listening and self._exclusively(action)
        if acted and not self._inbox and self._broken is None and self._decoder.buffered < SMALL:
            return True
        self._due = True
        self._background.call(self._attend)
        return False

    def _exclusively(self, action: Callable[[], None]) -> bool:
        """Run `action` with the claim, unless somebody has that."""
        claim, mine = self._claim, object()
        try:
            if claim.setdefault(None, mine) is not mine:
                return False
            if self._broken is None:
                action()
            del claim[None]
        except BaseException:
            if claim.get(None) is mine:
                self._broken = ConnectionError("a request was interrupted")
                del claim[None]
                self._background.call(self._attend)
            raise
        finally:
            if self.lost.done():
                self._close()
        return True

    def _close(self) -> None:
        """Nobody gets the claim again. If a thread has it now, that thread closes the descriptors."""
        if self._claim.setdefault(None, self.lost) is self.lost:
            self._socket.close()
            self._epoll.close()
            self._outbox.clear()

    # With the claim

    def _flush(self) -> None:
        if not self._events & select.EPOLLOUT:
            self._send()
            self._watch()

    def _read_as_caller(self) -> None:
        if self._decoder.buffered < SMALL:
            self._read(SMALL)
        self._watch()

    def _send(self) -> None:
        waited = bool(self._events & select.EPOLLOUT)
        try:
            self._unsent = self._unsent or self._next_slice()
            if not self._unsent:
                return
            sent = self._socket.send(self._unsent, socket.MSG_NOSIGNAL)
        except OSError as error:
            if _from_a_signal_handler(error):
                raise
            if not isinstance(error, BlockingIOError):
                self._read(SLICE)  # the daemon's last words
                self._broken = _cause(error)
            return
        self._unsent = b"" if sent == len(self._unsent) else memoryview(self._unsent)[sent:]
        self.progress += waited

    def _next_slice(self) -> bytes:
        pieces, size = [], 0
        while self._outbox and size < SLICE:
            request_id, piece = self._outbox.popleft()
            if request_id not in self._resent:
                pieces.append(piece)
                size += len(piece)
        data = b"".join(pieces)
        return self._tls.encrypt(data) if data and self._tls is not None else data

    def _read(self, most: int) -> None:
        try:
            data = self._socket.recv(most)
        except OSError as error:
            if _from_a_signal_handler(error):
                raise
            if not isinstance(error, BlockingIOError):
                self._broken = error
            return
        if not data:
            self._broken = ConnectionError("the connection was closed")
            return
        self.heard = monotonic()
        self.progress += 1
        try:
            self._decode(data)
        except (ProtocolError, ssl.SSLError) as error:
            self._broken = _cause(error)

    def _decode(self, data: bytes) -> None:
        decoder = self._decoder
        decoder.feed(data if self._tls is None else self._tls.decrypt(data))
        while decoder.buffered and (frame := decoder.next_frame()):
            request_id, message, _ = frame
            if isinstance(message, m.Unknown):
                continue  # an event of a later release
            if self._inbox or not self._receiver.receive_directly(request_id, message):
                self._inbox.append((request_id, message))

    def _watch(self) -> None:
        """Have the background thread woken for what arrives, and for room if something waits for that."""
        self._set_events(select.EPOLLIN | (select.EPOLLOUT if self._unsent or self._outbox else 0))

    def _stop_watching(self) -> None:
        self._set_events(self._events & ~select.EPOLLIN)

    def _set_events(self, events: int) -> None:
        if events != self._events:
            self._epoll.modify(self._socket, events)
            self._events = events


def _in_pieces(request_id: int, frame: bytes) -> list[tuple[int, bytes | memoryview]]:
    if len(frame) <= SLICE:
        return [(request_id, frame)]
    return [(request_id, memoryview(frame)[start : start + SLICE]) for start in range(0, len(frame), SLICE)]


def _cause(error: Exception) -> Exception:
    """An SSLError's errno is OpenSSL's, not the system's."""
    return ConnectionError(f"TLS failed ({error.reason})") if isinstance(error, ssl.SSLError) else error


def _from_a_signal_handler(error: OSError) -> bool:
    """A handler may raise a TimeoutError, say. Unlike a system call, it leaves a frame in the traceback."""
    deeper = error.__traceback__ is not None and error.__traceback__.tb_next is not None
    return deeper and not isinstance(error, ssl.SSLError)
