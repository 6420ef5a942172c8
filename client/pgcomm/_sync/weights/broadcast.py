"""A model's arrays, from one rank of a group to the others."""

from collections.abc import Coroutine, Iterable, Mapping
from typing import Any

from pgcomm._api import arguments
from pgcomm._api.channel import scope_of
from pgcomm._api.group import Group
from pgcomm._base.arrays import Array
from pgcomm._sync import memory
from pgcomm._sync.procedure import Collective, all_or_none, checking_arguments
from pgcomm._sync.weights.batches import whole_batch
from pgcomm._sync.weights.destination import Destination, Misfit
from pgcomm._sync.weights.flow import Flow, Inflow, Meter, Outflow, Progress
from pgcomm._sync.weights.manifest import Manifest, decode

State = Mapping[str, Any] | Iterable[tuple[str, Any]]


def broadcast_state(
    group: Group,
    state: State | None,
    root: int = 0,
    *,
    like: Any = None,
    progress: Progress | None = None,
) -> Coroutine[Any, Any, dict[str, Any]]:
    """Copy the root's `state`, which maps names to arrays, to all ranks, and return it. All ranks call it.

    The others pass their own state to have it overwritten, or None for new arrays in the library and on the
    device of `like` (default: NumPy). If names, shapes or dtypes differ, all get a `MismatchError` before a
    byte is written. `progress(done, total)` is told the bytes so far.

    It is a series of collectives: start no other on `group` until it has ended.
    Cancelling ends the generation.
    """
    if not isinstance(group, Group):
        raise TypeError(f"pgcomm.broadcast_state needs a group from pgcomm.join, not {type(group)}")
    with checking_arguments(group):
        root = arguments.rank_in(arguments.Place(group.rank, group.size), root, "root")
        if state is None and root == group.rank:
            raise ValueError("the root of broadcast_state must pass the state, not None")
        arrays = None if state is None else memory.inspect_all(state, "state", writable=root != group.rank)
        model = None if like is None else memory.inspect("like", like)
        transfer = _Transfer(group, root, Meter(progress))
    if arrays is not None and root == group.rank:
        return Collective(transfer.run(arrays))
    return Collective(transfer.run(Destination(arrays, model)))


class _Transfer:
    def __init__(self, group: Group, root: int, meter: Meter) -> None:
        self._group = group
        self._root = root
        self._meter = meter
        self._flow: Flow | None = None

    async def run(self, end: dict[str, Array] | Destination) -> dict[str, Any]:
        try:
            with all_or_none(self._group, "broadcast_state"):
                return await (self._receive(end) if isinstance(end, Destination) else self._send(end))
        except GeneratorExit:
            raise
        except BaseException:
            if self._flow is not None:
                await self._flow.release()
            raise

    async def _send(self, arrays: dict[str, Array]) -> dict[str, Any]:
        manifest, views, _ = whole_batch(arrays)
        await self._group.broadcast_object(manifest.encoded, self._root, label="broadcast_state")
        await self._agree(manifest, None)
        flow = self._flow = Outflow(manifest, views, self._meter)
        await flow.attach(self._group, self._root)
        await flow.complete()
        return {name: array.original for name, array in arrays.items()}

    async def _receive(self, destination: Destination) -> dict[str, Any]:
        encoded = await self._group.broadcast_object(None, self._root, label="broadcast_state")
        manifest = decode(encoded)
        await self._agree(manifest, destination.admit(manifest, last=True))
        flow = self._flow = Inflow(manifest, destination, self._meter)
        await flow.attach(self._group, self._root)
        state: dict[str, Any] = {}
        while arrived := await flow.take():
            state.update(arrived)
        await flow.complete()
        return state

    async def _agree(self, manifest: Manifest, misfit: Misfit | None) -> None:
        self._meter.total = manifest.nbytes
        answers = await self._group.all_gather_object(misfit, label="broadcast_state")
        misfits = [answer and Misfit(*answer) for answer in answers]
        if first := next(filter(None, misfits), None):
            ours = misfit.here if misfit and misfit[:2] == first[:2] else first.sent
            await scope_of(self._group).dispatcher.disagree(
                f"{first.name!r} in broadcast_state", first.field, ours
            )
