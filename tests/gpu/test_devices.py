"""The array picks the device, and communicators are made to fit."""

import logging
import random
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

import pgcomm
from tests.gpu import machine
from tests.gpu.machine import down, up
from tests.support.logs import captured
from tests.support.ranks import Ranks


def on(device, function, *arguments):
    import cupy

    with cupy.cuda.Device(device):
        return function(*arguments)


async def wander(g):
    import cupy

    draw = random.Random(g.rank)
    for step in range(40):
        device = machine.device + 3 * draw.randrange(2)
        x, y = on(device, up, [[step, g.rank]] * 2), on(machine.device, up, np.zeros((2, 2)))
        gathered = await g.all_gather(x.T)
        await g.exchange([(x, (g.rank + 1) % 3)], [(y, (g.rank - 1) % 3)])
        assert await g.all_reduce(np.array(step)) == 3 * step
        assert cupy.cuda.runtime.getDevice() == machine.device
        assert gathered.device.id == device
        assert on(device, down, gathered)[:, :, 0].tolist() == [[step, rank] for rank in range(3)]
        assert down(y)[0].tolist() == [step, (g.rank - 1) % 3]
    with pytest.raises(ValueError, match=f"on GPU {machine.device} and another on GPU 7"):
        g.all_reduce(up([1]), out=on(7, up, [1]))
    with pytest.raises(ValueError, match=f"not a stream of GPU {machine.device}"):
        g.all_reduce(up([1]), stream=on(7, cupy.cuda.Stream))


def test_ranks_that_move_between_gpus_and_the_host_stay_in_step(standin_rig):
    standin_rig.ranks(3).run(wander)


def from_a_thread_with_no_device(g):
    import cupy

    x = up([[1, 2], [3, 4]])
    dlpack = machine.DLPackOnly(x, cupy.cuda.Stream.null)

    def call():
        for array in (x.T, dlpack, machine.InterfaceOnly(x, None)):
            g.all_reduce(array, wait=False).queued().wait()
            g.all_gather(array)
            g.all_gather_v(array)
        return cupy.cuda.runtime.getDevice()

    with ThreadPoolExecutor(1) as thread:
        current = thread.submit(call).result()
    g.close()
    return current, machine.contexts() - {machine.device}, down(x)[0, 0]


def test_no_context_is_made_on_another_gpu(rig):
    group = Ranks(rig.url, rig.fresh(range(2)))
    assert group.run(from_a_thread_with_no_device) == [(0, set(), 8)] * 2


async def host_only(g):
    await g.barrier()
    await g.all_gather_object(g.rank)
    await (await g.subgroup([0, 1])).all_reduce(np.ones(3))
    return "cupy" in sys.modules


def test_host_work_does_not_even_import_cupy(ranks):
    assert ranks(2).run(host_only) == [False, False]


async def one_sum(g):
    return down(await g.all_reduce(up([1])))[0]


def test_two_ranks_on_one_gpu_are_named_with_the_remedy(rig, url):
    same_host = {"NCCL_HOSTID": "one host"}
    for error in Ranks(url, rig.fresh([0, 0], same_host)).errors(one_sum):
        assert isinstance(error, pgcomm.TransportError)
        assert re.search(
            r"rank 0 \(GPU \d.*and rank 1 \(GPU \d.*same GPU.*give each rank its own", str(error)
        )


def nccl_version():
    from cupy.cuda import nccl

    return nccl.get_version()


def test_two_ranks_may_share_a_gpu_if_nccl_takes_them_for_two_hosts(rig):
    settings = [{"NCCL_HOSTID": f"host {rank}", "NCCL_SOCKET_IFNAME": "lo"} for rank in range(2)]
    assert Ranks(rig.url, [rig.fresh([0], each)[0] for each in settings]).run(one_sum) == [2, 2]


def test_two_ranks_may_share_a_gpu_if_nccl_is_told_to_allow_it(rig):
    settings = {"NCCL_HOSTID": "one host", "NCCL_MULTI_RANK_GPU_ENABLE": "1", "NCCL_MAX_CTAS": "4"}
    pair = Ranks(rig.url, rig.fresh([0, 0], settings))
    if pair[0].call(nccl_version) < 23000:
        pytest.skip("NCCL_MULTI_RANK_GPU_ENABLE needs NCCL 2.30")
    assert pair.run(one_sum) == [2, 2]


def test_different_nccl_versions_are_named_with_the_remedy(standin_rig, url):
    pair = [standin_rig.ranks(1)[0], *standin_rig.fresh([1], {"STANDIN_NCCL_VERSION": "22903"})]
    for error in Ranks(url, pair).errors(one_sum):
        assert re.search(
            r"rank 0 .* NCCL 2\.30\.7 and rank 1 .* 2\.29\.3: install the same version", str(error)
        )


async def logged(g):
    log = logging.getLogger("pgcomm")
    log.setLevel(logging.INFO)
    with captured() as lines:
        await one_sum(g)
        await one_sum(g)
    log.setLevel(logging.NOTSET)
    return list(lines.queue)


def test_a_new_communicator_is_logged_once(standin_rig):
    (record,) = standin_rig.ranks(2).run(logged)[1]
    assert "ranks 0-1: rank=1, nccl=2.30.7, device=2, gpu=Stand-in GPU" in record


async def with_bad_settings(g):
    from pgcomm._backends.gpu import library

    for name, value in [
        ("NCCL_COMM_BLOCKING", "0"),
        ("NCCL_COMM_ID", "127.0.0.1:1"),
        ("STANDIN_NCCL_VERSION", "22005"),
    ]:
        library.load_nccl.cache_clear()
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv(name, value)
            with pytest.raises(pgcomm.Error, match=f"{name}|NCCL 2.20.5 is older"):
                g.all_reduce(up([1]))
    return await one_sum(g)


def test_an_nccl_that_cannot_work_is_refused_at_the_call(standin_rig):
    assert standin_rig.ranks(1).run(with_bad_settings) == [1]


async def without_cupy(g):
    sys.modules["cupy"] = None
    with pytest.raises(TypeError, match=r"need CuPy.*extra \[cuda1[23]\]"):
        g.all_reduce(type("Elsewhere", (), {"__cuda_array_interface__": {}})())


def test_without_cupy_the_error_says_what_to_install(ranks):
    ranks(1).run(without_cupy)


@pytest.mark.parametrize("major", [12, 13])
def test_the_extra_that_is_advised_fits_torchs_nccl(tmp_path, monkeypatch, major):
    from pgcomm._backends.gpu import library

    (tmp_path / "torch-2.11.0.dist-info").mkdir()
    metadata = f"Name: torch\nVersion: 2.11.0\nRequires-Dist: nvidia-nccl-cu{major}==2.28.9\n"
    (tmp_path / "torch-2.11.0.dist-info/METADATA").write_text(metadata)
    monkeypatch.syspath_prepend(tmp_path)
    assert f"extra [cuda{major}], which fits this torch" in library.install_advice()


async def on_slices_of_one_gpu(g):
    with mock.patch.dict("os.environ", STANDIN_MIG="1"):
        await one_sum(g)


def test_two_mig_slices_of_one_gpu_are_named(standin_rig):
    for error in standin_rig.ranks(2).errors(on_slices_of_one_gpu):
        assert re.search(r"rank 0 \(GPU 1.*and rank 1 \(GPU 2.*MIG slices of the same GPU", str(error))
