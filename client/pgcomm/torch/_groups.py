"""Makes torch's groups: those that it asks for by the name "pgcomm", and one over a program's own group."""

import itertools
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import _register_process_group, _unregister_process_group, _world

from pgcomm._api.channel import scope_of
from pgcomm._api.group import Group
from pgcomm._runtime.work import finished
from pgcomm.torch._bootstrap import join_through
from pgcomm.torch._errors import for_torch, translated
from pgcomm.torch._options import Options
from pgcomm.torch._store import DEFAULT_TIMEOUT, Adapter

if torch.__version__ >= (2, 14):
    from pgcomm.torch import _backend as shell
else:
    from pgcomm.torch import _process_group as shell  # type: ignore[no-redef]

_borrowers: dict[Group, tuple[dist.ProcessGroup, Adapter]] = {}
_numbers = itertools.count()


def create(options: Any, pg_options: Any) -> Any:
    """torch calls this on each member, for `init_process_group` and for `new_group`."""
    timeout = options.timeout.total_seconds()

    def join() -> Group:
        if dist.is_initialized() and (world := shell.operations_of(dist.group.WORLD)):
            return world.subgroup(options.global_ranks_in_group, options.group_id)
        # Libraries pass NCCL's options to whichever back end is in use.
        liveness = (pg_options if isinstance(pg_options, Options) else Options()).liveness
        return join_through(options.store, options.group_rank, options.group_size, timeout, liveness)

    with translated():
        return shell.create(join, options.store, timeout)


def process_group(group: Any) -> dist.ProcessGroup:
    """A torch `ProcessGroup` over a group or subgroup of `pgcomm.join` or `pgcomm.blocking.join`.

    Pass it as `process_group=` or `group=`. Making it sends nothing. Its operations share the group's order
    and timeout, and it ends with the group: after `regroup`, make another, and never destroy it.

    DDP and torch's collectives need no `init_process_group` for it. `dist.get_rank`, `DeviceMesh` and
    `SyncBatchNorm` do, since they ask the default group. Where there is one, name ranks with `group_src` and
    `group_dst`.
    """
    group = getattr(group, "__wrapped__", group)
    if not isinstance(group, Group):
        raise TypeError(f"process_group needs a pgcomm group, not {type(group).__name__}")
    for ended in [each for each in _borrowers if scope_of(each).unusable()]:
        _forget(*_borrowers.pop(ended))
    if error := scope_of(group).unusable():
        raise for_torch(error)
    if group not in _borrowers:
        store = Adapter(group.store, lambda: finished(None), DEFAULT_TIMEOUT)
        made = shell.process_group(group, store, scope_of(group).lane.timeout)
        _register(made, store)
        _borrowers[group] = made, store
    return _borrowers[group][0]


def _register(group: dist.ProcessGroup, store: Adapter) -> None:
    """Functional collectives find a group by its name, and `src=` and `dst=` go through its global ranks."""
    name = f"pgcomm-{next(_numbers)}"
    group._set_group_name(name)
    _register_process_group(name, group)
    _world.pg_map[group] = "pgcomm", store
    if not dist.is_initialized():  # else global ranks are the default group's, which say nothing of this one
        _world.pg_group_ranks[group] = {rank: rank for rank in range(group.size())}


def _forget(group: dist.ProcessGroup, store: Adapter) -> None:
    _world.pg_group_ranks.pop(group, None)
    if _world.pg_map.pop(group, None):  # `destroy_process_group` may have seen to it
        _unregister_process_group(group.group_name)
    store.close()
