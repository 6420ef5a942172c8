"""The back end names what went wrong, and leaves no daemon behind (`run` checks that)."""

import gc
import os
import signal
import socket
import time
import weakref
from datetime import timedelta

import psutil
import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import pgcomm
import pgcomm.torch
from tests.support.network import Network, needs_namespaces
from tests.torch_interop.forking import DIED, init, operations_of


def disagree(rank, how):
    init()
    odd = rank == 2
    tensor = torch.ones(3 if odd and how == "shape" else 4, dtype=torch.int16)
    if odd and how == "dtype":
        tensor = tensor.half()
    ops = {
        "reduction": (dist.ReduceOp.SUM, dist.ReduceOp.MAX),
        "label": (dist.ReduceOp.BOR, dist.ReduceOp.BAND),
    }
    with pytest.raises(dist.DistBackendError) as caught:
        if odd and how == "operation":
            dist.barrier()
        dist.all_reduce(tensor, ops.get(how, [dist.ReduceOp.SUM] * 2)[odd])
    return caught.value


@pytest.mark.parametrize("how", ["shape", "dtype", "reduction", "operation", "label"])
def test_a_disagreement_is_named_on_every_rank(run, url, how):
    for error in run(disagree, 3, how, env={"PGCOMM_URL": url}, may_raise=True):
        assert isinstance(error, pgcomm.MismatchError), error
        assert (error.ranks, error.field) == ([2], how)
        assert "test_failures.py" in str(error)


def fail_and_start_again(rank, path):
    store = dist.FileStore(str(path), 2)
    init(store=store)
    with pytest.raises(pgcomm.MismatchError):
        dist.all_reduce(torch.ones(1 + rank), group=dist.new_group())
    with pytest.raises(pgcomm.MismatchError):
        dist.barrier()
    dist.destroy_process_group()
    init(store=store)
    return dist.all_reduce(torch.ones(1), async_op=True).result()[0].item()


def test_a_failure_ends_every_group_until_a_new_init_process_group(run, url, tmp_path):
    assert run(fail_and_start_again, 2, tmp_path / "store", env={"PGCOMM_URL": url}) == [2, 2]


def skip_a_refused_call(rank):
    init()
    outputs = [torch.zeros(1) for _ in range(2)]
    if rank == 1:
        with pytest.raises(ValueError, match="has 1 tensors, but the group has 2 ranks"):
            dist.all_gather(outputs[:1], torch.ones(1))
    dist.all_gather(outputs, torch.ones(1))


def test_a_refused_call_does_not_shift_the_order(run, url):
    errors = run(skip_a_refused_call, 2, env={"PGCOMM_URL": url}, may_raise=True)
    assert all(isinstance(error, pgcomm.GroupError) for error in errors), errors


def expect_too_much(rank, url, job, kind):
    with pgcomm.blocking.join(url, job=job, rank=rank, size=2) as g:
        options = {"group": pgcomm.torch.process_group(g), "async_op": True}
        if kind == "all_gather":
            dist.all_gather([torch.zeros(1 + rank), torch.zeros(3)], torch.ones(1 + 2 * rank), **options)
        else:
            dist.all_to_all_single(torch.zeros(2 + rank), torch.ones(2), [1 + rank, 1], [1, 1], **options)
        with pytest.raises(pgcomm.MismatchError) as raised:
            g.commit()
        return str(raised.value)


@pytest.mark.parametrize("kind, subject", [("all_to_all", "rows from rank 0"), ("all_gather", "[2, 3]")])
def test_sizes_that_do_not_fit_fail_the_operation_itself(run, url, job, kind, subject):
    assert all(subject in error for error in run(expect_too_much, 2, url, job, kind))


def lose_a_rank_in_ddp(rank, victim, number):
    os.environ["PGCOMM_LIVENESS"] = "60" if number == signal.SIGKILL else "4"
    init(timeout=600)
    model = DistributedDataParallel(torch.nn.Linear(4, 4))
    for step in range(3):
        loss = model(torch.ones(4)).sum()
        if step == 2 and rank == victim:
            os.kill(os.getpid(), number)
        loss.backward()


@pytest.mark.parametrize(
    ("victim", "number", "deed"),
    [(0, signal.SIGKILL, "died"), (2, signal.SIGKILL, "died"), (2, signal.SIGSTOP, "was silent")],
)
def test_ddp_names_the_lost_rank_even_if_that_started_the_daemon(run, victim, number, deed):
    outcomes = run(lose_a_rank_in_ddp, 3, victim, number, may_raise=True)
    assert outcomes.pop(victim) == DIED
    for error in outcomes:
        assert isinstance(error, pgcomm.PeerError)
        assert f"rank {victim} ({socket.gethostname()}, pid " in str(error) and deed in str(error)


def build_unlike_models(rank):
    init()
    DistributedDataParallel(torch.nn.Linear(4, 4).to(torch.bfloat16 if rank else torch.float16))


def test_ddp_notices_unlike_dtypes(run, url):
    for error in run(build_unlike_models, 2, env={"PGCOMM_URL": url}, may_raise=True):
        assert "bfloat16" in str(error) and "dtype" in str(error)


def raise_in_one_rank(rank):
    init()
    if rank:
        raise OSError("the data set is gone")
    dist.barrier()


def test_peers_hear_of_the_exception_that_led_to_destroy_process_group(run, url):
    error, _ = run(raise_in_one_rank, 2, env={"PGCOMM_URL": url}, may_raise=True)
    assert isinstance(error, pgcomm.PeerError) and "the data set is gone" in str(error)


def skip_a_collective(rank):
    init()
    group = dist.new_group(timeout=timedelta(seconds=1))
    dist.barrier()
    if rank == 1:
        dist.recv(torch.zeros(1), 0)
    dist.all_reduce(torch.ones(1), group=group)


def test_a_subgroups_timeout_names_the_absent_rank(run, url):
    for error in run(skip_a_collective, 2, env={"PGCOMM_URL": url}, may_raise=True):
        assert isinstance(error, pgcomm.GroupTimeout) and error.ranks == [1]


def start_without(rank, absent):
    if rank != absent:
        init(timeout=2)


@pytest.mark.parametrize("absent", [0, 1])
def test_a_rank_that_never_starts_is_named(run, absent):
    error = run(start_without, 2, absent, may_raise=True)[1 - absent]
    assert isinstance(error, pgcomm.GroupTimeout) and error.ranks == [absent]


def start_again_on_one_store(rank, path):
    store, totals = dist.FileStore(str(path), 3), []
    if rank == 1:
        store.add("0//cpu//arrivals", 5)  # ranks of an attempt that was never answered
    for late in range(3):
        time.sleep(0.2 * (rank == late))
        init(store=store)
        totals.append(torch.ones(1))
        dist.all_reduce(totals[-1])
        daemons = psutil.Process().children()
        listening = {each.laddr.ip for daemon in daemons[-1:] for each in daemon.net_connections()}
        assert rank or listening == {"127.0.0.1"}
        dist.destroy_process_group()
    return [total.item() for total in totals]


def test_stale_keys_in_torchs_store_do_no_harm(run, tmp_path):
    assert run(start_again_on_one_store, 3, tmp_path / "store") == [[3, 3, 3]] * 3


def meet_across_hosts(rank, master):
    init(init_method=f"tcp://{master}:29500")
    total = torch.full((100_000,), rank)
    dist.all_reduce(total)
    with pytest.raises(pgcomm.AuthError):
        pgcomm.blocking.connect(
            operations_of(dist.group.WORLD)._group._membership.session.address, job="stranger"
        )
    dist.barrier()
    return total.unique().tolist()


@needs_namespaces
def test_the_private_daemon_serves_other_hosts_and_wants_a_token(run):
    with Network(2) as network:
        hosts = [network.hosts[0], network.hosts[0], network.hosts[1]]
        assert run(meet_across_hosts, 3, network.ipv4[0], namespaces=hosts) == [[3]] * 3


def destroy_a_subgroup_in_a_handler(rank):
    init()
    group, total = dist.new_group(), torch.ones(1)
    try:
        raise MemoryError("the batch was too large")
    except MemoryError:
        dist.destroy_process_group(group)
    dist.all_reduce(total)
    return total.item()


def test_a_handled_exception_does_not_end_the_default_group(run, url):
    assert run(destroy_a_subgroup_in_a_handler, 2, env={"PGCOMM_URL": url}) == [2, 2]


def raise_while_a_peer_is_in_a_subgroup(rank):
    init()
    group = dist.new_group()
    if rank:
        raise OSError("the data set is gone")
    dist.barrier(group)


def test_a_peer_in_a_subgroup_hears_of_the_exception_too(run, url):
    error, _ = run(raise_while_a_peer_is_in_a_subgroup, 2, env={"PGCOMM_URL": url}, may_raise=True)
    assert isinstance(error, pgcomm.PeerError) and "the data set is gone" in str(error)


def outlive_the_group(rank):
    init()
    work = dist.irecv(torch.zeros(1), 1 - rank)
    dist.barrier()
    dist.destroy_process_group()
    assert work.is_completed() and not work.is_success()
    with pytest.raises(dist.DistBackendError):
        work.wait()


def test_a_recv_that_outlives_its_group_fails_with_torchs_error(run, url):
    run(outlive_the_group, 2, env={"PGCOMM_URL": url})


def go_on_after_a_coalescing_block_raised(rank):
    init()
    with pytest.raises(KeyError), dist._coalescing_manager(device=torch.device("cpu")):
        raise KeyError
    tensors = weakref.WeakSet()
    for _ in range(20):
        tensor = torch.ones(1)
        dist.broadcast(tensor, 0)
        tensors.add(tensor)
    gc.collect()
    return len(tensors)


def test_a_coalescing_block_that_raised_does_not_keep_later_tensors(run, url):
    assert max(run(go_on_after_a_coalescing_block_raised, 2, env={"PGCOMM_URL": url})) <= 2
