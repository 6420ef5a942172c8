"""torch's ways of training in parallel give the same losses as on gloo."""

import time

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from tests.torch_interop.forking import init

SIZE = 4


def ddp(model, rank):
    return DistributedDataParallel(model, bucket_cap_mb=0.001), rank


def ddp_with_hook_and_unused_parameters(model, rank):
    model.register_parameter("unused", nn.Parameter(torch.ones(3)))
    wrapped = DistributedDataParallel(model, find_unused_parameters=True, gradient_as_bucket_view=True)
    wrapped.register_comm_hook(None, default_hooks.allreduce_hook)
    return wrapped, rank


def fsdp(model, rank):
    mesh = init_device_mesh("cpu", (SIZE,))
    fully_shard(model[0], mesh=mesh)
    return fully_shard(model, mesh=mesh), rank


def hybrid_fsdp(model, rank):
    return fully_shard(model, mesh=init_device_mesh("cpu", (2, 2), mesh_dim_names=("copy", "shard"))), rank


def tensor_parallel_in_fsdp(model, rank):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    return fully_shard(model, mesh=mesh["dp"]), mesh["dp"].get_local_rank()


STYLES = [ddp, ddp_with_hook_and_unused_parameters, fsdp, hybrid_fsdp, tensor_parallel_in_fsdp]


def train(rank, style):
    torch.manual_seed(0)
    model, shard = style(nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 6)), rank)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
    x = torch.randn(16, 8, generator=torch.Generator().manual_seed(shard))
    losses = []
    for _ in range(6):
        loss = nn.functional.mse_loss(model(x), x[:, :6])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return model, losses


def train_in_every_style(rank, backend, directory):
    init(backend)
    trained = {style.__name__: train(rank, style) for style in STYLES}
    state = trained["fsdp"][0].state_dict()
    checkpoint.save(state, checkpoint_id=directory / backend)
    loaded = {name: torch.zeros_like(tensor) for name, tensor in state.items()}
    checkpoint.load(loaded, checkpoint_id=directory / backend)
    assert all(torch.equal(loaded[name].full_tensor(), state[name].full_tensor()) for name in state)
    dist.barrier()
    return {name: losses for name, (_, losses) in trained.items()}


def test_the_losses_are_those_of_gloo(run, tmp_path):
    ours, theirs = (run(train_in_every_style, SIZE, backend, tmp_path) for backend in ("pgcomm", "gloo"))
    for rank in range(SIZE):
        for style, losses in theirs[rank].items():
            assert losses[-1] < 0.7 * losses[0]
            assert ours[rank][style] == pytest.approx(losses, rel=1e-5), style


def compress_with_power_sgd(rank, late):
    """Its hook starts collectives from futures' callbacks, and here those of all buckets look alike."""
    init()
    torch.manual_seed(0)
    layers = nn.Sequential(*(nn.Linear(64, 64) for _ in range(6)))
    model = DistributedDataParallel(layers, bucket_cap_mb=0.01)
    model.register_comm_hook(
        powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2), powerSGD_hook.powerSGD_hook
    )
    if rank == late:
        layers[3].weight.register_hook(lambda _: time.sleep(0.05))
    for _ in range(4):
        model.zero_grad()
        model(torch.randn(3, 64, generator=torch.Generator().manual_seed(rank))).sum().backward()
    return torch.cat([each.grad.flatten() for each in model.parameters()]).tolist()


def test_a_hook_that_chains_collectives_gives_the_same_gradients_whoever_is_late(run, url):
    first, *others = (
        gradients
        for late in (None, 1)
        for gradients in run(compress_with_power_sgd, 2, late, env={"PGCOMM_URL": url})
    )
    assert all(each == first for each in others)
