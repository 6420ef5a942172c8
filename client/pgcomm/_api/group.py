"""Groups: making subgroups and channels, committing and regrouping."""

import asyncio
import hashlib
import operator
from collections.abc import Iterable, Sequence
from time import monotonic
from typing import Any, NamedTuple

from pgcomm._api import arguments
from pgcomm._api.channel import Channel
from pgcomm._api.mesh import Mesh, mesh_over
from pgcomm._api.scope import Scope
from pgcomm._base.settings import integer, seconds, short_name, text
from pgcomm._control.store import Store
from pgcomm._membership import setup_log
from pgcomm._membership.generation import VERDICT_TIMEOUT
from pgcomm._runtime import fork
from pgcomm._runtime.background import Task
from pgcomm._runtime.operation import Operation
from pgcomm._runtime.steps import Steps
from pgcomm._runtime.work import Work, failed, finished
from pgcomm.errors import Error, ExpelledError, GroupError, LimitError, ServerError
from pgproto import messages as m
from pgproto.text import parse_ranges, printable, ranges


class Member(NamedTuple):
    """A process in a group."""

    rank: int
    host: str
    pid: int


class Group(Channel):
    """One generation of a group, or a subgroup of one. `join` makes the first.

    A generation lasts until a member fails or regroups. It has all the operations of `Channel`.
    When the generation ends, this object and all that was made from it raise for ever.
    """

    def __init__(self, scope: Scope, latest: list[Scope] | None = None) -> None:
        super().__init__(scope)
        self._membership = scope.membership
        self._generation = scope.generation
        self._latest = [scope] if latest is None else latest  # shared by all generations of one join
        self._latest[0] = scope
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
        assert self._scope.store is not None
        return self._scope.store

    @property
    def ranks(self) -> Sequence[int]:
        """Each member's rank in the joined group, which is how errors name it."""
        ranks = self._lane.ranks
        return ranks if isinstance(ranks, range) else tuple(ranks)

    @property
    def newcomers(self) -> list[int]:
        """The ranks whose processes were not in the previous generation."""
        formed = self._generation.formed
        new = set(parse_ranges(formed.newcomers, formed.size))
        return [rank for rank, joined in enumerate(self._lane.ranks) if joined in new]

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
        limit = self._dispatcher.options(None, timeout).timeout

        async def ask() -> list[Member]:
            everyone = (await self._generation.session.call(m.Members(self.generation), m.Ok, limit)).value
            return [Member(rank, *everyone[joined]) for rank, joined in enumerate(self._lane.ranks)]

        return failed(error) if (error := self._scope.unusable()) else Task(ask())

    def channel(self, name: str) -> Channel:
        """The same operations, on host arrays, in an order of their own. One name gives one channel."""
        if error := self._scope.unusable():
            raise error
        title = f"channel {short_name(name, 'name')!r}" + (
            f" of {self._lane.name}" if self._lane.name else ""
        )
        return self._scope.child(title, self._lane.ranks, False, Channel)

    def subgroup(self, ranks: Iterable[int], name: str = "") -> Work["Group"]:
        """The group of `ranks`, in that order. Only they call it, and asking again gives the same group.

        It needs no traffic, so there is nothing to cancel.
        """
        chosen = [arguments.rank_in(self._dispatcher.place, rank, "a rank") for rank in ranks]
        if len(set(chosen)) != len(chosen):
            raise ValueError(f"ranks {chosen} name a rank twice")
        if self.rank not in chosen:
            raise ValueError(
                f"rank {self.rank} is not among {chosen}: only members call subgroup (or use split)"
            )
        name = short_name(name, "name")
        return failed(error) if (error := self._scope.unusable()) else finished(self._subgroup(chosen, name))

    def split(
        self, color: int | str | None, key: int = 0, *, label: str | None = None, timeout: float | None = None
    ) -> Work["Group | None"]:
        """The subgroup of the ranks that pass the same `color`, ordered by `key` and then by rank.

        All ranks call it; None gives None. Cancelling ends the generation.
        """

        def prepare(operation: Operation[Any]) -> Steps[Group | None]:
            plain = (
                color
                if color is None
                else text(color, "color")
                if isinstance(color, str)
                else operator.index(color)
            )
            return choose(plain, self._all_gather_object(operation, [plain, integer(key, "key")]))

        def choose(ours: object, gathering: Steps[list[Any]]) -> Steps[Group | None]:
            choices = yield from gathering
            alike = sorted((order, rank) for rank, (theirs, order) in enumerate(choices) if theirs == ours)
            return None if ours is None else self._subgroup([rank for _, rank in alike], "")

        return self._dispatcher.without_arrays("split", label, timeout, prepare)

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
        side_lanes = {scope.lane for scope in self._scope.family() if scope.store is None}
        earlier: list[Work[Any]] = [
            each
            for each in self._generation.engine.pending()
            if each.signature.fields["operation"] != "recv" or each.lane not in side_lanes
        ]
        earlier += self._scope.check_graphs()
        return self._dispatcher.without_arrays("commit", label, timeout, self._prepare_commit, label, earlier)

    def abort(self, reason: str) -> None:
        """End the generation: on all ranks, pending and later operations raise `PeerError` with `reason`.

        It is for a rank that cannot go on, and whose exception will not leave the `async with`.
        """
        self._generation.engine.give_up(f"aborted: {text(reason, 'reason')}")

    def regroup(self, *, timeout: float | None = None) -> Work["Group"]:
        """End this generation if it is healthy, and return the next one once it has formed.

        `timeout` defaults to `join_timeout`; after a `GroupTimeout` it can be called again.
        Cancelling leaves the group for good.
        """
        self._require_joined("regroup")
        limit = None if timeout is None else seconds(timeout, "timeout")
        membership = self._membership
        if membership.session.background.inherited:
            raise Error(fork.MESSAGE)
        self._generation.engine.fail(
            GroupError(f"generation {self.generation} ended when this rank began to regroup")
        )

        async def regroup() -> Group:
            return Group(Scope(membership, await membership.regroup(self._generation, limit)), self._latest)

        return Task(regroup(), undo=lambda group: group.__aexit__(None, asyncio.CancelledError(), None))

    def close(self) -> Work[None]:
        """Finish pending work, and then leave the group, or free the subgroup.

        It raises the failure of work that nobody awaited. On a group that was regrouped it does nothing.
        Cancelling it cancels the pending work.
        """
        if self._generation is not self._membership.generation:
            return finished(None)
        return self.__aexit__(None, None, None)

    def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> Work[None]:
        return self._latest[0].close(error)

    def _prepare_commit(
        self, operation: Operation[None], label: str | None, earlier: list[Work[Any]]
    ) -> Steps[None]:
        generation = self._generation

        def lose(reason: str) -> None:
            error = ExpelledError(f"{reason}: join afresh")
            generation.session.background.call(self._membership.lose, error)

        def steps() -> Steps[None]:
            while earlier:
                if earlier[-1].done():
                    earlier.pop()
                else:
                    yield (earlier[-1],)
            if generation.engine.failure is not None:
                raise generation.engine.failure
            operation.shielded = True  # from here on only the daemon knows the outcome
            awaited = (self._dispatcher.arrive(operation, label, m.Committed),)
            try:
                while not awaited[0].done():
                    if monotonic() >= operation.deadline + VERDICT_TIMEOUT:
                        raise generation.session.unreachable()
                    yield awaited
                outcome = awaited[0].wait()
            except LimitError:  # a refusal, so nothing was decided
                raise
            except ServerError as error:
                lose(f"the outcome of a commit is unknown ({error})")
                raise
            generation.commits, generation.newcomers_waiting = outcome.commits, outcome.waiting

        def undo() -> bool:
            operation.cancelled = True
            generation.engine.give_up("cancelled", operation)  # first, or the peers would only see it leave
            lose("a commit was cancelled, so its outcome is unknown")
            return False

        operation.undo = undo
        return steps()

    def _subgroup(self, ranks: list[int], name: str) -> "Group":
        identity = hashlib.blake2b(repr((self._lane.name, ranks, name)).encode(), digest_size=8).hexdigest()
        joined = [self._lane.ranks[rank] for rank in ranks]
        title = f"subgroup {name!r}" if name else "subgroup"
        return self._scope.child(
            f"{title} of ranks {printable(ranges(joined), 40)} [{identity}]", joined, True, Group
        )

    def _require_joined(self, method: str) -> None:
        if self._scope.parent is not None:
            raise ValueError(f"{method} concerns the whole group: call it on the one that join returned")

    def _log_setup(self) -> None:
        session, terms = self._membership.session, self._membership.terms
        beside = self._dispatcher.host.topology.local.size - 1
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
