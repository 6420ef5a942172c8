"""Where a member can be reached, and how it reaches others. It lives on the background thread."""

import asyncio
import contextlib
import errno
import hashlib
import os
import socket
from collections.abc import Awaitable, Callable

from pgcomm._base.settings import advertised_address
from pgcomm._runtime import fork, sockets
from pgcomm._runtime.background import Background
from pgproto import messages as m
from pgproto.address import is_loopback

MAGIC = b"PGL1"
FULL = b"PGL!"  # in its place, from a process that cannot keep the connection
NO_DESCRIPTORS = (errno.EMFILE, errno.ENFILE, errno.ETOOMANYREFS)  # the last: too many are in flight
ID_SIZE = NONCE_SIZE = 16

Visitor = Callable[[socket.socket, bytes], Awaitable[bool]]


class Stranger(ConnectionError):
    """Something other than the wanted process answers at its address."""


def transport_setting() -> str:
    setting = os.environ.get("PGCOMM_TRANSPORT", "").strip().lower() or "auto"
    if setting not in ("auto", "tcp"):
        raise ValueError(f"PGCOMM_TRANSPORT is {setting!r}: use tcp to turn shared memory off, or unset it")
    return setting


class Listener:
    """Greets every connection with its id and a nonce, and then hands it to `visitor`.

    The visitor returns whether it keeps the socket. The greeting alone shows that this process lives.
    """

    def __init__(
        self,
        background: Background,
        local_host: str,
        daemon_host: str,
        public: bool,
        timeout: float,
        visitor: Visitor,
    ) -> None:
        self.timeout = timeout
        self._background = background
        self._daemon_host = daemon_host
        self._visitor = visitor
        self._tasks: set[asyncio.Task[None]] = set()
        self._sockets: list[socket.socket] = []
        self._spare: socket.socket | None = sockets.new_socket(socket.AF_UNIX)
        identity = os.urandom(ID_SIZE)
        advertised = advertised_address()
        machine = _machine() if transport_setting() == "auto" else None
        try:
            # Beside a daemon that other hosts use, loopback only means: on the daemon's host.
            everywhere = bool(advertised) or (public and is_loopback(local_host))
            port = self._listen_tcp(None if everywhere else local_host)
            if machine is not None:
                self._listen(socket.AF_UNIX, _unix_name(identity))
        except OSError:
            self._close_sockets()
            raise
        self.endpoint = m.Endpoint(
            socket.gethostname(), os.getpid(), identity, advertised or local_host, port, machine
        )
        for sock in self._sockets:
            background.loop.add_reader(sock.fileno(), self._accept, sock)

    async def close(self) -> None:
        self._close_sockets()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def route(self, endpoint: m.Endpoint) -> tuple[str, int]:
        beside_daemon = is_loopback(endpoint.address) and not is_loopback(self._daemon_host)
        return self._daemon_host if beside_daemon else endpoint.address, endpoint.port

    async def connect(self, endpoint: m.Endpoint) -> socket.socket:
        """The kernel answers this even for a busy or frozen process. Raises OSError."""
        timeout = min(self.timeout, 15.0)
        if endpoint.machine is not None and endpoint.machine == self.endpoint.machine:
            with contextlib.suppress(OSError):
                return await sockets.dial_at(socket.AF_UNIX, _unix_name(endpoint.listener), timeout)
        return sockets.keep_alive(await sockets.dial(*self.route(endpoint), timeout), self.timeout)

    async def greeting(self, sock: socket.socket, endpoint: m.Endpoint) -> bytes:
        """The nonce of the process at the other end, if that is `endpoint`'s. Raises OSError."""
        expected = MAGIC + endpoint.listener
        greeting = await read(sock, len(expected) + NONCE_SIZE)
        if greeting.startswith(FULL):
            raise OSError(errno.EMFILE, "the peer has too many open files")
        if not greeting.startswith(expected):
            raise Stranger("another program answers there")
        return greeting[len(expected) :]

    async def is_gone(self, endpoint: m.Endpoint) -> bool:
        """True only on evidence. Silence is none."""
        try:
            async with asyncio.timeout(2.0):
                with await self.connect(endpoint) as sock:
                    await self.greeting(sock, endpoint)
        except OSError as error:
            return isinstance(error, ConnectionError)
        return False

    def _listen_tcp(self, host: str | None) -> int:
        if host is not None:
            family, _, _, _, where = socket.getaddrinfo(host, 0, flags=socket.AI_NUMERICHOST)[0]
            sock = self._listen(family, where)
        elif socket.has_dualstack_ipv6():
            sock = self._listen(socket.AF_INET6, ("::", 0))
        else:
            sock = self._listen(socket.AF_INET, ("", 0))
        return int(sock.getsockname()[1])

    def _listen(self, family: int, where: str | tuple[object, ...]) -> socket.socket:
        sock = sockets.new_socket(family)
        self._sockets.append(sock)
        if family == socket.AF_INET6:
            sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        sock.bind(where)
        sock.listen(2**16)  # the kernel has its own limit, and `socket.SOMAXCONN` may be an old one's 128
        return sock

    def _close_sockets(self) -> None:
        if self._spare is not None:
            self._spare.close()
        while self._sockets:
            with self._sockets.pop() as sock:
                self._background.loop.remove_reader(sock.fileno())

    def _accept(self, listening: socket.socket) -> None:
        loop = self._background.loop
        try:
            sock = fork.close_in_child(listening.accept()[0])
        except OSError as error:
            if error.errno in NO_DESCRIPTORS and not self._turn_away(listening):
                loop.remove_reader(listening.fileno())  # it stays readable: do not spin
                loop.call_later(0.1, self._resume, listening)
            return
        sock.setblocking(False)
        task = self._background.spawn(self._greet(sock))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def _turn_away(self, listening: socket.socket) -> bool:
        """Use the spare descriptor to say why, so that the peer does not wait in silence."""
        if self._spare is not None:
            self._spare.close()
            self._spare = None
        try:
            with listening.accept()[0] as sock:
                sock.send(FULL + bytes(ID_SIZE + NONCE_SIZE), socket.MSG_NOSIGNAL)
            self._spare = sockets.new_socket(socket.AF_UNIX)
        except OSError:
            return False
        return True

    def _resume(self, listening: socket.socket) -> None:
        if listening in self._sockets:
            self._background.loop.add_reader(listening.fileno(), self._accept, listening)

    async def _greet(self, sock: socket.socket) -> None:
        kept, nonce = False, os.urandom(NONCE_SIZE)
        try:
            with contextlib.suppress(OSError):
                async with asyncio.timeout(2 * self.timeout):
                    sock.send(MAGIC + self.endpoint.listener + nonce, socket.MSG_NOSIGNAL)
                    kept = await self._visitor(sockets.keep_alive(sock, self.timeout), nonce)
        finally:
            if not kept:
                sock.close()


async def readable(sock: socket.socket) -> None:
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(sock.fileno(), ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(sock.fileno())


async def read(sock: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        await readable(sock)
        part = sock.recv(size - len(data))
        if not part:
            raise ConnectionResetError("the connection was closed")
        data += part
    return data


def _unix_name(identity: bytes) -> str:
    return f"\0pgcomm-{identity.hex()}"  # abstract: no file to leave behind


def _machine() -> str | None:
    """The same for processes that can share memory: one kernel, and one namespace of abstract sockets."""
    try:
        with open("/proc/sys/kernel/random/boot_id") as file:
            facts = (file.read(), os.readlink("/proc/thread-self/ns/net"))
    except OSError:
        return None
    return hashlib.blake2b(repr(facts).encode(), digest_size=12).hexdigest()
