"""The stand-ins catch what they are there to catch. Here raw CuPy drives them, without pgcomm."""

import threading
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

from tests.gpu import machine, standin
from tests.gpu.machine import down, up

FLOAT32, INT32, SUM = 7, 2, 0


def unique_id():
    from cupy.cuda import nccl

    return nccl.get_unique_id()


def communicator(size=1, uid=None, rank=0):
    from cupy.cuda import nccl

    return nccl.NcclCommunicator(size, uid or unique_id(), rank)


def all_reduce(comm, x, dtype=FLOAT32, stream=0):
    comm.allReduce(x.data.ptr, x.data.ptr, x.size, dtype, SUM, stream)


def buffer_on_another_device(comm):
    import cupy

    with cupy.cuda.Device(machine.device + 1):
        x = up([1])
    all_reduce(comm, x)


def another_device_current(comm):
    import cupy

    x = up([1])
    with cupy.cuda.Device(machine.device + 1):
        all_reduce(comm, x)


def stream_of_another_device(comm):
    import cupy

    with cupy.cuda.Device(machine.device + 1):
        stream = cupy.cuda.Stream()
    all_reduce(comm, up([1]), stream=stream.ptr)


def host_buffer(comm):
    x = np.ones(1, np.float32)
    comm.allReduce(x.ctypes.data, x.ctypes.data, 1, FLOAT32, SUM, 0)


def partial_overlap(comm):
    x = up([1, 2, 3])
    comm.allReduce(x.data.ptr, x.data.ptr + 4, 2, FLOAT32, SUM, 0)


def call_after_abort(comm):
    comm.abort()
    comm.check_async_error()


def two_threads(comm):
    import cupy

    def launch():
        cupy.cuda.Device(machine.device).use()
        all_reduce(comm, x)
        down(x)

    visits, x = standin.visits("launch"), up([1])
    with standin.stalling("launch"):
        inside = threading.Thread(target=launch)
        inside.start()
        machine.until(lambda: standin.visits("launch") > visits)
        try:
            all_reduce(comm, x)
        finally:
            late.append(inside)


late = []


def end_without_start(comm):
    from cupy.cuda import nccl

    nccl.groupEnd()


def type_and_op_swapped(comm):
    x = up([1])
    comm.allReduce(x.data.ptr, x.data.ptr, 1, SUM, FLOAT32, 0)


def id_used_twice(comm):
    uid = unique_id()
    communicator(uid=uid).destroy()
    communicator(uid=uid)


def offend(offence):
    from cupy.cuda import nccl

    comm = communicator()
    with pytest.raises(nccl.NcclError):
        offence(comm)
    while late:
        late.pop().join()
    comm.destroy()
    return standin.take_violations()


@pytest.mark.parametrize(
    ("offence", "complaint"),
    [
        (buffer_on_another_device, "not live memory on the communicator's device"),
        (host_buffer, "not live memory on the communicator's device"),
        (another_device_current, "the wrong device is current"),
        (stream_of_another_device, "the stream is on the wrong device"),
        (partial_overlap, "overlap and are not in place"),
        (call_after_abort, "was aborted or destroyed"),
        (two_threads, "two threads in one communicator"),
        (end_without_start, "ncclGroupEnd without ncclGroupStart"),
        (type_and_op_swapped, "no such op"),
        (id_used_twice, "has used this id already"),
    ],
)
def test_what_nccl_forbids_is_a_violation(standin_rig, offence, complaint):
    (violation,) = standin_rig.ranks(1)[0].call(offend, offence)
    assert complaint in violation


def leave_a_group_open():
    from cupy.cuda import nccl

    threading.Thread(target=nccl.groupStart).start()
    violations = []
    machine.until(lambda: violations.extend(standin.take_violations()) or violations)
    return violations


def test_a_group_that_is_never_ended_is_a_violation(standin_rig):
    assert standin_rig.ranks(1)[0].call(leave_a_group_open) == ["a thread ended inside ncclGroupStart"]


def on_two_ranks(rig, function, *arguments):
    pair = rig.ranks(2)
    uid = pair[0].call(unique_id)
    for rank, process in enumerate(pair):
        process.start(with_communicator, uid, rank, function, arguments)
    return [process.result() for process in pair]


def with_communicator(uid, rank, function, arguments):
    comm = communicator(2, uid, rank)
    try:
        return function(comm, rank, *arguments)
    finally:
        comm.abort()


def disagree(comm, rank):
    x = up([1])
    all_reduce(comm, x, [FLOAT32, INT32][rank])
    down(x)


def test_ranks_that_disagree_are_a_violation(standin_rig):
    on_two_ranks(standin_rig, disagree)
    violations = standin.take_violations(standin_rig.environment["STANDIN_DIR"])
    assert violations
    assert all("ranks disagree" in each and "type 7" in each and "type 2" in each for each in violations)


def abort_on_one_side(comm, rank):
    x = up([1])
    if rank == 0:
        with standin.spinning_kernels():
            all_reduce(comm, x)
            comm.abort()
    else:
        all_reduce(comm, x)
    result = down(x)
    if rank == 1:
        comm.check_async_error()
    return result[0]


def test_an_abort_ends_the_kernels_on_both_sides_with_garbage_and_no_error(standin_rig):
    assert not {1, 2} & set(on_two_ranks(standin_rig, abort_on_one_side))


def race(waits):
    import cupy

    producer, consumer = (cupy.cuda.Stream(non_blocking=True) for _ in range(2))
    fresh, x, seen = up([2]), up([1]), up([0])
    with machine.busy(producer):
        machine.copy_on(producer, x, fresh)
        if waits:
            consumer.wait_event(producer.record())
        machine.copy_on(consumer, seen, x)
        if not waits:
            consumer.synchronize()
    cupy.cuda.Device().synchronize()
    return down(seen)[0]


def test_a_missing_wait_gives_a_wrong_number(standin_rig):
    (process,) = standin_rig.ranks(1)
    assert (process.call(race, waits=True), process.call(race, waits=False)) == (2, 1)


def restore_a_device_number():
    import cupy

    def visit():
        with cupy.cuda.Device(machine.device):
            pass

    before = machine.contexts()
    with ThreadPoolExecutor(1) as thread:
        thread.submit(visit).result()
    return before, machine.contexts()


def test_the_accidental_context_on_gpu_0_is_seen(standin_rig):
    assert standin_rig.fresh([0])[0].call(restore_a_device_number) == ({1}, {0, 1})


def add_halves(comm, rank, dtype, code):
    everything = np.arange(2**16, dtype=np.uint16)
    operands = [np.random.default_rng(each).permutation(everything).view(dtype) for each in range(2)]
    x = up(operands[rank], dtype)
    all_reduce(comm, x, code)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(down(x).astype("f"), np.add(*operands).astype("f"))


@pytest.mark.parametrize(("dtype", "code"), [(np.float16, 6), (ml_dtypes.bfloat16, 9)])
def test_half_precision_rounds_as_numpy_does(standin_rig, dtype, code):
    on_two_ranks(standin_rig, add_halves, dtype, code)
