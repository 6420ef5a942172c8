"""All that is particular to CUDA tensors: streams, futures and batches of messages."""

from collections.abc import Sequence
from concurrent.futures import Executor
from datetime import timedelta
from typing import Any

import torch

from pgcomm._api.group import Group
from pgcomm.torch._batches import Message
from pgcomm.torch._dynamo import untraced
from pgcomm.torch._work import Started, TorchWork


@untraced
class CudaWork(TorchWork):
    def __init__(
        self,
        parts: Sequence[Started],
        tensors: Sequence[torch.Tensor],
        callbacks: Executor,
        source: int | None,
        device: torch.device,
    ) -> None:
        self._device = device
        self._stream = torch.cuda.current_stream(device)
        self._ready: torch.cuda.Event | None = None
        super().__init__(parts, tensors, callbacks, source)

    def wait(self, timeout: timedelta | None = None) -> bool:
        """As with NCCL, it orders the current stream after the operation."""
        super().wait(timeout)
        if self._ready is not None:
            self._ready.wait(torch.cuda.current_stream(self._device))
        return True

    def _values(self) -> list[Any]:
        return [part.work.queued(self._stream).wait() for part in self.parts]

    def _finish(self, values: list[Any]) -> None:
        with torch.cuda.stream(self._stream):  # the caller's, whichever thread this is
            super()._finish(values)
            self._ready = self._stream.record_event()

    def _new_future(self) -> "torch.futures.Future[Any]":
        return torch.futures.Future(devices=[self._device])


def start_messages(group: Group, messages: Sequence[Message], timeout: float) -> list[Started]:
    """All those of one batch, in the program's order."""
    return [message.start(group, timeout) for message in messages]
