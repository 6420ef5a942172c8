"""torch's collectives on the back end. Every rank knows all the inputs, and works out the result alone."""

import concurrent.futures.thread
import functools
import os
import subprocess
import sys
import threading
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional

import pgcomm
from tests.torch_interop.forking import init, operations_of

SIZE = 3
Op = dist.ReduceOp
FOLDS = {
    Op.SUM: torch.add,
    Op.PRODUCT: torch.mul,
    Op.MIN: torch.minimum,
    Op.MAX: torch.maximum,
    Op.BAND: torch.bitwise_and,
    Op.BOR: torch.bitwise_or,
    Op.BXOR: torch.bitwise_xor,
}


def data(seed, *shape, dtype=torch.float32):
    return torch.randint(0, 6, shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def check_reduction(rank, op, dtype, fold):
    inputs = [data(seed, SIZE, 5, dtype=dtype) for seed in range(SIZE)]
    expected = fold(inputs)
    everywhere, on_root, shard = inputs[rank].clone(), inputs[rank].clone(), torch.zeros(5, dtype=dtype)
    dist.all_reduce(everywhere, op)
    same(everywhere, expected)
    dist.reduce(on_root, 1, op)
    same(on_root, expected if rank == 1 else inputs[rank])
    dist.reduce_scatter_tensor(shard, inputs[rank].flatten(), op)
    same(shard, expected[rank])
    dist.reduce_scatter(shard.zero_(), list(inputs[rank]), op)
    same(shard, expected[rank])


def reductions(rank):
    for op, fold in FOLDS.items():
        whole = (torch.int64, torch.uint8, torch.bool)
        for dtype in whole if "bitwise" in fold.__name__ else (*whole, torch.bfloat16, torch.float64):
            check_reduction(rank, op, dtype, functools.partial(functools.reduce, fold))
    check_reduction(rank, Op.AVG, torch.float64, lambda inputs: sum(inputs) / SIZE)
    check_reduction(rank, Op.AVG, torch.int32, lambda inputs: sum(inputs) // SIZE)
    check_reduction(rank, dist._make_nccl_premul_sum(0.5), torch.float32, lambda inputs: sum(inputs) / 2)


def awkward_tensors(rank):
    inputs = [data(seed, 4, 6) for seed in range(SIZE)]
    transposed = inputs[rank].T.contiguous().T if rank == 1 else inputs[rank].clone()
    parameter = torch.nn.Parameter(inputs[rank].clone())
    for tensor in (transposed, parameter):
        dist.all_reduce(tensor)
        same(tensor.detach(), sum(inputs))
    outputs = [torch.nn.Parameter(torch.zeros(6, 4).T) for _ in range(SIZE)]
    dist.all_gather(outputs, inputs[rank])
    same([output.detach() for output in outputs], inputs)
    with torch.inference_mode():
        strided = torch.zeros(6, 4 * SIZE).T
        dist.all_gather_into_tensor(strided, inputs[rank], async_op=True).get_future().wait()
        same(strided, torch.cat(inputs))
    whole = torch.zeros(SIZE * 4, 6)
    dist.all_gather_into_tensor(whole, whole[4 * rank : 4 * rank + 4].copy_(inputs[rank]))
    same(whole, torch.cat(inputs))
    empty, scalar = torch.zeros(0, 3), torch.tensor(rank + 1j)
    dist.all_reduce(empty)
    dist.all_reduce(scalar)
    assert scalar == 3 + 3j
    one = torch.zeros(1) if rank else torch.tensor(5.0)
    dist.broadcast(one, 0)
    if rank < 2:
        dist.send(one + 1, 0) if rank else dist.recv(one, 1)
    assert one.item() == (5 if rank else 6)
    sparse = (inputs[rank] * (inputs[rank] > 3)).to_sparse(1)
    dist.all_reduce(sparse)
    same(sparse.to_dense(), sum(each * (each > 3) for each in inputs))


def uneven_sizes(rank):
    pieces = [[data(10 * source + to, source + 2 * to, 2) for to in range(SIZE)] for source in range(SIZE)]
    mine = [row[rank] for row in pieces]
    outputs = [torch.zeros_like(piece) for piece in mine]
    dist.all_to_all(outputs, pieces[rank])
    same(outputs, mine)
    output = torch.zeros_like(torch.cat(mine))
    dist.all_to_all_single(output, torch.cat(pieces[rank]), [*map(len, mine)], [*map(len, pieces[rank])])
    same(output, torch.cat(mine))
    outputs = [torch.zeros_like(piece) for piece in pieces[0]]
    dist.all_gather(outputs, pieces[0][rank])
    same(outputs, pieces[0])
    dist.reduce_scatter(outputs[rank], [piece * rank for piece in pieces[0]])
    same(outputs[rank], pieces[0][rank] * 3)


def rooted_and_objects(rank):
    inputs = [data(seed, 300_000) for seed in range(SIZE)]
    tensor = inputs[rank].clone()
    dist.broadcast(tensor, 2)
    same(tensor, inputs[2])
    outputs = [torch.zeros(300_000) for _ in range(SIZE)] if rank == 1 else None
    dist.gather(inputs[rank], outputs, 1)
    same(outputs, inputs if rank == 1 else None)
    dist.scatter(tensor, outputs, 1)
    same(tensor, inputs[rank])
    dist.all_to_all_single(tensor, inputs[rank])
    same(tensor, torch.cat([each.chunk(SIZE)[rank] for each in inputs]))
    same(functional.all_reduce(inputs[rank], "max", dist.group.WORLD) + 0, torch.stack(inputs).amax(0))
    objects = [None] * SIZE
    dist.all_gather_object(objects, {"rank": "x" * rank})
    assert objects == [{"rank": "x" * each} for each in range(SIZE)]


def messages(rank):
    after, before = (rank + 1) % SIZE, (rank - 1) % SIZE
    received = torch.zeros(100_000)
    ring = [dist.P2POp(dist.isend, data(rank, 100_000), after), dist.P2POp(dist.irecv, received, before)]
    for work in dist.batch_isend_irecv(ring):
        work.wait()
    same(received, data(before, 100_000))
    with dist._coalescing_manager(device=torch.device("cpu")):
        dist.isend(data(rank, 100_000), before)
        dist.irecv(received, after)
    same(received, data(after, 100_000))
    with dist._coalescing_manager(device=torch.device("cpu"), async_ops=True) as block:
        dist.irecv(received, before)
    dist.barrier()  # it waits for no message
    dist.send(data(rank, 100_000), after)
    block.wait()
    same(received, data(before, 100_000))
    if rank == 0:
        senders = []
        for _ in range(2):
            senders.append(dist.recv(received, tag=7))
            same(received, data(senders[-1], 100_000))
        assert sorted(senders) == [1, 2]
    else:
        dist.send(data(rank, 100_000), 0, tag=7)
    dist.barrier()
    dist.irecv(received, before, tag=99)  # never matched: destroy_process_group must not wait for it


def asynchronous_work(rank):
    outputs, go = [torch.zeros(1) for _ in range(SIZE)], torch.zeros(1)
    if rank:
        dist.recv(go, 0)
    work = dist.all_gather(outputs, torch.tensor([rank + 1.0]), async_op=True)
    if rank == 0:
        assert not work.is_completed()
        with pytest.raises(pgcomm.GroupTimeout, match="all_gather"):
            work.wait(timedelta(seconds=0.01))
        for peer in (1, 2):
            dist.send(go, peer)
    while not outputs[-1].item():  # they arrive although nobody waits
        threading.Event().wait(0.001)
    assert work.wait() and work.is_completed() and work.is_success()
    same(torch.cat(outputs), torch.tensor([1.0, 2.0, 3.0]))

    def reduce_again(future):
        return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()[0]

    twice = dist.all_reduce(torch.ones(500_000), async_op=True).get_future().then(reduce_again)
    same(twice.wait(), torch.full((500_000,), 9.0))


def a_groups_own_methods(rank):
    group, x, rows = dist.group.WORLD, torch.tensor([rank + 1.0]), list(torch.zeros(SIZE, 1))
    group.allreduce(x, Op.MAX, timeout=timedelta(seconds=30)).wait()
    group.reduce(x, 1, op=Op.PRODUCT).wait()
    group.allgather(rows, x).wait()
    assert [row.item() for row in rows] == [3, 27, 3]
    group.broadcast(x, root=1).wait()
    group.reduce_scatter(x, rows).wait()
    group.gather(rows if rank == 2 else [], x, 2).wait()
    group.scatter(x, rows[1:] + rows[:1] if rank == 2 else [], 2).wait()
    group.barrier().wait()
    assert x.item() == [81, 9, 9][rank]


def subgroups(rank):
    unsorted = {"sort_ranks": False} if torch.__version__ >= (2, 13) else {}
    backwards, on_gloo = dist.new_group([2, 0], **unsorted), dist.new_group(backend="gloo")
    if rank != 1:
        outputs = [torch.zeros(1), torch.zeros(1)]
        dist.all_gather(outputs, torch.tensor([float(rank)]), group=backwards)
        assert [output.item() for output in outputs] == ([2, 0] if unsorted else [0, 2])
        assert dist.get_backend(backwards) == "pgcomm"
    dist.destroy_process_group(backwards)
    for group in (on_gloo, None):
        total = torch.ones(1)
        dist.all_reduce(total, group=group)
        assert total == SIZE


def in_a_group(rank, check):
    init()
    check(rank)


@pytest.mark.parametrize(
    "check",
    [
        reductions,
        awkward_tensors,
        uneven_sizes,
        rooted_and_objects,
        messages,
        asynchronous_work,
        a_groups_own_methods,
        subgroups,
    ],
)
def test_results(run, url, check):
    run(in_a_group, SIZE, check, env={"PGCOMM_URL": url})


def subgroup_of_gloo(rank):
    init("gloo")
    group, total = dist.new_group([1, 2], backend="pgcomm"), torch.tensor(rank)
    if rank:
        dist.all_reduce(total, group=group)
    dist.barrier()
    return total.item()


def test_a_gloo_world_can_have_a_pgcomm_subgroup(run):
    assert run(subgroup_of_gloo, SIZE) == [0, 3, 3]


def test_a_sample_of_torchs_own_tests(url):
    names = "all_gather_coalesced_simple|scatter_checks|send_recv_any_source|sparse_all_reduce_sum|all_to_all"
    script = Path(__file__).parents[2] / "scripts" / "torch_suite.py"
    command, env = [sys.executable, script, f"^test_({names})$"], os.environ | {"PGCOMM_URL": url}
    done = subprocess.run(command, capture_output=True, text=True, env=env)
    assert done.stdout.endswith("5 passed, 0 failed, 0 xfailed, 0 skipped\n"), done.stdout + done.stderr


def reduce_scatter_uneven_columns(rank):
    init()
    inputs = [data(to, 2 + to, 3).T for to in range(SIZE)]
    output = torch.zeros(inputs[rank].numel())
    dist.reduce_scatter(output, inputs)
    same(output, inputs[rank].flatten() * SIZE)


def test_an_uneven_reduce_scatter_of_strided_inputs_is_reduced(run, url):
    run(reduce_scatter_uneven_columns, SIZE, env={"PGCOMM_URL": url})


def change_a_sparse_sum(rank):
    init()
    total = torch.eye(3).to_sparse()
    dist.all_reduce(total)
    total._values().mul_(2)
    weight = torch.ones(3, 1, requires_grad=True)
    torch.sparse.mm(total, weight).sum().backward()
    same(weight.grad, torch.full((3, 1), 4.0))
    assert not total._values().is_inference() and not total._indices().is_inference()
    torch.nn.functional.embedding(total._indices()[0], weight).sum().backward()


def test_a_sparse_sum_is_an_ordinary_tensor(run, url):
    run(change_a_sparse_sum, 2, env={"PGCOMM_URL": url})


def gather_without_waiting(rank, then):
    init()
    outputs, go = [torch.zeros(1), torch.zeros(1)], torch.zeros(1)
    never_run = []
    operations_of(dist.group.WORLD)._callbacks.submit = never_run.append  # as if those threads got no turn
    if rank:
        dist.recv(go, 0)
    dist.all_gather(outputs, torch.tensor([rank + 1.0]), async_op=True)
    if not rank:
        dist.send(go, 1)
    getattr(dist, then)()
    return [output.item() for output in outputs]


@pytest.mark.parametrize("then", ["barrier", "destroy_process_group"])
def test_earlier_results_are_in_place_after(run, url, then):
    assert run(gather_without_waiting, 2, then, env={"PGCOMM_URL": url}) == [[1, 2]] * 2


def use_a_future_after_the_main_thread(rank):
    init()
    concurrent.futures.thread._python_exit()  # what Python does when the main thread ends before the others
    go, resolved = torch.zeros(1), threading.Event()
    if rank:
        dist.recv(go, 0)
    dist.all_reduce(torch.ones(1), async_op=True).get_future().then(lambda _: resolved.set())
    if not rank:
        dist.send(go, 1)
    return resolved.wait(10)


def test_futures_resolve_in_a_thread_that_outlives_the_main_one(run, url):
    assert run(use_a_future_after_the_main_thread, 2, env={"PGCOMM_URL": url}) == [True, True]
