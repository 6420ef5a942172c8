"""One generation as this rank sees it: its engine and links, and its dealings with the daemon."""

import asyncio
import itertools
import math
import shlex
from collections.abc import Awaitable, Callable, Collection, Sequence
from time import monotonic
from typing import Any

import msgpack

from pgcomm._base.log import log
from pgcomm._control.own_daemon import PrivateTarget
from pgcomm._control.session import Request, Session, wait_for
from pgcomm._control.store import Store
from pgcomm._membership.pace import keep_pace
from pgcomm._membership.reports import Reports
from pgcomm._membership.timeline import Timeline
from pgcomm._native import core
from pgcomm._runtime.engine import AnyOperation, Engine, Trouble
from pgcomm._runtime.operation import Lane
from pgcomm._runtime.steps import Disagreement, LinkFailure
from pgcomm._transport.link_manager import LinkManager
from pgcomm._transport.listener import Listener
from pgcomm.errors import (
    Error,
    GroupTimeout,
    MismatchError,
    PeerError,
    ServerError,
    TransportError,
    from_ending,
)
from pgproto import messages as m
from pgproto.errors import Cause
from pgproto.layout import from_blocks
from pgproto.text import duration, one_line, printable, title

EXPLAIN_AFTER = 30.0
VERDICT_TIMEOUT = 3.0

_MISMATCH, _LINK, _TIMEOUT = 1, 2, 3  # the core's kinds of trouble; it has one more, for lack of memory


class Generation:
    """Only the daemon assigns blame, so that every rank raises the same error.

    A rank in trouble reports what it saw and waits for the verdict. It decides alone only if it gives
    up, or if the daemon cannot be reached.
    """

    def __init__(
        self, session: Session, listener: Listener, name: str, formed: m.Formed, timeout: float
    ) -> None:
        self.formed = formed
        self.timeout = timeout
        self.commits, self.newcomers_waiting = formed.commits, 0
        self.machines = from_blocks(formed.layout)
        self.session = session
        native = core.Engine()
        self._timeline = Timeline(native, name, formed)
        native.start()
        self.engine = Engine(session.background, self, native)
        self.endpoint = listener.endpoint
        self.link_manager = LinkManager(session.background, listener, formed, self._look_up)
        self._lanes: dict[int, Lane] = {}
        self._lane_ids = itertools.count()
        interval = min(EXPLAIN_AFTER, session.target.liveness / 4)
        self.reports = Reports(
            session,
            formed.generation,
            self.engine,
            self._lanes.values(),
            self._timeline,
            self._look_into,
            interval,
        )
        self.released = asyncio.Event()  # it is over, and nothing is pending
        # Awaited after that, on the background thread. Each is bounded.
        self.freeing: list[Callable[[], Awaitable[object]]] = [self.link_manager.closed]
        self.left_in_order = False  # this rank closed the group, healthy and with nothing pending
        self._fault: Request | None = None
        self._ended = False
        self._explained = self._sound_at = 0.0  # the first is the time of the last warning
        self._chores: set[asyncio.Task[None]] = set()
        self._chore(keep_pace(session, formed, self.engine, self._timeline.ring, self._timeline.note_reading))

    # From any thread

    def lane(self, name: str, ranks: Sequence[int]) -> Lane:
        lane = Lane(self.engine, next(self._lane_ids), name, ranks, self.formed.rank, self.timeout)
        self._lanes[lane.id] = lane
        self.session.background.call(self.link_manager.add, lane)
        return lane

    def store(self, name: str) -> Store:
        scope = m.Scope(self.formed.generation, name)
        return Store(self.session, self.timeout, scope, lambda: self.engine.failure)

    # As the engine's supervisor

    def explain(self, operation: AnyOperation, *trouble: Any) -> Trouble:
        kind, peer, error, tag, ours, theirs = trouble
        lane = operation.lane
        if kind == _TIMEOUT:
            return TimeoutError()
        if kind == _LINK:
            return LinkFailure(
                lane.ranks[peer], self.link_manager.failure(lane, operation.seq < 0, peer, error)
            )
        if kind != _MISMATCH:
            return LinkFailure(None, "it is out of memory")
        if ours is None or theirs is None:
            return Disagreement()
        return Disagreement(lane.ranks[peer], _end_of_message(ours, tag), _end_of_message(theirs, tag))

    def trouble(self, operation: AnyOperation, cause: Trouble) -> None:
        stuck = operation
        if not operation.begun:
            ahead = [each for each in self.engine.pending() if each.lane is operation.lane and each.begun]
            stuck = max(ahead, key=lambda each: each.seq, default=operation)
        fault = m.Fault(self.formed.generation, Cause.TIMEOUT.value, step=stuck.as_step())
        if isinstance(cause, LinkFailure):
            fault.cause, fault.peer, fault.text = Cause.TRANSPORT.value, cause.peer, cause.text
        elif isinstance(cause, Disagreement):
            fault.cause, fault.peer = Cause.MISMATCH.value, cause.peer
            if cause.ours is not None:
                fault.step, fault.peer_step = (
                    m.Step(operation.lane.name, None, {"operation": kind, **fields}, site, 0.0)
                    for kind, (fields, site) in (("recv", cause.ours), ("send", cause.theirs))
                )
        self.session.background.call(self._report_fault, fault, operation.deadline)

    def gave_up(self, operation: AnyOperation | None, reason: str) -> Error:
        reason = printable(reason)
        step = None if operation is None else operation.as_step()
        fault = m.Fault(self.formed.generation, Cause.PEER.value, reason, step)
        self.session.background.call(self._report_fault, fault, 0.0)
        rank, host, pid = self.formed.rank, self.endpoint.host, self.endpoint.pid
        during = "" if operation is None else f" in {operation.title}"
        return PeerError(f"rank {rank} ({host}, pid {pid}) {reason}{during}", [rank], host=host, pid=pid)

    def waiting(self, operations: list[AnyOperation]) -> None:
        if not self._ended:
            self.reports.post_waiting(operations)

    def open_link(self, lane: int, messages: bool, peer: int) -> None:
        if lane in self._lanes:
            self.link_manager.open(self._lanes[lane], messages, peer)

    # On the background thread

    def end(self, error: Error) -> None:
        """The daemon knows that it is over, or cannot be told, so closing the links misleads nobody."""
        if self._ended:
            return
        self._ended = True
        self.engine.fail(error)
        log.debug("rank %d: generation %d is over: %s", self.formed.rank, self.formed.generation, error)
        for chore in self._chores:
            chore.cancel()
        self.reports.stop()
        self.link_manager.close(patiently=self.left_in_order)
        self.engine.stop(self._release)

    def blame_self(self, error: BaseException) -> None:
        """End it, because `error` is leaving an `async with`."""
        self.engine.give_up(reason_of(error))

    def retire(self, lanes: Collection[Lane]) -> None:
        """Free what a subgroup or a channel held. It has no pending operations."""
        lanes = [lane for lane in lanes if self._lanes.pop(lane.id, None) is not None]
        if lanes and not self._ended:
            if self.engine.failure is None:  # or this could overtake the fault, and be taken for the cause
                self.reports.post_closed(lanes)
            self.link_manager.retire(lanes)

    def _release(self) -> None:
        self._lanes.clear()
        self._timeline.close()
        self.released.set()

    async def _look_up(self, rank: int) -> m.Endpoint:
        return await self.session.call(m.Lookup(self.formed.generation, rank), m.Endpoint, math.inf)

    def _chore(self, coroutine: Any) -> None:
        task = self.session.background.spawn(coroutine)
        self._chores.add(task)
        task.add_done_callback(self._chores.discard)

    def _report_fault(self, fault: m.Fault, deadline: float) -> None:
        # Only the first: a rank that gives up while it awaits a verdict must not take the blame.
        if self._fault is None and not self._ended:
            self._fault = self.session.send(fault)
            self._chore(self._await_verdict(self._fault, fault, deadline))

    async def _await_verdict(self, request: Request, fault: m.Fault, deadline: float) -> None:
        await wait_for(request.reply, VERDICT_TIMEOUT)
        # A peer that is frozen, or slow to answer, takes the daemon until its liveness runs out.
        while not request.reply.done() and self.session.connected and monotonic() < deadline:
            await wait_for(request.reply, min(1.0, deadline - monotonic()))
        if not request.reply.done():
            self.end(await self._own_verdict(fault))
            return
        try:
            self.end(from_ending(self.session.outcome(request, m.Ended)))
        except Error as error:
            self.end(error)

    async def _own_verdict(self, fault: m.Fault) -> Error:
        trouble: Error = self.session.unreachable()
        if fault.cause == Cause.TRANSPORT and fault.peer is not None:
            if await self.link_manager.is_gone(fault.peer):
                return PeerError(f"rank {fault.peer} is gone ({fault.text}), and {trouble}", [fault.peer])
            if self.session.connected:
                return GroupTimeout(f"rank {fault.peer} does not answer ({fault.text})", [fault.peer])
            ends = sorted([self.formed.rank, fault.peer])
            return TransportError(
                f"the link to rank {fault.peer} failed ({fault.text}), and {trouble}", ends=ends
            )
        if fault.cause == Cause.TRANSPORT:
            return TransportError(f"{fault.text}, and {trouble}", ends=[self.formed.rank])
        if fault.cause == Cause.MISMATCH:
            return MismatchError(f"a peer called something else, and {trouble}")
        if fault.step is not None and fault.step.signature["operation"] in ("barrier", "commit"):
            return ServerError(str(trouble), address=self.session.address)
        return GroupTimeout(f"it timed out, and nobody can be named: {trouble}")

    def _look_into(self, slow: list[AnyOperation]) -> None:
        now = monotonic()
        # One warning covers all that was pending then. A wait without a deadline is meant to be long.
        news = [each for each in slow if each.started > self._explained and each.deadline < math.inf]
        oldest = min(news, key=lambda operation: operation.started, default=None)
        if oldest is not None and now - oldest.started >= EXPLAIN_AFTER:
            self._explained = now
            self._chore(self._explain(oldest))
        liveness = self.session.target.liveness
        if now >= self._sound_at:
            links = {
                operation.lane.ranks[peer]: operation
                for operation in slow
                if now - operation.started >= liveness
                for peer in operation.waits_for()
                if self.link_manager.is_tcp(operation.lane, operation.seq < 0, peer)
            }
            for peer, operation in links.items():
                self._sound_at = now + liveness
                self._chore(self._sound(operation, peer))

    async def _explain(self, operation: AnyOperation) -> None:
        try:
            verdict = one_line((await self.session.call(m.Explain(), m.Ok, VERDICT_TIMEOUT)).value)
        except Error as error:
            verdict = str(error)
        if operation.done():
            return
        step = operation.as_step()
        if f" in {title(step.signature, step.seq, step.lane)};" not in verdict:
            verdict = (
                f"rank {self.formed.rank} has waited {duration(step.age)} in {operation.title}; {verdict}"
            )
        log.warning("%s. %s", verdict, _how_to_look(self.session))

    async def _sound(self, operation: AnyOperation, peer: int) -> None:
        """A silent link may mean a slow peer or a cut network. A new connection tells them apart."""
        if (text := await self.link_manager.unreachable(peer)) and not operation.done():
            self.trouble(operation, LinkFailure(peer, text))


def _end_of_message(description: bytes, tag: int) -> tuple[dict[str, str], str]:
    """The fields and the call site. A peer wrote it, so it may be anything."""
    try:
        fields, site = msgpack.unpackb(description)
        return {str(name): str(value) for name, value in fields.items()} | {"tag": str(tag)}, str(site)
    except (ValueError, TypeError, AttributeError):
        return {"shape": "something unreadable"}, ""


def _how_to_look(session: Session) -> str:
    target = session.target
    command = f"pgcomm status --job={shlex.quote(printable(target.job))} --stacks"
    if isinstance(target, PrivateTarget) and target.token is not None:  # only its own host has that token
        return f"To see more, run on {target.addresses[0].host}: {command}"
    return f"To see more: {command} --url {shlex.quote(session.address)}"


def reason_of(error: BaseException) -> str:
    if isinstance(error, asyncio.CancelledError):
        return "was cancelled"
    while isinstance(error, BaseExceptionGroup):  # a task group's wrapper says nothing
        error = error.exceptions[0]
    try:
        text = str(error)
    except Exception:
        text = ""
    return f"raised {type(error).__name__}{': ' if text else ''}{text}"
