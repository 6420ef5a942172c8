"""Ranks that fork from a process which has imported torch already, since that takes seconds."""

import ctypes
import multiprocessing
import os
import signal
import time
import traceback
from datetime import timedelta

import psutil
import torch.distributed as dist

from pgcomm._cli.launcher.reaper import PR_SET_CHILD_SUBREAPER, PR_SET_PDEATHSIG, prctl

DEADLINE = 70
DIED = "died"

_meeting = {}


def init(backend="pgcomm", timeout=60, **options):
    """In a rank: make the default process group, through a file unless the options say otherwise."""
    where = {} if "store" in options else {"init_method": f"file://{_meeting['directory']}/store"}
    arguments = where | {"rank": _meeting["rank"], "world_size": _meeting["size"]} | options
    dist.init_process_group(backend, timeout=timedelta(seconds=timeout), **arguments)


def operations_of(group):
    from pgcomm.torch._groups import shell

    return shell.operations_of(group)


def run(function, size, arguments, directory, env=(), namespaces=None, may_raise=False):
    """Fails if any process, such as a private daemon, stays behind."""
    import torch._dynamo  # noqa: F401  # torch imports it on first use, which each rank would pay for

    prctl(PR_SET_CHILD_SUBREAPER, 1)
    context, pipes, ranks = multiprocessing.get_context("fork"), [], []
    for rank in range(size):
        ours, theirs = context.Pipe()
        _meeting.update(rank=rank, size=size, directory=directory)
        namespace = namespaces and namespaces[rank]
        ranks.append(context.Process(target=_be_rank, args=(theirs, function, arguments, env, namespace)))
        ranks[-1].start()
        theirs.close()
        pipes.append(ours)
    deadline = time.monotonic() + DEADLINE
    try:
        outcomes = [_outcome(*pair, deadline) for pair in zip(pipes, ranks, strict=True)]
    finally:
        for process in ranks:
            process.kill()
            process.join()
        _, left = psutil.wait_procs(psutil.Process().children(), timeout=15)
        commands = [process.cmdline() for process in left]
        for process in left:
            process.kill()
    for outcome in outcomes if not may_raise else ():
        if isinstance(outcome, BaseException):
            raise outcome
    assert not commands
    return outcomes


def _outcome(pipe, process, deadline):
    while not pipe.poll(0.1):
        if psutil.Process(process.pid).status() == psutil.STATUS_STOPPED:
            return DIED
        assert time.monotonic() < deadline, "a rank hangs"
    try:
        return pipe.recv()
    except EOFError:
        return DIED


def _be_rank(pipe, function, arguments, env, namespace):
    prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    os.environ.update(env)
    if namespace:
        with open(f"/run/netns/{namespace}") as file:
            assert ctypes.CDLL(None).setns(file.fileno(), 0) == 0
    try:
        try:
            outcome = function(_meeting["rank"], *arguments)
        finally:
            if dist.is_initialized():
                dist.destroy_process_group()
    except BaseException as error:
        outcome = error if isinstance(error, Exception) else AssertionError(str(error))
        outcome.add_note(f"In rank {_meeting['rank']}:\n{traceback.format_exc()}")
    pipe.send(outcome)
