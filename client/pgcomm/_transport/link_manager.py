"""The links of one generation: opened on first use, by either end, and only between members."""

import asyncio
import errno
import hmac
import os
import socket
import struct
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from pgcomm._base.errors import Error
from pgcomm._base.log import log
from pgcomm._runtime import sockets
from pgcomm._runtime.background import Background
from pgcomm._runtime.steps import LinkFailure
from pgcomm._transport import shm
from pgcomm._transport.link import Link, OwnLink
from pgcomm._transport.listener import NONCE_SIZE, Listener, Stranger, read, readable
from pgcomm._transport.loans import Seal
from pgcomm._transport.tcp import TcpLink
from pgproto import messages as m
from pgproto.address import Address

_KNOCK = struct.Struct(f"<QQ16s{NONCE_SIZE}s32s")
_PROOF_SIZE = 32
_ACCEPTED, _CROSSED = b"+", b"x"
_NO_DESCRIPTORS = (errno.EMFILE, errno.ENFILE)
_RAISE_THE_LIMIT = "too many open files: raise the limit (ulimit -n), or use fewer channels and subgroups"

Key = tuple[bytes, int]  # a wire's id, and the peer


class Knock(NamedTuple):
    generation: int
    rank: int
    wire: bytes
    nonce: bytes
    proof: bytes

    @classmethod
    async def read_from(cls, sock: socket.socket) -> "Knock":
        return cls(*_KNOCK.unpack(await read(sock, _KNOCK.size)))


class LinkManager:
    """`link` is for whichever thread drives the engine. The rest runs on the background thread."""

    def __init__(
        self,
        background: Background,
        listener: Listener,
        formed: m.Formed,
        look_up: Callable[[int], Awaitable[m.Endpoint]],
        wake: Callable[[], None],
        seal: Seal,
    ) -> None:
        self._background = background
        self._listener = listener
        self._formed = formed
        self._look_up = look_up
        self._wake = wake
        self._seal = seal
        self._links: dict[Key, Link] = {}
        self._wanted: dict[Key, LinkFailure | None] = {}
        self._dials: dict[Key, asyncio.Task[None]] = {}
        self._endpoints: dict[int, m.Endpoint] = {}
        self._retired: set[bytes] = set()
        self._closed = False

    def link(self, wire: bytes, peer: int) -> Link | None:
        """None while it is being opened; the engine is woken when that ends."""
        key = (wire, peer)
        if peer == self._formed.rank:
            return OwnLink(peer)
        if link := self._links.get(key):
            return link
        if key not in self._wanted:
            self._wanted[key] = None
            self._background.call(self._start_dial, key)
        if failure := self._wanted[key]:
            raise LinkFailure(peer, failure.text)
        return None

    def retire(self, wires: set[bytes]) -> None:
        """Close the links of some wires for good."""
        self._retired |= wires
        for key in [key for key in list(self._wanted) if key[0] in wires]:
            del self._wanted[key]
            if key in self._dials:
                self._dials[key].cancel()
        for key in [key for key in self._links if key[0] in wires]:
            self._links.pop(key).close()

    def close(self) -> None:
        self._closed = True
        self.retire({wire for wire, _ in (*self._links, *self._wanted)})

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
        key = (knock.wire, knock.rank)
        genuine = hmac.compare_digest(knock.proof, self._proof(b"knock", nonce, key))
        if not genuine or self._closed or knock.wire in self._retired:
            return False
        proof = self._proof(b"answer", knock.nonce, key)
        # When both ends dial at once, the lower rank's connection is the one.
        if key in self._links or (key in self._dials and self._formed.rank < knock.rank):
            sock.send(_CROSSED + proof, socket.MSG_NOSIGNAL)
            return False
        try:
            self._links[key] = _accept(knock.rank, sock, _ACCEPTED + proof, self._seal)
        except OSError as error:
            if error.errno in _NO_DESCRIPTORS:  # the peer will only see a closed connection
                log.error("rank %d cannot accept a link: %s", self._formed.rank, _RAISE_THE_LIMIT)
            raise
        self._wake()
        return True

    def _proof(self, role: bytes, nonce: bytes, dialled_by: Key) -> bytes:
        wire, rank = dialled_by
        return hmac.digest(self._formed.secret, role + nonce + wire + rank.to_bytes(8, "little"), "sha256")

    def _start_dial(self, key: Key) -> None:
        if key not in self._links and key in self._wanted and not self._closed:
            self._dials[key] = self._background.spawn(self._dial(key))

    async def _endpoint(self, peer: int) -> m.Endpoint:
        if peer not in self._endpoints:
            self._endpoints[peer] = await self._look_up(peer)
        return self._endpoints[peer]

    async def _dial(self, key: Key) -> None:
        try:
            endpoint = await self._endpoint(key[1])
            sock = await self._listener.connect(endpoint)
            link = None
            try:
                # No deadline here: a peer that does not answer is busy or frozen, which the daemon decides.
                link = await self._knock(sock, endpoint, key)
            finally:
                if link is None:
                    sock.close()
            if link is not None:
                self._links[key] = link
        except OSError as error:
            self._wanted[key] = LinkFailure(key[1], self._cannot_connect(endpoint, error))
        except Error:
            pass  # the generation is over, and the engine has been told
        finally:
            del self._dials[key]
        self._wake()

    async def _knock(self, sock: socket.socket, endpoint: m.Endpoint, key: Key) -> Link | None:
        wire, peer = key
        ours, nonce = (wire, self._formed.rank), os.urandom(NONCE_SIZE)
        proof = self._proof(b"knock", await self._listener.greeting(sock, endpoint), ours)
        sock.send(
            _KNOCK.pack(self._formed.generation, self._formed.rank, wire, nonce, proof), socket.MSG_NOSIGNAL
        )
        await readable(sock)
        verdict, segments, _, _ = socket.recv_fds(sock, 1, 1)
        try:
            if not hmac.compare_digest(await read(sock, _PROOF_SIZE), self._proof(b"answer", nonce, ours)):
                raise Stranger("the process there is not a member")
            if verdict != _ACCEPTED:
                return None
            if sock.family != socket.AF_UNIX:
                return TcpLink(peer, sock)
            if not segments:
                raise OSError(errno.EMFILE, "the memory's descriptor was dropped")
            return shm.ShmLink(peer, sock, segments[0], side=1, seal=self._seal)
        finally:
            for segment in segments:
                os.close(segment)

    def _cannot_connect(self, endpoint: m.Endpoint, error: OSError) -> str:
        if error.errno in _NO_DESCRIPTORS:
            return _RAISE_THE_LIMIT
        where = Address(*self._listener.route(endpoint)).host_and_port
        return (
            f"cannot connect to {where}: {sockets.describe(error)}. "
            "Check the firewall, or set PGCOMM_ADVERTISE there to an address that its peers can reach"
        )


def _accept(peer: int, sock: socket.socket, answer: bytes, seal: Seal) -> Link:
    if sock.family != socket.AF_UNIX:
        sock.send(answer, socket.MSG_NOSIGNAL)
        return TcpLink(peer, sock)
    segment = shm.new_segment()
    try:
        link = shm.ShmLink(peer, sock, segment, side=0, seal=seal)
        socket.send_fds(sock, [answer], [segment], socket.MSG_NOSIGNAL)
    finally:
        os.close(segment)
    return link
