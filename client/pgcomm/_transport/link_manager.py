"""The links of one generation: opened on first use, by either end, and only between members."""

import asyncio
import contextlib
import errno
import fcntl
import hashlib
import hmac
import os
import socket
import struct
import termios
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable
from time import monotonic
from typing import NamedTuple

from pgcomm._native import core
from pgcomm._runtime import sockets
from pgcomm._runtime.background import Background
from pgcomm._runtime.operation import Lane
from pgcomm._transport.listener import NO_DESCRIPTORS, NONCE_SIZE, Listener, Stranger, read, readable
from pgcomm.errors import Error
from pgproto import messages as m
from pgproto.address import Address

_KNOCK = struct.Struct(f"<QQ16s{NONCE_SIZE}s32s")
_PROOF_SIZE = 32
_DIALS_AT_ONCE = 32  # to one peer, whose queue of connections a thousand channels would overflow
_ACCEPTED, _CROSSED, _NO_DESCRIPTORS = b"+", b"x", b"!"
_CLOSED, _GARBLED, _UNOPENED = -1, -2, -3  # the core's errors, beside those of the system
_RAISE_THE_LIMIT = "too many open files: raise the limit (ulimit -n), or close channels and subgroups"

Key = tuple[bytes, int]  # the id of a lane's links, and the peer's rank in the joined group


class Knock(NamedTuple):
    generation: int
    rank: int
    links: bytes
    nonce: bytes
    proof: bytes

    @classmethod
    async def read_from(cls, sock: socket.socket) -> "Knock":
        return cls(*_KNOCK.unpack(await read(sock, _KNOCK.size)))


class _Opened(NamedTuple):
    sock: socket.socket
    segment: int  # the descriptor of the shared memory until the core has mapped it; -1 on TCP
    dialled: bool


class LinkManager:
    """It lives on the background thread. It owns the sockets, which the core only uses."""

    def __init__(
        self,
        background: Background,
        listener: Listener,
        formed: m.Formed,
        look_up: Callable[[int], Awaitable[m.Endpoint]],
    ) -> None:
        self._background = background
        self._listener = listener
        self._formed = formed
        self._look_up = look_up
        self._lanes: dict[bytes, tuple[Lane, bool]] = {}  # and whether the links are those for its messages
        self._links: dict[bytes, dict[int, _Opened]] = {}  # a peer may open one before its lane is made here
        self._failures: dict[Key, str] = {}
        self._unusable: list[socket.socket] = []  # the peer would report their closing ahead of the cause
        self._dials: dict[Key, asyncio.Task[None]] = {}
        self._dialling = defaultdict[int, asyncio.Semaphore](lambda: asyncio.Semaphore(_DIALS_AT_ONCE))
        self._endpoints: dict[int, m.Endpoint] = {}
        self._retired: set[bytes] = set()
        self._closing: set[asyncio.Task[None]] = set()
        self._closed = False

    def add(self, lane: Lane) -> None:
        for messages in (False, True):
            links = _id_of(lane, messages)
            if links not in self._lanes and links not in self._retired and not self._closed:
                self._lanes[links] = lane, messages
                for peer, opened in list(self._links.get(links, {}).items()):
                    self._attach((links, peer), opened)

    def open(self, lane: Lane, messages: bool, peer: int) -> None:
        """`peer` is a rank of the lane, here and in the next two methods."""
        self.add(lane)
        key = links, rank = _id_of(lane, messages), lane.ranks[peer]
        if links in self._lanes and rank not in self._links.get(links, ()) and key not in self._dials:
            self._dials[key] = self._background.spawn(self._dial(key))

    def is_tcp(self, lane: Lane, messages: bool, peer: int) -> bool:
        opened = self._links.get(_id_of(lane, messages), {}).get(lane.ranks[peer])
        return opened is not None and opened.sock.family != socket.AF_UNIX

    def failure(self, lane: Lane, messages: bool, peer: int, error: int) -> str:
        """What the core's error number means."""
        rank = lane.ranks[peer]
        if error == _UNOPENED:
            return self._failures[_id_of(lane, messages), rank]
        cause = {_CLOSED: "it was closed", _GARBLED: "what came over it is garbled"}.get(error)
        endpoint = self._endpoints.get(rank)
        where = "" if endpoint is None else f" with {Address(*self._listener.route(endpoint)).host_and_port}"
        link = f"TCP connection{where}" if self.is_tcp(lane, messages, peer) else "shared-memory link"
        return f"{link}: {cause or os.strerror(error).lower()}"

    def retire(self, lanes: Iterable[Lane]) -> None:
        """Close their links for good."""
        for lane in lanes:
            lane.free()
            for links in (_id_of(lane, False), _id_of(lane, True)):
                self._retired.add(links)
                self._drop(links, patiently=True)

    def close(self, patiently: bool) -> None:
        """The engine has halted. If this rank leaves in good order, what it has sent must still arrive."""
        self._closed = True
        for links in {*self._lanes, *self._links}:
            self._drop(links, patiently)
        while self._unusable:
            self._unusable.pop().close()

    async def closed(self) -> None:
        if self._closing:
            await asyncio.wait(self._closing)

    async def unreachable(self, peer: int) -> str | None:
        """Why a new connection to `peer` cannot be made, if it cannot."""
        try:
            endpoint = await self._endpoint(peer)
            (await self._listener.connect(endpoint)).close()
        except OSError as error:
            return self._cannot_connect(endpoint, error)
        except Error:
            pass
        return None

    async def is_gone(self, peer: int) -> bool:
        return peer in self._endpoints and await self._listener.is_gone(self._endpoints[peer])

    async def admit(self, sock: socket.socket, nonce: bytes, knock: Knock) -> bool:
        """Answer a knock. True if the socket has become a link."""
        key = (knock.links, knock.rank)
        genuine = hmac.compare_digest(knock.proof, self._proof(b"knock", nonce, key))
        if not genuine or self._closed or knock.links in self._retired:
            return False
        proof = self._proof(b"answer", knock.nonce, key)
        # When both ends dial at once, the lower rank's connection is the one.
        if knock.rank in self._links.get(knock.links, ()) or (
            key in self._dials and self._formed.rank < knock.rank
        ):
            sock.send(_CROSSED + proof, socket.MSG_NOSIGNAL)
            return False
        segment = -1
        try:
            if sock.family == socket.AF_UNIX:
                segment = core.new_segment()
                socket.send_fds(sock, [_ACCEPTED + proof], [segment], socket.MSG_NOSIGNAL)
            else:
                sock.send(_ACCEPTED + proof, socket.MSG_NOSIGNAL)
        except OSError as error:
            if segment >= 0:
                os.close(segment)
            if error.errno in NO_DESCRIPTORS:
                sock.send(_NO_DESCRIPTORS + proof, socket.MSG_NOSIGNAL)
            raise
        self._attach(key, _Opened(sock, segment, False))
        return True

    def _attach(self, key: Key, opened: _Opened) -> None:
        links, rank = key
        self._links.setdefault(links, {})[rank] = opened
        if links in self._lanes:
            lane, messages = self._lanes[links]
            if opened.sock.family != socket.AF_UNIX:
                opened.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._links[links][rank] = opened._replace(segment=-1)
            try:
                if rank in lane.ranks:
                    lane.attach(
                        messages, lane.ranks.index(rank), opened.sock.fileno(), opened.segment, opened.dialled
                    )
            finally:
                if opened.segment >= 0:
                    os.close(opened.segment)

    def _drop(self, links: bytes, patiently: bool) -> None:
        self._lanes.pop(links, None)
        for key, dial in self._dials.items():
            if key[0] == links:
                dial.cancel()
        for sock, segment, _ in self._links.pop(links, {}).values():
            if segment >= 0:
                os.close(segment)
            if patiently and sock.family != socket.AF_UNIX:
                closing = self._background.spawn(_close_when_sent(sock, self._listener.timeout))
                self._closing.add(closing)
                closing.add_done_callback(self._closing.discard)
                closing.add_done_callback(lambda _, sock=sock: sock.close())  # type: ignore[misc]
            else:
                sock.close()

    def _proof(self, role: bytes, nonce: bytes, dialled_by: Key) -> bytes:
        links, rank = dialled_by
        return hmac.digest(self._formed.secret, role + nonce + links + rank.to_bytes(8, "little"), "sha256")

    async def _endpoint(self, peer: int) -> m.Endpoint:
        if peer not in self._endpoints:
            self._endpoints[peer] = await self._look_up(peer)
        return self._endpoints[peer]

    async def _dial(self, key: Key) -> None:
        try:
            endpoint = await self._endpoint(key[1])
            async with self._dialling[key[1]]:
                opened = await self._reach(endpoint, key)
            if opened is not None:
                self._attach(key, opened)
        except OSError as error:
            self._failures[key] = self._cannot_connect(endpoint, error)
            lane, messages = self._lanes[key[0]]
            lane.attach(messages, lane.ranks.index(key[1]), -1, -1, True)
        except Error:
            pass  # the generation is over, and the engine has been told
        finally:
            del self._dials[key]

    async def _reach(self, endpoint: m.Endpoint, key: Key) -> _Opened | None:
        """It has no deadline: a peer that does not answer is busy or frozen, which the daemon decides."""
        while True:
            started, opened = monotonic(), None
            sock = await self._listener.connect(endpoint)
            try:
                return (opened := await self._knock(sock, endpoint, key))
            except ConnectionError:
                # While a call holds this process's GIL, the peer gives up waiting for the knock.
                if monotonic() - started < self._listener.timeout:
                    raise
            finally:
                if opened is None and sock not in self._unusable:
                    sock.close()

    async def _knock(self, sock: socket.socket, endpoint: m.Endpoint, key: Key) -> _Opened | None:
        links = key[0]
        ours, nonce = (links, self._formed.rank), os.urandom(NONCE_SIZE)
        proof = self._proof(b"knock", await self._listener.greeting(sock, endpoint), ours)
        sock.send(
            _KNOCK.pack(self._formed.generation, self._formed.rank, links, nonce, proof), socket.MSG_NOSIGNAL
        )
        await readable(sock)
        verdict, segments, _, _ = socket.recv_fds(sock, 1, 1)
        try:
            if not hmac.compare_digest(await read(sock, _PROOF_SIZE), self._proof(b"answer", nonce, ours)):
                raise Stranger("the process there is not a member")
            if verdict == _NO_DESCRIPTORS:
                raise OSError(errno.EMFILE, "the peer has no descriptor for the memory")
            if verdict == _ACCEPTED and sock.family == socket.AF_UNIX and not segments:
                self._unusable.append(sock)
                raise OSError(errno.EMFILE, "this end has no descriptor for the memory")
            return _Opened(sock, segments.pop() if segments else -1, True) if verdict == _ACCEPTED else None
        finally:
            for segment in segments:
                os.close(segment)

    def _cannot_connect(self, endpoint: m.Endpoint, error: OSError) -> str:
        if error.errno in NO_DESCRIPTORS:
            return _RAISE_THE_LIMIT
        where = Address(*self._listener.route(endpoint)).host_and_port
        return (
            f"cannot connect to {where}: {sockets.describe(error)}. "
            "Check the firewall, or set PGCOMM_ADVERTISE there to an address that its peers can reach"
        )


async def _close_when_sent(sock: socket.socket, timeout: float) -> None:
    """Input at a closed socket resets the connection, which discards what the peer has not acknowledged."""
    with contextlib.suppress(OSError):
        async with asyncio.timeout(timeout):
            while True:
                with contextlib.suppress(BlockingIOError):
                    while sock.recv(2**18):
                        await asyncio.sleep(0)
                    return
                if not any(fcntl.ioctl(sock, termios.TIOCOUTQ, bytes(4))):
                    return
                await asyncio.sleep(0.002)


def _id_of(lane: Lane, messages: bool) -> bytes:
    return hashlib.blake2b(f"{'messages of ' * messages}{lane.name}".encode(), digest_size=16).digest()
