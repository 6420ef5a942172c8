"""A model's arrays, from one rank of a group to the others."""

from collections.abc import Awaitable, Callable, Coroutine, Iterable, Mapping, MutableMapping
from typing import Any

from pgcomm._api import arguments
from pgcomm._api.channel import scope_of
from pgcomm._api.group import Group
from pgcomm._base.arrays import Array
from pgcomm._sync import memory, nested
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

    A state may also be nested and hold plain values, as an optimizer's does. Where a rank's own has None or
    an empty container, it gets new arrays, by default in the root's library.

    It is a series of collectives: start no other on `group` until it has ended.
    Cancelling ends the generation.
    """
    if not isinstance(group, Group):
        raise TypeError(f"pgcomm.broadcast_state needs a group from pgcomm.join, not {type(group)}")
    with checking_arguments(group):
        root = arguments.rank_in(arguments.Place(group.rank, group.size), root, "root")
        if state is None and root == group.rank:
            raise ValueError("the root of broadcast_state must pass the state, not None")
        pairs, outline = state, None
        if isinstance(state, Mapping) and nested.is_nested(state):
            pairs, outline = nested.flatten(state)
        arrays = None if pairs is None else memory.inspect_all(pairs, "state", writable=root != group.rank)
        transfer = _Transfer(group, root, Meter(progress))
        if arrays is not None and root == group.rank:
            return Collective(transfer.run(transfer.send, arrays, outline and outline.encoded()))
        model = None if like is None else memory.inspect("like", like)
        return Collective(transfer.run(transfer.receive, state, arrays, model))


class _Transfer:
    def __init__(self, group: Group, root: int, meter: Meter) -> None:
        self._group = group
        self._root = root
        self._meter = meter
        self._flow: Flow | None = None

    async def run(self, end: Callable[..., Awaitable[dict[str, Any]]], *given: Any) -> dict[str, Any]:
        try:
            with all_or_none(self._group, "broadcast_state"):
                return await end(*given)
        except GeneratorExit:
            raise
        except BaseException:
            if self._flow is not None:
                await self._flow.release()
            raise

    async def send(self, arrays: dict[str, Array], outline: bytes | None) -> dict[str, Any]:
        manifest, views, _ = whole_batch(arrays)
        await self._group.broadcast_object((manifest.encoded, outline), self._root, label="broadcast_state")
        await self._agree(manifest, None)
        flow = self._flow = Outflow(manifest, views, self._meter)
        await flow.attach(self._group, self._root)
        await flow.complete()
        sent = {name: array.original for name, array in arrays.items()}
        return sent if outline is None else nested.Outline.decoded(outline).filled(sent)

    async def receive(self, own: Any, arrays: dict[str, Array] | None, like: Array | None) -> dict[str, Any]:
        encoded, outline = await self._group.broadcast_object(None, self._root, label="broadcast_state")
        manifest = decode(encoded)
        if outline is not None:
            outline, arrays = nested.Outline.decoded(outline), dict(arrays or {})
            entries = {entry.name: entry for entry in manifest.entries}
            for name, tensor in outline.vacant_in(own):
                entry = entries[name]
                model = like or nested.model_for(tensor, entry.device, arrays.values())
                arrays[name] = memory.new(model, entry.dtype, entry.shape, entry.order)
        destination = Destination(arrays, like)
        await self._agree(manifest, destination.admit(manifest, last=True))
        flow = self._flow = Inflow(manifest, destination, self._meter)
        await flow.attach(self._group, self._root)
        state: dict[str, Any] = {}
        while arrived := await flow.take():
            state.update(arrived)
        await flow.complete()
        if outline is not None:
            state = outline.filled(state)
            if isinstance(own, MutableMapping):
                own.update(state)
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
