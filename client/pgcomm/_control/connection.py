"""One connection to a daemon: frames out, frames in."""

import asyncio
import socket
import ssl
from collections.abc import Callable
from time import monotonic
from typing import cast

from pgcomm._runtime import sockets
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

    @property
    def unsent(self) -> int:
        return 0 if self._transport.is_closing() else self._transport.get_write_buffer_size()

    async def open(self, address: Address, hello: m.Hello, trusted: str | None) -> m.Message:
        """Returns the reply to `hello`. Later frames are held back until `listen`."""
        sock = await sockets.dial(address.host, address.port, DIAL_PATIENCE)
        try:
            self.local_host, self.remote_host = sock.getsockname()[0], sock.getpeername()[0]
            await self._take_over(sock, address, trusted)
            self.write(PREAMBLE + encode(HELLO_ID, hello))
            either: list[asyncio.Future[m.Message] | asyncio.Future[Exception]] = [self._greeting, self.lost]
            await asyncio.wait(either, timeout=2 * DIAL_PATIENCE, return_when=asyncio.FIRST_COMPLETED)
            if not self._greeting.done():
                raise self.lost.result() if self.lost.done() else TimeoutError()
        except BaseException:
            self.abort() if hasattr(self, "_transport") else sock.close()
            raise
        return self._greeting.result()

    async def _take_over(self, sock: socket.socket, address: Address, trusted: str | None) -> None:
        loop = asyncio.get_running_loop()
        if not address.tls:
            await loop.create_connection(lambda: self, sock=sock)
            return
        try:
            await loop.create_connection(
                lambda: self,
                sock=sock,
                ssl=_tls_context(trusted),
                server_hostname=address.host,
                ssl_handshake_timeout=2 * DIAL_PATIENCE,
            )
        except ssl.SSLCertVerificationError as error:
            raise ProtocolError(
                f"its TLS certificate is not accepted ({error.verify_message.rstrip('.')}); "
                "PGCOMM_TLS_CA names a file of certificates to trust"
            ) from None
        except (ssl.SSLEOFError, ssl.SSLZeroReturnError, ssl.SSLSyscallError):
            raise ConnectionError("the connection was closed") from None
        except ssl.SSLError as error:
            raise ProtocolError(
                f"TLS failed ({error.reason}); pgcomms:// needs pgserver --tls-cert"
            ) from None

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
        if isinstance(exc, ssl.SSLError):  # its errno is OpenSSL's, not the system's
            exc = ConnectionError(f"TLS failed ({exc.reason})")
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


def _tls_context(trusted: str | None) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=trusted)
    except OSError as error:
        cause = "it holds no certificate in PEM form" if isinstance(error, ssl.SSLError) else error.strerror
        raise ProtocolError(f"cannot use PGCOMM_TLS_CA={trusted}: {cause}") from None
