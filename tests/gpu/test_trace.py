"""GPU operations are in a rank's timeline, which says whose times they are."""

import asyncio

import numpy as np

from tests.client.cli.commands import PGCOMM, run, wait_until
from tests.gpu.machine import up
from tests.support.jobs import operations_in


async def work_and_trace(g, url, job, path):
    for _ in range(2):  # the first is checked, and the second launched at the call
        await g.all_reduce(up([1, 2, 3], np.float32))
    await (g.recv(up([0], np.int64), 0) if g.rank else g.send(up([1], np.int64), 1))
    await g.all_reduce(np.ones(2))
    if g.rank == 0:
        trace = [*PGCOMM, "trace", "--url", url, "--job", job, "-o", path, "--timeout", 60]
        await asyncio.to_thread(wait_until, lambda: "of 2 ranks" in run(*trace).stderr, "both ranks answer")
    await g.barrier()


def test_a_trace_has_their_bytes_and_says_that_their_times_are_the_host_s(standin_rig, job, tmp_path):
    group, path = standin_rig.ranks(2), tmp_path / "trace.json"
    group.run(work_and_trace, group.url, job, path, job=job)
    host_s = "the host's, not the GPU's"
    assert [
        (each["name"], each["args"]["bytes"], each["args"].get("times")) for each in operations_in(path)[0]
    ] == [
        ("all_reduce", 12, host_s),
        ("all_reduce", 12, host_s),
        ("send", 8, host_s),
        ("all_reduce", 16, None),
    ]
