"""One connection to a daemon: frames out, frames in."""

import asyncio
from collections.abc import Callable
from time import monotonic
from typing import cast

from pgcomm import _sockets
from pgproto import messages as m
from pgproto.address import Address
from pgproto.errors import ProtocolError
from pgproto.framing import NO_LIMIT, PREAMBLE, Decoder, encode

DIAL_PATIENCE = 5.0
HELLO_ID = 1


class Connection(asyncio.Protocol):
    _transport: asyncio.Transport

    def __init__(self, receive: Callable[[int, m.Message], None]) -> None:
        self.heard = monotonic()
        self.lost: asyncio.Future[Exception] = asyncio.get_running_loop().create_future()
        self.local_host = self.remote_host = ""
        self._receive = receive
        self._decoder = Decoder(NO_LIMIT)
        self._greeting: asyncio.Future[m.Message] = asyncio.get_running_loop().create_future()

    async def open(self, address: Address, hello: m.Hello) -> m.Message:
        """Returns the reply to `hello`. Later frames are held back until `listen`."""
        sock = await _sockets.dial(address.host, address.port, DIAL_PATIENCE)
        try:
            self.local_host, self.remote_host = sock.getsockname()[0], sock.getpeername()[0]
            await asyncio.get_running_loop().create_connection(lambda: self, sock=sock)
            self.write(PREAMBLE + encode(HELLO_ID, hello))
            either: list[asyncio.Future[m.Message] | asyncio.Future[Exception]] = [self._greeting, self.lost]
            await asyncio.wait(either, timeout=2 * DIAL_PATIENCE, return_when=asyncio.FIRST_COMPLETED)
            if not self._greeting.done():
                raise self.lost.result() if self.lost.done() else TimeoutError()
        except BaseException:
            self.abort() if hasattr(self, "_transport") else sock.close()
            raise
        return self._greeting.result()

    def listen(self) -> None:
        self._listening = True
        self.data_received(b"")

    def write(self, data: bytes) -> None:
        if not self._transport.is_closing():
            self._transport.write(data)

    def abort(self, cause: Exception | None = None) -> None:
        if not self.lost.done():
            self.lost.set_result(cause or ConnectionError("the connection was closed"))
        self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._listening = False

    def connection_lost(self, exc: Exception | None) -> None:
        if not self.lost.done():
            self.lost.set_result(exc or ConnectionError("the connection was closed"))

    def data_received(self, data: bytes) -> None:
        self.heard = monotonic()
        self._decoder.feed(data)
        try:
            while (self._listening or not self._greeting.done()) and (frame := self._decoder.next_frame()):
                if isinstance(frame.message, m.Unknown):
                    continue  # an event of a later release
                if self._listening:
                    self._receive(frame.id, frame.message)
                else:
                    self._greeting.set_result(frame.message)
        except ProtocolError as error:
            self.abort(error)
