"""Finds the threads, descriptors and tasks that some code leaves, and the errors that nobody handled."""

import asyncio
import contextlib
import fcntl
import gc
import logging
import os
import struct
import termios
import threading
import time
from pathlib import Path

# A thread may still be ending when the work that needed it is done. Only a real leak takes this long.
PATIENCE = 5

_watches = []


class Watch:
    def __init__(self):
        self.known = _resources()
        self.faults = []

    def filter(self, record):
        """Every loop, also uvloop's on the background thread, logs what nobody has handled."""
        if record.levelno >= logging.ERROR:
            self.faults.append(f"a loop's unhandled error: {logging.Formatter().format(record)}")
        return True

    def thread_raised(self, what):
        self.faults.append(f"{what.exc_value!r} ended the thread {what.thread.name}")

    def leaked(self):
        deadline = time.monotonic() + PATIENCE
        gc.collect()  # a task or a future reports its error when it is dropped
        while (leaked := _resources(excused=_is_opened_once) - self.known) and time.monotonic() < deadline:
            time.sleep(0.002)
            gc.collect()
        return sorted(leaked)


@contextlib.contextmanager
def watched():
    """Raises at its end if something is left. What is left after a failed assertion is no news."""
    watch, hook = Watch(), threading.excepthook
    _watches.append(watch)
    logging.getLogger("asyncio").addFilter(watch)
    threading.excepthook = lambda what: (watch.thread_raised(what), hook(what))
    gc.freeze()  # so that a collection need not go through all of torch
    try:
        yield
    except AssertionError:
        watch = None
        raise
    finally:
        found = [] if watch is None else watch.leaked() + watch.faults
        gc.unfreeze()
        threading.excepthook = hook
        logging.getLogger("asyncio").removeFilter(_watches.pop())
        assert not found, "\n  ".join(["left behind:", *found])


@contextlib.contextmanager
def kept(condition=True):
    """What is opened in here has an owner that may outlive the code that is watched."""
    watches = _watches.copy() if condition else []
    before = _resources() if watches else None
    try:
        yield
    finally:
        for watch in watches:
            watch.known |= _resources() - before


@contextlib.contextmanager
def tasks_watched(loop):
    """Inside `watched`, and before the loop's runner cancels the tasks that are left, in silence."""
    before = asyncio.all_tasks(loop)
    try:
        yield
    finally:
        left = [task for task in asyncio.all_tasks(loop) - before if not task.cancelling()]
        _watches[-1].faults += [f"the task {task!r}" for task in left]


def _is_opened_once(number, target):
    """The lock of each copy of libuv, which is a pipe that holds one byte, or the daemon's netlink socket."""
    if target.startswith("pipe:"):
        return struct.unpack("i", fcntl.ioctl(int(number), termios.FIONREAD, bytes(4))) == (1,)
    if target.startswith("socket:"):
        return os.getxattr(f"/proc/self/fd/{number}", "system.sockprotoname") == b"NETLINK\0"
    return False


def _resources(excused=lambda number, target: False):
    """Of the threads that Python does not know, only ours: the others are the pools of libraries."""
    threads = [each for each in threading.enumerate() if not isinstance(each, threading._DummyThread)]
    # One that is stuck in NCCL is abandoned by design. tests/gpu counts those itself.
    threads = [each for each in threads if not each.name.startswith("pgcomm-gpu")]
    found = {f"the thread {each.name} ({each.native_id})" for each in threads}
    for task in os.listdir("/proc/self/task"):
        with contextlib.suppress(OSError):
            if (name := Path(f"/proc/self/task/{task}/comm").read_text().strip()).startswith("pgcomm"):
                found.add(f"the thread {name} ({task})")
    for number in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            if not excused(number, target := os.readlink(f"/proc/self/fd/{number}")):
                found.add(f"the descriptor {number} of {target}")
    return found
