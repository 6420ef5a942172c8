"""A client's standing with the daemon, kept across reconnects. It lives on the background thread."""

import asyncio
import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from time import monotonic
from typing import Any, TypeVar

from pgcomm._base.errors import Error, LimitError, ServerError, from_ending, from_refusal, restate
from pgcomm._base.log import log
from pgcomm._base.settings import Target
from pgcomm._control.connection import HELLO_ID, Connection
from pgcomm._control.search import BACKOFF, Found, Search, jitter
from pgcomm._runtime import sockets
from pgcomm._runtime.background import Background
from pgproto import messages as m
from pgproto.address import Address
from pgproto.errors import ProtocolError
from pgproto.framing import encode

M = TypeVar("M", bound=m.Message)

GRACE = 2.0  # for the daemon to confirm a withdrawal or a goodbye
SUSPICION = 1.0  # silence after which a client with standbys sends a heartbeat, and then looks for them
MOST_PENDING = 50_000  # request ids in a hello, which has a limit on its size


@dataclass(slots=True)
class Request:
    id: int
    frame: bytes
    once: bool
    reply: asyncio.Future[m.Message | Error]
    withdrawn: bool = False
    abandoned: bool = False  # nobody wants its reply, so it is not sent again


class Session:
    """Requests that have no reply are sent again on each new connection; the daemon acts on each once."""

    welcome: m.Welcome

    def __init__(self, target: Target) -> None:
        self.target = target
        self.address = str(target.addresses[0])
        self.local_host = self.remote_host = ""
        self.failure: Error | None = None
        self.on_event: Callable[[m.Message], None] = lambda event: None
        self.on_failure: Callable[[Error], None] = lambda error: None
        self.background = Background.acquire()
        self._id = os.urandom(16)
        self._issued = HELLO_ID
        self._pending: dict[int, Request] = {}
        self._to_acknowledge: list[int] = []
        self._connection: Connection | None = None
        self._search = Search(target, self._hello, self._receive)
        self._opened: asyncio.Future[None] = self.background.loop.create_future()
        self._closed = self._set_ephemeral = False
        self._keeper = self.background.spawn(self._keep_connected())

    @property
    def connected(self) -> bool:
        return self._connection is not None

    async def open(self, timeout: float) -> None:
        """Wait for the first connection. The daemon may start later than its clients."""
        await wait_for(self._opened, max(timeout, 0.5))
        if self.failure is not None or not self._opened.done():
            raise self.failure or self.unreachable()

    async def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        try:
            if self.failure is None and self._opened.done():
                await wait_for(self.send(m.Goodbye()).reply, GRACE)
        finally:
            self._keeper.cancel()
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
        request_id = self._issued = self._issued + 1
        frame = encode(request_id, message)
        self._set_ephemeral |= getattr(message, "ephemeral", False)
        request = Request(request_id, frame, message.once, self.background.loop.create_future())
        if self.failure is not None:
            request.reply.set_result(restate(self.failure))
        elif len(frame) - 4 > self.welcome.max_frame:
            limit = self.welcome.max_frame
            complaint = (
                f"this request has {len(frame)} bytes; the daemon at {self.address} takes {limit} at most"
            )
            request.reply.set_result(LimitError(complaint, address=self.address))
        else:
            self._pending[request_id] = request
            if self._connection is not None:
                self._connection.write(frame)
        return request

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
        match reply := request.reply.result():
            case Error():
                raise reply
            case _ if isinstance(reply, expect):
                return reply
            case m.Refused():
                raise from_refusal(reply, self.address)
            case m.Ended():
                raise from_ending(reply)
        raise ServerError(f"the daemon at {self.address} replied with {reply.kind}", address=self.address)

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

    def _receive(self, request_id: int, message: m.Message) -> None:
        if not request_id:
            self.on_event(message)
        elif request := self._pending.pop(request_id, None):
            request.reply.set_result(message)
            if request.once:
                self._to_acknowledge.append(request_id)
                if len(self._to_acknowledge) >= 32 or isinstance(message, m.Item):
                    self._acknowledge()

    def _acknowledge(self) -> None:
        if self._to_acknowledge:
            self.notify(m.Ack(self._to_acknowledge))
            self._to_acknowledge = []

    def _fail(self, error: Error, quietly: bool = False) -> None:
        self.failure = self.failure or error
        while self._pending:
            self._pending.popitem()[1].reply.set_result(restate(error))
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
            lookout = self.background.spawn(self._look_out(connection, standbys))
            try:
                if not isinstance(greeting, m.Welcome):
                    refused = greeting if isinstance(greeting, m.Refused) else m.Refused("", greeting.kind)
                    return self._fail(from_refusal(refused, self.address), quietly=self._closed)
                await self._use(connection, greeting)
            finally:
                self._connection = None
                self._pending = {key: each for key, each in self._pending.items() if not each.abandoned}
                connection.abort()
                lookout.cancel()
            self._search.troubles[address] = sockets.describe(connection.lost.result())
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

    async def _look_out(self, connection: Connection, standbys: list[Address]) -> None:
        """A frozen daemon or a lost host closes nothing. It is left as soon as another one serves."""

        async def leave_for_a_standby() -> None:
            (await self._search.find(standbys)).connection.abort()
            connection.abort(TimeoutError())

        while standbys:
            await asyncio.sleep(SUSPICION * jitter.uniform(0.5, 1.0))
            if self._pending and monotonic() - connection.heard > SUSPICION:
                answer = self.send(m.Heartbeat()).reply
                await wait_for(answer, SUSPICION)
                if not answer.done():
                    leaving = self.background.spawn(leave_for_a_standby())
                    try:
                        await wait_for(answer, math.inf)
                    finally:
                        leaving.cancel()

    def _hello(self) -> m.Hello:
        target, instance = self.target, self.welcome.instance if self._opened.done() else None
        pending = [request.id for request in self._pending.values() if request.once]
        issued = self._issued if len(pending) <= MOST_PENDING else pending[MOST_PENDING - 1]
        return m.Hello(
            target.job, self._id, target.liveness, target.token, instance, pending[:MOST_PENDING], issued
        )

    async def _use(self, connection: Connection, welcome: m.Welcome) -> None:
        self.welcome, self._connection = welcome, connection
        self._to_acknowledge = []
        if not self._opened.done():
            self.local_host, self.remote_host = connection.local_host, connection.remote_host
            self._opened.set_result(None)
        if welcome.lapsed and self._set_ephemeral:
            log.warning("the daemon did not hear from this client in time, and dropped its ephemeral keys")
        for request in self._pending.values():
            connection.write(request.frame)
            if request.withdrawn:
                self.notify(m.Withdraw(request.id))
        connection.listen()
        await self._beat(connection)

    async def _beat(self, connection: Connection) -> None:
        """Send heartbeats until the connection is lost, or has been silent for three of them."""
        interval = min(self.target.liveness / 6, 10.0)
        beat, unanswered = None, 0
        while not connection.lost.done():
            heard, unsent = connection.heard, connection.unsent
            await wait_for(connection.lost, interval * jitter.uniform(0.8, 1.0))
            # A heartbeat may be behind a large request. While that moves, the daemon is there.
            still = connection.heard == heard and connection.unsent >= unsent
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
