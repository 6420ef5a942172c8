"""What a protocol implements in order to be served."""

import argparse
from abc import ABC, abstractmethod
from typing import ClassVar

from pgserver.net.connection import Connection
from pgserver.net.conversation import Conversation
from pgserver.server import Server


class Service(ABC):
    """It is given the server, and hands its conversations only the part of it that they need."""

    first_bytes: ClassVar[bytes]
    """A connection to the main port that opens with one of these is this service's."""

    def __init__(self, server: Server, options: argparse.Namespace) -> None:
        self.server = server
        self.options = options
        server.protocols |= dict.fromkeys(self.first_bytes, self.accept)

    @staticmethod  # noqa: B027
    def add_flags(parser: argparse.ArgumentParser) -> None:
        """Each flag gets its environment variable by itself."""

    async def start(self) -> None:  # noqa: B027
        """Runs before the main port accepts connections. May raise StartError."""

    async def stop(self) -> None:  # noqa: B027
        """Runs after all ports and connections are closed."""

    @abstractmethod
    def accept(self, connection: Connection) -> Conversation: ...
