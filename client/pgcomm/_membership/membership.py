"""This process's place in a group, from join to leave. It lives on the background thread."""

import asyncio
import contextlib
import socket
import weakref
from dataclasses import dataclass
from time import monotonic
from typing import ClassVar

from pgcomm._base.log import log
from pgcomm._base.settings import Target
from pgcomm._control.session import Session
from pgcomm._membership import setup_log
from pgcomm._membership.generation import Generation, reason_of
from pgcomm._membership.stacks import describe_stacks
from pgcomm._runtime.background import uncaught_error
from pgcomm._runtime.work import until_done
from pgcomm._transport.link_manager import Knock
from pgcomm._transport.listener import Listener
from pgcomm.errors import Error, ExpelledError, GroupError, GroupTimeout, JoinError, from_ending, restate
from pgproto import messages as m
from pgproto.errors import Cause
from pgproto.text import duration, one_line, printable

PROGRESS_EVERY = (10.0, 30.0)  # while a join waits: the first log line, and those after it
EXIT_TIMEOUT = 2.0
JOINED_TWICE = (
    "This process has joined it already, as when a notebook's cell is run again. Close what it opened then, "
    "or call pgcomm.blocking.close_all(), and try again"
)


@dataclass(frozen=True, slots=True)
class Terms:
    name: str
    rank: int | None
    min_size: int
    max_size: int
    run_id: str | None
    settle: float
    timeout: float
    join_timeout: float


class Membership:
    _open: ClassVar[weakref.WeakSet["Membership"]] = weakref.WeakSet()

    def __init__(self, target: Target, terms: Terms, caller_loop: asyncio.AbstractEventLoop | None) -> None:
        self.terms = terms
        self._caller_loop = caller_loop
        self.session = Session(target)
        self.session.on_event = self._on_event
        self.session.on_failure = self.lose
        self.generation: Generation | None = None
        self._listener: Listener | None = None
        self._fate: Error | None = None
        self._last_ending: m.Ended | None = None
        self._formed = asyncio.Condition()
        self._parting: str | None = None  # why it leaves, if not in good order
        self._regrouping = False
        self._leaving: asyncio.Task[None] | None = None
        self._probes: dict[bytes, asyncio.Task[None]] = {}

    async def join(self) -> Generation:
        session, terms = self.session, self.terms
        deadline = monotonic() + terms.join_timeout
        try:
            await session.open(terms.join_timeout)
            self._listener = Listener(
                session.background,
                session.local_host,
                session.remote_host,
                session.welcome.public,
                session.target.liveness,
                self._visit,
            )
            session.background.at_exit[self._leave_at_exit] = None
            request = m.Join(
                terms.name,
                self._listener.endpoint,
                terms.min_size,
                terms.max_size,
                terms.rank,
                terms.settle,
                terms.join_timeout,
                terms.run_id,
                setup_log.shared_settings(),
            )
            self._open.add(self)
            return await self._enter(request, "join", max(0.0, deadline - monotonic()))
        except BaseException as error:
            await self._shut()
            if isinstance(error, JoinError) and any(map(self._has_place_of, self._open)):
                raise JoinError(f"{error}. {JOINED_TWICE}") from None
            raise

    async def regroup(self, old: Generation, timeout: float | None) -> Generation:
        if self._fate is not None:
            raise restate(self._fate)
        if old is not self.generation or self._regrouping:
            raise GroupError(f"generation {old.formed.generation} was regrouped already: use the new Group")
        self._regrouping = True
        # A little over, so that a member that is expelled for being late does not take the others along.
        limit = self.terms.join_timeout + 1.0 if timeout is None else timeout
        try:
            new = await self._enter(m.Regroup(old.formed.generation), "regroup", limit)
            await self._quiet(old)
        except GroupError:
            raise
        except BaseException as error:  # it may be in a generation that the caller will never hear of
            self.lose(error if isinstance(error, Error) else ExpelledError("a regroup was cancelled"))
            raise
        finally:
            self._regrouping = False
        if old.engine.unseen is not None:
            old.engine.unseen.report()
        return new

    async def leave(self, error: BaseException | None) -> None:
        """Tell the peers of `error` if there is one, else finish pending work first."""
        generation = self.generation
        assert generation is not None
        engine = generation.engine
        try:
            if error is None:
                for operation in engine.pending():
                    await until_done(operation)
                generation.left_in_order = engine.failure is None
            else:
                # Its text is the daemon's own verdict.
                self._parting = (
                    f"raised {type(error).__name__}"
                    if isinstance(error, GroupError)
                    else printable(reason_of(error), 200)
                )
                generation.blame_self(error)
        except asyncio.CancelledError as cancelled:
            generation.blame_self(cancelled)
            raise
        finally:
            await asyncio.shield(self._begin_to_leave())
        if engine.unseen is not None:
            if error is None:
                engine.unseen.raise_if_unseen()
            engine.unseen.error = None

    async def is_gone(self, endpoint: m.Endpoint) -> bool:
        """Whether a knock shows that the member of any group at `endpoint` has left or died."""
        return self._listener is not None and await self._listener.is_gone(endpoint)

    def lose(self, error: Error) -> None:
        """This membership is over, and only a new join can follow."""
        self._fate = self._fate or error
        if self.generation is not None:
            self.generation.engine.fail(error)
            self._begin_to_leave()

    def _has_place_of(self, other: "Membership") -> bool:
        ours, theirs = ((each.session.target.job, each.terms.name, each.terms.rank) for each in (self, other))
        return ours == theirs and other._fate is None and not other.session.background.inherited

    def _begin_to_leave(self) -> asyncio.Task[None]:
        self._leaving = self._leaving or self.session.background.spawn(self._shut())
        return self._leaving

    async def _shut(self) -> None:
        background = self.session.background
        self._fate = self._fate or Error("this group is closed")
        background.at_exit.pop(self._leave_at_exit, None)
        with background.held():
            await asyncio.sleep(0)  # a fault that was just queued goes out before the goodbye
            closed = GroupError("this group is closed")
            if self.generation is not None:
                self.generation.engine.fail(closed)
            # The daemon hears first, so that closed links and a closed listener are not taken for a death.
            await self.session.close(self._parting)
            for probe in self._probes.values():
                probe.cancel()
            if self._listener is not None:
                await self._listener.close()
            if self.generation is not None:
                self.generation.end(closed)
                await self._quiet(self.generation)

    async def _leave_at_exit(self) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(EXIT_TIMEOUT):
                await self.leave(uncaught_error())

    @staticmethod
    async def _quiet(generation: Generation) -> None:
        await generation.released.wait()
        for free in generation.freeing:
            await free()

    async def _enter(self, request: m.Message, verb: str, timeout: float) -> Generation:
        assert self._listener is not None
        progress = self.session.background.spawn(self._log_progress())
        try:
            formed = await self.session.call(request, m.Formed, timeout)
        except GroupTimeout as error:
            raise restate(
                error, f"could not {verb} group {self.terms.name!r} in {duration(timeout)}"
            ) from None
        finally:
            progress.cancel()
        if self.generation is not None:
            self.generation.end(GroupError("it was regrouped"))
        generation = self.generation = Generation(
            self.session, self._listener, self.terms.name, formed, self.terms.timeout
        )
        if self._last_ending is not None:  # it may have come in one packet with the reply
            self._on_event(self._last_ending)
        if conflict := setup_log.conflict(formed):
            generation.blame_self(conflict)  # so that a rank of an earlier release hears of it too
            raise conflict
        setup_log.warn_of_differences(formed)
        async with self._formed:
            self._formed.notify_all()
        return generation

    async def _log_progress(self) -> None:
        started = monotonic()
        await asyncio.sleep(PROGRESS_EVERY[0])
        while True:
            with contextlib.suppress(Error):
                verdict = (await self.session.call(m.Explain(), m.Ok, 5.0)).value
                log.warning(
                    "group %r, after %s: %s",
                    self.terms.name,
                    duration(monotonic() - started),
                    one_line(verdict),
                )
            await asyncio.sleep(PROGRESS_EVERY[1])

    async def _visit(self, sock: socket.socket, nonce: bytes) -> bool:
        knock = await Knock.read_from(sock)
        async with self._formed:  # a peer may learn of a new generation first
            await self._formed.wait_for(
                lambda: self.generation is not None and self.generation.formed.generation >= knock.generation
            )
        assert self.generation is not None
        return await self.generation.link_manager.admit(sock, nonce, knock)

    def _on_event(self, event: m.Message) -> None:
        generation = self.generation
        match event:
            case m.Ended(cause=Cause.EXPELLED):
                self.lose(from_ending(event))
            case m.Ended():
                self._last_ending = event
                if generation is not None and event.generation == generation.formed.generation:
                    generation.end(from_ending(event))
            case m.Inquire():
                report = m.Report() if generation is None else generation.reports.answer(event)
                report.inquiry, report.stacks = (
                    event.inquiry,
                    describe_stacks(self._caller_loop) if event.stacks else None,
                )
                self.session.notify(report)
            case m.Probe(endpoint=endpoint) if endpoint.listener not in self._probes:
                self._probes[endpoint.listener] = self.session.background.spawn(self._probe(endpoint))

    async def _probe(self, endpoint: m.Endpoint) -> None:
        try:
            if await self.is_gone(endpoint):
                self.session.notify(m.Gone(endpoint.listener))
        finally:
            del self._probes[endpoint.listener]
