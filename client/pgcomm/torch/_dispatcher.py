"""Takes a call through torch's dispatcher, which a `ProcessGroup` in Python otherwise bypasses.

The profiler, dispatch modes such as CommDebugMode, tensor subclasses and meta tensors all live there.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._guards import detect_fake_mode
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _get_current_dispatch_mode_stack,
    _pop_mode,
    _push_mode,
)
from torch.utils._pytree import tree_leaves

from pgcomm.torch._work import FINISHED

_PLAIN = (Tensor, torch.nn.Parameter)


def needs_dispatcher(tensors: Sequence[Any]) -> bool:
    """Whether any of these tensors, which may be in nested lists, is of a subclass or has no data."""
    for each in tensors:
        if type(each) in _PLAIN:
            if each.is_meta:
                return True
        elif type(each) is not list or needs_dispatcher(each):
            return True
    return False


def dispatch(enter: Callable[[], Any], operation: Callable[..., Any], tensors: Sequence[Any]) -> Any:
    """`enter` calls the dispatcher. If that gets as far as a back end, `operation` stands in for it."""
    leaves = [each for each in tree_leaves(tensors) if isinstance(each, Tensor)]
    tracing = any(mode.is_infra_mode() for mode in _get_current_dispatch_mode_stack())
    if tracing or detect_fake_mode(leaves) or any(each.is_meta for each in leaves):
        return enter()
    kernel = _Kernel(operation, len(tensors))
    with _beneath_other_modes(kernel):
        theirs = enter()
    return kernel.works[0] if kernel.works else theirs


class _Kernel(TorchDispatchMode):
    def __init__(self, operation: Callable[..., Any], tensor_count: int) -> None:
        super().__init__()
        self._operation = operation
        self._tensor_count = tensor_count
        self.works: list[Any] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # its callers see to that

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(each is not Tensor for each in types):
            return NotImplemented  # the subclass unwraps its tensors, and calls again
        if function.namespace != "c10d":
            return function(*args, **kwargs or {})
        self.works.append(self._operation(*args[: self._tensor_count]))
        return FINISHED.boxed() if len(function._schema.returns) == 1 else (args[0], FINISHED.boxed())


@contextlib.contextmanager
def _beneath_other_modes(mode: TorchDispatchMode) -> Iterator[None]:
    others = _replace_modes([mode, *_get_current_dispatch_mode_stack()])
    try:
        yield
    finally:
        _replace_modes(others)


def _replace_modes(modes: Sequence[TorchDispatchMode]) -> list[TorchDispatchMode]:
    earlier = [_pop_mode() for _ in _get_current_dispatch_mode_stack()]
    for mode in modes:
        _push_mode(mode)
    return earlier[::-1]
