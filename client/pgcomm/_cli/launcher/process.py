"""A child of the launcher: started under a reaper, with its output passed on."""

import asyncio
import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

Sink = Callable[[bytes], Awaitable[None]]

_REAPER = Path(__file__).with_name("reaper.py")
_CHUNK = 1 << 16
# An unfinished line, such as a prompt, is shown once nothing has been added to it for this long.
_PAUSE = 0.5
_TAIL_BYTES = 1 << 14


async def any_of(*futures: asyncio.Future[Any], timeout: float | None = None) -> None:
    """Wait until one is done or the time is up. None of them is cancelled."""
    await asyncio.wait(futures, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)


class Process:
    """Starts at once. It and all its descendants end with the launcher, however the launcher ends."""

    def __init__(
        self,
        name: str,
        command: Sequence[str],
        environment: Mapping[str, str],
        *,
        stdout: Sink,
        stderr: Sink,
        reads_stdin: bool = False,
    ) -> None:
        loop = asyncio.get_running_loop()
        self.name = name
        self.pid: int | None = None
        self.exited: asyncio.Future[int] = loop.create_future()  # gives the return code
        self.exit_time = float("inf")
        self.stderr_tail = b""

        self._socket, reapers_end = socket.socketpair()
        with reapers_end, _REAPER.open() as script:
            # Not by its path: the reaper would take `pkill -f pgcomm` for a signal to every process.
            by_number = f"/proc/self/fd/{script.fileno()}"
            self._reaper = subprocess.Popen(
                [sys.executable, "-I", "-S", by_number, "reaper", str(reapers_end.fileno())],
                env=environment,
                stdin=None if reads_stdin else subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                pass_fds=[script.fileno(), reapers_end.fileno()],
                # So Ctrl-C arrives once, through us, and a SIGKILL for our process group spares the reaper.
                start_new_session=True,
            )
        self._socket.sendall(json.dumps(list(command)).encode() + b"\n")
        self._socket.setblocking(False)

        async def remember_and_pass_on(data: bytes) -> None:
            self.stderr_tail = (self.stderr_tail + data)[-_TAIL_BYTES:]
            await stderr(data)

        assert self._reaper.stdout and self._reaper.stderr
        # Done when no descendant is left, and when their output has been passed on as well.
        self.gone = loop.create_task(self._follow_reaper())
        self.drained = asyncio.gather(
            self._forward(self._reaper.stdout, stdout),
            self._forward(self._reaper.stderr, remember_and_pass_on),
        )

    @property
    def return_code(self) -> int | None:
        return self.exited.result() if self.exited.done() else None

    @property
    def failed(self) -> bool:
        return bool(self.return_code)

    def send_signal(self, number: int) -> None:
        """A warning goes to the process alone, other signals to its group too. Harmless once it has ended."""
        with contextlib.suppress(OSError):
            self._socket.send(bytes([number]))

    async def _follow_reaper(self) -> None:
        received = b""
        with self._socket, contextlib.suppress(ConnectionError):
            while data := await asyncio.get_running_loop().sock_recv(self._socket, 64):
                received += data
                match received.split(b"\n"):
                    case [pid, _]:
                        self.pid = int(pid)
                    case [pid, return_code, _]:
                        self.pid = int(pid)
                        self._set_exited(int(return_code))
        reapers_code = self._reaper.wait()
        if not self.exited.done():
            # The reaper was killed, which kills the process too. Its group is all that we can still find.
            if self.pid is not None:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(self.pid, signal.SIGKILL)
            self._set_exited(reapers_code or 1)

    def _set_exited(self, return_code: int) -> None:
        self.exit_time = time.monotonic()
        self.exited.set_result(return_code)

    async def _forward(self, pipe: IO[bytes], sink: Sink) -> None:
        """Pass on whole lines where possible, so that the lines of two ranks don't mix."""
        os.set_blocking(pipe.fileno(), False)
        unfinished = b""
        with pipe:
            while (data := await self._read(pipe.fileno(), _PAUSE if unfinished else None)) != b"":
                pending = unfinished + (data or b"")
                if data is None or len(unfinished) >= _CHUNK:
                    end = len(pending)
                else:
                    end = max(pending.rfind(b"\n"), pending.rfind(b"\r")) + 1
                unfinished = pending[end:]
                if end:
                    await sink(pending[:end])
        if unfinished:
            await sink(unfinished)

    async def _read(self, fd: int, timeout: float | None) -> bytes | None:
        """The next bytes, b"" at the end, or None if nothing came in time."""
        loop = asyncio.get_running_loop()
        if not self.gone.done():
            readable = loop.create_future()
            loop.add_reader(fd, lambda: None if readable.done() else readable.set_result(None))
            try:
                await any_of(readable, self.gone, timeout=timeout)
            finally:
                loop.remove_reader(fd)
        try:
            return os.read(fd, _CHUNK)
        except BlockingIOError:
            # The pipe can outlive the processes: ssh, for one, hands it to a shared connection.
            return b"" if self.gone.done() else None
