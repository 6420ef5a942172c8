"""Each kind of leak fails a test, in its own process and in one that it has spawned."""

import asyncio
import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from pgcomm._native import core
from pgcomm._runtime.background import Background
from tests.support import leaks

_kept = []


def leave_a_descriptor():
    os.eventfd(0)


def leave_a_thread():
    threading.Thread(target=threading.Event().wait, name="forgotten", daemon=True).start()


def leave_a_native_thread():
    _kept.append(core.Engine())
    _kept[-1].start()


async def leave_a_task():
    _kept.append(asyncio.create_task(asyncio.Event().wait(), name="forgotten"))


async def drop_a_failed_task():
    async def fail():
        raise KeyError("unseen")

    await asyncio.wait([asyncio.create_task(fail())])


def raise_in_the_background_loop():
    background, ended = Background.acquire(), threading.Event()
    background.call(divmod, 1, 0)
    background.call(background.release, ended.set)
    ended.wait()


def raise_in_a_thread():
    thread = threading.Thread(target=divmod, args=(1, 0), name="unlucky")
    thread.start()
    thread.join()


LEAKS = {
    leave_a_descriptor: "of anon_inode:[eventfd]",
    leave_a_thread: "the thread forgotten",
    leave_a_native_thread: "the thread pgcomm-engine",
    leave_a_task: "the task <Task pending name='forgotten'",
    drop_a_failed_task: "Task exception was never retrieved",
    raise_in_the_background_loop: "a loop's unhandled error: Exception in callback",
    raise_in_a_thread: "ended the thread unlucky",
}


def lose_patience():
    leaks.PATIENCE = 0


def test_a_leak_in_a_process_fails_its_call(spawn):
    process = spawn()
    process.call(lose_patience)
    for function, text in LEAKS.items():
        with pytest.raises(AssertionError, match="left behind") as caught:
            process.call(function)
        assert text in str(caught.value)


def test_a_pipe_that_was_there_before_is_no_leak_whatever_it_held():
    reader, writer = os.pipe()
    os.write(writer, b".")
    with leaks.watched():
        os.read(reader, 1)
    os.close(reader)
    os.close(writer)


def leak_and_raise():
    leave_a_descriptor()
    raise ValueError("as the test expects")


def test_an_expected_error_hides_no_leak(spawn):
    process = spawn()
    process.call(lose_patience)
    process.start(leak_and_raise)
    with pytest.raises(AssertionError, match="left behind"):
        process.error()


def test_a_leak_fails_a_test(tmp_path):
    imports = [f"from tests.test_leaks import {each.__name__} as test_{each.__name__}" for each in LEAKS]
    lines = [
        *imports,
        "from tests.test_leaks import lose_patience",
        "lose_patience()",
        "def test_tidy(): pass",
    ]
    (tmp_path / "test_sloppy.py").write_text("\n".join(lines))
    command = [sys.executable, "-m", "pytest", "-c", "pyproject.toml", "-p", "tests.conftest", "-q", tmp_path]
    shown = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True).stdout
    assert f"{len(LEAKS)} errors" in shown.splitlines()[-1]
    assert [text for text in LEAKS.values() if text not in shown] == []
