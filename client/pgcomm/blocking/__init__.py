"""pgcomm without `await`, for any thread, also one with a running loop."""

from pgcomm.blocking._gradients import GradientSync, gradient_sync
from pgcomm.blocking._group import Channel, Group, join
from pgcomm.blocking._store import Store, connect
from pgcomm.blocking._weights import Publisher, Subscription, Update, broadcast_state, publish, subscribe

__all__ = [
    "Channel",
    "GradientSync",
    "Group",
    "Publisher",
    "Store",
    "Subscription",
    "Update",
    "broadcast_state",
    "connect",
    "gradient_sync",
    "join",
    "publish",
    "subscribe",
]
