"""Arrays of other libraries, and what is refused."""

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
