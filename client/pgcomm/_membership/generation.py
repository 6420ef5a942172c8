"""One generation as this rank sees it: its engine and links, and its dealings with the daemon."""

import asyncio
import math
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from time import monotonic
from typing import Any, TypeVar

from pgcomm._base.errors import (
    Error,
    GroupTimeout,
    MismatchError,
    PeerError,
    ServerError,
    TransportError,
    from_ending,
)
from pgcomm._base.log import log
from pgcomm._control.session import Request, Session, wait_for
from pgcomm._control.store import Store
from pgcomm._runtime.engine import Engine
from pgcomm._runtime.operation import Lane
from pgcomm._runtime.stepper import AnyOperation
from pgcomm._runtime.steps import ELSEWHERE, Disagreement, LinkFailure, Steps
from pgcomm._transport.link_manager import LinkManager
from pgcomm._transport.listener import Listener
from pgcomm._transport.wire import Wire
from pgproto import messages as m
from pgproto.errors import Cause
from pgproto.layout import from_blocks
from pgproto.text import duration, printable

M = TypeVar("M", bound=m.Message)

POST_AFTER = 0.1  # an operation that has waited this long is posted to the daemon
POST_AGAIN = 5.0  # in case the daemon has lost it
EXPLAIN_AFTER = 30.0
VERDICT_PATIENCE = 3.0
LONGEST_HISTORY = 64


class Generation:
    """Only the daemon assigns blame, so that every rank raises the same error.

    A rank in trouble reports what it saw and waits for the verdict. It decides alone only if it gives
    up, or if the daemon cannot be reached.
    """

    def __init__(self, session: Session, listener: Listener, formed: m.Formed, timeout: float) -> None:
        self.formed = formed
        self.timeout = timeout
        self.commits, self.newcomers_waiting = formed.commits, 0
        self.machines = from_blocks(formed.layout)
        self.session = session
        self.engine = Engine(session.background, self)
        self.link_manager = LinkManager(
            session.background, listener, formed, self._look_up, self.engine.wake, self.engine.seal
        )
        self.released = asyncio.Event()  # it is over, and its links are closed
        self.on_end: list[Callable[[], object]] = []  # called on the background thread, as soon as it is over
        self.freeing: list[Callable[[], Awaitable[object]]] = []  # awaited after that; each is bounded
        self.left_in_order = False  # this rank closed the group, healthy and with nothing pending
        self._endpoint = listener.endpoint
        self._lanes: dict[str, Lane] = {}
        self._closed_lanes: deque[str] = deque(maxlen=256)
        self._fault: Request | None = None
        self._ended = False
        self._posted: list[AnyOperation] = []
        self._post_at = self._explain_at = self._sound_at = 0.0
        self._chores: set[asyncio.Task[None]] = set()

    # From any thread

    def wire(self, name: str, ranks: Sequence[int]) -> Wire:
        return Wire(name, ranks, ranks.index(self.formed.rank), self.link_manager.link)

    def lane(self, name: str, ranks: Sequence[int]) -> Lane:
        lane = self._lanes[name] = Lane(self.engine, name, self.wire(name, ranks))
        return lane

    def store(self, name: str) -> Store:
        scope = m.Scope(self.formed.generation, name)
        return Store(self.session, self.timeout, scope, lambda: self.engine.failure)

    def ask(self, message: m.Message, expect: type[M]) -> Steps[M]:
        """A request to the daemon, from an operation's body."""
        sent: list[Request] = []

        def send() -> None:
            sent.append(self.session.send(message))
            sent[0].reply.add_done_callback(lambda _: self.engine.wake())

        self.session.background.call(send)
        while not (sent and sent[0].reply.done()):
            yield ELSEWHERE
        return self.session.outcome(sent[0], expect)

    def post_history(self, lane: Lane) -> None:
        """Let the daemon compare a refused call with what the peers did in its place."""
        self.session.background.call(lambda: self.session.notify(self.report([lane])))

    def report(self, lanes: Sequence[Lane] | None = None) -> m.Report:
        now = monotonic()
        started = self.engine.started()
        left_out = set([operation for operation in started if operation.seq is None][LONGEST_HISTORY:])
        waiting = [operation.step() for operation in started if operation not in left_out]
        chosen = list(self._lanes.values()) if lanes is None else lanes
        # Each lane's last step comes first in importance: it shows how far this rank has got.
        pasts = [lane.past_steps(now) for lane in chosen]
        latest = [step for past in pasts for step in _last_collective(past)]
        recent = sorted((step for past in pasts for step in past), key=lambda step: step.age)[
            :LONGEST_HISTORY
        ]
        history = sorted({id(step): step for step in latest + recent}.values(), key=lambda step: -step.age)
        closed = list(self._closed_lanes) if lanes is None else []
        return m.Report(self.formed.generation, waiting, history, closed)

    # As the engine's supervisor

    def trouble(self, operation: AnyOperation, cause: Disagreement | LinkFailure | TimeoutError) -> None:
        queue = operation.lane.queue
        stuck = queue[0] if not operation.begun and queue else operation
        fault = m.Fault(self.formed.generation, Cause.TIMEOUT.value, step=stuck.step())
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

    def gave_up(self, operation: AnyOperation | None, deed: str) -> Error:
        deed = printable(deed)
        step = None if operation is None else operation.step()
        fault = m.Fault(self.formed.generation, Cause.PEER.value, deed, step)
        self.session.background.call(self._report_fault, fault, 0.0)
        rank, host, pid = self.formed.rank, self._endpoint.host, self._endpoint.pid
        during = "" if operation is None else f" in {operation.title}"
        return PeerError(f"rank {rank} ({host}, pid {pid}) {deed}{during}", [rank], host=host, pid=pid)

    def waiting(self, operations: list[AnyOperation], now: float) -> None:
        slow = [operation for operation in operations if now - operation.started >= POST_AFTER]
        if slow != self._posted or (slow and now >= self._post_at):
            self._posted = slow
            self._post_at = now + min(POST_AGAIN, EXPLAIN_AFTER, self.session.target.liveness / 4)
            self.session.background.call(self._attend_to, slow)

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
        for hook in self.on_end:
            hook()
        self.engine.when_quiet(self._release)

    def blame_self(self, error: BaseException) -> None:
        """End it, because `error` is leaving an `async with`."""
        if self.engine.failure is None:
            self.engine.fail(self.gave_up(None, _deed(error)))

    def retire(self, lanes: Sequence[Lane], wires: Sequence[Wire], then: Callable[[], object]) -> None:
        """Free what a subgroup held. It has no pending operations."""

        def retire() -> None:
            report = self.report([])
            report.closed = [lane.name for lane in lanes]  # for a peer that waits in one's barrier
            report.closed_sizes = {lane.name: len(lane.wire.ranks) for lane in lanes}
            self.session.notify(report)
            self.link_manager.retire({wire.id for wire in wires})
            then()

        for lane in lanes:
            self._lanes.pop(lane.name, None)
            self._closed_lanes.append(lane.name)
        if self.released.is_set():  # then the thread that would do it may have ended
            then()
        else:
            self.engine.when_quiet(retire)

    def _release(self) -> None:
        self.link_manager.close()
        self._lanes.clear()
        self._posted = []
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
        await wait_for(request.reply, VERDICT_PATIENCE)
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

    def _attend_to(self, slow: list[AnyOperation]) -> None:
        if self._ended:
            return
        self.session.notify(self.report([]))
        now = monotonic()
        oldest = min(slow, key=lambda operation: operation.started, default=None)
        if oldest is not None and now - oldest.started >= EXPLAIN_AFTER and now >= self._explain_at:
            self._explain_at = now + min(now - oldest.started, 10 * EXPLAIN_AFTER)
            self._chore(self._explain(oldest))
        liveness = self.session.target.liveness
        if now >= self._sound_at:
            for operation in slow:
                if now - operation.started >= liveness:
                    self._sound_at = now + liveness
                    for link in {link for link in operation.stuck or () if link and link.awaits_network}:
                        self._chore(self._sound(operation, link.peer))

    async def _explain(self, operation: AnyOperation) -> None:
        try:
            verdict = printable((await self.session.call(m.Explain(), m.Ok, VERDICT_PATIENCE)).value)
        except Error as error:
            verdict = str(error)
        if not operation.done():
            waited = duration(monotonic() - operation.started)
            log.warning("rank %d has waited %s in %s: %s", self.formed.rank, waited, operation.title, verdict)

    async def _sound(self, operation: AnyOperation, peer: int) -> None:
        """A silent link may mean a slow peer or a cut network. A new connection tells them apart."""
        if (text := await self.link_manager.unreachable(peer)) and not operation.done():
            self.trouble(operation, LinkFailure(peer, text))


def _last_collective(steps: list[m.Step]) -> list[m.Step]:
    return [step for step in steps if step.seq is not None][-1:]


def _deed(error: BaseException) -> str:
    if isinstance(error, asyncio.CancelledError):
        return "was cancelled"
    while isinstance(error, BaseExceptionGroup):  # a task group's wrapper says nothing
        error = error.exceptions[0]
    try:
        text = str(error)
    except Exception:
        text = ""
    return f"raised {type(error).__name__}{': ' if text else ''}{text}"
