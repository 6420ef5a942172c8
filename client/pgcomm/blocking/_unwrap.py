from pgcomm._api import group as _group
from pgcomm.blocking._group import Group


def unwrap(group: Group, function: str) -> _group.Group:
    if not isinstance(group, Group):
        raise TypeError(
            f"pgcomm.blocking.{function} needs a group from pgcomm.blocking.join, not {type(group)}"
        )
    return group._inner
