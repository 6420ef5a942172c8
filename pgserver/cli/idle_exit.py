"""Ends a daemon that was started for one job, once that job has gone."""

import argparse
import asyncio
import signal

from pgserver.net.connection import Connection
from pgserver.net.conversation import Conversation
from pgserver.protocols.service import Service

FIRST_CLIENT_TIMEOUT = 30.0
GRACE = 0.2  # for a client that is reconnecting
PAUSE = 0.05


class IdleExit(Service):
    first_bytes = b""
    _watching: asyncio.Task[None] | None = None

    @staticmethod
    def add_flags(parser: argparse.ArgumentParser) -> None:
        parser.add_argument(
            "--exit-when-unused",
            action="store_true",
            help=f"exit when the last client has gone, or if none comes in {FIRST_CLIENT_TIMEOUT:g} s",
        )

    async def start(self) -> None:
        if self.options.exit_when_unused:
            self._watching = asyncio.create_task(self._watch())

    async def stop(self) -> None:
        if self._watching is not None:
            self._watching.cancel()

    def accept(self, connection: Connection) -> Conversation:
        raise AssertionError("no first byte leads here")

    async def _watch(self) -> None:
        # Counted in pauses, not by the clock, so that a stall of the daemon itself does not end it.
        left, requests, had_job = FIRST_CLIENT_TIMEOUT, 0, False
        while left > 0:
            await asyncio.sleep(PAUSE)
            earlier, requests = requests, self.server.counters.requests.total()
            used = requests > earlier or (requests and self.server.connections)
            had_job = had_job or any(self.server.daemon.jobs)  # `pgcomm status` names none
            left = GRACE if used and had_job else left - PAUSE
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])  # a private daemon has it blocked
        signal.raise_signal(signal.SIGTERM)
