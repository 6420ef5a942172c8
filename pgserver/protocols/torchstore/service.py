"""Where torch's protocol is served, and which job each port leads to."""

import argparse
import functools
import logging
import re
from collections.abc import Iterator

from pgproto.address import Address, is_loopback, parse_address
from pgproto.errors import ProtocolError
from pgserver.core.access import OWNER_ONLY
from pgserver.errors import StartError
from pgserver.net.connection import Connection
from pgserver.net.conversation import Conversation
from pgserver.net.listener import bind
from pgserver.protocols.service import Service
from pgserver.protocols.torchstore.conversation import TorchConversation
from pgserver.protocols.torchstore.keyspace import Keyspace
from pgserver.server import Server

log = logging.getLogger("pgserver")

MAIN_JOB = "tcpstore"
MAX_PORTS = 1000
_PORTS = re.compile(r"(?:(?P<host>.+):)?(?P<first>[0-9]{1,5})(?:-(?P<last>[0-9]{1,5}))?")


class TorchService(Service):
    first_bytes = b"\x00"

    def __init__(self, server: Server, options: argparse.Namespace) -> None:
        super().__init__(server, options)
        self._keyspaces: dict[str, Keyspace] = {}

    @staticmethod
    def add_flags(parser: argparse.ArgumentParser) -> None:
        parser.add_argument(
            "--torch-ports",
            metavar="[HOST:]PORT[-LAST],...",
            help="serve torch's TCPStore protocol on these ports, each with keys of its own; "
            "that protocol has no tokens and no TLS",
        )

    async def start(self) -> None:
        for address in _addresses(self.options.torch_ports or "", self.server.address.host):
            listener = bind(address)
            bound, port = listener.getsockname()[:2]
            if self.server.access.owner is not None and not is_loopback(bound):
                listener.close()
                raise StartError(
                    f"anybody who can reach {address.host_and_port} could read and change its keys: "
                    "give --allow-anonymous if the network is trusted"
                )
            job = f"{MAIN_JOB}-{port}"
            await self.server.listen(listener, functools.partial(self._converse, job))
            log.info("serving torch's TCPStore on %s port %d, as job %r", address.host, port, job)

    def accept(self, connection: Connection) -> Conversation:
        if self.server.access.required or self.server.tls is not None:
            raise ProtocolError(
                "torch's TCPStore protocol has no tokens and no TLS: give it a port with --torch-ports"
            )
        return self._converse(MAIN_JOB, connection)

    def _converse(self, job: str, connection: Connection) -> Conversation:
        if connection.from_stranger():
            raise ProtocolError(OWNER_ONLY)
        if connection.surplus:
            raise ProtocolError(self.server.connections.refusal())
        return TorchConversation(
            self.server, self.server.limits, connection, job, lambda: self._keyspace(job)
        )

    def _keyspace(self, job: str) -> Keyspace:
        earlier = self._keyspaces.get(job)
        if earlier is None or earlier.closed:
            keyspace = self._keyspaces[job] = Keyspace(self.server, job)
            if earlier is None or not earlier.tidy:
                keyspace.agenda.run(keyspace.sweep())
        return self._keyspaces[job]


def _addresses(text: str, default_host: str) -> Iterator[Address]:
    for part in filter(None, map(str.strip, text.split(","))):
        match = _PORTS.fullmatch(part)
        ports = range(int(match["first"]), int(match["last"] or match["first"]) + 1) if match else range(0)
        if match is None or not 0 < len(ports) <= MAX_PORTS or ports[-1] > 65535:
            raise StartError(
                f"--torch-ports has {part!r}: write a port, or up to {MAX_PORTS} as in 29700-29709, "
                "with HOST: before it if that is not the daemon's own"
            )
        try:
            host = parse_address(match["host"]).host if match["host"] else default_host
        except ValueError:
            complaint = "its HOST must be a name or an address, with an IPv6 address in brackets"
            raise StartError(f"--torch-ports has {part!r}: {complaint}") from None
        yield from (Address(host, port) for port in ports)
