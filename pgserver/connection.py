"""One socket, whatever is spoken on it."""

import asyncio
import logging
from collections.abc import Callable
from typing import TYPE_CHECKING, cast

from pgproto.errors import ProtocolError
from pgserver.service import Conversation

if TYPE_CHECKING:
    from pgserver.shell import Shell

log = logging.getLogger("pgserver")

Accept = Callable[["Connection"], Conversation]


class Connection(asyncio.Protocol):
    _transport: asyncio.Transport

    def __init__(self, shell: "Shell", accept: Accept | None) -> None:
        self.secure = False
        """Whether it uses TLS."""
        self._shell = shell
        self._accept = accept
        self._conversation: Conversation | None = None
        self._congested = False
        self._deadline: asyncio.TimerHandle | None = None

    @property
    def peer(self) -> str:
        return str(self._transport.get_extra_info("peername"))

    @property
    def busy(self) -> bool:
        """Take no more requests for now: the client is not reading, has had its turn, or is being closed."""
        return self._congested or self._transport.is_closing()

    def write(self, *pieces: bytes, durable: bool = True) -> None:
        """Send, in order, once all state until now is committed. Large pieces are not copied.

        Bytes that reveal no state need not wait: `durable=False`.
        """
        if not self._transport.is_closing():
            self._transport.writelines(pieces)

    def established(self) -> None:
        """The handshake is over, so its deadline no longer holds."""
        if self._deadline is not None:
            self._deadline.cancel()

    def expect_handshake(self) -> None:
        """Cut the connection unless `established` is called within the handshake timeout."""
        self.established()
        timeout = self._shell.limits.handshake_timeout
        self._deadline = asyncio.get_running_loop().call_later(timeout, self.abort)

    def close(self) -> None:
        """Send what is queued and hang up. A client that does not read is cut off in the end."""
        self._transport.close()
        self.expect_handshake()

    def abort(self) -> None:
        self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._shell.connections.add(self)
        self.expect_handshake()

    def data_received(self, data: bytes) -> None:
        try:
            if self._conversation is None:
                self._conversation = (self._accept or self._shell.service_for(data))(self)
            self._conversation.received(data)
        except ProtocolError as error:
            log.warning("dropped the connection from %s: %s", self.peer, error)
            self.close()
        self._shell.flush()

    def pause_writing(self) -> None:
        self._congested = True
        self._transport.pause_reading()

    def resume_writing(self) -> None:
        self._congested = False
        if not self._transport.is_closing():
            self._transport.resume_reading()
            asyncio.get_running_loop().call_soon(self.data_received, b"")

    def connection_lost(self, exc: Exception | None) -> None:
        self.established()
        self._shell.connections.discard(self)
        if self._conversation is not None:
            self._conversation.closed()
        self._shell.flush()
