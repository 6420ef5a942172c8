"""Makes the tensors of torch's CPU build claim to be on a stand-in GPU, and gives `torch.cuda` its streams.

Only Python sees the claim, so DDP and FSDP run their code for the host while pgcomm runs its code for CUDA.
torch computes at once and not on a stream. So that it still computes in stream order, the host waits for the
current stream wherever torch is about to use a result: a missing order then gives a wrong number.
"""

import contextlib
import threading
from unittest import mock

import cupy
import torch
from cupy.cuda import runtime

from pgcomm.torch import _cuda
from tests.gpu import standin


class Event:
    def __init__(self, stream):
        self._handle = runtime.eventCreateWithFlags(runtime.eventDisableTiming)
        runtime.eventRecord(self._handle, stream.cuda_stream)

    def wait(self, stream):
        runtime.streamWaitEvent(stream.cuda_stream, self._handle)


class Stream:
    def __init__(self, stream, device):
        self.cupy, self.cuda_stream, self.device_index = stream, stream.ptr, device

    def __cuda_stream__(self):
        return 0, self.cuda_stream

    def record_event(self):
        return Event(self)

    def synchronize(self):
        with _as_torch_does(self.device_index):
            self.cupy.synchronize()


@contextlib.contextmanager
def _as_torch_does(device):
    """It restores a device number, which on a thread that never chose one makes a context on GPU 0."""
    previous = runtime.getDevice()
    runtime.setDevice(device)
    try:
        yield
    finally:
        runtime.setDevice(previous)


class Cuda(threading.local):
    def __init__(self, device, pool):
        self._device, self._pool = device, pool
        self._current = Stream(cupy.cuda.Stream.null, device)

    def current_stream(self, device=None):
        return self._current

    @contextlib.contextmanager
    def stream(self, stream):
        previous, self._current = self._current, stream
        try:
            with _as_torch_does(self._device):
                yield
        finally:
            self._current = previous

    def Stream(self, device=None):
        self._pool.append(self._pool.pop(0))
        return self._pool[-1]

    def ExternalStream(self, handle, device):
        return Stream(
            cupy.cuda.Stream.from_external(mock.Mock(__cuda_stream__=lambda: (0, handle))), self._device
        )

    def is_current_stream_capturing(self):
        return self._current.cupy.is_capturing()


@contextlib.contextmanager
def pretending(device, computes=True):
    """Without `computes`, the test itself waits for a stream before it reads a tensor."""
    cuda = Cuda(device, [Stream(cupy.cuda.Stream(non_blocking=True), device) for _ in range(4)])

    def then_compute(function):
        def ordered(*arguments, **keywords):
            result = function(*arguments, **keywords)
            cuda.current_stream().synchronize()
            return result

        return ordered

    def in_stream_order(function):
        def ordered(*arguments, **keywords):
            cuda.current_stream().synchronize()
            return function(*arguments, **keywords)

        return ordered

    real_future = torch.futures.Future.__init__
    names = ("current_stream", "stream", "Stream", "ExternalStream", "is_current_stream_capturing")
    patches = [
        *((torch.cuda, name, getattr(cuda, name)) for name in names),
        (torch._C, "_cuda_getCurrentRawStream", lambda device: cuda.current_stream().cuda_stream),
        (torch.cuda, "get_device_capability", lambda device: (9, 0)),
        (torch.Tensor, "is_cuda", property(lambda tensor: not tensor.is_meta)),
        (torch.Tensor, "is_cpu", False),
        (torch.Tensor, "get_device", lambda tensor: device),
        (torch.futures.Future, "__init__", lambda future, devices=None: real_future(future)),
    ]
    if computes:
        patches += [
            (_cuda.CudaWork, "wait", then_compute(_cuda.CudaWork.wait)),
            (_cuda.Cuda, "complete", then_compute(_cuda.Cuda.complete)),
            (torch.Tensor, "copy_", in_stream_order(torch.Tensor.copy_)),
            (torch.futures.Future, "set_result", in_stream_order(torch.futures.Future.set_result)),
        ]
    with contextlib.ExitStack() as stack:
        stack.enter_context(standin.host_memory_on(device))
        for patch in patches:
            stack.enter_context(mock.patch.object(*patch, create=True))
        yield
