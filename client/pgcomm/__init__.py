"""Collective communication for asyncio programs."""

from pgcomm import blocking
from pgcomm._built.gradients import GradientSync, gradient_sync
from pgcomm._built.weights.broadcast import broadcast_state
from pgcomm._built.weights.publisher import Publisher, PushReport, publish
from pgcomm._built.weights.subscriber import Subscription, Update, subscribe
from pgcomm._channel import Channel
from pgcomm._errors import (
    AuthError,
    Error,
    ExpelledError,
    GroupError,
    GroupTimeout,
    JoinError,
    LimitError,
    MismatchError,
    PeerError,
    ServerError,
    StoreTimeout,
    TransportError,
)
from pgcomm._group import Group, Member
from pgcomm._join import join
from pgcomm._launchers import local_rank
from pgcomm._mesh import Mesh
from pgcomm._store import Change, Store, connect
from pgcomm._work import Work
from pgproto import __version__

__all__ = [
    "AuthError",
    "Change",
    "Channel",
    "Error",
    "ExpelledError",
    "GradientSync",
    "Group",
    "GroupError",
    "GroupTimeout",
    "JoinError",
    "LimitError",
    "Member",
    "Mesh",
    "MismatchError",
    "PeerError",
    "Publisher",
    "PushReport",
    "ServerError",
    "Store",
    "StoreTimeout",
    "Subscription",
    "TransportError",
    "Update",
    "Work",
    "__version__",
    "blocking",
    "broadcast_state",
    "connect",
    "gradient_sync",
    "join",
    "local_rank",
    "publish",
    "subscribe",
]

# Tracebacks and documentation then show the names that users write.
for _name in __all__:
    if isinstance(globals()[_name], type):
        globals()[_name].__module__ = __name__
