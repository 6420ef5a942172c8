"""TLS as a filter on bytes. The loop's own takes 256 KiB for each connection, and cannot share a port."""

import contextlib
import ssl

from pgproto.errors import ProtocolError
from pgserver.certificates import load_certificate

FIRST_BYTE = 0x16


def load_context(certificate: str, key: str | None) -> ssl.SSLContext:
    """Raises StartError."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    context.options |= ssl.OP_NO_RENEGOTIATION
    context.num_tickets = 0
    load_certificate(context, certificate, key)
    return context


class Tls:
    __slots__ = ("_incoming", "_outgoing", "_session")

    def __init__(self, context: ssl.SSLContext) -> None:
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._session = context.wrap_bio(self._incoming, self._outgoing, server_side=True)

    def decrypt(self, data: bytes) -> bytes:
        """This also advances the handshake, so send `outgoing` afterwards. Raises ProtocolError."""
        self._incoming.write(data)
        plain = []
        try:
            while piece := self._session.read(2**14):
                plain.append(piece)
        except (ssl.SSLWantReadError, ssl.SSLZeroReturnError):
            pass
        except ssl.SSLError as error:
            raise ProtocolError(f"TLS failed: {error.reason}") from None
        return b"".join(plain)

    def encrypt(self, data: bytes) -> bytes:
        with contextlib.suppress(ssl.SSLError):  # it has failed, and the connection is being closed
            self._session.write(data)
        return self.outgoing()

    def farewell(self) -> bytes:
        with contextlib.suppress(ssl.SSLError):
            self._session.unwrap()
        return self.outgoing()

    def outgoing(self) -> bytes:
        return self._outgoing.read()
