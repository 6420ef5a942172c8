"""The back end's own daemon outlives its ranks, and no longer (`run` checks that)."""

import os
import resource
import signal
import time

import psutil
import pytest
import torch
import torch.distributed as dist

import pgcomm
import pgcomm.torch
from tests.torch_interop.forking import init

WARNINGS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGINT, signal.SIGHUP, signal.SIGXCPU)


def own_daemon():
    (daemon,) = psutil.Process().children()
    return daemon


def save_after_every_warning(rank):
    init()
    if rank == 0:
        for number in WARNINGS:
            own_daemon().send_signal(number)
        with pytest.raises(psutil.TimeoutExpired):
            own_daemon().wait(0.5)
    dist.barrier()
    return signal.pthread_sigmask(signal.SIG_BLOCK, [])


def test_it_outlives_a_schedulers_warning(run):
    assert run(save_after_every_warning, 2) == [set(), set()]


def come_back_too_late(rank, operation):
    init(timeout=600, pg_options=pgcomm.torch.Options(liveness=1))
    pids = [None] * 2
    dist.all_gather_object(pids, (os.getpid(), own_daemon().pid if rank == 0 else None))
    (_, daemon), (late, _) = pids
    if rank == 0:
        with pytest.raises(pgcomm.PeerError):
            dist.barrier()
        dist.destroy_process_group()
        while psutil.pid_exists(daemon):
            time.sleep(0.02)
        return os.kill(late, signal.SIGCONT)
    os.kill(late, signal.SIGSTOP)
    with pytest.raises(pgcomm.ServerError) as caught:
        dist.barrier() if operation == "barrier" else dist.all_reduce(torch.ones(1))
    return str(caught.value)


@pytest.mark.parametrize("operation", ["barrier", "all_reduce"])
def test_a_rank_that_was_declared_dead_is_told_at_once_that_it_has_gone(run, operation):
    assert "private daemon, which exits" in run(come_back_too_late, 2, operation)[1]


def start_with_many_open_files(rank):
    resource.setrlimit(resource.RLIMIT_NOFILE, (2048, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    held = [os.open(os.devnull, os.O_RDONLY) for _ in range(1100)]
    init()
    dist.barrier()
    return len(held)


def test_it_starts_from_a_process_with_many_open_files(run):
    assert run(start_with_many_open_files, 2) == [1100, 1100]
