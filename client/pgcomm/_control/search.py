"""Finding the daemon that serves, among a daemon and its standbys."""

import asyncio
import random
from collections.abc import Callable, Sequence
from typing import NamedTuple

from pgcomm._base.settings import Target
from pgcomm._control.connection import Connection, Receiver
from pgcomm._control.own_daemon import PrivateTarget
from pgcomm._runtime import sockets
from pgcomm._runtime.background import Background
from pgproto import messages as m
from pgproto.address import Address
from pgproto.errors import Code, ProtocolError
from pgproto.text import printable

BACKOFF = (0.02, 1.0)  # between attempts at one address: the first pause and the longest
HEAD_START = 0.5  # of a silent address on the next. Two hellos to one daemon would cut each other off
# The global generator is the application's, and often seeded alike on all ranks.
jitter = random.SystemRandom()

_GONE = (
    ". It was this job's private daemon, which exits once the other ranks have gone. "
    "If this rank was frozen or cut off, they took it for dead"
)


class Found(NamedTuple):
    """A daemon's last word on a hello."""

    address: Address
    connection: Connection
    greeting: m.Message


class Search:
    """Each address is tried on its own schedule, so that a frozen daemon or a lost host holds up no other."""

    def __init__(
        self, background: Background, target: Target, hello: Callable[[], m.Hello], receiver: Receiver
    ) -> None:
        self.errors = dict.fromkeys(target.addresses, "no answer")
        self._background = background
        self._target = target
        self._hello = hello
        self._receiver = receiver

    def __str__(self) -> str:
        return "; nor at ".join(f"{address}: {error}" for address, error in self.errors.items())

    async def find(self, addresses: Sequence[Address]) -> Found:
        """Waits for ever, unless it raises ProtocolError.

        That is when a new client meets something that is no daemon, or a private daemon has gone.
        """
        loop = asyncio.get_running_loop()
        attempts: list[asyncio.Task[Found]] = []
        winner = None
        try:
            for address in addresses:
                failed_once: asyncio.Future[None] = loop.create_future()
                attempts.append(loop.create_task(self._keep_trying(address, failed_once)))
                any_of: list[asyncio.Future[None] | asyncio.Task[Found]] = [failed_once, *attempts]
                await asyncio.wait(any_of, timeout=HEAD_START, return_when=asyncio.FIRST_COMPLETED)
                if any(attempt.done() for attempt in attempts):
                    break
            done, _ = await asyncio.wait(attempts, return_when=asyncio.FIRST_COMPLETED)
            winner = done.pop()
            return winner.result()
        finally:
            for attempt in attempts:
                if attempt is not winner and not attempt.cancel() and attempt.exception() is None:
                    attempt.result().connection.abort()

    async def _keep_trying(self, address: Address, failed_once: asyncio.Future[None]) -> Found:
        pause = BACKOFF[0]
        while (found := await self._try(address)) is None:
            if not failed_once.done():
                failed_once.set_result(None)
            await asyncio.sleep(pause * jitter.uniform(0.5, 1.0))
            pause = min(2 * pause, BACKOFF[1], self._target.liveness / 4)
        return found

    async def _try(self, address: Address) -> Found | None:
        connection, hello = Connection(self._background, self._receiver), self._hello()
        new_client = hello.instance is None
        try:
            greeting = await connection.open(address, hello, self._target.trusted)
        except (OSError, ProtocolError) as error:
            self.errors[address] = sockets.describe(error)
            if isinstance(error, ProtocolError) and new_client:
                raise
            if isinstance(error, ConnectionRefusedError) and isinstance(self._target, PrivateTarget):
                self.errors[address] += _GONE
                raise ProtocolError(self.errors[address]) from None
            return None
        # A new client is told of a limit at once. One that has work under way waits for its place.
        passing = (Code.UNAVAILABLE,) if new_client else (Code.UNAVAILABLE, Code.LIMIT)
        if isinstance(greeting, m.Refused) and greeting.code in passing:
            self.errors[address] = printable(greeting.message)
            connection.abort()
            return None
        self.errors[address] = "no answer"
        return Found(address, connection, greeting)
