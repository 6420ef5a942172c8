"""`pgcomm.torch.process_group`, and the example that trains on it through deaths and arrivals."""

import argparse
import asyncio
import gc
import importlib
import itertools
import multiprocessing
import os
import random
import re
import signal
import sys
import weakref
from multiprocessing.connection import wait

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel

import pgcomm
import pgcomm.torch
from pgcomm._cli.launcher.reaper import PR_SET_PDEATHSIG, prctl
from tests.client.cli import commands
from tests.torch_interop.forking import DEADLINE, DIED, init

EXAMPLES = commands.REPOSITORY / "examples"
MOST_CALLS = 2000  # that a victim makes before it dies: those of a few steps
STEPS = 25


def use_torchs_calls(rank, url, job):
    async def main():
        async with pgcomm.join(url, job=job, rank=rank, size=3) as g:
            group, x = pgcomm.torch.process_group(g), torch.tensor([rank + 1.0])
            assert pgcomm.torch.process_group(g) is group and dist.get_world_size(group) == 3
            dist.all_reduce(x, group=group)
            await g.all_reduce(x)
            dist.broadcast(x.add_(rank), src=2, group=group)
            x = functional.all_reduce(x, "sum", group) + 0
            if rank:
                dist.all_reduce(x, group=pgcomm.torch.process_group(await g.subgroup([1, 2])))
            return x.item()

    return asyncio.run(main())


def test_torchs_calls_run_on_a_group_in_its_order(run, url, job):
    assert run(use_torchs_calls, 3, url, job) == [60, 120, 120]


def regroup_beside_a_default_group(rank, url, job):
    init("gloo")
    with pgcomm.blocking.join(url, job=job, rank=1 - rank, size=2) as old:
        ended = weakref.ref(pgcomm.torch.process_group(old))
        dist.barrier()
        g = old.regroup()
        with pytest.raises(pgcomm.GroupError):
            dist.barrier(ended())
        with pytest.raises(pgcomm.GroupError):
            pgcomm.torch.process_group(old)
        group, x = pgcomm.torch.process_group(g), torch.tensor(rank)
        gc.collect()
        assert ended() is None
        dist.destroy_process_group()
        dist.broadcast(x, group=group, group_src=0)
        return x.item()


def test_it_ends_with_its_generation_and_not_with_torchs_groups(run, url, job):
    assert run(regroup_beside_a_default_group, 2, url, job) == [1, 1]


def test_it_takes_only_a_group():
    with pytest.raises(TypeError, match="needs a pgcomm group, not str"):
        pgcomm.torch.process_group("world")


def rebuild_after_a_death(rank, url, job, form):
    def wrap(g):
        group = pgcomm.torch.process_group(g)
        ddp = DistributedDataParallel(model, process_group=group, static_graph=form == "static")
        if form == "hook":
            ddp.register_comm_hook(ddp.process_group, default_hooks.allreduce_hook)
        return ddp

    def step(ddp, fatal=False):
        model.zero_grad()
        loss = ddp(torch.full((1,), rank + 1.0))
        if fatal:
            os.kill(os.getpid(), signal.SIGKILL)
        loss.backward()

    gc.disable()  # the failed DDP must go at once, or its hooks would see the next backward pass
    model = torch.nn.Linear(1, 1)
    with pgcomm.blocking.join(url, job=job, min_size=2, max_size=3, settle=60) as g:
        try:
            step(wrap(g), fatal=rank == 2)
        except pgcomm.PeerError:
            g = g.regroup()
        ddp = wrap(g)
        for _ in range(3):
            step(ddp)
        g.barrier()
        return model.weight.grad.item()


@pytest.mark.parametrize("form", ["plain", "hook", "static"])
def test_backward_raises_pgcomms_error_and_ddp_can_be_built_again(run, url, job, form):
    assert run(rebuild_after_a_death, 3, url, job, form) == [1.5, 1.5, DIED]


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def be_a_trainer(example, results, kills, short_handed, replacing):
    """A kill is a first rank, a step, and the number of calls that the victim makes from then on."""
    prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    share, batch, ranks, calls = example.Training.share, example.Digits.batch, [], itertools.count()
    seen = set()

    def watched_share(training, g):
        ranks.append(g.rank)
        share(training, g)

    def watched_batch(data, step, rank, size):
        seen.add(step)
        if size < 3:
            os.eventfd_write(short_handed, 1)
        for victim, when, count in kills or ():
            if (victim, when) == (ranks[0], step):
                sys.setprofile(lambda *_, count=count: next(calls) == count and die())
        return batch(data, step, rank, size)

    example.Training.share, example.Digits.batch = watched_share, watched_batch
    if kills is None:  # it dies on arrival
        example.DistributedDataParallel = lambda *_, **__: die()
    if replacing:
        assert wait([short_handed], DEADLINE), "the survivors idle"
    training = example.train(
        argparse.Namespace(ranks=3, steps=STEPS, max_steps=10**6, kill_at=None, pause=0.01)
    )
    counts = {int(each["step"]) for each in training.optimizer.state.values()}
    results.send((weights_of(training), training.scheduler.last_epoch, counts, seen))


def weights_of(training):
    return torch.nn.utils.parameters_to_vector(training.model.parameters()).tolist()


def train_under_kills(rank, seed):
    sys.path.insert(0, str(EXAMPLES))
    example, rng = importlib.import_module("elastic_ddp"), random.Random(seed)
    kills = [(victim, rng.randrange(6), rng.randrange(MOST_CALLS)) for victim in rng.sample(range(3), 2)]
    fates = iter([kills, kills, kills, None, [], []])
    context, running, outcomes = multiprocessing.get_context("fork"), {}, []
    short_handed = os.eventfd(0)

    def start(replacing):
        ours, theirs = context.Pipe()
        running[ours] = context.Process(
            target=be_a_trainer, args=(example, theirs, next(fates), short_handed, replacing)
        )
        running[ours].start()
        theirs.close()

    for _ in range(3):
        start(replacing=False)
    while running:
        for pipe in wait(running, DEADLINE):
            process = running.pop(pipe)
            try:
                outcomes.append(pipe.recv())
                process.join()
            except EOFError:
                process.join()
                assert process.exitcode == -signal.SIGKILL
                start(replacing=True)
    assert next(fates, None) is None

    alone, data = example.Training(), example.Digits()
    for step in range(outcomes[0][1]):
        images, labels = map(torch.from_numpy, data.batch(step))
        alone.optimizer.zero_grad()
        torch.nn.functional.cross_entropy(alone.model(images), labels).backward()
        alone.optimizer.step()
        alone.scheduler.step()
    return outcomes, weights_of(alone)


@pytest.mark.parametrize("seed", range(3))
def test_the_example_ends_with_one_process_s_weights_whenever_ranks_die(run, url, job, seed):
    ((outcomes, expected),) = run(train_under_kills, 1, seed, env={"PGCOMM_URL": url, "PGCOMM_JOB": job})
    weights, steps, _, _ = outcomes[0]
    assert [outcome[:3] for outcome in outcomes] == [(weights, steps, {steps})] * 3 and steps >= STEPS
    assert set(range(steps)) in [seen for *_, seen in outcomes]  # one process took every step
    ours, theirs = torch.tensor(weights), torch.tensor(expected)
    assert (ours - theirs).norm() / theirs.norm() < 1e-4


def test_the_example_runs_as_its_docstring_says():
    arguments = ["--max-restarts", 1, EXAMPLES / "elastic_ddp.py", "--kill-at", 20, "--steps", 60]
    printed = commands.run(*commands.PGCOMM, "run", "-n", 3, *arguments).stdout
    assert "training on 2 of 3 ranks" in printed
    endings = re.findall(r"finished after (\d+) steps with accuracy ([\d.]+)%", printed)
    assert len(endings) == 3 and len(set(endings)) == 1 and float(endings[0][1]) > 90
