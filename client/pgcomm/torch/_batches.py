"""Operations that torch starts as one: a coalescing block, or the messages of `batch_isend_irecv`."""

import inspect
import itertools
import threading
import traceback
from types import CodeType, FrameType
from typing import NamedTuple

import torch.distributed as dist
from torch import Tensor

from pgcomm._api.group import Group
from pgcomm.torch._work import Started, TorchWork

_BATCH_ISEND_IRECV = inspect.unwrap(dist.batch_isend_irecv).__code__
_COALESCING_MANAGER = inspect.unwrap(dist.distributed_c10d._coalescing_manager).__code__
_NEARBY = 10  # frames


class Message(NamedTuple):
    sending: bool
    tensor: Tensor
    peer: int
    tag: int

    def start(self, group: Group, timeout: float) -> Started:
        if self.sending:
            return Started(group.send(self.tensor, self.peer, self.tag, timeout=timeout))
        return Started(group.recv(self.tensor, self.peer, self.tag, timeout=timeout))


class Batch:
    def __init__(self, call: FrameType | None = None) -> None:
        """For that `call` of `batch_isend_irecv`, or else for the block that is opening."""
        # The number of its messages, unless torch will say when it ends.
        self.size = call and sum(each.tensor.is_cuda for each in call.f_locals["p2p_op_list"])
        self._call, self._thread = call, threading.get_ident()
        opening = None if call else _nearby_frame(_COALESCING_MANAGER)
        self._block = opening and opening.f_back and opening.f_back.f_locals["self"].gen
        self.messages: list[Message] = []  # that have not started
        self.works: list[TorchWork] = []

    def takes_messages(self) -> bool:
        """Not from another thread, and not once an exception has left it, of which torch says nothing."""
        if self._call is not None:
            return self._call is calling_batch()
        return self._thread == threading.get_ident() and not (self._block and self._block.gi_frame is None)

    def add(self, work: TorchWork) -> None:
        # torch never ends a block that raised, so this may stay for good. It must not pin tensors.
        self.works = [*(each for each in self.works if not each.settled or each.failure is not None), work]

    def parts(self) -> list[Started]:
        """For a work that ends when all these have."""
        parts = [Started(part.work) for work in self.works for part in work.parts]
        if parts:
            parts.append(Started(parts[-1].work, lambda _: [work.wait() for work in self.works]))
        return parts


def calling_batch() -> FrameType | None:
    """The call of `batch_isend_irecv` that this thread is in, if any.

    torch opens a block for its messages only on its own class of group. And a back end that asks for one gets
    it on the host too, where programs expect a work for each message, as gloo gives.
    """
    return _nearby_frame(_BATCH_ISEND_IRECV)


def _nearby_frame(code: CodeType) -> FrameType | None:
    nearby = itertools.islice(traceback.walk_stack(inspect.currentframe()), _NEARBY)
    return next((frame for frame, _ in nearby if frame.f_code is code), None)
