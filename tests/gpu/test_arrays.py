"""Arrays of other libraries, and what is refused."""

import contextlib
import types
from importlib.util import find_spec
from unittest import mock

import ml_dtypes
import numpy as np
import pytest

from tests.gpu import machine, standin
from tests.gpu.machine import DLPackOnly, InterfaceOnly, OldDLPack, down, up


async def foreign(g, kind):
    import cupy

    stream = cupy.cuda.Stream(non_blocking=True)
    late, x = up(np.arange(6).reshape(2, 3) + g.rank), up(np.zeros((2, 3)))
    for array in (x, x.T):
        wrapped = kind(array, stream)
        await g.all_reduce(wrapped)
        with machine.busy(stream):  # so the call must not wait for that stream, and the kernel must
            machine.copy_on(stream, x, late)
            work = g.all_reduce(wrapped)
            await work.queued()
        assert await work is wrapped
        assert down(x).tolist() == [[1, 3, 5], [7, 9, 11]]
    assert down(await g.all_gather(kind(late, stream)))[:, 0, 0].tolist() == [0, 1]
    assert down((await g.all_gather_v(kind(late, stream)))[1])[0, 0] == 1
    await g.all_reduce(kind(up([]), stream))


@pytest.mark.parametrize("kind", [DLPackOnly, OldDLPack, InterfaceOnly])
def test_other_libraries_arrays_work_in_place_and_after_their_stream(rig, kind):
    rig.ranks(2).run(foreign, kind)


async def read_only(g):
    import ctypes

    import cupy

    class Frozen(DLPackOnly):
        def __dlpack__(self, **options):
            capsule = super().__dlpack__(**options)
            get = ctypes.PYFUNCTYPE(ctypes.POINTER(ctypes.c_uint64), ctypes.py_object, ctypes.c_char_p)
            get(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor_versioned")[3] = 1
            return capsule

    x = up([1, 2])
    for frozen in (Frozen(x, cupy.cuda.Stream.null), InterfaceOnly(x, None, data=(x.data.ptr, True))):
        with pytest.raises(ValueError, match="x is read-only"):
            g.all_reduce(frozen)
        assert down(await g.all_reduce(frozen, out=up([0, 0]))).tolist() == [2, 4]


def test_a_read_only_array_is_only_read(rig):
    rig.ranks(2).run(read_only)


@contextlib.contextmanager
def torch_with_cuda():
    """The real thing on a GPU. Otherwise the CPU build's tensors, over stand-in memory, claim to be on it."""
    import ctypes

    import cupy
    import torch

    if machine.real:
        torch.cuda.set_device(machine.device)
        yield torch
        return

    class CudaTensor(torch.Tensor):
        is_cpu, is_cuda = False, True
        device = torch.device("cuda", machine.device)

    def empty(shape, dtype, device):
        assert device == CudaTensor.device
        nbytes = int(np.prod(shape)) * dtype.itemsize
        memory = cupy.cuda.alloc(nbytes + 1)
        buffer = (ctypes.c_char * (nbytes + 1)).from_address(memory.ptr)
        buffer.memory = memory
        flat = torch.frombuffer(buffer, dtype=torch.uint8)[:nbytes].view(dtype)
        return flat.view(shape).as_subclass(CudaTensor)

    cuda = types.SimpleNamespace(
        current_stream=cupy.cuda.get_current_stream,
        stream=lambda stream: stream,
        Stream=lambda: cupy.cuda.Stream(non_blocking=True),
        synchronize=cupy.cuda.Device().synchronize,
    )
    with mock.patch.object(torch, "empty", empty), mock.patch.object(torch, "cuda", cuda):
        yield torch


async def tensors(g):
    import cupy

    with torch_with_cuda() as torch:

        def tensor(values, dtype=torch.float32):
            values = torch.tensor(values, dtype=torch.float32).to(dtype)
            made = torch.empty(values.shape, dtype=dtype, device=torch.device("cuda", machine.device))
            made.copy_(values)
            torch.cuda.synchronize()
            return made

        for dtype in (torch.float32, torch.bfloat16, torch.float16, torch.int64, torch.complex64):
            x = tensor([[1, 2], [3, 4]], dtype)
            await g.all_reduce(x.T if g.rank else x)
            assert x.tolist() == [[2, 5], [5, 8]]

        weights = tensor([g.rank]).requires_grad_()
        assert await g.all_reduce(weights, "avg") is weights
        assert weights.tolist() == [0.5]

        eighths = tensor([[g.rank, 2], [3, 4]], torch.float8_e4m3fn)
        for gathered in (await g.all_gather(eighths.T), torch.stack(await g.all_gather_v(eighths.T))):
            assert (gathered.device, gathered.dtype) == (eighths.device, eighths.dtype)
            assert gathered.float().tolist() == [[[0, 3], [2, 4]], [[1, 3], [2, 4]]]

        assert down(await g.all_reduce(tensor([1]), out=up([0]))).tolist() == [2]

        side, x, late = torch.cuda.Stream(), tensor([0]), up([5])
        as_cupy = cupy.cuda.Stream.from_external(Handle(side.cuda_stream if machine.real else side.ptr))
        with machine.busy(as_cupy), torch.cuda.stream(side):
            cupy.cuda.runtime.memcpyAsync(x.data_ptr(), late.data.ptr, 4, 3, as_cupy.ptr)
            work = g.all_reduce(x)
            await work.queued()
        assert (await work).tolist() == [10]

    with pytest.raises(TypeError, match="this tensor is on meta"):
        g.all_reduce(torch.empty(1, device="meta"))


class Handle(int):
    def __cuda_stream__(self):
        return 0, int(self)


def has_torch_for_this_machine():
    if find_spec("torch") is None:
        return False
    import torch

    return torch.cuda.is_available() == machine.real


def test_torch_tensors(rig):
    if not rig.ranks(1)[0].call(has_torch_for_this_machine):
        pytest.skip("needs torch: with CUDA on a GPU, and without on the stand-in")
    rig.ranks(2).run(tensors)


async def copies(g):
    x, out = up(np.ones((4, 4))), up(np.zeros((2, 4, 4)))
    before = standin.visits("copy_launch")
    await g.all_reduce(x)
    await g.all_gather(x, out)
    await g.exchange([(x, 1 - g.rank)], [(out[0], 1 - g.rank)])
    contiguous = standin.visits("copy_launch") - before
    await g.all_reduce(x.T)
    return contiguous, standin.visits("copy_launch") - before


def test_only_strided_arrays_are_copied(standin_rig):
    assert standin_rig.ranks(2).run(copies) == [(0, 2)] * 2


async def refusals(g):
    import cupy

    x = up([1, 2, 3, 4])
    one_element = cupy.ndarray((4,), x.dtype, x.data, (0,))
    for error, complaint, call in [
        (TypeError, "sum of int16.*32-bit", lambda: g.all_reduce(up([1], np.int16))),
        (TypeError, "prod of complex64", lambda: g.all_reduce(up([1], np.complex64), "prod")),
        (TypeError, "'avg' of int32", lambda: g.all_reduce(up([1], np.int32), "avg")),
        (TypeError, "'sum' of float8", lambda: g.all_reduce(up([1], ml_dtypes.float8_e4m3fn))),
        (TypeError, "channel takes host arrays", lambda: g.channel("c").all_reduce(x)),
        (TypeError, "channel takes host arrays", lambda: g.channel("c").send(x, 0)),
        (TypeError, "stream must be", lambda: g.all_reduce(x, stream="current")),
        (TypeError, "byte order", lambda: g.all_reduce(InterfaceOnly(x, None, typestr=">f4"))),
        (TypeError, "mask", lambda: g.all_reduce(InterfaceOnly(x, None, mask=x))),
        (ValueError, "out is on cpu, but x is on cuda", lambda: g.all_reduce(x, out=np.zeros(4, "f"))),
        (ValueError, "out overlaps x", lambda: g.all_reduce(x[:3], out=x[1:])),
        (ValueError, "overlaps itself", lambda: g.all_reduce(one_element)),
    ]:
        with pytest.raises(error, match=complaint):
            call()
    return down(await g.all_reduce(x)).tolist()


def test_what_cannot_be_done_is_refused_and_the_group_goes_on(rig):
    assert rig.ranks(2).run(refusals) == [[2, 4, 6, 8]] * 2


async def large_average(g):
    return down(await g.all_reduce(up([60_000], np.float16), "avg"))[0]


def test_a_float16_average_does_not_overflow(rig):
    assert rig.ranks(2).run(large_average) == [60_000] * 2


def numbers_of_cupy():
    from cupy.cuda import nccl

    from pgcomm._backends.gpu.reductions import nccl_reduction

    for dtype in [
        "int8",
        "uint8",
        "int32",
        "uint32",
        "int64",
        "uint64",
        "float16",
        "float32",
        "float64",
        "bfloat16",
    ]:
        for op in ["sum", "prod", "min", "max", "avg"]:
            theirs = [getattr(nccl, f"NCCL_{name.upper()}") for name in (dtype, op)]
            assert nccl_reduction(dtype, op) == (*theirs, 1)


def test_types_and_operators_have_the_numbers_that_cupy_was_built_with(standin_rig):
    standin_rig.ranks(1)[0].call(numbers_of_cupy)
