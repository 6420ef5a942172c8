"""Real processes that run functions of the test modules. They fork from a warm server."""

import asyncio
import contextlib
import ctypes
import inspect
import multiprocessing
import os
import signal
import traceback
import uuid

import uvloop

import pgcomm
from tests.support import leaks

DEADLINE = 90
# A call fails if it leaves a thread, a descriptor or a task. These functions mean to.
LEAVE_THINGS_OPEN = {
    "_listen_for",
    "advertise_a_closed_port",
    "connect_and_stall",
    "finish_while_rank_0_holds_the_gil",
    "own_keys_and_stall",
    "with_dtensors",
}

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["tests.support.ranks", "numpy.testing", "pytest", "hypothesis", "ml_dtypes"])
_pipe = None


def say(word=None):
    """In a process: send something to the test, which takes it with `Process.hear`."""
    _pipe.send(("said", word))


def hear():
    """In a process: block until the test calls `Process.tell`."""
    return _pipe.recv()


def told():
    """In a process: whether `hear` would return at once."""
    return _pipe.poll()


class Process:
    def __init__(self, env=None, namespace=None, loop="asyncio"):
        with leaks.kept():
            self._pipe, theirs = _context.Pipe()
            self._process = _context.Process(target=_serve, args=(theirs, env or {}, namespace, loop))
            self._process.start()
        self.pid = self._process.pid
        theirs.close()

    def start(self, function, *arguments, **keywords):
        """Begin a module-level function, plain or async. Calls run one after another."""
        self._pipe.send((function, arguments, keywords))

    def result(self):
        """What the function returned. What it raised is raised here."""
        return self._receive("returned")

    def error(self):
        """What the function raised."""
        try:
            returned = self.result()
        except (pgcomm.Error, asyncio.CancelledError, KeyboardInterrupt, ValueError, TypeError) as error:
            return error
        raise AssertionError(f"it raised nothing, and returned {returned!r}")

    def call(self, function, *arguments, **keywords):
        self.start(function, *arguments, **keywords)
        return self.result()

    def hear(self):
        return self._receive("said")

    def tell(self, word=None):
        self._pipe.send(word)

    def signal(self, number):
        os.kill(self.pid, number)

    def kill(self):
        self._process.kill()
        self._process.join()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.kill()
        self._pipe.close()

    def _receive(self, expected):
        assert self._pipe.poll(DEADLINE), f"process {self.pid} hangs"
        kind, value = self._pipe.recv()
        if kind == "raised":
            raise value
        assert kind == expected, f"it {kind} {value!r}"
        return value


class Ranks(list):
    """Processes that join a new group for each function, which gets the group as its first argument."""

    def __init__(self, url, processes):
        super().__init__(processes)
        self.url = url

    def start(self, function, *arguments, **join):
        """A plain function gets a `pgcomm.blocking.Group`. Keywords go to `join`."""
        join = {"url": self.url, "job": uuid.uuid4().hex, "size": len(self), "timeout": 60} | join
        self.job = join["job"]
        for rank, process in enumerate(self):
            body = _in_group if inspect.iscoroutinefunction(function) else _in_blocking_group
            process.start(body, function, arguments, join | {"rank": rank})

    def run(self, function, *arguments, **join):
        """Each rank's result. If some raise, the first cause is raised rather than a peer's echo of it."""
        self.start(function, *arguments, **join)
        results, errors = [], []
        for process in self:
            try:
                results.append(process.result())
            except Exception as error:
                errors.append(error)
        if errors:
            raise min(errors, key=lambda error: isinstance(error, pgcomm.PeerError))
        return results

    def errors(self, function, *arguments, **join):
        """What each rank raised."""
        self.start(function, *arguments, **join)
        return [process.error() for process in self]


async def _in_group(function, arguments, join):
    async with pgcomm.join(**join) as group:
        return await function(group, *arguments)


def _in_blocking_group(function, arguments, join):
    with pgcomm.blocking.join(**join) as group:
        return function(group, *arguments)


def _run(coroutine, loop):
    runner = asyncio.Runner(loop_factory=uvloop.new_event_loop if loop == "uvloop" else None)
    with runner, leaks.tasks_watched(runner.get_loop()):
        return runner.run(coroutine)


def _serve(pipe, env, namespace, loop):
    global _pipe
    _pipe = pipe
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.environ.update(env)
    if namespace is not None:
        with open(f"/run/netns/{namespace}") as file:
            assert ctypes.CDLL(None).setns(file.fileno(), 0) == 0
    with contextlib.suppress(EOFError):
        while True:
            function, arguments, keywords = pipe.recv()
            body = arguments[0] if function in (_in_group, _in_blocking_group) else function
            try:
                with leaks.watched(), leaks.kept(getattr(body, "__name__", "") in LEAVE_THINGS_OPEN):
                    value = function(*arguments, **keywords)
                    if inspect.iscoroutine(value):
                        value = _run(value, loop)
                pipe.send(("returned", value))
            except BaseException as error:
                sent = (
                    error
                    if isinstance(error, Exception | KeyboardInterrupt | asyncio.CancelledError)
                    else None
                )
                sent = sent or AssertionError(str(error))  # pytest's own outcomes do not pickle
                sent.add_note(f"In process {os.getpid()}:\n{traceback.format_exc()}")
                pipe.send(("raised", sent))
