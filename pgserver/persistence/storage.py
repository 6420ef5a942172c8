"""Where the daemon's records are kept: an opaque map from bytes to bytes, changed in atomic batches."""

import argparse
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import ClassVar, Self


class StorageFull(Exception):
    """The batch could not be written, and perhaps no other can. Reading still works."""


class Superseded(Exception):
    """Another daemon may be the active one. Whether the batch was written is unknown."""


class Storage(ABC):
    """The daemon awaits one call at a time. `str()` names the storage for the operator."""

    shared: ClassVar[bool] = False
    """Whether daemons take turns at it, so that `open` may wait while this one stands by."""

    batch_size = 2**19
    """About the most bytes to commit at a time. Every job may have to wait for one such commit."""

    room = math.inf
    """The bytes that may be added. Clients' writes beyond that are refused, while deletions go on."""

    why_full = "the disk is full; deleting keys or jobs makes room"
    """What those clients are told."""

    on_waiting: Callable[[str], None] = staticmethod(lambda why: None)
    """Set by the daemon. While `open` waits, it says here what clients are told."""

    @staticmethod
    @abstractmethod
    def add_flags(parser: argparse.ArgumentParser) -> None: ...

    @classmethod
    @abstractmethod
    def from_options(cls, options: argparse.Namespace) -> Self | None:
        """None if the flags do not ask for this storage. May raise StartError."""

    @abstractmethod
    async def open(self, superseded: Callable[[str], None]) -> Mapping[bytes, bytes]:
        """Become the only writer, and return all records. It is called again after every failure.

        Call `superseded`, with the cause, if that standing is lost. StartError ends the daemon.
        Change no record here: the daemon may yet refuse them.
        """

    @abstractmethod
    async def commit(self, batch: Mapping[bytes, bytes | None]) -> None:
        """Write all of it durably, or none. None deletes a record, which may not exist.

        An empty batch only confirms that this is still the writer. Raises StorageFull or Superseded.
        """

    async def measure_room(self) -> None:  # noqa: B027
        """Bring `room` up to date, as others may have changed it. Called about once a second."""

    @abstractmethod
    async def snapshot(self) -> Mapping[bytes, bytes]:
        """All records at one moment, without `open` and beside a running daemon. May raise StartError."""

    @property
    def certain(self) -> bool:
        """Whether no other daemon can have written since `open`. If not, reads wait for a commit too."""
        return True

    @abstractmethod
    async def close(self) -> None:
        """Let go. The call before it may have been cancelled."""
