"""Where this process is, for `pgcomm status --stacks`."""

import asyncio
import sys
import threading
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any

LONGEST = 2**16


def describe_stacks(loop: asyncio.AbstractEventLoop | None) -> str:
    """The other threads' stacks, and where each task of `loop` is suspended."""
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    parts = [
        f"Thread {names.get(ident, ident)}:\n{''.join(traceback.format_stack(frame))}"
        for ident, frame in sys._current_frames().items()
        if ident != threading.get_ident()
    ]
    for task in asyncio.all_tasks(loop) if loop is not None else ():
        summary = traceback.StackSummary.extract(
            (frame, frame.f_lineno) for frame in _awaits(task.get_coro())
        )
        if summary:
            parts.append(f"Task {task.get_name()}:\n{''.join(summary.format())}")
    return "\n".join(parts).encode(errors="backslashreplace").decode()[:LONGEST]


def _awaits(coroutine: Any) -> Iterator[FrameType]:
    while frame := getattr(coroutine, "cr_frame", None):
        yield frame
        coroutine = coroutine.cr_await
