"""cupyx.distributed is another reading of NCCL than ours. Its own calls must break none of the stand-in's
rules, and give what NumPy gives. On a GPU the same test holds NCCL itself to that."""

import itertools
import sys
from unittest import mock

import numpy as np

from tests.gpu.machine import down, up

REDUCTIONS = {"sum": np.sum, "prod": np.prod, "max": np.max, "min": np.min}


def backend_for(g):
    """Its rendezvous forks a server on a fixed port, so pgcomm relays the id. All else is its own."""
    sys.modules["mpi4py"] = None  # importing it would start MPI
    from cupy.cuda import nccl
    from cupyx.distributed import NCCLBackend

    class Backend(NCCLBackend):
        def _init_with_tcp_store(self, size, rank, host, port):
            unique_id = g.broadcast_object(None if rank else nccl.get_unique_id())
            self._comm = nccl.NcclCommunicator(size, unique_id, rank)

    with mock.patch("cupyx.distributed._store.TCPStore"):
        return Backend(g.size, g.rank)


def through_cupyx(g, length=100):
    theirs, rank, size = backend_for(g), g.rank, g.size
    for code, (op, reduce) in itertools.product("bBiIlLefdFD", REDUCTIONS.items()):
        if code in "FD" and op != "sum":
            continue
        numbers = np.random.default_rng(ord(code)).integers(1, 5, (2, size, size, length))
        everyones = (numbers[0] + 1j * numbers[1] if code in "FD" else numbers[0]).astype(code)
        total, x = reduce(everyones, axis=0), up(everyones[rank], code)

        def check(expected, method, *arguments, x=x, **options):
            out = up(np.zeros_like(expected), x.dtype)
            method(*arguments or [x], out, **options)
            np.testing.assert_array_equal(down(out), expected, f"{method.__name__} of {x.dtype}")

        check(total, theirs.all_reduce, op=op)
        check(total * (rank == 1), theirs.reduce, root=1, op=op)
        check(total[rank], theirs.reduce_scatter, count=length, op=op)
        np.testing.assert_array_equal(down(g.all_reduce(x, op, up(total * 0, code))), total)
        if op == "sum":
            check(everyones, theirs.all_gather, count=x.size)
            check(everyones * (rank == 2), theirs.gather, root=2)
            check(everyones[1, rank], theirs.scatter, root=1)
            check(everyones[:, rank], theirs.all_to_all)
            check(everyones[size - 1 - rank], theirs.send_recv, peer=size - 1 - rank)
            theirs.broadcast(x, root=2)
            np.testing.assert_array_equal(down(x), everyones[2])
    x = up([rank])
    if rank < 2:
        (theirs.recv if rank else theirs.send)(x, 1 - rank)
    received = down(x)[0]
    g.barrier()
    theirs._comm.destroy()
    return received


def test_cupyx_distributed_gives_what_numpy_and_pgcomm_give(rig):
    assert rig.ranks(3).run(through_cupyx) == [0, 0, 2]
