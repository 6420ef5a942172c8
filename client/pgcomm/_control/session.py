"""A client's standing with the daemon, kept across reconnects."""

import asyncio
import contextlib
import itertools
import math
import os
from collections import deque
from collections.abc import Callable
from time import monotonic
from typing import Any, TypeVar

from pgcomm._base.log import log
from pgcomm._base.settings import Target
from pgcomm._control.connection import HELLO_ID, Connection
from pgcomm._control.pulse import pulse_of
from pgcomm._control.request import Pending, Reply, Request, interpret
from pgcomm._control.search import BACKOFF, Found, Search, jitter
from pgcomm._runtime import fork, sockets
from pgcomm._runtime.background import Background
from pgcomm._runtime.work import Work, failed
from pgcomm.errors import Error, LimitError, ServerError, from_refusal, restate
from pgproto import messages as m
from pgproto.address import Address
from pgproto.errors import ProtocolError
from pgproto.framing import encode

__all__ = ["GRACE", "Request", "Session", "wait_for"]

M = TypeVar("M", bound=m.Message)

GRACE = 2.0  # for the daemon to confirm a withdrawal or a goodbye
FAILOVER_AFTER = 1.0  # of silence, a client with standbys sends a heartbeat, and then looks for them
MOST_PENDING = 50_000  # request ids in a hello, which has a limit on its size
ACKNOWLEDGE_AFTER = 32  # replies


class Session:
    """Requests that have no reply are sent again on each new connection; the daemon acts on each once.

    It lives on the background thread, but for `ask` and what that calls. Those take no lock, because a
    signal handler could wait for the background thread while it is held. So what they share with that
    thread changes only in single steps, and is copied before a loop over it.
    """

    welcome: m.Welcome

    def __init__(self, target: Target) -> None:
        self.target = target
        self.address = str(target.addresses[0])
        self.local_host = self.remote_host = ""
        self.failure: Error | None = None
        self.on_event: Callable[[m.Message], None] = lambda event: None
        self.on_failure: Callable[[Error], None] = lambda error: None
        self.background = Background.acquire()
        self._pulse = pulse_of(self.background)
        self._id = os.urandom(16)
        self._request_ids = itertools.count(HELLO_ID + 1)
        self._pending: dict[int, Pending] = {}
        self._to_acknowledge: deque[int] = deque()
        self._connection: Connection | None = None
        self._search = Search(self.background, target, self._hello, self)
        self._opened: asyncio.Future[None] = self.background.loop.create_future()
        self._closed = self._set_ephemeral = False
        self._connecting = self.background.spawn(self._keep_connected())

    @property
    def connected(self) -> bool:
        return self._connection is not None

    async def open(self, timeout: float) -> None:
        """Wait for the first connection. The daemon may start later than its clients."""
        await wait_for(self._opened, max(timeout, 0.5))
        if self.failure is not None or not self._opened.done():
            raise self.failure or self.unreachable()

    async def close(self, reason: str | None = None) -> None:
        """`reason` is why it leaves its group, if that is not in good order."""
        if self._closed:
            return
        self._closed = True
        try:
            if self.failure is None and self._opened.done():
                await wait_for(self.send(m.Goodbye(reason)).reply, GRACE)
        finally:
            self._connecting.cancel()
            self._fail(Error("this client is closed"), quietly=True)
            self.background.release()

    def unreachable(self) -> ServerError:
        advice = "" if self._opened.done() else ". Start pgserver there, or correct the address (PGCOMM_URL)"
        return ServerError(f"cannot reach the daemon at {self._search}{advice}", address=self.address)

    def notify(self, message: m.Message) -> None:
        """Send a notice, which has no reply and is lost if there is no connection."""
        if self._connection is not None:
            self._connection.write(encode(0, message))

    def send(self, message: m.Message) -> Request:
        reply: asyncio.Future[m.Message | Error] = self.background.loop.create_future()
        request = Request(*self._number(message), message.once, reply.set_result, False, reply)
        if self._admit(request) and self._connection is not None:
            self._connection.write(request.frame)
        return request

    def ask(self, message: m.Message, expect: type[M]) -> Work[M]:
        """Send a request from any thread. A thread that waits for the reply reads it itself.

        It has no deadline, and cancelling it does not withdraw the request.
        """
        if self.background.inherited:
            return failed(Error(fork.MESSAGE))
        reply = Reply(self, expect)
        request = Pending(*self._number(message), message.once, reply.settle, True)
        try:
            if self._admit(request) and (connection := self._connection) is not None:
                connection.write_directly(request.id, request.frame)
                if len(self._to_acknowledge) >= ACKNOWLEDGE_AFTER:
                    connection.write_directly(0, encode(0, self._acknowledgement()))
        except BaseException:  # Ctrl-C. If it has not left yet, it must not leave at a reconnect much later
            self._pending.pop(request.id, None)
            raise
        return reply

    def poll(self, done: Callable[[], bool], until: float) -> bool:
        """Read replies to `ask` on this thread until `done()`. True if only the time ran out."""
        connection = self._connection
        return connection is not None and connection.poll(done, until)

    def _number(self, message: m.Message) -> tuple[int, bytes]:
        if getattr(message, "ephemeral", False):
            self._set_ephemeral = True
        request_id = next(self._request_ids)
        return request_id, encode(request_id, message)

    def _admit(self, request: Pending) -> bool:
        """Keep it until its reply comes. False if it cannot be sent, and has its error already."""
        if self.failure is None and len(request.frame) - 4 > (limit := self.welcome.max_frame):
            size = len(request.frame)
            complaint = f"this request has {size} bytes; the daemon at {self.address} takes {limit} at most"
            request.settle(LimitError(complaint, address=self.address))
            return False
        self._pending[request.id] = request
        if self.failure is None:  # only now, or `_fail` on another thread could miss the request
            return True
        request.settle(restate(self.failure))
        self._pending.pop(request.id, None)
        return False

    async def call(
        self, message: m.Message, expect: type[M], timeout: float, undo: Callable[[M], Request] | None = None
    ) -> M:
        """Send a request and return its reply, or raise.

        At the deadline, or on cancellation, the daemon is told to answer now. If that answer is a
        success that the caller will never see, `undo` gets it.
        """
        request = self.send(message)
        try:
            await wait_for(request.reply, timeout)
            if not request.reply.done():
                await self._withdraw(request)
        except asyncio.CancelledError:
            undone = self._give_up(request, expect, undo)
            if request.once:
                await self._withdraw(request)
                await wait_for(undone, GRACE if self.connected and request.reply.done() else 0)
            raise
        if not request.reply.done():
            self._give_up(request, expect, undo)
            raise self.unreachable()
        return self.outcome(request, expect)

    def outcome(self, request: Request, expect: type[M]) -> M:
        if isinstance(outcome := interpret(request.reply.result(), expect, self.address), Error):
            raise outcome
        return outcome

    async def _withdraw(self, request: Request) -> None:
        self._mark_withdrawn(request)
        if self.connected and request.id in self._pending:
            await wait_for(request.reply, GRACE)

    def _mark_withdrawn(self, request: Request) -> None:
        if not request.withdrawn and not request.reply.done():
            request.withdrawn = True
            self.notify(m.Withdraw(request.id))

    def _give_up(
        self, request: Request, expect: type[M], undo: Callable[[M], Request] | None
    ) -> asyncio.Future[None]:
        """Nobody wants the reply. The future ends when that has been dealt with."""
        dealt_with: asyncio.Future[None] = self.background.loop.create_future()

        def replied(reply: asyncio.Future[Any]) -> None:
            if undo is not None and isinstance(reply.result(), expect):
                undo(reply.result()).reply.add_done_callback(lambda _: dealt_with.set_result(None))
            else:
                dealt_with.set_result(None)

        self._mark_withdrawn(request)
        request.reply.add_done_callback(replied)
        request.abandoned = undo is None
        if request.abandoned and not self.connected:
            self._pending.pop(request.id, None)  # it must not take effect long after its caller gave up
        return dealt_with

    def receive(self, request_id: int, message: m.Message) -> None:
        if not request_id:
            self.on_event(message)
            return
        request = self._pending.pop(request_id, None)
        if request is not None:
            request.settle(message)
        if request is None or request.once:  # the daemon may keep the reply to an interrupted `ask` too
            self._to_acknowledge.append(request_id)
            if len(self._to_acknowledge) >= ACKNOWLEDGE_AFTER or isinstance(message, m.Item):
                self._acknowledge()

    def receive_directly(self, request_id: int, message: m.Message) -> bool:
        request = self._pending.get(request_id)
        if request is None or not request.any_thread:
            return False
        # In this order, an interruption leaves the request either settled or safe to send again.
        request.settle(message)
        self._pending.pop(request_id, None)
        if request.once:
            self._to_acknowledge.append(request_id)
        return True

    def _acknowledge(self) -> None:
        if self._to_acknowledge:
            self.notify(self._acknowledgement())

    def _acknowledgement(self) -> m.Ack:
        answered: list[int] = []
        with contextlib.suppress(IndexError):  # two threads may be emptying the queue
            while len(answered) < MOST_PENDING:
                answered.append(self._to_acknowledge.popleft())
        return m.Ack(answered)

    def _fail(self, error: Error, quietly: bool = False) -> None:
        self.failure = self.failure or error
        self._pulse.remove(self)
        for request in self._pending.copy().values():
            self._pending.pop(request.id, None)
            request.settle(restate(error))
        if not self._opened.done():
            self._opened.set_result(None)
        if not quietly:
            self.on_failure(error)

    async def _keep_connected(self) -> None:
        addresses = self.target.addresses
        while self.failure is None:
            try:
                address, connection, greeting = await self._find(addresses)
            except ProtocolError:
                return self._fail(self.unreachable())
            self.address = str(address)
            standbys = [other for other in addresses if other != address]
            failover = self.background.spawn(self._fail_over(connection, standbys))
            try:
                if not isinstance(greeting, m.Welcome):
                    refused = greeting if isinstance(greeting, m.Refused) else m.Refused("", greeting.kind)
                    return self._fail(from_refusal(refused, self.address), quietly=self._closed)
                await self._use(connection, greeting)
            finally:
                self._connection = None
                for request in self._pending.copy().values():
                    if request.abandoned:
                        del self._pending[request.id]
                connection.abort()
                failover.cancel()
            self._search.errors[address] = sockets.describe(connection.lost.result())
            addresses = [*standbys, address]
            await asyncio.sleep(BACKOFF[0] * jitter.uniform(0.5, 1.0))

    async def _find(self, addresses: list[Address]) -> Found:
        async def warn() -> None:
            await asyncio.sleep(5)
            while True:
                log.warning("%s. Still trying", self.unreachable())
                await asyncio.sleep(30)

        warning = self.background.spawn(warn())
        try:
            return await self._search.find(addresses)
        finally:
            warning.cancel()

    async def _fail_over(self, connection: Connection, standbys: list[Address]) -> None:
        """A frozen daemon or a lost host closes nothing. It is left as soon as another one serves."""

        async def leave_for_a_standby() -> None:
            (await self._search.find(standbys)).connection.abort()
            connection.abort(TimeoutError())

        while standbys:
            await asyncio.sleep(FAILOVER_AFTER * jitter.uniform(0.5, 1.0))
            if self._pending and monotonic() - connection.heard > FAILOVER_AFTER:
                answer = self.send(m.Heartbeat()).reply
                await wait_for(answer, FAILOVER_AFTER)
                if not answer.done():
                    leaving = self.background.spawn(leave_for_a_standby())
                    try:
                        await wait_for(answer, math.inf)
                    finally:
                        leaving.cancel()

    def _hello(self) -> m.Hello:
        target, instance = self.target, self.welcome.instance if self._opened.done() else None
        # While there is a connection, another thread may yet send a request with a lower id on that.
        issued = 0 if self.connected else next(self._request_ids)
        pending = sorted(request.id for request in self._pending.copy().values() if request.once)
        if len(pending) > MOST_PENDING:
            issued = min(issued, pending[MOST_PENDING - 1])
        return m.Hello(
            target.job, self._id, target.liveness, target.token, instance, pending[:MOST_PENDING], issued
        )

    async def _use(self, connection: Connection, welcome: m.Welcome) -> None:
        self.welcome, self._connection = welcome, connection
        if welcome.pulse is not None:
            self._pulse.add(self, connection.remote_end, welcome.pulse, self.target.liveness)
        if not self._opened.done():
            self.local_host, self.remote_host = connection.local_host, connection.remote_host
            self._opened.set_result(None)
        if welcome.lapsed and self._set_ephemeral:
            log.warning("the daemon did not hear from this client in time, and dropped its ephemeral keys")
        unanswered = self._pending.copy().values()
        for request in unanswered:
            if request.withdrawn:
                self.notify(m.Withdraw(request.id))
        connection.listen((request.id, request.frame) for request in unanswered)
        await self._beat(connection)

    async def _beat(self, connection: Connection) -> None:
        """Send heartbeats until the connection is lost, or has been silent for three of them."""
        interval = min(self.target.liveness / 6, 10.0)
        beat, unanswered = None, 0
        while not connection.lost.done():
            progress = connection.progress
            await wait_for(connection.lost, interval * jitter.uniform(0.8, 1.0))
            # A heartbeat may be behind a large request. While that moves, the daemon is there.
            still = connection.progress == progress
            unanswered = unanswered + 1 if still and beat and not beat.reply.done() else 0
            if unanswered >= 3:
                connection.abort(TimeoutError())
            elif beat is None or beat.reply.done():
                beat = self.send(m.Heartbeat())
            else:
                self.notify(m.Heartbeat())
            self._acknowledge()


async def wait_for(future: asyncio.Future[Any], timeout: float) -> None:
    """Wait until `future` is done or the time is up. Neither that nor a cancellation cancels it."""
    if not future.done():
        await asyncio.wait([future], timeout=None if math.isinf(timeout) else timeout)
