"""The changes that have yet to be made durable, as records. `restore.py` lists and reads them."""

import msgpack

from pgproto.messages import Message
from pgproto.schema import to_fields

FORMAT = 1

Key = tuple[object, ...]
Batch = dict[bytes, bytes | None]  # None deletes


class Journal:
    """Only the last change to a record counts, and a record is encoded only when its batch is taken."""

    def __init__(self, enabled: bool) -> None:
        self.enabled = enabled
        self.urgent = False  # whether output must wait for these changes
        self._changes: dict[Key, object] = {}

    @property
    def empty(self) -> bool:
        return not self._changes

    def put(self, key: Key, record: object, urgent: bool = True) -> None:
        """`record` is data, a function that gives it, or a message, stored with its kind. None deletes.

        A change that is not `urgent` is one whose loss no client could notice.
        """
        if self.enabled:
            self._changes[key] = record
            self.urgent |= urgent

    def take(self) -> Batch:
        changes, self._changes, self.urgent = self._changes, {}, False
        pack = msgpack.Packer(default=to_fields).pack
        batch: Batch = {}
        previous = packed = None
        for key, record in changes.items():
            if record is not previous:  # all the ranks at a barrier keep one reply
                previous, packed = record, None if record is None else pack(_plain(record))
            batch[pack(key)] = packed
        return batch


def _plain(record: object) -> object:
    if isinstance(record, Message):
        return record.kind, record
    return record() if callable(record) else record
