"""What a stand-in cannot show. The other files' tests run on hardware too, wherever they use `rig`."""

import asyncio
import itertools
import sys
import time
from importlib.util import find_spec

import pytest

from tests.client.cli.commands import Command, run
from tests.gpu import machine
from tests.gpu.conftest import REHEARSAL
from tests.gpu.machine import down, up
from tests.support.ranks import Ranks

pytestmark = pytest.mark.gpu
unrehearsed = pytest.mark.skipif(REHEARSAL, reason="the stand-ins have no room or no kernel for it")


async def more_than_2_to_the_31(g):
    import cupy

    x = cupy.empty(2**31 + 8, "u1")
    x.data.memset(g.rank + 1, x.nbytes)
    await g.all_reduce(x)
    return [down(x[start : start + 4]).tolist() for start in (0, 2**31 - 2, 2**31 + 4)]


@unrehearsed
def test_an_array_of_over_2_to_the_31_elements(real_rig):
    assert Ranks(real_rig.url, real_rig.fresh(range(2))).run(more_than_2_to_the_31) == [[[3] * 4] * 3] * 2


async def use_cuda_while_a_kernel_waits(g, deed):
    """Rank 0's kernel waits for rank 1's. Meanwhile one of its threads makes a call that waits for the
    device."""
    import cupy

    x, side = up([1]), cupy.cuda.Stream(non_blocking=True)
    await g.all_reduce(x)
    spare = cupy.cuda.runtime.malloc(1 << 20)

    def act():
        cupy.cuda.Device(machine.device).use()
        if deed == "free":
            cupy.cuda.runtime.free(spare)
        else:
            cupy.RawKernel('extern "C" __global__ void first_launch() {}', "first_launch")((1,), (1,), ())

    if g.rank == 1:
        with machine.busy(side):
            work = g.all_reduce(x, stream=side)
            await g.barrier()
        await work
        return None
    work = g.all_reduce(x)
    await work.queued(side)
    acting, ticks = asyncio.ensure_future(asyncio.to_thread(act)), []
    for _ in range(500):
        await asyncio.sleep(0.002)
        ticks.append(time.monotonic())
    await g.barrier()
    await asyncio.gather(work, acting)
    return max(later - earlier for earlier, later in itertools.pairwise(ticks))


@pytest.mark.parametrize("deed", ["free", pytest.param("first launch", marks=unrehearsed)])
def test_the_loop_runs_while_cuda_calls_wait_for_a_kernel(real_rig, deed):
    """If the loop stalled with that call, rank 0 would never reach the barrier that lets the kernel end."""
    longest = real_rig.ranks(2).run(use_cuda_while_a_kernel_waits, deed, timeout=30)[0]
    print(f"the longest gap between two turns of the loop: {longest * 1000:.1f} ms")


ONE_NCCL = """
import re, sys
for name in sys.argv[1:]:
    __import__(name)
import torch, cupy.cuda.nccl
torch.cuda.is_available() or sys.exit(print("no CUDA"))
print(len(set(re.findall(r"/.*libnccl.so.*", open("/proc/self/maps").read()))))
"""


@pytest.mark.parametrize("first", ["torch", "cupy.cuda.nccl"])
def test_torch_and_cupy_share_one_nccl(real_rig, first):
    copies = run(sys.executable, "-c", ONE_NCCL, first).stdout.strip() if find_spec("torch") else "no CUDA"
    if copies == "no CUDA":
        pytest.skip("there is no torch with CUDA")
    assert copies == "1"


ABANDON = """
import os, sys, threading, cupy, pgcomm.blocking
from pgcomm._backends.gpu.communicators import Communicators
rank = int(sys.argv[3])
os.environ.update(NCCL_HOSTID=f"host {rank}", NCCL_SOCKET_IFNAME="lo")
if rank == 1:
    Communicators.connect = lambda *_: threading.Event().wait()
try:
    with pgcomm.blocking.join(sys.argv[1], job=sys.argv[2], rank=rank, size=2) as g:
        g.all_reduce(cupy.zeros(1), timeout=10)
except pgcomm.GroupTimeout:
    print("timed out")
"""


def test_a_process_exits_with_a_thread_abandoned_inside_nccl(real_rig, job):
    command = [sys.executable, "-c", ABANDON, real_rig.url, job]
    with Command(*command, 0) as first, Command(*command, 1) as second:
        for result in (first.finish(), second.finish()):
            assert (result.returncode, "timed out" in result.stdout) == (0, True), result.stderr
