"""What a protocol implements in order to be served."""

import argparse
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, ClassVar

if TYPE_CHECKING:
    from pgserver.net.connection import Connection
    from pgserver.server import Server


class StartError(Exception):
    """The daemon cannot start. The text is one line for the operator."""


class Conversation(ABC):
    """One connection's parser and state."""

    __slots__ = ()

    @abstractmethod
    def received(self, data: bytes) -> None:
        """Act on whole requests until `connection.busy`. It is called again, with b"", once that passes.

        A ProtocolError is logged, and closes the connection.
        """

    @abstractmethod
    def closed(self) -> None:
        """The connection is gone. Called once."""

    @property
    @abstractmethod
    def buffered(self) -> int:
        """The bytes received and not yet acted on."""


class Service(ABC):
    first_bytes: ClassVar[bytes]
    """A connection to the main port that opens with one of these is this service's."""

    def __init__(self, server: "Server", options: argparse.Namespace) -> None:
        self.server = server
        self.options = options

    @staticmethod  # noqa: B027
    def add_flags(parser: argparse.ArgumentParser) -> None:
        """Each flag gets its environment variable by itself."""

    async def start(self) -> None:  # noqa: B027
        """Runs before the main port accepts connections. May raise StartError."""

    async def stop(self) -> None:  # noqa: B027
        """Runs after all ports and connections are closed."""

    @abstractmethod
    def accept(self, connection: "Connection") -> Conversation: ...
