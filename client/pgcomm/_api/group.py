"""Groups: making subgroups and channels, committing and regrouping."""

import asyncio
import hashlib
import operator
import threading
from collections import Counter
from collections.abc import Iterable, Sequence
from time import monotonic
from typing import TYPE_CHECKING, Any, NamedTuple

from pgcomm._api import arguments
from pgcomm._api.channel import Channel
from pgcomm._api.mesh import Mesh, mesh_over
from pgcomm._base import objects
from pgcomm._base.errors import Error, ExpelledError, GroupError, ServerError, restate
from pgcomm._base.settings import integer, seconds, short_name, text
from pgcomm._control.store import Store
from pgcomm._membership import setup_log
from pgcomm._membership.generation import VERDICT_PATIENCE, Generation
from pgcomm._membership.membership import Membership
from pgcomm._runtime import fork
from pgcomm._runtime.background import Task, until_done
from pgcomm._runtime.steps import ELSEWHERE, Signal, Steps
from pgcomm._runtime.work import Work, failed, finished
from pgproto import messages as m
from pgproto.text import parse_ranges, printable, ranges

if TYPE_CHECKING:
    from pgcomm._backends.gpu.backend import GpuBackend


class Member(NamedTuple):
    """A process in a group."""

    rank: int
    host: str
    pid: int


class Group(Channel):
    """One generation of a group, or a subgroup of one. `join` makes the first.

    When the generation ends, this object and all that was made from it raise for ever.
    """

    def __init__(
        self,
        membership: Membership,
        generation: Generation,
        parent: "Group | None" = None,
        name: str = "",
        ranks: Sequence[int] = (),
    ) -> None:
        super().__init__(generation, name, ranks or range(generation.formed.size))
        self._membership = membership
        self._parent = parent
        self._store = generation.store(name)
        self._making = threading.Lock()
        self._channels: dict[str, Channel] = {}
        self._subgroups: dict[str, Group] = {}
        self._reopened: Counter[str] = Counter()
        self._gpu: GpuBackend | None = None
        self._latest = [self]  # shared by all generations of one join
        self._log_setup()

    def __repr__(self) -> str:
        title = self._lane.name or f"group {self._membership.terms.name!r}"
        return f"<pgcomm {title}: rank {self.rank} of {self.size}, generation {self.generation}>"

    @property
    def generation(self) -> int:
        """Counts up from 0 with each regroup."""
        return self._generation.formed.generation

    @property
    def store(self) -> Store:
        """A store that is this group's and generation's alone, and ends with it."""
        return self._store

    @property
    def ranks(self) -> Sequence[int]:
        """Each member's rank in the joined group, which is how errors name it."""
        ranks = self._lane.wire.ranks
        return ranks if isinstance(ranks, range) else tuple(ranks)

    @property
    def newcomers(self) -> list[int]:
        """The ranks whose processes were not in the previous generation."""
        formed = self._generation.formed
        new = set(parse_ranges(formed.newcomers, formed.size))
        return [rank for rank, joined in enumerate(self._lane.wire.ranks) if joined in new]

    @property
    def commits(self) -> int:
        """The number of commits so far, across generations. The same on all ranks."""
        return self._generation.commits

    @property
    def waiting(self) -> int:
        """How many newcomers a regroup would have admitted at the last commit. The same on all ranks."""
        return self._generation.newcomers_waiting

    def members(self, *, timeout: float | None = None) -> Work[list[Member]]:
        """The rank, host and pid of each member. Only this rank calls it. Cancelling is harmless."""
        patience = self._patience(None, timeout)

        async def ask() -> list[Member]:
            everyone = (await self._generation.session.call(m.Members(self.generation), m.Ok, patience)).value
            return [Member(rank, *everyone[joined]) for rank, joined in enumerate(self._lane.wire.ranks)]

        return failed(error) if (error := self._unusable()) else Task(ask())

    def channel(self, name: str) -> Channel:
        """The same operations, on host arrays, in an order of their own. One name gives one channel."""
        if error := self._unusable():
            raise error
        with self._making:
            if short_name(name, "name") not in self._channels:
                lane = f"channel {name!r}" + (f" of {self._lane.name}" if self._lane.name else "")
                self._channels[name] = Channel(self._generation, lane, self._lane.wire.ranks)
            return self._channels[name]

    def subgroup(self, ranks: Iterable[int], name: str = "") -> Work["Group"]:
        """The group of `ranks`, in that order. Only they call it, and asking again gives the same group.

        It needs no traffic, so there is nothing to cancel.
        """
        chosen = [arguments.rank_in(self._place, rank, "a rank") for rank in ranks]
        if len(set(chosen)) != len(chosen):
            raise ValueError(f"ranks {chosen} name a rank twice")
        if self.rank not in chosen:
            raise ValueError(
                f"rank {self.rank} is not among {chosen}: only members call subgroup (or use split)"
            )
        short_name(name, "name")
        return failed(error) if (error := self._unusable()) else finished(self._subgroup(chosen, name))

    def split(
        self, color: int | str | None, key: int = 0, *, label: str | None = None, timeout: float | None = None
    ) -> Work["Group | None"]:
        """The subgroup of the ranks that pass the same `color`, ordered by `key` and then by rank.

        All ranks call it; None gives None. Cancelling ends the generation.
        """

        def steps(choice: list[Any]) -> Steps[Group | None]:
            choices = yield from self._host.all_gather_object(objects.encode(choice))
            if choice[0] is None:
                return None
            alike = sorted(
                (order, rank) for rank, (theirs, order) in enumerate(choices) if theirs == choice[0]
            )
            return self._subgroup([rank for _, rank in alike], "")

        def prepare() -> tuple[Steps[Group | None], None]:
            plain = color if color is None or isinstance(color, str) else operator.index(color)
            return steps([plain, integer(key, "key")]), None

        return self._plain("split", prepare, label, timeout)

    def mesh(self, /, **sizes: int) -> Mesh[Work["Group"]]:
        """Arrange the ranks along named dimensions, the last fastest. One size may be -1. Nothing is sent."""
        return mesh_over(self, sizes)

    def commit(self, *, label: str | None = None, timeout: float | None = None) -> Work[None]:
        """Wait for this rank's earlier operations; then it returns on every survivor or raises on every one.

        All ranks of the joined group call it. A `recv` on a channel is not waited for, so that one can
        listen across commits. After a `ServerError` or a cancel the outcome is unknown, and
        this membership is over: join afresh.
        """
        self._require_joined("commit")
        generation, membership = self._generation, self._membership
        side_lanes = {channel._lane for channel in self._family() if not isinstance(channel, Group)}
        earlier = [
            each
            for each in self._engine.pending()
            if each.signature.fields["operation"] != "recv" or each.lane not in side_lanes
        ]

        def lose(error: Error) -> None:
            generation.session.background.call(membership.lose, error)

        def steps(deadline: float) -> Steps[None]:
            while earlier:
                if earlier[-1].done():
                    earlier.pop()
                else:
                    yield ELSEWHERE
            if self._engine.failure is not None:
                raise self._engine.failure
            asking = generation.ask(self._arrival(label, commit=True), m.Committed)
            yield Signal.SHIELD  # from here on only the daemon knows the outcome
            try:
                while monotonic() < deadline + VERDICT_PATIENCE:
                    yield next(asking)
                raise generation.session.unreachable()
            except StopIteration as stop:
                generation.commits, generation.newcomers_waiting = stop.value.commits, stop.value.waiting
            except ServerError as error:
                lose(ExpelledError(f"the outcome of a commit is unknown ({error}): join afresh"))
                raise

        def cancelled() -> bool:
            lose(ExpelledError("a commit was cancelled, so its outcome is unknown: join afresh"))
            return False

        commit = self._plain(
            "commit", lambda: (steps(monotonic() + self._patience(label, timeout)), None), label, timeout
        )
        commit.withdraw = cancelled
        return commit

    def abort(self, reason: str) -> None:
        """End the generation: on all ranks, pending and later operations raise `PeerError` with `reason`.

        It is for a rank that cannot go on, and whose exception will not leave the `async with`.
        """
        self._engine.give_up(f"aborted: {text(reason, 'reason')}")

    def regroup(self, *, timeout: float | None = None) -> Work["Group"]:
        """End this generation if it is healthy, and return the next one once it has formed.

        `timeout` defaults to `join_timeout`; after a `GroupTimeout` it can be called again.
        Cancelling leaves the group for good.
        """
        self._require_joined("regroup")
        patience = None if timeout is None else seconds(timeout, "timeout")
        membership = self._membership
        if membership.session.background.inherited:
            raise Error(fork.MESSAGE)
        self._engine.fail_in_turn(
            GroupError(f"generation {self.generation} ended when this rank began to regroup")
        )

        async def regroup() -> Group:
            successor = Group(membership, await membership.regroup(self._generation, patience))
            successor._latest = self._latest
            self._latest[0] = successor
            return successor

        return Task(regroup(), undo=lambda group: group.__aexit__(None, asyncio.CancelledError(), None))

    def close(self) -> Work[None]:
        """Finish pending work, and then leave the group, or free the subgroup.

        It raises the failure of work that nobody awaited. On a group that was regrouped it does nothing.
        Cancelling it cancels the pending work.
        """
        if self._generation is not self._membership.generation:
            return finished(None)
        return self.__aexit__(None, None, None)

    async def __aenter__(self) -> "Group":
        return self

    def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> Work[None]:
        if self._membership.session.background.inherited:
            return finished(None)
        if isinstance(error, GeneratorExit) or (isinstance(error, SystemExit) and not error.code):
            error = None
        family = self._latest[0]._family()
        stores = [channel._store for channel in family if isinstance(channel, Group)]
        closing: list[Channel | Store] = [*family, *stores]
        for each in closing:
            each._closed = True

        async def close() -> None:
            cause = error
            try:
                for store in stores:
                    await store._shut(patiently=cause is None)
            except asyncio.CancelledError as cancelled:
                cause = cause or cancelled
                raise
            finally:
                await (self._membership.leave(cause) if self._parent is None else self._free(family, cause))

        return Task(close())

    async def _free(self, family: list[Channel], error: BaseException | None) -> None:
        lanes = [channel._lane for channel in family]
        operations = [operation for operation in self._engine.pending() if operation.lane in lanes]
        if error is not None:
            self._generation.blame_self(error)
        try:
            for operation in operations:
                await until_done(operation)
        except asyncio.CancelledError as cancelled:
            self._generation.blame_self(cancelled)
            raise
        finally:
            for operation in operations:
                await until_done(operation)
            assert self._parent is not None
            self._parent._forget(self)
            freed = asyncio.Event()
            wires = [wire for channel in family for wire in (channel._lane.wire, channel._mailbox.wire)]
            self._generation.retire(lanes, wires, freed.set)
            await freed.wait()

    def _gpu_backend(self) -> "GpuBackend":
        """One for the generation, since its groups share the GPUs. Made by the first GPU array."""
        if self._parent is not None:
            return self._parent._gpu_backend()
        with self._making:
            if self._gpu is None:
                from pgcomm._backends.gpu.backend import GpuBackend

                self._gpu = GpuBackend(
                    self._generation,
                    lambda: [each._lane for each in self._family() if isinstance(each, Group)],
                )
            return self._gpu

    def _family(self) -> list[Channel]:
        with self._making:
            below = [channel for subgroup in self._subgroups.values() for channel in subgroup._family()]
            return [self, *self._channels.values(), *below]

    def _subgroup(self, ranks: list[int], name: str) -> "Group":
        identity = hashlib.blake2b(repr((self._lane.name, ranks, name)).encode(), digest_size=8).hexdigest()
        with self._making:
            if identity not in self._subgroups:
                joined = [self._lane.wire.ranks[rank] for rank in ranks]
                # One that is made again after a close must not meet the old one's links.
                again = f".{self._reopened[identity]}" if identity in self._reopened else ""
                title = f"subgroup {name!r}" if name else "subgroup"
                lane = f"{title} of ranks {printable(ranges(joined), 40)} [{identity}{again}]"
                self._subgroups[identity] = Group(self._membership, self._generation, self, lane, joined)
            return self._subgroups[identity]

    def _forget(self, subgroup: "Group") -> None:
        with self._making:
            for identity in [key for key, group in self._subgroups.items() if group is subgroup]:
                del self._subgroups[identity]
                self._reopened[identity] += 1

    def _unusable(self) -> Error | None:
        if self._engine.failure is not None:
            return restate(self._engine.failure)
        return Error("this group is closed") if self._closed else None

    def _require_joined(self, method: str) -> None:
        if self._parent is not None:
            raise ValueError(f"{method} concerns the whole group: call it on the one that join returned")

    def _log_setup(self) -> None:
        session, terms = self._membership.session, self._membership.terms
        beside = self._host.collectives.topology.local.size - 1
        setup_log.record(
            f"{self._lane.name or 'group'} ready",
            {
                "job": repr(session.target.job),
                "group": repr(terms.name),
                "rank": self.rank,
                "size": self.size,
                "generation": self.generation,
                "transports": f"shm to {beside} and tcp to {self.size - 1 - beside} ranks",
                "timeout": terms.timeout,
                "join_timeout": terms.join_timeout,
                "liveness": session.target.liveness,
                "daemon": session.address,
                "pgserver": printable(session.welcome.version),
            },
        )
