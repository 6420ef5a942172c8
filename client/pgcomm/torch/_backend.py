"""The shell for torch 2.14 and later: a `Backend` for some devices, inside torch's own `ProcessGroup`."""

import functools
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from pgcomm._api.group import Group
from pgcomm.torch._dispatcher import needs_dispatcher
from pgcomm.torch._dynamo import untraced
from pgcomm.torch._errors import translated
from pgcomm.torch._operations import Operations
from pgcomm.torch._work import TorchWork

# The wrapper of TORCH_DISTRIBUTED_DEBUG=DETAIL keeps only the C++ part of a back end alive.
_in_use: set["Backend"] = set()


@untraced
class Backend(Operations, c10d.Backend):
    _finished = None
    supports_splitting = True  # with a `device_id`, DeviceMesh makes its groups in no other way
    # torch's own answers to these recurse for ever in a subclass.
    supports_coalescing = supports_reconfigure = supports_shrinking = False
    supports_time_estimate = supports_window = False

    def __init__(self, group: Group, timeout: float, borrowed: bool = False) -> None:
        c10d.Backend.__init__(self, group.rank, group.size)
        Operations.__init__(self, group, timeout, borrowed)

    allreduce_sparse = Operations.allreduce

    @property
    def options(self) -> Any:
        return c10d.Backend.Options("pgcomm", timedelta(seconds=min(self._timeout, 2.0**31)))

    def split(self, store: dist.Store, ranks: list[int], options: Any) -> "Backend | None":
        if self._group.rank not in ranks:
            return None
        with translated():
            return Backend(self.subgroup(ranks, options.group_name), options._timeout.total_seconds())

    def _close(self, cause: BaseException | None) -> None:
        _in_use.discard(self)
        super()._close(cause)

    def perform_nocolor_split(self, device: torch.device) -> None:
        """torch calls it on the ranks that a new group leaves out, which have nothing to do here."""

    def monitored_barrier(self, opts: Any, wait_all_ranks: bool = False) -> None:
        """Every barrier names all the ranks that are absent."""
        if (work := self.barrier(opts)) is not None:
            work.wait()


def create(join: Callable[[], Group], store: dist.Store, timeout: float) -> Backend:
    _in_use.add(backend := Backend(join(), timeout))
    return backend


def process_group(group: Group, store: dist.Store, timeout: float) -> dist.ProcessGroup:
    made, backend = dist.ProcessGroup(store, group.rank, group.size), Backend(group, timeout, borrowed=True)
    made._set_default_backend(made.BackendType.CUSTOM)
    for device in ("cpu", "cuda"):
        made._register_backend(torch.device(device), made.BackendType.CUSTOM, backend)
    return made


def operations_of(group: dist.ProcessGroup, device: torch.device | None = None) -> Operations | None:
    for each in group._device_types:
        backend = group._get_backend(each)
        backend = getattr(backend, "wrapped_pg", backend)  # under TORCH_DISTRIBUTED_DEBUG=DETAIL
        if isinstance(backend, Backend) and (device is None or device.type == each.type):
            return backend
    return None


# Two things that torch does not pass on to a back end in Python. All others' calls go on as before.


def _forward_gather_single(original: Callable[..., Any]) -> Callable[..., Any]:
    def gather_single(group: dist.ProcessGroup, *arguments: Any, **keywords: Any) -> Any:
        plain = len(arguments) == 3 and not needs_dispatcher(arguments[:2])
        if plain and (ours := operations_of(group, arguments[1].device)):
            return ours.gather_single(*arguments)
        return original(group, *arguments, **keywords)

    return gather_single


def _forward_to_our_work(name: str, original: Callable[..., Any]) -> Callable[..., Any]:
    """torch hands out a wrapper that knows only `wait` and `get_future`, and is never `is_completed`."""

    @functools.wraps(original)
    def method(work: dist.Work) -> Any:
        ours = TorchWork.inside(work)
        return original(work) if ours is None else getattr(ours, name)()

    return method


dist.ProcessGroup.gather_single = _forward_gather_single(dist.ProcessGroup.gather_single)
for _name in ("is_completed", "is_success", "exception", "result", "source_rank", "_source_rank"):
    setattr(dist.Work, _name, _forward_to_our_work(_name, getattr(dist.Work, _name)))
