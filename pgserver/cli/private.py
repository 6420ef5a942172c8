"""Lets its own user's `pgcomm status` find a daemon that was started for one job."""

import argparse
import asyncio
import contextlib
import os
import secrets
import socket

from pgproto.private import name_prefix, user_at
from pgserver.core.access import ADMIN, fingerprint
from pgserver.net.connection import Connection
from pgserver.net.conversation import Conversation
from pgserver.protocols.service import Service

_LOOPBACK_OF = {"0.0.0.0": "127.0.0.1", "::": "::1"}


class Private(Service):
    first_bytes = b""
    _listener: socket.socket | None = None
    _token = ""

    @staticmethod
    def add_flags(parser: argparse.ArgumentParser) -> None:
        parser.add_argument(
            "--private",
            action="store_true",
            help="let this user's `pgcomm status` and `pgcomm trace` find it, with no address or token",
        )

    async def start(self) -> None:
        if not self.options.private:
            return
        self._token = secrets.token_hex(16)
        self._listener = socket.create_server(
            f"\0{name_prefix(os.geteuid())}{secrets.token_hex(8)}", family=socket.AF_UNIX
        )
        self._listener.setblocking(False)
        asyncio.get_running_loop().add_reader(self._listener.fileno(), self._answer, self._listener)

    async def stop(self) -> None:
        if self._listener is not None:
            asyncio.get_running_loop().remove_reader(self._listener.fileno())
            self._listener.close()

    def accept(self, connection: Connection) -> Conversation:
        raise AssertionError("no first byte leads here")

    def _answer(self, listener: socket.socket) -> None:
        with contextlib.suppress(OSError), listener.accept()[0] as visitor:
            if user_at(visitor) != os.geteuid():
                return
            address, access = self.server.address, self.server.access
            lines = [str(address._replace(host=_LOOPBACK_OF.get(address.host, address.host)))]
            if access.tokens is not None:
                access.tokens = {**access.tokens, fingerprint(self._token): ADMIN}
                lines.append(self._token)
            visitor.send("\n".join(lines).encode(), socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
