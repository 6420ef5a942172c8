"""What a protocol implements for each of its connections."""

from abc import ABC, abstractmethod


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
