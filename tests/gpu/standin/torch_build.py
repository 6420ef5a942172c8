"""Runs torch's CUDA build on the stand-ins: its own streams, allocator, futures, graphs and NCCL back end.

Only its kernels cannot run. In the place of each, the host waits for the current stream and runs torch's
kernel for the CPU on the same memory. So a missing order between streams gives a wrong number.
"""

import ctypes
import functools
import os
import sys
import warnings
from importlib.util import find_spec
from pathlib import Path

# These have code of their own for CUDA, which launches nothing.
_WITHOUT_KERNELS = {
    "_local_scalar_dense",
    "_reshape_alias",
    "as_strided",
    "empty",
    "empty_strided",
    "is_pinned",
    "is_set_to",
    "record_stream",
    "resize_",
    "set_",
    "unfold",
    "view",
    "view_as_complex",
    "view_as_real",
}


def is_installed():
    spec = find_spec("torch")
    return spec is not None and Path(spec.origin).with_name("lib").joinpath("libtorch_cuda.so").exists()


def preload(libraries):
    """Before torch is imported."""
    for name in ("libcuda.so.1", "libnccl.so.2", "for_torch.so"):
        ctypes.CDLL(str(libraries / name), os.RTLD_GLOBAL)
    sys.setdlopenflags(os.RTLD_LAZY)  # it names functions of NCCL that the stand-in lacks


@functools.cache
def replace_kernels():
    import torch

    library = torch.library.Library("aten", "IMPL")
    names = torch._C._dispatch_get_registrations_for_dispatch_key("CUDA")
    with warnings.catch_warnings(action="ignore"):  # of replacing kernels
        for name in [*(each[len("aten::") :] for each in names if each.startswith("aten::")), "copy_"]:
            base, _, overload = name.partition(".")
            if base not in _WITHOUT_KERNELS:
                operator = getattr(getattr(torch.ops.aten, base), overload or "default")
                library.impl(name, functools.partial(_on_the_host, operator), "CUDA")
    return library  # its kernels last as long as it does


def _on_the_host(operator, *arguments, **keywords):
    import torch
    from torch.utils._pytree import tree_map

    originals, devices = {}, []

    def down(value):
        if isinstance(value, torch.device) and value.type == "cuda":
            devices.append(value)
            return torch.device("cpu")
        if not (isinstance(value, torch.Tensor) and value.is_cuda):
            return value
        devices.append(value.device)
        # An empty one may be an `out` that is to be resized.
        alias = _alias(value) if value.numel() else value.new_empty(value.shape, device="cpu")
        originals[id(alias)] = value, alias
        return alias

    def up(value):
        if not isinstance(value, torch.Tensor):
            return value
        if id(value) in originals:
            result = originals[id(value)][0]
            if result.shape != value.shape:
                _alias(result.resize_(value.shape)).copy_(value)
            return result
        if operator.__name__.startswith("copy_"):
            return value
        result = torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=devices[0])
        _alias(result).copy_(value)
        return result

    arguments, keywords = tree_map(down, (arguments, keywords))
    torch.cuda.current_stream(devices[0]).synchronize()
    return tree_map(up, operator(*arguments, **keywords))


def _alias(tensor):
    import torch

    storage, host = tensor.untyped_storage(), torch.device("cpu")
    memory = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), host, storage.nbytes())
    empty = tensor.new_empty(0, device=host)
    return empty.set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())
