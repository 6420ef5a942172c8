"""torch's CUDA tensors, in pgcomm's own calls and through the back end.

On the stand-ins torch's CPU build pretends to have a GPU. Its CUDA build, in `make test-torch`, finds one.
"""

import contextlib
import copy
import functools
import logging
import threading
from datetime import timedelta
from importlib.util import find_spec
from unittest import mock

import pytest

import pgcomm
from pgcomm._api.channel import scope_of
from tests.gpu import machine, standin
from tests.gpu.machine import down, up
from tests.gpu.standin import torch_build
from tests.support.ranks import hear, say

pytestmark = pytest.mark.skipif(find_spec("torch") is None, reason="needs torch")


def torch_fits_this_machine():
    if not machine.real and torch_build.is_installed():
        torch_build.replace_kernels()
    import torch

    return torch.cuda.is_available() or not machine.real


def with_torch(rig, size=2):
    group = rig.ranks(size)
    for process in group:
        process.start(torch_fits_this_machine)
    if not all([process.result() for process in group]):  # noqa: C419  # all results must be read
        pytest.skip("needs torch with CUDA")
    return group


@contextlib.contextmanager
def cuda(computes=True):
    """Gives the device to make tensors on."""
    import torch

    if torch.version.cuda:
        torch.cuda.set_device(machine.device)
        yield torch.device("cuda", machine.device)
        return
    from tests.gpu.standin.torch_cuda import pretending

    with pretending(machine.device, computes):
        yield torch.device("cpu")


def as_cupy(stream):
    import cupy

    return cupy.cuda.Stream.from_external(mock.Mock(__cuda_stream__=lambda: (0, stream.cuda_stream)))


async def tensors(g):
    import cupy
    import torch

    with cuda() as device:

        def tensor(values, dtype=torch.float32):
            return torch.tensor(values, dtype=torch.float32).to(dtype).to(device)

        pooled = cupy.get_default_memory_pool().total_bytes()
        with mock.patch.object(
            cupy.cuda, "alloc", side_effect=AssertionError("torch may hold all the memory")
        ):
            for dtype in (torch.float32, torch.bfloat16, torch.float16, torch.int64, torch.complex64):
                x = tensor([[1, 2], [3, 4]], dtype)
                await g.all_reduce(x.T if g.rank else x)
                assert x.tolist() == [[2, 5], [5, 8]]
            (y,) = await g.exchange([(tensor([7]), g.rank)], [(tensor([0]), g.rank)])
            assert y.tolist() == [7]
            if torch.version.cuda and torch.cuda.device_count() > machine.device + 2:
                await g.all_reduce(tensor([1]))
                assert (await g.all_reduce(tensor([1]).to(machine.device + 2))).tolist() == [2]
        assert cupy.get_default_memory_pool().total_bytes() == pooled

        weights = tensor([g.rank]).requires_grad_()
        assert await g.all_reduce(weights, "avg") is weights
        assert weights.tolist() == [0.5]

        eighths = tensor([[g.rank, 2], [3, 4]], torch.float8_e4m3fn)
        for gathered in (await g.all_gather(eighths.T), torch.stack(await g.all_gather_v(eighths.T))):
            assert (gathered.device, gathered.dtype) == (eighths.device, eighths.dtype)
            assert gathered.float().tolist() == [[[0, 3], [2, 4]], [[1, 3], [2, 4]]]
        for step in range(3):
            assert (await g.all_gather(tensor([step + g.rank]))).tolist() == [[step], [step + 1]]

        assert down(await g.all_reduce(tensor([1]), out=up([0]))).tolist() == [2]

        side, x, late = torch.cuda.Stream(), tensor([0]), up([5])
        torch.cuda.current_stream().synchronize()
        for _ in range(2):
            with machine.busy(as_cupy(side)), torch.cuda.stream(side):
                cupy.cuda.runtime.memcpyAsync(x.data_ptr(), late.data.ptr, 4, 3, side.cuda_stream)
                work = g.all_reduce(x)
                await work.queued()
            assert (await work).tolist() == [10]

        with pytest.raises(TypeError, match="this tensor is on meta"):
            g.all_reduce(torch.empty(1, device="meta"))


def test_tensors_in_pgcomms_own_calls(rig):
    with_torch(rig).run(tensors)


def in_process_group(url, job, rank, size, function, computes=True, log=None):
    import torch
    import torch.distributed as dist

    import pgcomm.torch._init_method

    if log is not None:
        logging.getLogger("pgcomm").addHandler(logging.FileHandler(log))
    with cuda(computes) as device:
        bound = {"device_id": device} if torch.version.cuda else {}  # torch's CPU build refuses one
        dist.init_process_group("pgcomm", f"{url}/{job}", timedelta(seconds=60), size, rank, **bound)
        try:
            return function(rank, device)
        finally:
            dist.destroy_process_group()
            pgcomm.torch._init_method._earlier.pop().close()


def run(rig, job, function, size=2, **options):
    group = with_torch(rig, size)
    for rank, process in enumerate(group):
        process.start(in_process_group, rig.url, job, rank, size, function, **options)
    return [process.result() for process in group]


def pgcomms_group(device):
    import torch.distributed as dist

    world = dist.group.WORLD
    return (world if hasattr(world, "_group") else world._get_backend(device))._group


def every_collective(rank, device):
    import torch
    import torch.distributed as dist

    def tensor(*values):
        return torch.tensor(values, dtype=torch.float32, device=device)

    before = machine.contexts() | {machine.device}
    for _ in range(3):  # checked, and then launched at the call
        dist.all_reduce(x := tensor(rank + 1), dist.ReduceOp.AVG)
        dist.broadcast(y := tensor(rank), 1)
        dist.reduce(z := tensor(rank + 1), 0)
        assert (x.item(), y.item(), z.item()) == (1.5, 1, [3, 2][rank])
        dist.all_gather(rows := [tensor(9), tensor(9)], tensor(rank))
        dist.all_gather_into_tensor(whole := tensor(9, 9), tensor(rank))
        assert torch.cat(rows).tolist() == whole.tolist() == [0, 1]
        dist.reduce_scatter_tensor(part := tensor(9), tensor(1, 2))
        dist.all_to_all_single(swapped := tensor(9, 9), tensor(rank, 10 + rank))
        assert (part.item(), swapped.tolist()) == (2 + 2 * rank, [10 * rank, 10 * rank + 1])
        dist.send(tensor(5), 1) if rank == 0 else dist.recv(x, 0)
        assert x.item() == [1.5, 5][rank]
        future = dist.all_reduce(x := tensor(1), async_op=True).get_future()
        assert future.then(lambda done: done.value()[0] * 2).wait().item() == 4
    dist.barrier()
    return machine.contexts() - before


def test_collectives_and_futures_make_no_context_on_another_gpu(rig, job):
    assert run(rig, job, every_collective) == [set(), set()]


def train(rank, device):
    import torch
    import torch.distributed as dist
    from torch.distributed.fsdp import fully_shard

    def fit(model, share):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for batch in batches:
            optimizer.zero_grad()
            model(batch[share]).square().mean().backward()
            optimizer.step()
        return [getattr(each, "full_tensor", each.clone)().detach() for each in model.parameters()]

    torch.manual_seed(0)
    batches = torch.randn(5, 4, 8).to(device)
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh(), torch.nn.Linear(8, 2)).to(device)
    alone, own = fit(copy.deepcopy(model), slice(None)), slice(2 * rank, 2 * rank + 2)
    ddp = torch.nn.parallel.DistributedDataParallel(copy.deepcopy(model), bucket_cap_mb=1e-4)
    torch.testing.assert_close(fit(ddp, own), alone)
    mesh = dist.device_mesh.init_device_mesh(device.type, (2,))
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh)
    torch.testing.assert_close(fit(model, own), alone)
    return machine.real or standin.launches_here()


def test_ddp_and_fsdp2_train_as_one_process_does(rig, job):
    assert all(run(rig, job, train))


def together(rank, device):
    import torch
    import torch.distributed as dist

    def tensor(*values):
        return torch.tensor(values, dtype=torch.float32, device=device)

    launches = []

    @contextlib.contextmanager
    def counted():
        before = 0 if machine.real else standin.visits("launch")
        yield
        dist.barrier()
        launches.append(1 if machine.real else standin.visits("launch") - before)

    xs, wholes, parts = (
        [tensor(1), tensor(2, 3)],
        [tensor(9, 9), tensor(9, 9, 9, 9)],
        [tensor(9), tensor(9, 9)],
    )
    with counted(), dist._coalescing_manager():
        for x in xs:
            dist.all_reduce(x)
    with counted(), dist._coalescing_manager():
        for whole, x in zip(wholes, xs, strict=True):
            dist.all_gather_into_tensor(whole, x + rank)
    with counted(), dist._coalescing_manager():
        for part, whole in zip(parts, wholes, strict=True):
            dist.reduce_scatter_tensor(part, whole)
    assert torch.cat(wholes).tolist() == [2, 3, 4, 6, 5, 7]
    assert torch.cat(parts).tolist() == [[4, 8, 12], [6, 10, 14]][rank]

    batch = [dist.P2POp(dist.isend, x + rank, 1 - rank) for x in xs]
    with counted():
        for work in dist.batch_isend_irecv(
            batch + [dist.P2POp(dist.irecv, part, 1 - rank) for part in parts]
        ):
            work.wait()
    assert torch.cat(parts).tolist() == [[3, 5, 7], [2, 4, 6]][rank]

    rows = tensor(9, 9, 9) if rank == 0 else tensor(9, 9)
    with counted(), mock.patch.object(torch, "empty", side_effect=AssertionError("it needs no memory")):
        dist.all_to_all_single(
            rows, tensor(1, 2) if rank == 0 else tensor(3, 4, 5), *[[[1, 2], [1, 1]], [[1, 1], [2, 1]]][rank]
        )
    assert rows.tolist() == [[1, 3, 4], [2, 5]][rank]
    return launches


def test_what_torch_gives_together_is_one_nccl_group(rig, job):
    assert run(rig, job, together) == [[1] * 5] * 2


def after_a_block_that_raised(rank, device):
    import torch
    import torch.distributed as dist

    x = torch.full((1,), rank + 5.0, device=device)
    with contextlib.suppress(KeyError), dist._coalescing_manager(device=device):
        raise KeyError
    dist.send(x, 1) if rank == 0 else dist.recv(x, 0)
    return x.item()


def test_messages_are_not_kept_for_a_block_that_raised(rig, job):
    assert run(rig, job, after_a_block_that_raised) == [5, 5]


def in_torchs_own_group(path, rank, function):
    import torch.distributed as dist

    with cuda() as device:
        dist.init_process_group("nccl", f"file://{path}", timedelta(seconds=60), 2, rank, device_id=device)
        try:
            return function(rank, device)
        finally:
            dist.destroy_process_group()


@pytest.mark.parametrize("function", [every_collective, train, together])
def test_the_same_programs_hold_on_torchs_own_nccl_back_end(rig, tmp_path, function):
    """So the stand-in passes another reading of NCCL than ours, and the tests above expect what is right."""
    if not torch_build.is_installed():
        pytest.skip("needs torch's CUDA build")
    group = with_torch(rig)
    for rank, process in enumerate(group):
        process.start(in_torchs_own_group, tmp_path / "store", rank, function)
    for process in group:
        process.result()


def run_ahead(rank, device):
    import torch
    import torch.distributed as dist

    x, side = torch.ones(1, device=device), torch.cuda.Stream()
    dist.all_reduce(x)
    torch.cuda.current_stream().synchronize()
    with machine.busy(as_cupy(side)), torch.cuda.stream(side):
        dist.all_reduce(x)
        work = dist.all_reduce(x, async_op=True)
        assert work.get_future().done() and not work.is_completed()
        barrier = dist.barrier(async_op=True)
        with pytest.raises(pgcomm.GroupTimeout):
            barrier.wait(timedelta(seconds=0.2))
    barrier.wait()
    assert work.is_completed()
    return x.item()


def test_waiting_does_not_block_the_host_but_a_barrier_does(rig, job):
    assert run(rig, job, run_ahead, computes=False) == [8, 8]


def barrier_behind_a_subgroup(rank, device):
    import torch
    import torch.distributed as dist

    x, side, group = torch.ones(1, device=device), torch.cuda.Stream(), dist.new_group([0, 1])
    dist.all_reduce(x, group=group)
    torch.cuda.current_stream().synchronize()
    with machine.busy(as_cupy(side)), torch.cuda.stream(side):
        dist.all_reduce(x, group=group)
        barrier = dist.barrier(async_op=True)
        with pytest.raises(pgcomm.GroupTimeout):
            barrier.wait(timedelta(seconds=0.2))
    barrier.wait()
    return x.item()


def test_a_barrier_waits_for_what_another_group_has_put_a_stream_behind(rig, job):
    assert run(rig, job, barrier_behind_a_subgroup, computes=False) == [4, 4]


async def give_it_other_memory(g):
    import torch
    from torch.multiprocessing.reductions import StorageWeakRef

    with cuda(computes=False) as device:
        x, side = torch.ones(1, device=device), torch.cuda.Stream()
        other, memory = torch.ones(1, device=device), StorageWeakRef(x.untyped_storage())
        await g.all_reduce(other)
        with machine.busy(as_cupy(side)):
            work = g.all_reduce(x, stream=side)
            x.data = other
            assert not memory.expired()
        await work


def test_a_repeat_keeps_a_tensors_memory_and_not_only_the_tensor(rig):
    with_torch(rig).run(give_it_other_memory)


def launch_after_the_failure(rank, device):
    """A first call, whose launch ends when the generation is over and its abort has not yet begun."""
    import torch
    import torch.distributed as dist

    x, group = torch.ones(1, device=device), pgcomms_group(device)
    with contextlib.ExitStack() as stalled:
        stalled.enter_context(standin.stalling("init"))
        inits = standin.visits("init")
        work = dist.all_reduce(x, async_op=True)
        (operation,) = scope_of(group).generation.engine.pending()

        def before_abort(failure, followed):
            stalled.close()
            while not operation.launched:
                yield ()

        def fail():
            machine.until(lambda: standin.visits("init") > inits and operation.followed)
            group.abort("the test ends it")

        scope_of(group).gpus().steward.before_abort = before_abort
        (failing := threading.Thread(target=fail)).start()
        with pytest.raises(pgcomm.PeerError, match="the test ends it"):
            work.wait()
        failing.join()


def test_wait_raises_if_the_launch_comes_after_the_failure(standin_rig, job):
    run(standin_rig, job, launch_after_the_failure, size=1, computes=False)


def capture(rank, device):
    import torch
    import torch.distributed as dist

    x, side = torch.ones(1, device=device), torch.cuda.Stream()
    dist.all_reduce(x)
    torch.cuda.current_stream().synchronize()
    if torch.version.cuda:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=side):
            dist.all_reduce(x)
            dist.all_reduce(x, async_op=True).wait()
        replay = graph.replay
    else:
        with torch.cuda.stream(side):
            side.cupy.begin_capture(mode=0)  # the global mode, as torch has it
            dist.all_reduce(x)
            dist.all_reduce(x, async_op=True).get_future().wait()
            replay = side.cupy.end_capture().launch
    seen = [x.item()]
    for _ in range(2):
        replay()
        torch.cuda.current_stream().synchronize()
        seen.append(x.item())
    return seen


def test_collectives_in_a_cuda_graph(rig, job):
    assert run(rig, job, capture, computes=False) == [[2, 8, 32]] * 2


def lend_a_group(g):
    import torch
    import torch.distributed as dist

    with cuda(computes=False) as device:
        group, x = pgcomm.torch.process_group(g), torch.ones(1, device=device)
        dist.all_reduce(x, group=group)
        assert x.item() == 2
        if g.rank == 1:
            g.store.get("launched")
            g.abort("the test ends it")
            return
        work = dist.all_reduce(x, group=group, async_op=True)
        with contextlib.suppress(pgcomm.PeerError):
            g.store.set("launched", b"")
        with pytest.raises(pgcomm.PeerError, match="the test ends it"):
            work.wait()


def import_the_back_end():
    import pgcomm.torch  # noqa: F401


def test_on_a_borrowed_group_waiting_blocks_and_a_failure_is_an_exception(rig):
    group = with_torch(rig)
    for process in group:
        process.call(import_the_back_end)
    group.run(lend_a_group)


def outlive_a_peer(leaving, rank, device):
    import torch
    import torch.distributed as dist

    x = torch.ones(1, device=device)
    dist.all_reduce(x)
    dist.barrier()
    if rank == 1:
        say()
        hear()
    dist.all_reduce(x)
    if leaving:
        lane = scope_of(pgcomms_group(device)).lane
        threading.Thread(target=lambda: (machine.until(lambda: lane.closed), say())).start()
        dist.destroy_process_group()
    else:
        say()
    torch.cuda.current_stream().synchronize()
    say(f"it went on with {x.item()}")


@pytest.mark.parametrize("leaving", [False, True], ids=["computing", "leaving"])
def test_a_peers_death_after_wait_has_returned_ends_the_process(rig, job, tmp_path, leaving):
    survivor, victim = group = with_torch(rig)
    function = functools.partial(outlive_a_peer, leaving)
    for rank, process in enumerate(group):
        process.start(in_process_group, rig.url, job, rank, 2, function, False, tmp_path / f"log {rank}")
    victim.hear(), survivor.hear()
    victim.kill()
    with pytest.raises((EOFError, ConnectionError)):
        pytest.fail(survivor.hear())
    survivor.kill()
    log = (tmp_path / "log 0").read_text()
    assert "PeerError: rank 1 (" in log and f"pid {victim.pid}" in log and "Ending this process" in log
