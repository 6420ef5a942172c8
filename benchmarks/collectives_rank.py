"""One rank of collectives.py. It reads its plan from the given folder, where rank 0 then writes the times."""

import asyncio
import json
import socket
import statistics
import sys
import timeit
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import uvloop
from collectives_cases import AWAITED, GLOO, MEMORY_LIMIT, MPI, OURS, ROUND_TRIP, Case
from collectives_report import progress
from mpi4py.MPI import COMM_WORLD, IN_PLACE

import pgcomm
from pgcomm._cli.bench.timing import (
    Contender,
    loop_over,
    measure,
    pgcomm_contender,
    pgcomm_line_up,
    pgcomm_statement,
    round_trip,
)
from pgcomm._cli.bench.workloads import ROOT, Checked, Workload, WrongResult

Times = dict[str, float]

# Tens of microseconds of bytecode between looks at the work, all of it with the GIL held.
BUSY = """
work = {start}
while not work.{done}():
    for _ in range(2000):
        pass
{finish}
"""


def as_tensor(array: Any) -> Any:
    import torch

    return torch.from_numpy(array.view(np.uint8)).view(getattr(torch, array.dtype.name))


def mpi_contender(statement: str, own: Checked | None = None, **names: Any) -> Contender:
    repeat = loop_over(statement, world=COMM_WORLD, IN_PLACE=IN_PLACE, **names)
    line_up = loop_over("world.Allreduce(IN_PLACE, x)", world=COMM_WORLD, IN_PLACE=IN_PLACE, x=np.zeros(1))
    return Contender(MPI, repeat, partial(line_up, 1), own)


def mpi_on_arrays(w: Workload) -> Contender:
    if w.is_float and w.dtype.itemsize == 2:  # the MPI standard has no such types
        w = Workload(w.op, w.nbytes, "float32", w.rank, w.size)
    statements = {
        "all_reduce": "world.Allreduce(IN_PLACE, x)",
        "broadcast": f"world.Bcast(x, {ROOT})",
        "all_gather": "world.Allgather(x, out)",
        "reduce_scatter": "world.Reduce_scatter_block(x, out)",
        "all_to_all": "world.Alltoall(x, out)",
        "send_recv": round_trip(w, f"world.Send(x, {w.partner})", f"world.Recv(out, {w.partner})"),
    }
    return mpi_contender(statements[w.op], w, x=w.x, out=w.out)


def gloo_on_arrays(w: Workload, busy: bool) -> Contender:
    import torch
    import torch.distributed as dist

    statement = {
        "all_reduce": "dist.all_reduce(x)",
        "broadcast": f"dist.broadcast(x, {ROOT})",
        "all_gather": "dist.all_gather_single(out, x)",
        "reduce_scatter": "dist.reduce_scatter_single(out, x)",
        "all_to_all": "dist.all_to_all_single(out, x)",
        "send_recv": round_trip(w, f"dist.send(x, {w.partner})", f"dist.recv(out, {w.partner})"),
    }[w.op]
    if busy:
        start = statement.removesuffix(")") + ", async_op=True)"
        statement = BUSY.format(start=start, done="is_completed", finish="work.wait()")
    repeat = loop_over(statement, dist=dist, x=as_tensor(w.x).flatten(), out=as_tensor(w.out).flatten())
    line_up = loop_over("dist.all_reduce(x)", dist=dist, x=torch.zeros(1))
    return Contender(GLOO, repeat, partial(line_up, 1))


def memory_limit(w: Workload) -> float:
    source, target = np.ones((2, max(1, w.nbytes // 4)), np.float32)

    def once() -> None:
        np.copyto(target, source)
        if w.operation.reduces:
            np.add(target, source, out=target)

    calls = max(1, min(1000, (4 << 20) // w.nbytes))
    return statistics.median(timeit.repeat(once, number=calls, repeat=9)) / calls


async def time_arrays(g: pgcomm.Group, case: Case, gloo: bool, seconds: float) -> Times:
    w = Workload(case.op, case.nbytes, case.dtype, g.rank, g.size)
    view = as_tensor if case.tensor else np.asarray
    ours = pgcomm_contender(g, w, view)
    if case.busy:
        start = pgcomm_statement(w).removeprefix("await ")
        statement = BUSY.format(start=start, done="done", finish="await work")
        busy = loop_over(statement, g=g, x=view(w.x), out=view(w.out))
        contenders = [Contender(OURS, busy, ours.line_up), Contender(AWAITED, ours.repeat, ours.line_up)]
    else:
        contenders = [ours, mpi_on_arrays(w)]
    if gloo or case.busy:
        contenders.append(gloo_on_arrays(w, case.busy))
    times = await measure(g, w, contenders, seconds)
    return times | {MEMORY_LIMIT: memory_limit(w)} if g.rank == 0 else times


class Gathered(Checked):
    def __init__(self, size: int) -> None:
        self.expected = [{"rank": rank, "step": 1200, "loss": 0.25, "phase": "train"} for rank in range(size)]

    def reset(self) -> None:
        self.result = None

    def check(self, calls: int, library: str) -> None:
        if self.result != self.expected:
            raise WrongResult(f"{library}'s all_gather_object gave {self.result}")


async def time_objects(g: pgcomm.Group, seconds: float) -> Times:
    w = Gathered(g.size)
    names = {"w": w, "obj": w.expected[g.rank]}
    ours = loop_over("w.result = await g.all_gather_object(obj)", g=g, **names)
    theirs = mpi_contender("w.result = world.allgather(obj)", **names)
    return await measure(g, w, [Contender(OURS, ours, pgcomm_line_up(g)), theirs], seconds)


class PingPong(asyncio.Protocol):
    """One byte there and back, with nothing between it and the loop's callbacks."""

    def __init__(self, begins: bool) -> None:
        self.begins = begins

    def connection_made(self, transport: Any) -> None:
        self.transport = transport
        transport.pause_reading()

    async def play(self, trips: int) -> None:
        self.left, self.over = trips, asyncio.get_running_loop().create_future()
        self.transport.resume_reading()
        if self.begins:
            self.transport.write(b".")
        await self.over

    def data_received(self, data: bytes) -> None:
        self.left -= 1
        if self.left or not self.begins:
            self.transport.write(data)
        if not self.left:
            self.transport.pause_reading()
            self.over.set_result(None)


async def time_barrier(g: pgcomm.Group, seconds: float) -> Times:
    """The round trips are between ranks 0 and 1, over loopback TCP, on a loop and a thread of their own."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = tuple(await g.broadcast_object(listener.getsockname()))
        link = (
            listener.accept()[0]
            if g.rank == 0
            else socket.create_connection(address)
            if g.rank == 1
            else None
        )
    loop, game = uvloop.new_event_loop(), PingPong(begins=g.rank == 0)

    async def on_uvloop(coroutine: Any) -> None:
        await asyncio.to_thread(loop.run_until_complete, coroutine)

    async def round_trips(trips: int) -> None:
        if link:
            await on_uvloop(game.play(trips))

    if link:
        await on_uvloop(loop.create_connection(lambda: game, sock=link))
    line_up = pgcomm_line_up(g)
    ours = Contender(OURS, loop_over("await g.barrier()", g=g), line_up)
    # Long batches, so that the hop to that thread counts for nothing.
    times = await measure(g, Checked(), [ours, Contender(ROUND_TRIP, round_trips, line_up)], seconds, 0.05)
    if link:
        game.transport.close()
    await on_uvloop(asyncio.sleep(0))
    loop.close()
    return times


async def main(folder: Path) -> None:
    plan = json.loads((folder / "plan.json").read_text())
    cases, gloo, seconds = [Case(**case) for case in plan["cases"]], plan["gloo"], plan["seconds"]
    rank, size = COMM_WORLD.rank, COMM_WORLD.size
    if uses_gloo := gloo or any(case.busy for case in cases):
        import torch.distributed as dist

        dist.init_process_group("gloo", f"file://{folder}/gloo", rank=rank, world_size=size)

    results = []
    async with pgcomm.join(rank=rank, size=size) as g:
        for case in cases:
            if case.op == "barrier":
                results.append(await time_barrier(g, seconds))
            elif case.op == "all_gather_object":
                results.append(await time_objects(g, seconds))
            else:
                results.append(await time_arrays(g, case, gloo, seconds))
            if rank == 0:
                print(progress(case, results[-1]), file=sys.stderr, flush=True)
            await g.barrier()

    if uses_gloo:
        dist.destroy_process_group()
    if rank == 0:
        (folder / "times.json").write_text(json.dumps(results))


if __name__ == "__main__":
    asyncio.run(main(Path(sys.argv[1])))
