from typing import Any

from pgcomm._built.script import block
from pgcomm._built.weights import broadcast
from pgcomm._built.weights.broadcast import State
from pgcomm._built.weights.flow import Progress
from pgcomm.blocking._group import Group


def broadcast_state(
    group: Group, state: State | None, root: int = 0, *, like: Any = None, progress: Progress | None = None
) -> dict[str, Any]:
    """Copy the root's `state` to all ranks, and return it; see `pgcomm.broadcast_state`."""
    return block(broadcast.start(group._inner, state, root, like, progress))
