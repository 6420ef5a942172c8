"""The shell for torch 2.7 to 2.13, where a back end in Python has to replace the whole `ProcessGroup`."""

import functools
import inspect
import traceback
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d
from torch.autograd import profiler

from pgcomm._api.group import Group
from pgcomm.torch._dispatcher import dispatch, needs_dispatcher
from pgcomm.torch._dynamo import untraced
from pgcomm.torch._forms import Form
from pgcomm.torch._operations import MaybeWork, Operations
from pgcomm.torch._work import FINISHED

_ALL_DEVICES = ["cpu", "cuda"]
_active_modes = torch._C._len_torch_dispatch_stack


def _method(name: str, form: Form, operation: Callable[..., MaybeWork] | None = None) -> Any:
    """What torch's own class does before its back end is called."""
    run, count, last = operation or getattr(Operations, name), len(form.depths), form.options or int

    def method(self: "ProcessGroup", *arguments: Any, **keywords: Any) -> MaybeWork:
        if keywords or not arguments or type(arguments[-1]) is not last:
            arguments = form.in_full(arguments, keywords)
        if profiler._is_profiler_enabled or _active_modes() or needs_dispatcher(arguments[:count]):
            return _dispatch(self, name, run, arguments[:count], arguments[count:])
        return run(self, *arguments)

    return method


def _dispatch(group: "ProcessGroup", name: str, run: Any, tensors: Any, rest: Any) -> MaybeWork:
    enter = functools.partial(getattr(group._plain, name), *tensors, *rest)
    return dispatch(enter, lambda *unwrapped: run(group, *unwrapped, *rest), tensors)


@untraced
class ProcessGroup(Operations, dist.ProcessGroup):
    _finished = FINISHED

    def __init__(
        self, group: Group, store: dist.Store, timeout: float, devices: Sequence[str], borrowed: bool = False
    ) -> None:
        dist.ProcessGroup.__init__(self, group.rank, group.size)
        Operations.__init__(self, group, timeout, borrowed)
        self._store = store
        self._name = ""
        self._description = "undefined"
        self._devices = [torch.device(device) for device in devices]
        self._plain = dist.ProcessGroup(store, group.rank, group.size)  # its methods call the dispatcher

    allreduce = _method("allreduce", Form((1,), c10d.AllreduceOptions, "op timeout"))
    allreduce_coalesced = _method("allreduce_coalesced", Form((1,), c10d.AllreduceCoalescedOptions, ""))
    reduce = _method("reduce", Form((1,), c10d.ReduceOptions, "root op timeout"))
    broadcast = _method("broadcast", Form((1,), c10d.BroadcastOptions, "root timeout"))
    allgather = _method("allgather", Form((2, 1), c10d.AllgatherOptions, "timeout"))
    allgather_coalesced = _method("allgather_coalesced", Form((2, 1), c10d.AllgatherOptions, ""))
    gather = _method("gather", Form((2, 1), c10d.GatherOptions, "root timeout"))
    scatter = _method("scatter", Form((1, 2), c10d.ScatterOptions, "root timeout"))
    reduce_scatter = _method("reduce_scatter", Form((1, 2), c10d.ReduceScatterOptions, "op timeout"))
    alltoall = _method("alltoall", Form((1, 1), c10d.AllToAllOptions, "timeout"))
    barrier = _method("barrier", Form((), c10d.BarrierOptions, "timeout"))
    send = _method("send", Form((1,), None, "dstRank tag"))
    recv = _method("recv", Form((1,), None, "srcRank tag"))
    recv_anysource = _method("recv_anysource", Form((1,), None, "tag"))

    # These have a second name, which is the only one in earlier releases.
    all_gather_single = _allgather_base = _method(
        "_allgather_base", Form((0, 0), c10d.AllgatherOptions, ""), Operations.all_gather_single
    )
    all_to_all_single = alltoall_base = _method(
        "alltoall_base",
        Form((0, 0), c10d.AllToAllOptions, "output_split_sizes input_split_sizes timeout"),
        Operations.all_to_all_single,
    )
    reduce_scatter_single = _reduce_scatter_base = _method(
        "_reduce_scatter_base", Form((0, 0), c10d.ReduceScatterOptions, ""), Operations.reduce_scatter_single
    )
    all_gather_single_coalesced = allgather_into_tensor_coalesced = _method(
        "allgather_into_tensor_coalesced",
        Form((1, 1), c10d.AllgatherOptions, ""),
        Operations.all_gather_single_coalesced,
    )
    reduce_scatter_single_coalesced = reduce_scatter_tensor_coalesced = _method(
        "reduce_scatter_tensor_coalesced",
        Form((1, 1), c10d.ReduceScatterOptions, ""),
        Operations.reduce_scatter_single_coalesced,
    )

    def _start_coalescing(self, device: torch.device) -> None:
        self.start_coalescing()

    def _end_coalescing(self, device: torch.device) -> MaybeWork:
        return self.end_coalescing()

    # What torch's own class answers from its back ends

    @property
    def _device_types(self) -> list[torch.device]:
        return list(self._devices)

    def _get_backend(self, device: torch.device) -> "_BackendView":
        if torch.device(device.type) not in self._devices:
            raise RuntimeError(f"No backend type associated with device type {device.type}")
        return _BackendView(self)

    _get_backend_name = Operations.getBackendName

    def get_group_store(self) -> dist.Store:
        return self._store

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description


class _BackendView:
    """The group as the back end of one of its devices."""

    supports_splitting = supports_coalescing = supports_shrinking = supports_time_estimate = False

    def __init__(self, group: ProcessGroup) -> None:
        self._group = group

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """`_set_pg_timeout`, and so `breakpoint`, passes over a back end that is not gloo's or NCCL's."""
        return dist.ProcessGroupGloo

    def _set_default_timeout(self, timeout: timedelta) -> None:
        self._group.set_timeout(timeout)

    def supports_tensor_alloc(self, device: torch.device) -> bool:
        return False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._group, name)


def create(join: Callable[[], Group], store: dist.Store, timeout: float) -> ProcessGroup:
    """It stays unbound from a `device_id`, or DeviceMesh would call `split_group`, which needs back ends."""
    devices = _devices_asked_for()
    return ProcessGroup(join(), store, timeout, devices)


def process_group(group: Group, store: dist.Store, timeout: float) -> dist.ProcessGroup:
    return ProcessGroup(group, store, timeout, _ALL_DEVICES, borrowed=True)


def operations_of(group: dist.ProcessGroup) -> Operations | None:
    return group if isinstance(group, ProcessGroup) else None


def _devices_asked_for() -> list[str]:
    """torch tells the back end nothing of the name that it was given, and would drop all others in it."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code.co_name == "_new_process_group_helper":
            backends = frame.f_locals["backend_config"].get_device_backend_map()
            if set(backends.values()) != {"pgcomm"}:
                raise ValueError(
                    f"{str(frame.f_locals['backend'])!r} needs torch 2.14 or later, and this is "
                    f"{torch.__version__}, which cannot pair pgcomm with another back end in one group. "
                    'Use the other as the default, and make a second group with new_group(backend="pgcomm")'
                )
            return list(backends)
    return _ALL_DEVICES
