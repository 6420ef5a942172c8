"""pgcomm without `await`, for any thread, also one with a running loop."""

from pgcomm.blocking._group import Channel, Group, join
from pgcomm.blocking._store import Store, connect

__all__ = ["Channel", "Group", "Store", "connect", "join"]
