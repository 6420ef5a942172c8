"""TLS as a filter on bytes, so that a connection treats its socket alike with and without it."""

import asyncio
import contextlib
import socket
import ssl

from pgproto.errors import ProtocolError

RECORD = 2**14


class Tls:
    """One thread may use it at a time."""

    def __init__(self, host: str, trusted: str | None) -> None:
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = _context(trusted).wrap_bio(self._incoming, self._outgoing, server_hostname=host)

    async def shake_hands(self, sock: socket.socket) -> None:
        """Raises ProtocolError if trying again would not help, and otherwise OSError."""
        loop = asyncio.get_running_loop()
        while not self._has_shaken_hands():
            await loop.sock_sendall(sock, self._outgoing.read())
            if not (data := await loop.sock_recv(sock, RECORD)):
                raise ConnectionError("the connection was closed")
            self._incoming.write(data)
        # The handshake's last bytes leave with the first that are encrypted.

    def encrypt(self, data: bytes) -> bytes:
        self._tls.write(data)
        return self._outgoing.read()

    def decrypt(self, data: bytes) -> bytes:
        self._incoming.write(data)
        plain = []
        with contextlib.suppress(ssl.SSLWantReadError, ssl.SSLZeroReturnError):
            while (self._incoming.pending or self._tls.pending()) and (piece := self._tls.read(RECORD)):
                plain.append(piece)
        return b"".join(plain)

    def _has_shaken_hands(self) -> bool:
        try:
            self._tls.do_handshake()
        except ssl.SSLWantReadError:
            return False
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
        return True


def _context(trusted: str | None) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=trusted)
    except OSError as error:
        cause = "it holds no certificate in PEM form" if isinstance(error, ssl.SSLError) else error.strerror
        raise ProtocolError(f"cannot use PGCOMM_TLS_CA={trusted}: {cause}") from None
