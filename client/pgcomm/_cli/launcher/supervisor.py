"""Runs the ranks of one host, and a private daemon if they need one, until they finish or one fails."""

import asyncio
import contextlib
import functools
import math
import os
import re
import secrets
import signal
import socket
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from pgcomm._base.settings import daemon_target
from pgcomm._cli.launcher.console import STDERR, STDOUT, Console, Source
from pgcomm._cli.launcher.first_cause import (
    describe_exit,
    exit_status,
    find_first_cause,
    how_it_exited,
    last_words,
)
from pgcomm._cli.launcher.process import Process, any_of
from pgcomm._cli.launcher.reaper import descendants
from pgcomm._cli.launcher.tracing import Tracing
from pgcomm._control import own_daemon
from pgcomm._control.ask import ask_daemon
from pgcomm.errors import Error
from pgproto import messages as m
from pgproto.text import name_ranks, printable

_STOPPING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_OTHER_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU)
GRACE = 10.0
GRACE_AFTER_SIGTERM = 300.0  # for a checkpoint. A scheduler that sends it has a deadline of its own
_KILL_TIMEOUT = 10.0
_NOTICE_TIMEOUT = 2.0
_INTERRUPTED_OUTPUT_TIMEOUT = 2.0


@dataclass(frozen=True)
class Launch:
    command: Sequence[str]
    job: str
    ranks: range  # those of this host
    size: int
    url: str | None = None  # None starts a private daemon
    variables: Mapping[str, str] = field(default_factory=dict)
    max_restarts: int = 0
    grace: float | None = None
    trace: str | None = None  # the file to write it to
    plain: bool = False  # no prefixes and no opening line, for ranks that print one report together


def supervise(launch: Launch, name: str) -> int:
    """Return the exit status for the launcher, whose messages begin with `name`."""

    async def main() -> int:
        with contextlib.nullcontext() if launch.trace is None else Tracing(launch.trace) as tracing:
            return await _Supervisor(launch, Console(name), tracing).run()

    if launch.url is not None:
        daemon_target(launch.url, None)  # one error for a bad address, and not one from each rank
    return asyncio.run(main())


def unique_job_name(program: str) -> str:
    readable = re.sub(r"[^A-Za-z0-9_.]+", "-", program)[:40].strip("-") or "job"
    return f"{readable}-{secrets.token_hex(4)}"


def _threads_per_rank(ranks: int) -> int:
    return max(1, len(os.sched_getaffinity(0)) // ranks)


class _Supervisor:
    def __init__(self, launch: Launch, console: Console, tracing: Tracing | None) -> None:
        self._tracing = tracing
        self._launch = launch
        self._console = console
        self._url = launch.url or ""
        self._daemon: Process | None = None
        self._ranks: dict[int, Process] = {}
        self._replaced: list[Process] = []
        self._restarts = dict.fromkeys(launch.ranks, 0)
        self._interrupted: asyncio.Future[int] = asyncio.get_running_loop().create_future()
        self._stopping_since = math.inf

    async def run(self) -> int:
        self._handle_signals()
        job = asyncio.create_task(self._run_job())
        await any_of(job, self._interrupted, self._console.failed)
        self._stopping_since = time.monotonic()
        job.cancel()
        await asyncio.wait([job])
        number = self._interrupted.result() if self._interrupted.done() else signal.SIGTERM
        await self._stop_ranks(number, job)
        await self._stop([self._daemon] if self._daemon else [], signal.SIGKILL)  # it heeds no other
        if self._tracing is not None:
            ranks = [*self._replaced, *self._ranks.values()]
            self._console.note(printable(self._tracing.write(self._launch.job, ranks)))

        report = asyncio.create_task(self._report(job))
        await any_of(report, self._interrupted)
        if not report.done():
            await asyncio.wait([report], timeout=_INTERRUPTED_OUTPUT_TIMEOUT)
        return report.result() if report.done() else 128 + self._interrupted.result()

    async def _run_job(self) -> Process | None:
        """Return the process whose failure ends the job, or None once every rank has finished."""
        launch = self._launch
        if launch.url is None and not await self._start_daemon():
            return self._daemon
        if not launch.plain:
            ranks = f"{name_ranks(launch.ranks)} of {launch.size}"
            self._console.note(printable(f"job {launch.job}, {ranks}, daemon {self._url}"))

        running = {asyncio.create_task(self._run_rank(rank)) for rank in launch.ranks}
        daemon_exit = [self._daemon.exited] if self._daemon else []
        try:
            while running:
                await any_of(*running, *daemon_exit)
                if self._daemon and self._daemon.exited.done():
                    return self._daemon
                finished = {task for task in running if task.done()}
                running -= finished
                if any(task.result().failed for task in finished):
                    break
            else:
                return None
        finally:
            for task in running:
                task.cancel()
        return await find_first_cause(self._ranks.values(), self._url, launch.job, self._grace())

    async def _start_daemon(self) -> bool:
        """False if it exited instead."""
        listening: asyncio.Future[str] = asyncio.get_running_loop().create_future()

        async def read_address(data: bytes) -> None:
            if not listening.done() and (address := own_daemon.address_in(data)):
                listening.set_result(str(address))

        command = [*own_daemon.COMMAND, "--log-level", "warning"]
        warnings = functools.partial(self._console.write, Source(STDERR, b"[daemon] "))
        with own_daemon.shielded():
            daemon = Process(
                "the daemon", command, own_daemon.environment(), stdout=read_address, stderr=warnings
            )
        self._daemon = daemon
        await any_of(listening, daemon.exited, timeout=own_daemon.START_TIMEOUT)
        if daemon.exited.done():
            return False
        if not listening.done():
            raise TimeoutError(f"the private daemon did not start within {own_daemon.START_TIMEOUT:g} s")
        self._url = listening.result()
        return True

    async def _run_rank(self, rank: int) -> Process:
        """Return the rank's last process, once that has exited."""
        allowed = self._launch.max_restarts
        while True:
            process = self._ranks[rank] = self._start_rank(rank)
            await any_of(process.exited)
            if not process.failed or self._restarts[rank] == allowed:
                return process
            # What it left running may hold memory or a GPU that its replacement needs.
            await any_of(process.gone)
            await any_of(process.drained)
            self._replaced.append(process)
            self._restarts[rank] += 1
            self._console.note(f"{describe_exit(process)}; restart {self._restarts[rank]} of {allowed}")

    def _start_rank(self, rank: int) -> Process:
        launch = self._launch
        environment = os.environ | launch.variables | (self._tracing.variables if self._tracing else {})
        environment |= {
            "PGCOMM_URL": self._url,
            "PGCOMM_JOB": launch.job,
            "PGCOMM_RESTART_COUNT": str(self._restarts[rank]),
            "RANK": str(rank),
            "WORLD_SIZE": str(launch.size),
            "LOCAL_RANK": str(launch.ranks.index(rank)),
            "LOCAL_WORLD_SIZE": str(len(launch.ranks)),
        }
        if len(launch.ranks) > 1:
            # Otherwise each rank's BLAS starts a thread for every core.
            environment.setdefault("OMP_NUM_THREADS", str(_threads_per_rank(len(launch.ranks))))
        prefix = b"" if launch.plain else f"[{rank:>{len(str(launch.size - 1))}}] ".encode()
        return Process(
            f"rank {rank}",
            launch.command,
            environment,
            stdout=functools.partial(self._console.write, Source(STDOUT, prefix)),
            stderr=functools.partial(self._console.write, Source(STDERR, prefix)),
            reads_stdin=rank == 0,
        )

    async def _stop_ranks(self, number: int, job: asyncio.Task[Process | None]) -> None:
        """The daemon hears of it first, or it would blame whichever rank went first."""
        ranks = self._ranks.values()
        if running := [each for each in ranks if not each.exited.done()]:
            await self._tell_daemon(self._notice(job, running, []))
        await self._stop(ranks, number)
        if failed := sorted((each for each in ranks if each.failed), key=lambda each: each.exit_time):
            await self._tell_daemon(self._notice(job, [], failed))

    def _notice(
        self, job: asyncio.Task[Process | None], stopping: list[Process], failed: list[Process]
    ) -> m.Stop:
        if self._interrupted.done():
            number = self._interrupted.result()
            why = f"got {signal.Signals(number).name}"
            # Even if it reached them first, as a scheduler's may.
            stopping = stopping + [each for each in self._ranks.values() if each.return_code == -number]
        else:
            cause = None if job.cancelled() or job.exception() else job.result()
            why = "failed" if cause is None else f"saw that {describe_exit(cause)}"
        host, pids = socket.gethostname(), [each.pid for each in stopping if each.pid]
        pids += descendants(*pids)  # they go too, and may have joined groups of their own
        exits = [m.Exit(each.pid, how_it_exited(each)) for each in failed if each.pid]
        return m.Stop(host, f"its launcher on {host} {why}", pids, exits)

    async def _tell_daemon(self, notice: m.Stop) -> None:
        """Unless it is the private one, which goes too. The ranks' grace matters more than its answer."""
        if self._launch.url is not None:
            with contextlib.suppress(Error, TimeoutError):
                async with asyncio.timeout(_NOTICE_TIMEOUT):
                    await ask_daemon(
                        daemon_target(self._url, None, self._launch.job), notice, _NOTICE_TIMEOUT
                    )

    async def _stop(self, processes: Iterable[Process], number: int) -> None:
        by_task = {process.gone: process for process in processes}
        if not by_task:
            return
        for process in by_task.values():
            process.send_signal(number)
            process.send_signal(signal.SIGCONT)  # a frozen process acts on nothing else
        grace = self._grace()
        _, left = await asyncio.wait(by_task, timeout=min(grace, GRACE))
        if left and grace > GRACE:
            names = ", ".join(process.name for task, process in by_task.items() if task in left)
            self._console.note(f"waiting up to {grace:g} s for {names} to stop")
            _, left = await asyncio.wait(left, timeout=grace - GRACE)
        for process in map(by_task.__getitem__, left):
            if not process.exited.done():
                self._console.note(f"{process.name} is still running after {grace:g} s; killing it")
                process.send_signal(signal.SIGKILL)
        _, left = await asyncio.wait(by_task, timeout=_KILL_TIMEOUT)
        for process in map(by_task.__getitem__, left):
            self._console.note(f"{process.name} (pid {process.pid}) or a child of it has outlived SIGKILL")

    def _grace(self) -> float:
        if self._launch.grace is not None:
            return self._launch.grace
        terminated = self._interrupted.done() and self._interrupted.result() == signal.SIGTERM
        return GRACE_AFTER_SIGTERM if terminated else GRACE

    async def _report(self, job: asyncio.Task[Process | None]) -> int:
        """Have the last word, after all other output, and return the exit status."""
        await asyncio.gather(*(process.drained for process in self._processes() if process.gone.done()))
        await self._console.flush()
        if not job.cancelled() and (cause := job.result()):
            words = last_words(cause)
            self._console.note(f"first cause: {describe_exit(cause)}" + (":" if words else ""))
            await self._console.write(Source(STDERR, b"    "), words)
            return exit_status(cause)
        if job.cancelled() and self._interrupted.done():
            await self._console.note(f"stopped by {signal.Signals(self._interrupted.result()).name}")
            return 128 + self._interrupted.result()
        if self._console.failed.done():
            raise self._console.failed.result()
        return 0

    def _processes(self) -> list[Process]:
        return [*self._ranks.values(), *([self._daemon] if self._daemon else [])]

    def _handle_signals(self) -> None:
        loop = asyncio.get_running_loop()
        under_nohup = signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
        for stopping in _STOPPING_SIGNALS:
            if not (stopping == signal.SIGHUP and under_nohup):
                loop.add_signal_handler(stopping, self._interrupt, stopping)
        for other in _OTHER_SIGNALS:
            loop.add_signal_handler(other, self._signal_ranks, other)
        loop.add_signal_handler(signal.SIGTSTP, self._suspend)

    def _signal_ranks(self, number: int) -> None:
        for process in self._ranks.values():
            process.send_signal(number)

    def _interrupt(self, number: int) -> None:
        if not self._interrupted.done():
            self._interrupted.set_result(number)
        # Ctrl-C again means now. The pause tells a person from a wrapper that signals us twice.
        if number == signal.SIGINT and time.monotonic() - self._stopping_since > 0.2:
            self._signal_ranks(signal.SIGKILL)

    def _suspend(self) -> None:
        for process in self._processes():
            process.send_signal(signal.SIGSTOP)
        os.kill(os.getpid(), signal.SIGSTOP)
        for process in self._processes():
            process.send_signal(signal.SIGCONT)
