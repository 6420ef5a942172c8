"""Meshes, gradient sync and weight sync on CuPy arrays."""

import asyncio
import contextlib
import os
import signal
import time
from types import SimpleNamespace
from unittest import mock

import ml_dtypes
import numpy as np
import pytest

import pgcomm
from pgcomm._sync import memory
from tests.client.sync.states import assert_same, awkward_state
from tests.client.sync.traffic import exchange
from tests.gpu import machine, standin
from tests.gpu.machine import down, up
from tests.gpu.test_torch import as_cupy, cuda, with_torch
from tests.support.ranks import Ranks, hear, say


def up_as_it_lies(array):
    """On the GPU with the same order of axes in memory."""
    order = np.argsort([-stride for stride in array.strides], kind="stable")
    return up(array.transpose(order), array.dtype.newbyteorder("=")).transpose(np.argsort(order).tolist())


def on_gpu(state):
    made = {}
    return {name: made.setdefault(id(array), up_as_it_lies(array)) for name, array in state.items()}


def on_host(state):
    return {name: down(array) for name, array in state.items()}


def portable_state(seed):
    return {name: array for name, array in awkward_state(seed).items() if name != "eight bits"}  # not in CuPy


async def along_a_mesh(g):
    column = await g.mesh(dp=2, tp=2)["dp"].group()
    return down(await column.all_gather(up(g.rank))).tolist()


def test_a_group_of_a_mesh_moves_gpu_arrays(rig):
    assert rig.ranks(4).run(along_a_mesh) == [[0, 2], [1, 3], [0, 2], [1, 3]]


def gradients(factor):
    values = np.arange(120).reshape(2, 3, 4, 5) % 8 * factor
    return {
        f"{order} {np.dtype(dtype)}": np.ascontiguousarray(values.transpose(order), dtype).transpose(
            np.argsort(order)
        )
        for order in ((0, 1, 2, 3), (3, 2, 1, 0), (0, 2, 3, 1))
        for dtype in (np.float32, np.float16, ml_dtypes.bfloat16)
    }


async def average(g):
    for bucket_bytes in (1, None):
        params = on_gpu(gradients(0)) | {"on the host": np.zeros(3)}
        sync = await pgcomm.gradient_sync(g, params, bucket_bytes=bucket_bytes)
        for unused in ((), list(params)[::2]):
            given = on_gpu(gradients(4 * g.rank)) | {"on the host": np.full(3, 4.0 * g.rank)}
            for name in list(params)[:: 1 if g.rank else -1]:
                sync.ready(name, None if name in unused and g.rank == 0 else given[name])
            averages = await sync.finish()
            assert averages.pop("on the host").tolist() == [2, 2, 2]
            assert_same(on_host(averages), gradients(2))
            assert all(array.strides == params[name].strides for name, array in averages.items())
    with pytest.raises(ValueError, match="has device"):
        sync.ready("on the host", up([0, 0, 0], np.float64))
    return machine.real or machine.contexts() == {machine.device}


def test_gradients_of_mixed_layouts_dtypes_and_devices(rig):
    assert all(Ranks(rig.url, rig.fresh(range(2))).run(average))  # kept processes have used other GPUs


async def average_behind_a_kernel(g):
    import cupy

    params = {"a": up([0]), "b": up([0])}
    sync = await pgcomm.gradient_sync(g, params)
    for name in params:  # making a communicator waits for the whole device
        sync.ready(name, None)
    await sync.finish()
    late, side = up([2 * g.rank + 2]), cupy.cuda.Stream(non_blocking=True)
    with side:
        with machine.busy(side):
            for name, gradient in params.items():
                machine.copy_on(side, gradient, late)
                sync.ready(name, gradient)
        return [down(array)[0] for array in (await sync.finish()).values()]


def test_gradients_follow_the_stream_that_computes_them(rig):
    assert rig.ranks(2).run(average_behind_a_kernel) == [[3, 3], [3, 3]]


def copy_on_a_foreign_stream():
    import cupy

    from pgcomm._sync import gpu_memory

    for stream in (cupy.cuda.Stream(non_blocking=True), cupy.cuda.Stream.null):
        target, source, late = up([0, 0]), up([0, 0]), up([1, 2])
        with machine.busy(stream):
            machine.copy_on(stream, source, late)
            gpu_memory.copy(target, source, SimpleNamespace(cuda_stream=stream.ptr))
        stream.synchronize()
        assert down(target).tolist() == [1, 2]


def test_copies_follow_a_stream_like_torchs(rig):
    rig.ranks(1)[0].call(copy_on_a_foreign_stream)


async def broadcast(g, from_gpu):
    wanted = portable_state(0)
    if g.rank == 0:
        await pgcomm.broadcast_state(g, on_gpu(wanted) if from_gpu else wanted)
        return
    other_layouts = {name: np.array(array, order="F") for name, array in portable_state(1).items()}
    got = await pgcomm.broadcast_state(g, on_gpu(other_layouts) if g.rank == 1 else None, like=up([]))
    assert_same(on_host(got), wanted)
    assert g.rank == 1 or got["head"] is got["embedding"]


@pytest.mark.parametrize("from_gpu", [True, False])
def test_a_state_reaches_gpu_arrays_in_place_and_new(rig, from_gpu):
    rig.ranks(3).run(broadcast, from_gpu)


async def broadcast_to_the_host(g):
    await pgcomm.broadcast_state(g, None if g.rank else {"w": up([1])})


def test_a_gpu_state_is_never_quietly_moved_to_the_host(rig):
    for error in rig.ranks(2).errors(broadcast_to_the_host):
        assert isinstance(error, pgcomm.MismatchError) and "like=" in str(error)


def layers(version):
    for number in range(4):
        yield f"bias {number}", np.full(3, version + number, np.float32)
        yield f"weight {number}", np.full(2**21, version + number, np.float32)


async def publish(url, job):
    async with pgcomm.publish(url, job=job, timeout=60) as publisher:
        await publisher.subscribers(at_least=2)
        reports = [await publisher.push(((name, up(array)) for name, array in layers(1)), 1)]
        made = 0 if machine.real else standin.visits("init")
        reports += [await publisher.push(on_gpu(dict(layers(version))), version) for version in (2, 3)]
        assert machine.real or standin.visits("init") == made
    return [(report.delivered, list(report.failed)) for report in reports]


async def subscribe(url, job, id):
    async with pgcomm.subscribe(url, job=job, id=id, like=up([])) as updates:
        async for update in updates:
            if id == "doomed":
                async for name, _ in update:
                    if name == "weight 1":
                        os.kill(os.getpid(), signal.SIGKILL)
            assert_same(on_host(await update.receive()), dict(layers(update.version)))
            if update.version == 3:
                break


def test_a_push_survives_a_subscriber_and_then_reuses_its_communicator(rig, job):
    trainer, survivor = rig.ranks(2)
    rig.fresh([2])[0].start(subscribe, rig.url, job, "doomed")
    survivor.start(subscribe, rig.url, job, "survivor")
    reports = trainer.call(publish, rig.url, job)
    survivor.result()
    assert reports == [(["survivor"], ["doomed"]), (["survivor"], []), (["survivor"], [])]


def matrix(version):
    return np.arange(35, dtype=np.float32).reshape(5, 7) + version


async def train_on_rows(g, url, job, keep):
    start, end = (0, 2, 5)[g.rank : g.rank + 2]
    async with pgcomm.publish(url, job=job, group=g, keep=keep) as publisher:
        await publisher.subscribers(1)
        for version in (1, 2):
            rows = up(matrix(version)[start:end])
            await publisher.push({"w": pgcomm.Shard(rows, (start, 0), (5, 7)), "gain": up(matrix(version))})
            machine.copy_on(None, rows, up(np.zeros(rows.shape)))  # as the next step would
            await publisher.subscribers(version=version)
            await g.barrier()


async def serve_on_columns(g, url, job):
    start, end = (0, 4, 7)[g.rank : g.rank + 2]
    columns, gain = up(np.zeros((5, end - start))), up(np.zeros((5, 7)))
    async with pgcomm.subscribe(url, job=job, group=g) as updates:
        for version in (1, 2):
            await (await anext(updates)).receive(
                {"w": pgcomm.Shard(columns, (0, start), (5, 7)), "gain": gain}
            )
            assert np.array_equal(down(columns), matrix(version)[:, start:end])
            assert np.array_equal(down(gain), matrix(version))
    return machine.real or [standin.visits(point) for point in ("init", "ipc_open", "ipc_close")]


def test_shards_go_by_ipc_within_a_gpu_and_over_nccl_between_gpus(rig, job):
    trainer, replica = rig.ranks(2), Ranks(rig.url, rig.fresh([0, 1]))
    for keep in (0, 1):
        replica.start(serve_on_columns, rig.url, f"{job} {keep}")
        trainer.run(train_on_rows, rig.url, f"{job} {keep}", keep)
        assert all(process.result() == [keep + 1] * 3 or rig.real for process in replica)


async def push_within_a_process(url, job):
    async with (
        pgcomm.publish(url, job=job) as publisher,
        pgcomm.subscribe(url, job=job, like=up([])) as updates,
    ):
        _, got = await exchange(publisher, updates, on_gpu(portable_state(0)))
    assert_same(on_host(got), portable_state(0))


def test_a_process_may_subscribe_to_its_own_gpu_arrays(rig, job):
    rig.ranks(1)[0].call(push_within_a_process, rig.url, job)


async def receive_behind_a_kernel(url, job):
    import cupy

    weights, side = {"w": up([0, 0])}, cupy.cuda.Stream(non_blocking=True)
    async with pgcomm.subscribe(url, job=job, id="stuck") as updates:
        update = await anext(updates)
        with side, machine.busy(side):
            receiving = asyncio.create_task(update.receive(weights))
            assert not (await asyncio.wait([receiving], timeout=0.5))[0]
            say()
            with pytest.raises(pgcomm.PeerError):
                await receiving
        side.synchronize()
        await (await anext(updates)).receive(weights)
    return down(weights["w"]).tolist()


async def give_up_and_push_again(url, job):
    async with pgcomm.publish(url, job=job) as publisher:
        await publisher.subscribers(1)
        pushing = asyncio.create_task(publisher.push({"w": up([1, 1])}))
        await asyncio.to_thread(hear)
        pushing.cancel()
        await asyncio.wait([pushing])
        return (await publisher.push({"w": up([2, 2])})).delivered


def test_a_receiver_whose_gpu_is_stuck_fails_and_comes_back(standin_rig, job):
    (trainer,), (server,) = standin_rig.ranks(1), standin_rig.fresh([0])
    server.start(receive_behind_a_kernel, standin_rig.url, job)
    trainer.start(give_up_and_push_again, standin_rig.url, job)
    trainer.tell(server.hear())
    assert (trainer.result(), server.result()) == (["stuck"], [2, 2])


async def fail_to_open_once(url, job):
    weights = {"w": up([0, 0])}
    async with pgcomm.subscribe(url, job=job) as updates:
        with standin.failing("ipc_open", 1), pytest.raises(RuntimeError, match="cuIpcOpenMemHandle"):
            await (await anext(updates)).receive(weights)
        await (await anext(updates)).receive(weights)
        say(down(weights["w"]).tolist())


def keep_one(url, job):
    with pgcomm.blocking.publish(url, job=job, keep=1) as publisher:
        publisher.push({"w": up([1, 2])})
        hear()


def test_a_receiver_that_fails_after_its_request_starts_afresh(standin_rig, job):
    (trainer,), (server,) = standin_rig.ranks(1), standin_rig.fresh([0])
    trainer.start(keep_one, standin_rig.url, job)
    server.start(fail_to_open_once, standin_rig.url, job)
    assert server.hear() == [1, 2]
    trainer.tell()
    trainer.result()


@contextlib.contextmanager
def cuda_with_a_cache():
    """torch reuses a GPU's memory in stream order, but frees the host's, which stands in, at once."""
    import torch

    made = []

    def keeping(make):
        return lambda *arguments, **keywords: made.append(make(*arguments, **keywords)) or made[-1]

    with (
        cuda() as device,
        mock.patch.object(torch.Tensor, "to", keeping(torch.Tensor.to)),
        mock.patch.object(torch, "empty", keeping(torch.empty)),
    ):
        yield device


async def push_tensors(url, job):
    import torch

    with cuda_with_a_cache() as device:
        weight = torch.arange(12.0, device=device).view(3, 4)
        async with pgcomm.publish(url, job=job, keep=1) as publisher:
            await publisher.push({"embed": weight, "head": weight}, dtype=torch.bfloat16)
            await publisher.subscribers(2, version=1)


async def receive_tensors(url, job):
    import torch

    with cuda_with_a_cache() as device:
        async with pgcomm.subscribe(url, job=job, like=torch.empty(0, device=device)) as updates:
            got = await (await anext(updates)).receive()
            say()
            hear()
        torch.cuda.current_stream().synchronize()
    assert got["head"] is got["embed"] and got["head"].dtype == torch.bfloat16
    return got["head"].tolist()


def test_torchs_tensors_are_cast_and_reach_the_same_gpu_and_another(rig, job):
    trainer, other = with_torch(rig)
    servers = [other, *rig.fresh([0])]
    for server in servers:
        server.start(receive_tensors, rig.url, job)
    trainer.call(push_tensors, rig.url, job)
    for server in servers:
        server.tell(server.hear())
        assert server.result() == np.arange(12).reshape(3, 4).tolist()


async def push_behind_a_kernel(url, job):
    import torch

    with cuda_with_a_cache() as device:
        state = {name: torch.zeros(2, device=device) for name in "ab"}
        late, side = torch.ones(2, device=device), torch.cuda.Stream()
        async with pgcomm.publish(url, job=job) as publisher:
            await publisher.subscribers(1)
            with torch.cuda.stream(side):
                with machine.busy(as_cupy(side)):
                    for tensor in state.values():
                        target, source = (memory.inspect("", each).data for each in (tensor, late))
                        machine.copy_on(as_cupy(side), target, source)
                    pushing = asyncio.create_task(publisher.push(state))
                    await asyncio.wait([pushing], timeout=0.5)  # a push that does not wait has its chance
                await pushing


async def receive_once(url, job):
    async with pgcomm.subscribe(url, job=job, like=up([])) as updates:
        return [down(array).tolist() for array in (await (await anext(updates)).receive()).values()]


def test_a_push_follows_the_callers_stream(rig, job):
    trainer, server = with_torch(rig)
    server.start(receive_once, rig.url, job)
    trainer.call(push_behind_a_kernel, rig.url, job)
    assert server.result() == [[1, 1], [1, 1]]


def copy_between_gpus():
    import cupy

    target = memory.View.of(memory.inspect("target", up([0, 0])))
    with cupy.cuda.Device(machine.device + 1):
        source, late, side = up([0, 0]), up([1, 2]), cupy.cuda.Stream(non_blocking=True)
        with side, machine.busy(side):
            machine.copy_on(side, source, late)
            memory.copy(target, memory.View.of(memory.inspect("source", source)))
            time.sleep(0.2)  # a copy that does not wait has its chance
    return down(target.data).tolist()


def test_a_pack_follows_the_streams_of_all_its_gpus(standin_rig):
    assert standin_rig.fresh([0])[0].call(copy_between_gpus) == [1, 2]
