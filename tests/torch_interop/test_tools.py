"""What torch builds on a group, beyond its collectives: the compiler, checkpoints, debugging and tracing."""

import copy
import gc
import time
import types
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.checkpoint as checkpoint
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.distributed import distributed_c10d
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor.debug import CommDebugMode
from torch.nn.parallel import DistributedDataParallel

import pgcomm
from tests.torch_interop.forking import init, operations_of

SIZE = 2
HAS_BACKEND = torch.__version__ >= (2, 14)
needs_2_14 = pytest.mark.skipif(not HAS_BACKEND, reason="needs torch 2.14: `make test-torch` runs it")


def small_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4))


def batch(rank):
    return torch.randn(4, 4, generator=torch.Generator().manual_seed(rank))


def compiled_ddp(rank):
    model, alone = small_model(), small_model()
    compiled = torch.compile(DistributedDataParallel(model), backend="aot_eager")
    for _ in range(3):  # DDP rebuilds its buckets in the second
        compiled(batch(rank)).square().mean().backward()
        alone(torch.cat([batch(each) for each in range(SIZE)])).square().mean().backward()
    torch.testing.assert_close(*([each.grad for each in side.parameters()] for side in (model, alone)))


def compiled_collectives(rank):
    group = dist.new_group()

    @torch.compile(backend="aot_eager", fullgraph=True)
    def whole(x):
        x = x * 2
        dist.all_reduce(x, group=group)
        return functional.all_reduce(x + dist.get_rank(), "max", dist.group.WORLD) + 1

    @torch.compile(backend="aot_eager")
    def with_breaks(x):
        x = x * 2
        dist.all_reduce(x, async_op=True).wait()
        dist.barrier()
        x = dist.all_reduce(x + 1, group=group, async_op=True).get_future().wait()[0]
        return x + 1

    for step in range(3):
        assert whole(torch.full((3,), rank + step + 0.0)).tolist() == [4 * step + 4] * 3
        assert with_breaks(torch.full((3,), rank + step + 0.0)).tolist() == [8 * step + 7] * 3


def state_from_rank_0(rank):
    model = fully_shard(small_model(), mesh=init_device_mesh("cpu", (SIZE,)))
    state = {name: tensor + 1 for name, tensor in small_model().state_dict().items()}
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    set_model_state_dict(model, {} if rank else copy.deepcopy(state), options=options)
    torch.testing.assert_close({name: each.full_tensor() for name, each in model.state_dict().items()}, state)


def pipeline(rank):
    model = small_model()
    x = batch(0)
    stage = PipelineStage(model[:2] if rank == 0 else model[2:], rank, SIZE, torch.device("cpu"))
    output = ScheduleGPipe(stage, 2).step(*[x][rank:])
    torch.testing.assert_close(output, model(x) if rank else None)


def every_operation(x):
    many, whole = [torch.empty_like(x) for _ in range(SIZE)], x.new_empty(SIZE * len(x))
    root = dist.get_rank() == 0
    dist.all_reduce(x)
    dist.broadcast(x, 0)
    dist.reduce(x.clone(), 0)
    dist.all_gather(many, x)
    dist.all_gather_into_tensor(whole, x)
    dist.gather(x, many if root else None, 0)
    dist.scatter(x, many if root else None, 0)
    dist.reduce_scatter_tensor(x, whole)
    dist.all_to_all_single(torch.empty_like(whole), whole, async_op=True).wait()
    dist.send(x, 1) if root else dist.recv(x, 0)
    return x


def tensors_without_data(rank):
    if rank == 0:  # they reach no peer
        assert every_operation(torch.ones(2, device="meta")).is_meta
        with FakeTensorMode():
            fake = every_operation(torch.ones(2))
        dist.all_reduce(fake)
    assert every_operation(torch.ones(2)).tolist() == [4, 4]


def tensor_subclasses(rank):
    pending = functional.all_reduce(torch.ones(2), "sum", dist.group.WORLD)
    dist.all_reduce(pending)
    assert pending.tolist() == [4, 4]


def the_profiler(rank):
    model = DistributedDataParallel(small_model())
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        assert every_operation(torch.ones(2)).tolist() == [4, 4]
        model(batch(rank)).sum().backward()
        dist.barrier()
    names = [event.name for event in profile.events()]
    assert names.count("c10d::allreduce_") == names.count("pgcomm:all_reduce") == 2
    assert names.count("pgcomm:all_gather") == 2 and {"c10d::barrier", "pgcomm:barrier"} <= set(names)


def spans_that_end_with_the_wait(rank):
    operations_of(dist.group.WORLD)._callbacks.submit = lambda _: None  # as if those threads got no turn
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        if rank:
            dist.recv(torch.zeros(1), 0)
        work = dist.all_reduce(torch.ones(1), async_op=True)
        if not rank:
            dist.send(torch.zeros(1), 1)
        work.wait()
        torch.ones(1).cos()
    spans = {event.name: event.time_range for event in profile.events()}
    ours = spans["pgcomm:all_reduce"]
    assert rank or spans["c10d::send"].start < ours.end < spans["aten::cos"].start


def comm_debug_mode(rank):
    counts = []
    for group in (None, dist.new_group(backend="gloo")):
        x, outputs = torch.ones(2), [torch.empty(2), torch.empty(2)]
        model = DistributedDataParallel(small_model(), process_group=group)
        loss = model(batch(rank)).sum()
        with CommDebugMode() as mode:
            dist.all_reduce(x, group=group)
            dist.all_gather(outputs, x, group=group, async_op=True).wait()
            total = functional.all_reduce(outputs[1], "sum", group or dist.group.WORLD) + 0
            loss.backward()
        assert total.tolist() == [4, 4]
        counts.append(dict(mode.get_comm_counts()))
    assert counts[0] == counts[1] and sum(counts[0].values()) == 4


def what_a_group_says_of_its_devices(rank):
    world, cpu = dist.group.WORLD, torch.device("cpu")
    assert {device.type for device in world._device_types} == {"cpu", "cuda"}
    assert distributed_c10d._get_object_coll_device() == "cpu"
    assert distributed_c10d._device_capability(dist.new_group(backend="cpu:pgcomm")) == ["cpu"]
    distributed_c10d._add_ephemeral_timeout_for_all_pgs(timedelta(seconds=1))
    backend = world._get_backend(cpu)
    assert (backend.name(), backend.size()) == ("pgcomm", SIZE) and not backend.supports_tensor_alloc(cpu)
    assert not backend.supports_time_estimate and not backend.supports_shrinking
    assert (
        isinstance(backend, torch._C._distributed_c10d.Backend) and type(world) is dist.ProcessGroup
    ) or not HAS_BACKEND


def a_work_for_each_message_of_a_batch(rank):
    received = torch.zeros(1)
    messages = [dist.P2POp(dist.isend, torch.ones(1), 1 - rank), dist.P2POp(dist.irecv, received, 1 - rank)]
    _, receiving = dist.batch_isend_irecv(messages)
    while not receiving.is_completed():
        time.sleep(0.001)
    assert received.item() == 1


def in_a_group(rank, check):
    init()
    check(rank)
    dist.barrier()


@pytest.mark.parametrize(
    "check",
    [
        compiled_ddp,
        compiled_collectives,
        state_from_rank_0,
        pipeline,
        tensors_without_data,
        tensor_subclasses,
        the_profiler,
        spans_that_end_with_the_wait,
        comm_debug_mode,
        what_a_group_says_of_its_devices,
        a_work_for_each_message_of_a_batch,
    ],
)
def test_it_works_as_on_gloo(run, url, check):
    run(in_a_group, SIZE, check, env={"PGCOMM_URL": url})


def train_with_torchs_own_checks(rank):
    dist.set_debug_level(dist.DebugLevel.DETAIL)
    init()
    gc.collect()
    model = DistributedDataParallel(small_model(), process_group=dist.new_group())
    model(batch(rank)).sum().backward()
    return every_operation(torch.ones(2)).tolist()


def test_torchs_debug_level_does_no_harm(run, url):
    assert run(train_with_torchs_own_checks, SIZE, env={"PGCOMM_URL": url}) == [[4, 4]] * 2


def save_in_the_background(rank, directory):
    init()
    state = fully_shard(small_model(), mesh=init_device_mesh("cpu", (SIZE,))).state_dict()
    checkpoint.async_save(state, checkpoint_id=directory / "idle").result()
    saving = checkpoint.async_save(state, checkpoint_id=directory, process_group=dist.new_group())
    for _ in range(200):  # training goes on
        dist.all_reduce(torch.ones(1))
    saving.result()
    loaded = small_model().state_dict()
    checkpoint.load({name: tensor.zero_() for name, tensor in loaded.items()}, checkpoint_id=directory)
    torch.testing.assert_close(loaded, small_model().state_dict())


def test_an_asynchronous_checkpoint(run, url, tmp_path):
    run(save_in_the_background, SIZE, tmp_path / "saved", env={"PGCOMM_URL": url})


def stay_at_the_prompt(rank):
    init()
    groups = [dist.group.WORLD, dist.new_group()]
    for group in groups:
        distributed_c10d._set_pg_timeout(timedelta(seconds=0.2), group)
    debugger = types.SimpleNamespace(message=print, set_trace=lambda: time.sleep(0.6))
    dist._make_distributed_pdb = dist._DistributedPdb = lambda: debugger
    dist.breakpoint()
    time.sleep(0.6 * rank)
    dist.barrier(groups[1])
    if rank == 0:
        distributed_c10d._set_pg_timeout(timedelta(seconds=0.2))
        dist.all_reduce(torch.ones(1))
    dist.recv(torch.ones(1), 0)


def test_a_breakpoint_raises_the_timeout_of_every_group(run, url):
    for error in run(stay_at_the_prompt, SIZE, env={"PGCOMM_URL": url}, may_raise=True):
        assert isinstance(error, pgcomm.GroupTimeout) and "all_reduce" in str(error), error


def pair(rank, backend):
    init(backend)
    total, group = torch.ones(1), dist.new_group()
    dist.all_reduce(total, group=group)
    names = [group._get_backend(torch.device(device)).name() for device in ("cpu", "cuda")]
    return total.item(), names


@pytest.mark.parametrize("backend", ["cpu:pgcomm,cuda:gloo", "cpu:gloo,cuda:pgcomm"])
def test_a_pairing_works_or_says_which_torch_it_needs(run, url, backend):
    """gloo stands where NCCL would, which needs a GPU."""
    for outcome in run(pair, SIZE, backend, env={"PGCOMM_URL": url}, may_raise=True):
        if HAS_BACKEND:
            assert outcome == (2, [part.partition(":")[2] for part in backend.split(",")])
        else:
            assert isinstance(outcome, ValueError) and f"{backend!r} needs torch 2.14" in str(outcome)


def bind_a_device(rank):
    torch.accelerator.current_accelerator = lambda *_, **__: torch.device("cuda")
    torch.accelerator.is_available = lambda: True
    torch.accelerator.device_count = lambda: SIZE
    init(device_id=torch.device("cuda", rank))
    mesh, totals = init_device_mesh("cpu", (1, SIZE)), []
    for group in (mesh.get_group(0), mesh.get_group(1), dist.new_group([1])):
        totals.append(torch.ones(1))
        dist.all_reduce(totals[-1], group=group)
    return [total.item() for total in totals]


def test_a_device_id_leaves_meshes_and_subgroups_working(run, url):
    assert run(bind_a_device, SIZE, env={"PGCOMM_URL": url}) == [[1, 2, 1]] * 2


def use_what_is_new(rank):
    init("cpu:pgcomm,cuda:gloo")
    gathered = torch.zeros(2 * SIZE)
    dist.gather_single(torch.full((2,), rank + 1.0), gathered, 1)
    assert gathered.tolist() == ([1, 1, 2, 2] if rank else [0] * 4)
    dist.monitored_barrier()
    split = dist.group.WORLD.split_group([0, 1], group_name="split")
    dist.all_reduce(gathered, group=split)
    assert gathered.tolist() == [1, 1, 2, 2] and operations_of(split)
    on_gloo = dist.all_reduce(gathered, group=dist.new_group(backend="gloo"), async_op=True)
    assert on_gloo.wait() and on_gloo.is_completed()
    if rank == 0:
        dist.monitored_barrier(timeout=timedelta(seconds=0.2))
    dist.recv(gathered, 0)


@needs_2_14
def test_the_calls_that_torch_2_14_adds(run, url):
    for error in run(use_what_is_new, SIZE, env={"PGCOMM_URL": url}, may_raise=True):
        assert isinstance(error, pgcomm.GroupTimeout) and error.ranks == [1], error
