"""pgcomm without `await`, for any thread, also one with a running loop.

It has the functions and classes of `pgcomm`, with the same arguments. Write `with` for `async with`, and
`for` for `async for`. Each call waits for its result, and an operation with `wait=False` returns its `Work`.
"""

from pgcomm._runtime.background import close_all
from pgcomm.blocking._channel import Channel
from pgcomm.blocking._gradients import GradientSync, gradient_sync
from pgcomm.blocking._group import Group, join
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
    "close_all",
    "connect",
    "gradient_sync",
    "join",
    "publish",
    "subscribe",
]
