import weakref
from collections.abc import Iterable, Sequence

from pgcomm._api import channel as _channel
from pgcomm._api import group
from pgcomm._api import join as _join
from pgcomm._api.mesh import Mesh, mesh_over
from pgcomm.blocking._store import Store
from pgcomm.blocking._wrap import Closing, opens, operation, waits


class Channel:
    """`pgcomm.Channel`, with each operation waiting for its result. Ctrl-C cancels it.

    With `wait=False` an operation returns its `Work` instead, which has `wait()`.
    """

    def __init__(self, inner: _channel.Channel) -> None:
        self._inner = inner

    @property
    def rank(self) -> int:
        """This process's rank in the group."""
        return self._inner.rank

    @property
    def size(self) -> int:
        """The number of ranks."""
        return self._inner.size

    all_reduce = operation(_channel.Channel.all_reduce)
    reduce = operation(_channel.Channel.reduce)
    broadcast = operation(_channel.Channel.broadcast)
    broadcast_many = operation(_channel.Channel.broadcast_many)
    all_gather = operation(_channel.Channel.all_gather)
    gather = operation(_channel.Channel.gather)
    scatter = operation(_channel.Channel.scatter)
    reduce_scatter = operation(_channel.Channel.reduce_scatter)
    all_to_all = operation(_channel.Channel.all_to_all)
    all_gather_v = operation(_channel.Channel.all_gather_v)
    all_to_all_v = operation(_channel.Channel.all_to_all_v)
    all_gather_object = operation(_channel.Channel.all_gather_object)
    broadcast_object = operation(_channel.Channel.broadcast_object)
    barrier = operation(_channel.Channel.barrier)
    send = operation(_channel.Channel.send)
    recv = operation(_channel.Channel.recv)
    exchange = operation(_channel.Channel.exchange)


class Group(Channel, Closing[group.Group]):
    """`pgcomm.Group`, with each method waiting for its result. `with` closes the latest generation."""

    _inner: group.Group

    def __init__(self, inner: group.Group) -> None:
        super().__init__(inner)
        self._store = Store(inner.store)
        self._channels: dict[str, Channel] = {}
        self._subgroups: weakref.WeakValueDictionary[int, Group] = weakref.WeakValueDictionary()

    def __repr__(self) -> str:
        return repr(self._inner)

    @property
    def generation(self) -> int:
        """Counts up from 0 with each regroup."""
        return self._inner.generation

    @property
    def store(self) -> Store:
        """A store that is this group's and generation's alone, and ends with it."""
        return self._store

    @property
    def ranks(self) -> Sequence[int]:
        """Each member's rank in the joined group, which is how errors name it."""
        return self._inner.ranks

    @property
    def newcomers(self) -> list[int]:
        """The ranks whose processes were not in the previous generation."""
        return self._inner.newcomers

    @property
    def commits(self) -> int:
        """The number of commits so far, across generations."""
        return self._inner.commits

    @property
    def waiting(self) -> int:
        """How many newcomers a regroup would have admitted at the last commit."""
        return self._inner.waiting

    members = waits(group.Group.members)
    close = waits(group.Group.close)
    commit = operation(group.Group.commit)

    def channel(self, name: str) -> Channel:
        """The same operations, on host arrays, in an order of their own. One name gives one channel."""
        return self._channels.setdefault(name, Channel(self._inner.channel(name)))

    def subgroup(self, ranks: Iterable[int], name: str = "") -> "Group":
        """The group of `ranks`, in that order. Only they call it, and asking again gives the same group."""
        return self._wrapped(self._inner.subgroup(ranks, name).wait())

    def split(
        self, color: int | str | None, key: int = 0, *, label: str | None = None, timeout: float | None = None
    ) -> "Group | None":
        """The subgroup of the ranks that pass the same `color`; see `pgcomm.Group.split`."""
        subgroup = self._inner.split(color, key, label=label, timeout=timeout).wait()
        return None if subgroup is None else self._wrapped(subgroup)

    def mesh(self, /, **sizes: int) -> Mesh["Group"]:
        """Arrange the ranks along named dimensions, the last fastest. One size may be -1. Nothing is sent."""
        return mesh_over(self, sizes)

    def abort(self, reason: str) -> None:
        """End the generation on all ranks; see `pgcomm.Group.abort`."""
        self._inner.abort(reason)

    def regroup(self, *, timeout: float | None = None) -> "Group":
        """The next generation; see `pgcomm.Group.regroup`."""
        return Group(self._inner.regroup(timeout=timeout).wait())

    def _wrapped(self, subgroup: group.Group) -> "Group":
        return self._subgroups.setdefault(id(subgroup), Group(subgroup))


join = opens(_join.join, Group)
