"""Operations that torch starts as one: a coalescing block, or the messages of `batch_isend_irecv`."""

import inspect
import itertools
import traceback
from typing import NamedTuple

import torch.distributed as dist
from torch import Tensor

from pgcomm._api.group import Group
from pgcomm.torch._work import Started, TorchWork

_BATCH_ISEND_IRECV = inspect.unwrap(dist.batch_isend_irecv).__code__
_NEARBY = 8  # frames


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
    def __init__(self, size: int | None = None) -> None:
        self.size = size  # the number of its messages, unless torch will say when it ends
        self.messages: list[Message] = []  # that have not started
        self.works: list[TorchWork] = []

    def add(self, work: TorchWork) -> None:
        # torch never ends a block that raised, so this may stay for good. It must not pin tensors.
        self.works = [*(each for each in self.works if not each.settled or each.failure is not None), work]

    def parts(self) -> list[Started]:
        """For a work that ends when all these have."""
        parts = [Started(part.work) for work in self.works for part in work.parts]
        if parts:
            parts.append(Started(parts[-1].work, lambda _: [work.wait() for work in self.works]))
        return parts


def size_of_calling_batch() -> int:
    """The number of CUDA messages of the `batch_isend_irecv` that is calling, or 0.

    torch opens a block for them only on its own class of group. And a back end that asks for one gets it on
    the host too, where programs expect a work for each message, as gloo gives.
    """
    for frame, _ in itertools.islice(traceback.walk_stack(inspect.currentframe()), _NEARBY):
        if frame.f_code is _BATCH_ISEND_IRECV:
            return sum(each.tensor.is_cuda for each in frame.f_locals["p2p_op_list"])
    return 0
