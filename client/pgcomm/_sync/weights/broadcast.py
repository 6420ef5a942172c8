"""A model's arrays, from one rank of a group to the others."""

from collections import deque
from collections.abc import Coroutine, Iterable, Mapping, MutableMapping
from typing import Any

from pgcomm._api import arguments
from pgcomm._api.channel import scope_of
from pgcomm._api.group import Group
from pgcomm._base.arrays import Array
from pgcomm._runtime.work import Work
from pgcomm._sync import memory, nested
from pgcomm._sync.procedure import Collective, Turns, all_or_none, checking_arguments, label, settle
from pgcomm._sync.weights.blocks import Blocks
from pgcomm._sync.weights.destination import Destination, Named
from pgcomm._sync.weights.manifest import Manifest, decode
from pgcomm._sync.weights.packing import Packing, lay_out
from pgcomm._sync.weights.plan import Bucket, Mismatch, Plan, pieces_in, plan_for
from pgcomm._sync.weights.progress import Progress, ProgressMeter
from pgcomm._sync.weights.shards import as_shard
from pgcomm.errors import Error

State = Mapping[str, Any] | Iterable[tuple[str, Any]]

UNDER_WAY = 3  # buckets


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
        model = None if like is None else memory.inspect("like", like)
        named = () if state is None or nested.is_nested(state) else memory.pairs_of(state, "state")
        return Collective(_Transfer(group, root, ProgressMeter(progress)).run(state, named, model))


class _Refusal(Error):
    """Carries a bad argument past `all_or_none`: the group goes on, as after any refused call."""


class _Transfer:
    def __init__(self, group: Group, root: int, meter: ProgressMeter) -> None:
        self._group = group
        self._root = root
        self._meter = meter
        self._blocks = Blocks("state", writable=root != group.rank)
        self._under_way: deque[tuple[Work[Any], Bucket, Packing]] = deque()

    async def run(self, state: Any, named: Iterable[Named], like: Array | None) -> dict[str, Any]:
        try:
            with all_or_none(self._group, "broadcast_state"):
                outline = await self._inspect(state, named)
                sending = self._root == self._group.rank
                return await (self._send(outline) if sending else self._receive(state, like))
        except GeneratorExit:
            raise
        except _Refusal as refusal:
            assert refusal.__cause__ is not None
            with checking_arguments(self._group):
                raise refusal.__cause__ from None
        except BaseException:
            await settle([work for work, _, _ in self._under_way])
            raise

    async def _send(self, outline: nested.Outline | None) -> dict[str, Any]:
        encoded = self._blocks.encoded()
        await self._group.broadcast_object((encoded, outline), self._root, label="broadcast_state")
        plan = await plan_for(await decode(encoded), None)
        await self._agree(None)
        await self._move(plan, None)
        await self._agree(None)
        sent = self._blocks.given
        return sent if outline is None else await outline.filled(sent)

    async def _receive(self, own: Any, like: Array | None) -> dict[str, Any]:
        encoded, outline = await self._group.broadcast_object(None, self._root, label="broadcast_state")
        manifest = await decode(encoded)
        if outline is not None:
            outline = nested.Outline(*outline)
            await self._add_new(manifest, await outline.vacant_in(own), like)
        elif isinstance(own, Mapping):
            await self._add_new(
                manifest,
                [(name, False) for name in own if own[name] is None and name in manifest.entries],
                like,
            )
        destination = Destination(None if own is None and outline is None else self._blocks, like)
        state: dict[str, Any] = {}
        mismatch = None
        try:
            plan = await destination.admit(manifest)
        except Mismatch as error:
            mismatch = error
        await self._agree(mismatch)
        await self._move(plan, destination)
        await destination.hand_over(len(plan.buckets), state)
        try:
            await destination.verify()
        except Mismatch as error:
            mismatch = error
        await self._agree(mismatch)
        if outline is not None:
            state = await outline.filled(state)
        if isinstance(own, MutableMapping):
            own.update(
                state
                if outline
                else {name: state[name] for name in own if own[name] is None and name in state}
            )
        return state

    async def _inspect(self, state: Any, named: Iterable[Named]) -> nested.Outline | None:
        turns, outline = Turns(), None
        try:
            if nested.is_nested(state):
                named, outline = await nested.flatten(state)
            for name, value in named:
                if as_shard(name, value):
                    raise TypeError(
                        f"{name!r} is a shard, and broadcast_state takes whole arrays: "
                        "use publish and subscribe with group=, or a DTensor's full_tensor()"
                    )
                self._blocks.add(name, value)
                if turns.over():
                    await turns.next()
        except (TypeError, ValueError) as error:
            raise _Refusal("") from error
        return outline

    async def _add_new(self, manifest: Manifest, vacant: list[tuple[str, bool]], like: Array | None) -> None:
        on_gpu, turns = None, Turns()
        for name in self._blocks.given if vacant else ():
            if (array := self._blocks.array(name)).device != "cpu":
                on_gpu = array
                break
            if turns.over():
                await turns.next()
        made: dict[tuple[str, bool], Any] = {}
        for name, tensor in vacant:
            spec, tied_to = manifest.entries[name]
            if (origin := (tied_to or name, tensor)) not in made:
                model = like or nested.model_for(tensor, spec.device, on_gpu)
                made[origin] = memory.new(model, spec.dtype, spec.shape, spec.order).original
            self._blocks.add(name, made[origin])
            if turns.over():
                await turns.next()

    async def _move(self, plan: Plan, destination: Destination | None) -> None:
        self._meter.total, under_way, done = plan.nbytes, self._under_way, 0
        coming = deque(plan.buckets)
        while coming or under_way:
            if coming and len(under_way) < UNDER_WAY:
                bucket = coming.popleft()
                if destination is None:
                    packing = lay_out(
                        bucket.device, [self._blocks.view(*each) for each in pieces_in(bucket.pieces)]
                    )
                    await packing.pack()
                else:
                    packing = destination.packing_for(bucket, destination.views_for(bucket))
                under_way.append((self._broadcast(bucket, packing), bucket, packing))
                continue
            work, bucket, packing = under_way[0]
            await work
            under_way.popleft()
            if destination is not None:
                await destination.unpack(bucket, packing)
            self._meter.tell(done := done + bucket.nbytes)

    def _broadcast(self, bucket: Bucket, packing: Packing) -> Work[Any]:
        title, first = label(bucket.targets[0][0]), packing.buffers[0]
        if bucket.device == "cpu":
            return self._group.broadcast_many(
                [each.data for each in packing.buffers], self._root, label=title
            )
        return self._group.broadcast(first.data, self._root, label=title, stream=first.stream)

    async def _agree(self, mismatch: Mismatch | None) -> None:
        answers = await self._group.all_gather_object(mismatch and mismatch.args, label="broadcast_state")
        if first := next(filter(None, answers), None):
            name, field, sent, _ = first
            ours = mismatch.args[3] if mismatch and mismatch.args[:2] == (name, field) else sent
            await scope_of(self._group).dispatcher.disagree(f"{name!r} in broadcast_state", field, ours)
