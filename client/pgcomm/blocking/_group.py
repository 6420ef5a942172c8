import weakref
from collections.abc import Iterable, Sequence
from typing import Literal, overload

from pgcomm._api.group import Group as AsyncGroup
from pgcomm._api.join import join as async_join
from pgcomm._api.mesh import Mesh, mesh_over
from pgcomm._runtime.work import Work
from pgcomm.blocking._channel import Channel
from pgcomm.blocking._store import Store
from pgcomm.blocking._wrap import opens, operation, waits


class Group(Channel):
    """`pgcomm.Group`, with each method waiting for its result. `with` closes the latest generation."""

    __wrapped__: AsyncGroup

    def __init__(self, inner: AsyncGroup) -> None:
        super().__init__(inner)
        self._store = Store(inner.store)
        self._channels: weakref.WeakValueDictionary[int, Channel] = weakref.WeakValueDictionary()
        self._subgroups: weakref.WeakValueDictionary[int, Group] = weakref.WeakValueDictionary()

    def __repr__(self) -> str:
        return repr(self.__wrapped__)

    @property
    def generation(self) -> int:
        """Counts up from 0 with each regroup."""
        return self.__wrapped__.generation

    @property
    def store(self) -> Store:
        """A store that is this group's and generation's alone, and ends with it."""
        return self._store

    @property
    def ranks(self) -> Sequence[int]:
        """Each member's rank in the joined group, which is how errors name it."""
        return self.__wrapped__.ranks

    @property
    def newcomers(self) -> list[int]:
        """The ranks whose processes were not in the previous generation."""
        return self.__wrapped__.newcomers

    @property
    def commits(self) -> int:
        """The number of commits so far, across generations."""
        return self.__wrapped__.commits

    @property
    def waiting(self) -> int:
        """How many newcomers a regroup would have admitted at the last commit."""
        return self.__wrapped__.waiting

    members = waits(AsyncGroup.members)
    close = waits(AsyncGroup.close)
    _commit = operation(AsyncGroup.commit)

    @overload
    def commit(
        self, *, label: str | None = None, timeout: float | None = None, wait: Literal[True] = True
    ) -> None: ...
    @overload
    def commit(
        self, *, label: str | None = None, timeout: float | None = None, wait: Literal[False]
    ) -> Work[None]: ...
    @overload
    def commit(
        self, *, label: str | None = None, timeout: float | None = None, wait: bool
    ) -> Work[None] | None: ...
    def commit(
        self, *, label: str | None = None, timeout: float | None = None, wait: bool = True
    ) -> Work[None] | None:
        """It returns on every survivor or raises on every one; see `pgcomm.Group.commit`."""
        return self._commit(label=label, timeout=timeout, wait=wait)  # type: ignore[no-any-return]

    def channel(self, name: str) -> Channel:
        """The same operations, on host arrays, in an order of their own. One name gives one channel."""
        channel = self.__wrapped__.channel(name)
        return self._channels.setdefault(id(channel), Channel(channel))

    def subgroup(self, ranks: Iterable[int], name: str = "") -> "Group":
        """The group of `ranks`, in that order. Only they call it, and asking again gives the same group."""
        return self._wrap(self.__wrapped__.subgroup(ranks, name).wait())

    def split(
        self, color: int | str | None, key: int = 0, *, label: str | None = None, timeout: float | None = None
    ) -> "Group | None":
        """The subgroup of the ranks that pass the same `color`; see `pgcomm.Group.split`."""
        subgroup = self.__wrapped__.split(color, key, label=label, timeout=timeout).wait()
        return None if subgroup is None else self._wrap(subgroup)

    def mesh(self, /, **sizes: int) -> Mesh["Group"]:
        """Arrange the ranks along named dimensions, the last fastest. One size may be -1. Nothing is sent."""
        return mesh_over(self, sizes)

    def abort(self, reason: str) -> None:
        """End the generation on all ranks; see `pgcomm.Group.abort`."""
        self.__wrapped__.abort(reason)

    def regroup(self, *, timeout: float | None = None) -> "Group":
        """The next generation; see `pgcomm.Group.regroup`."""
        return Group(self.__wrapped__.regroup(timeout=timeout).wait())

    def _wrap(self, subgroup: AsyncGroup) -> "Group":
        return self._subgroups.setdefault(id(subgroup), Group(subgroup))


def unwrap(group: Group, function: str) -> AsyncGroup:
    if not isinstance(group, Group):
        raise TypeError(
            f"pgcomm.blocking.{function} needs a group from pgcomm.blocking.join, not {type(group)}"
        )
    return group.__wrapped__


join = opens(async_join, Group)
