"""What a protocol implements for each of its connections."""

from abc import ABC, abstractmethod


class Conversation(ABC):
    """One connection's parser and state."""

    __slots__ = ()

    @abstractmethod
    def received(self, data: bytes) -> int:
        """Act on whole requests until `connection.busy()`. It is called again, with b"", once that passes.

        Returns `buffered`. A ProtocolError is logged, and closes the connection.
        """

    def delayed(self, seconds: float) -> None:  # noqa: B027
        """The daemon has kept this client waiting for that long. Called again while that lasts."""

    @abstractmethod
    def closed(self) -> None:
        """The connection is gone. Called once."""

    @property
    @abstractmethod
    def buffered(self) -> int:
        """The bytes received and not yet acted on."""
