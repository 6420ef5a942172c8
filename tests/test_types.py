"""A type checker catches ordinary mistakes in a user's program, and accepts the rest of it."""

import inspect
import pydoc
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pgcomm

ROOT = Path(__file__).parent.parent
PROGRAM = """
import array
from typing import Any, assert_type

import numpy as np
from numpy.typing import NDArray

import pgcomm
import pgcomm.testing

Floats = NDArray[np.float64]


async def asynchronous(x: Floats, op: pgcomm.ReduceOp) -> None:
    async with pgcomm.join() as g:
        assert_type(await g.all_reduce(x, op), Floats)
        assert_type(await g.all_gather_v(x), list[Floats])
        await g.all_gather(np.float32(1))
        await g.broadcast(array.array("f"))
        await g.exchange(send=[(b"ab", 1)], recv=[(x, 1)])
        await g.all_reduce(x, op="mean")  # wrong
        await g.all_reduce([1.0, 2.0])  # wrong
        await g.send({"loss": 1.0}, 1)  # wrong
        await g.broadcast(x, src=0)  # wrong
        await g.send(x)  # wrong
        g.all_reduce(x).sum()  # wrong
        (await g.gather(x)).sum()  # wrong
        (await g.split(g.rank % 2)).rank  # wrong
        g.subgroup([0]).rank  # wrong
        await g.store.get("key") + "text"  # wrong
        g.rank()  # wrong
    with pgcomm.join():  # wrong
        pass


def blocking(x: Floats, wait: bool) -> None:
    with pgcomm.blocking.join(rank=0, size=1) as g:
        assert_type(g.all_reduce(x), Floats)
        assert_type(g.all_reduce(x, wait=False), pgcomm.Work[Floats])
        assert_type(g.all_reduce(x, wait=wait), pgcomm.Work[Floats] | Floats)
        assert_type(g.channel("c").all_gather_object(1), list[Any])
        assert_type(g.commit(wait=False), pgcomm.Work[None])
        assert_type(g.store.get("key"), bytes)
        g.all_reduce(x, op="mean")  # wrong
        g.all_reduce(x, async_op=True)  # wrong
        g.all_reduce(x, wait=False).sum()  # wrong
        g.all_reduce(x).wait()  # wrong
        g.recv(x, "1")  # wrong
        g.gather(x).sum()  # wrong
        g.store.add("key", "1")  # wrong
        pgcomm.broadcast_state(g, None).close()  # wrong
    pgcomm.blocking.join(world_size=2)  # wrong


async def rank_of(g: pgcomm.Group) -> int:
    return g.rank


async def test() -> None:
    assert_type(await pgcomm.testing.run(2, rank_of), list[int])
    await pgcomm.testing.run(2, blocking)  # wrong
"""


def test_mypy_flags_each_planted_mistake_and_nothing_else(tmp_path):
    program = tmp_path / "program.py"
    program.write_text(PROGRAM)
    # With the project's settings and cache, so that only the program is new to it.
    checked = subprocess.run(
        [sys.executable, "-m", "mypy", program], cwd=ROOT, capture_output=True, text=True
    )
    flagged = {int(line) for line in re.findall(r"program\.py:(\d+): error", checked.stdout)}
    planted = {number for number, line in enumerate(PROGRAM.split("\n"), 1) if line.endswith("# wrong")}
    assert flagged == planted, checked.stdout + checked.stderr


def test_the_blocking_signatures_are_those_of_the_asynchronous_methods():
    script = runpy.run_path(ROOT / "scripts/blocking_stub.py")
    assert script["STUB"].read_text() == script["stub"](), "run scripts/blocking_stub.py"


def test_public_classes_have_source_and_help():
    for module in (pgcomm, pgcomm.blocking):
        for name in module.__all__:
            if inspect.isclass(thing := getattr(module, name)):
                assert f"class {name}" in inspect.getsource(thing)
                assert inspect.getdoc(thing).split("\n")[0] in pydoc.plaintext.document(thing)
