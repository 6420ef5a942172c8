"""One job's changes that have yet to be made durable. `restore.py` lists the records."""

from collections.abc import Callable
from dataclasses import dataclass, field

FORMAT = 2

Key = tuple[object, ...]
Batch = dict[bytes, bytes | None]  # encoded records. None deletes


@dataclass(slots=True)
class Changes:
    """They become durable all at once."""

    records: dict[Key, object] = field(default_factory=dict)
    discarded: list[Key] = field(default_factory=list)
    erased_stores: list[Key] = field(default_factory=list)
    size: int = 0  # the room in storage that was set aside for them
    when_durable: list[Callable[[], object]] = field(default_factory=list)
    when_written: list[Callable[[], object]] = field(default_factory=list)  # nothing of them is left to do


class Journal:
    """Only the last change to a record counts."""

    __slots__ = ("_changes", "_on_change", "enabled", "urgent")

    def __init__(self, enabled: bool, on_change: Callable[[], object]) -> None:
        self.enabled = enabled
        self.urgent = False  # whether output must wait for the present changes
        self._changes: Changes | None = None
        self._on_change = on_change

    @property
    def changes(self) -> Changes:
        if self._changes is None:
            self._changes = Changes()
            self._on_change()
        return self._changes

    def put(self, key: Key, record: object, urgent: bool = True) -> None:
        """`record` is data or a message. It is encoded later, so it must not change. None deletes.

        A change that is not `urgent` is one whose loss no client could notice.
        """
        if self.enabled:
            self.changes.records[key] = record
            self.urgent |= urgent

    def discard(self, key: Key) -> None:
        """Delete a record that does no harm if a crash leaves it behind. That needs no room."""
        if self.enabled:
            changes = self.changes
            changes.records.pop(key, None)
            changes.discarded.append(key)

    def erase_store(self, path: Key) -> None:
        """Void a store's keys and queue items at one stroke. Each must be discarded too."""
        if self.enabled:
            self.changes.erased_stores.append(path)
            self.urgent = True

    def when_durable(self, action: Callable[[], object]) -> None:
        if self.enabled:
            self.changes.when_durable.append(action)
        else:
            action()

    def when_written(self, action: Callable[[], object]) -> None:
        if self.enabled:
            self.changes.when_written.append(action)
        else:
            action()

    def take(self) -> Changes:
        changes, self._changes, self.urgent = self._changes or Changes(), None, False
        return changes
