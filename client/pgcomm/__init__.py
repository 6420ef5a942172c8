"""Collective communication for asyncio programs."""

from pgcomm import blocking
from pgcomm._api.channel import Channel, ReduceOp
from pgcomm._api.group import Group, Member
from pgcomm._api.join import join
from pgcomm._api.mesh import Mesh
from pgcomm._base.launchers import local_rank
from pgcomm._control.store import Change, Store, connect
from pgcomm._runtime.work import Work
from pgcomm._sync.gradients import GradientSync, gradient_sync
from pgcomm._sync.weights.broadcast import broadcast_state
from pgcomm._sync.weights.publishing.publisher import Publisher, publish
from pgcomm._sync.weights.publishing.push import PushReport
from pgcomm._sync.weights.shards import Shard
from pgcomm._sync.weights.subscribing.subscriber import Subscription, Update, subscribe
from pgcomm.errors import (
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
    "ReduceOp",
    "ServerError",
    "Shard",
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
