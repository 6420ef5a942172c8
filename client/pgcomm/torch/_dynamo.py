"""Keeps torch.compile out of the back end."""

import types
from typing import TypeVar

from torch._C._dynamo import eval_frame

C = TypeVar("C", bound=type)

_SKIP = eval_frame._FrameExecStrategy(eval_frame._FrameAction.SKIP, eval_frame._FrameAction.SKIP)


def untraced(cls: C) -> C:
    """`torch.compiler.disable` for each method, without its 2 s of imports and its cost on every call."""
    for method in vars(cls).values():
        if isinstance(method, types.FunctionType):
            eval_frame.set_code_exec_strategy(method.__code__, _SKIP)  # when it is called, with all it calls
            vars(method)["_torchdynamo_disable"] = True  # when its caller is traced
    return cls
