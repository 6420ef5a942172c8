"""Averages gradients in buckets, while the backward pass is still computing the next ones."""

import itertools
import math
import os
import threading
from collections.abc import Coroutine, Iterable, Mapping
from typing import Any, NamedTuple

from pgcomm._api.channel import scope_of
from pgcomm._api.group import Group
from pgcomm._base.arrays import Array, Shape
from pgcomm._base.settings import integer
from pgcomm._runtime.work import Work
from pgcomm._sync import layout, memory
from pgcomm._sync.layout import Order
from pgcomm._sync.memory import View
from pgcomm._sync.procedure import Collective, all_or_none, checking_arguments, label, settle

Parameters = Mapping[str, Any] | Iterable[tuple[str, Any]]

# An operation on a GPU has a higher fixed cost, and a copy there is cheaper.
BUCKET_BYTES = {"cpu": 2**20, "cuda": 25 * 2**20}


class _Parameter(NamedTuple):
    name: str
    shape: Shape
    order: Order
    like: Array  # an empty array with its library, device and dtype
    device: str  # with GPUs numbered by first use, so that it means the same on all ranks

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def facts(self) -> dict[str, str]:
        return {
            "name": repr(self.name),
            "shape": str(self.shape),
            "dtype": self.like.element.name,
            "device": self.device,
            "layout": layout.describe(self.shape, self.order),
        }

    def new(self) -> Array:
        return memory.new(self.like, self.like.element.name, self.shape, self.order)


class _Bucket:
    """Gradients that one operation averages. A bucket of one is averaged where it lies."""

    def __init__(self, parameters: list[_Parameter], token: str) -> None:
        self.parameters = parameters
        self.missing = len(parameters)
        more = f" and {len(parameters) - 1} more" if parameters[1:] else ""
        self._label = label(f"gradient sync {token}: {parameters[0].name}{more}")
        self._slots: dict[str, View] = {}
        self._operand: Any = None
        self._stream: Any = None
        if parameters[1:]:
            ends = list(itertools.accumulate(parameter.size for parameter in parameters))
            flat = parameters[0].like.new((ends[-1],))
            self._operand = flat.original
            for parameter, end in zip(parameters, ends, strict=True):
                stored = tuple(parameter.shape[axis] for axis in parameter.order)
                self._slots[parameter.name] = View(
                    flat.data[end - parameter.size : end].reshape(stored), flat
                )

    def put(self, parameter: _Parameter, gradient: Array) -> None:
        source = View.of(gradient, parameter.order)
        self._stream = source.stream
        if self._slots:
            memory.copy(View(self._slots[parameter.name].data, gradient), source)
        else:
            self._operand = memory.permuted(gradient, parameter.order)
        self.missing -= 1

    def launch(self, group: Group) -> Work[Any]:
        work = group.all_reduce(self._operand, "avg", label=self._label, stream=self._stream)
        self.missing = len(self.parameters)
        if not self._slots:
            self._operand = None
        return work

    async def hand_out(self, gradients: dict[str, Array]) -> None:
        packed = self.parameters if self._slots else []
        await memory.copy_in_turns(
            (View.of(gradients[each.name], each.order), self._slots[each.name]) for each in packed
        )


class GradientSync:
    """Averages each step's gradients over a group. `gradient_sync` makes it, and it ends with the generation.

    Buckets are reduced in one order on all ranks, each as soon as it and those before it are full. That
    order is first the reverse of the parameters', and then the one in which rank 0 gave its first gradients.
    """

    def __init__(
        self, group: Group, parameters: list[_Parameter], bucket_bytes: int | None, token: str
    ) -> None:
        self._group = group
        self._parameters = {parameter.name: parameter for parameter in parameters}
        self._bucket_bytes = bucket_bytes
        self._token = token  # keeps two syncs of like models from pairing with each other
        self._lock = threading.Lock()  # autograd calls hooks from one thread for each device
        self._gradients: dict[str, Array] = {}
        self._launched: list[Work[Any]] = []
        self._learned_order = self._finishing = False
        self._arrange(parameters[::-1])

    def ready(self, name: str, gradient: Any) -> None:
        """Hand over a gradient, or None if this rank did not use the parameter. It does not wait.

        Any order and any thread will do. The array must be left alone until `finish` has ended.
        """
        if not isinstance(name, str) or name not in self._parameters:
            raise ValueError(f"{name!r} is not among the parameters of this gradient sync")
        parameter = self._parameters[name]
        array = _zeros(parameter) if gradient is None else _checked(parameter, gradient)
        with self._lock:
            if self._finishing:
                raise ValueError(f"the gradient of {name!r} came before the last step's finish() had ended")
            if name in self._gradients:
                raise ValueError(
                    f"{name!r} has a gradient already in this step: call finish() first, "
                    "or add gradients up and hand over only their sum"
                )
            self._bucket_of[name].put(parameter, array)
            self._gradients[name] = array
            while (due := len(self._launched)) < len(self._buckets) and not self._buckets[due].missing:
                self._launched.append(self._buckets[due].launch(self._group))

    def finish(self) -> Coroutine[Any, Any, dict[str, Any]]:
        """Wait for the averages, and return them by name: in place where this rank gave a gradient.

        A parameter that was never handed over is a `ValueError`. That, or cancelling, ends the generation.
        """
        return Collective(self._finish())

    async def _finish(self) -> dict[str, Any]:
        with self._lock:
            if self._finishing:
                raise ValueError("finish() was called twice in one step")
            self._finishing = True
        try:
            with all_or_none(self._group, "a gradient sync"):
                return await self._collect()
        except GeneratorExit:
            raise
        except BaseException:
            await settle(self._launched)
            raise
        finally:
            self._gradients, self._launched, self._finishing = {}, [], False

    async def _collect(self) -> dict[str, Any]:
        gradients = self._gradients
        if forgotten := [name for name in self._parameters if name not in gradients]:
            names = ", ".join(map(repr, forgotten[:8])) + (" and more" if forgotten[8:] else "")
            self._group.abort(f"finish() was called without a gradient for {names}")
            raise ValueError(f"finish() was called without a gradient for {names}: pass None if it is unused")
        for bucket, work in zip(self._buckets, self._launched, strict=True):
            await work
            await bucket.hand_out(gradients)
        if not self._learned_order:
            order = await self._group.broadcast_object(list(gradients), label="order of gradients")
            self._arrange([self._parameters[name] for name in order])
            self._learned_order = True
        return {name: gradients[name].original for name in self._parameters}

    def _arrange(self, expected: list[_Parameter]) -> None:
        bundles = layout.bundles(
            (
                (parameter.device, parameter.like.element.name),
                parameter.size * parameter.like.data.itemsize,
                self._bucket_bytes or BUCKET_BYTES[parameter.like.device],
            )
            for parameter in expected
        )
        bundles.sort(key=lambda positions: positions[-1])
        self._buckets = [_Bucket([expected[at] for at in positions], self._token) for positions in bundles]
        self._bucket_of = {each.name: bucket for bucket in self._buckets for each in bucket.parameters}


def _zeros(parameter: _Parameter) -> Array:
    array = parameter.new()
    memory.clear(View.of(array, parameter.order))
    return array


def _checked(parameter: _Parameter, gradient: Any) -> Array:
    array, like = memory.inspect(parameter.name, gradient, writable=True), parameter.like
    for kind, field, given, wanted in (
        (ValueError, "shape", array.data.shape, parameter.shape),
        (TypeError, "dtype", array.element.name, like.element.name),
        (ValueError, "device", array.data.device, like.data.device),
    ):
        if type(given) is not type(wanted) or given != wanted:
            raise kind(
                f"the gradient of {parameter.name!r} has {field} {given}, but the parameter has {wanted}"
            )
    return array


def gradient_sync(
    group: Group, params: Parameters, *, bucket_bytes: int | None = None
) -> Coroutine[Any, Any, GradientSync]:
    """Prepare to average the gradients of `params`, which maps names to arrays. All ranks call it.

    Names, order, shapes, dtypes, devices and memory layouts must be the same on all ranks, or all get a
    `MismatchError`. Values are not touched: `broadcast_state` makes those alike. `bucket_bytes` is how much
    one operation averages, by default 1 MiB on the host and 25 MiB on a GPU; a gradient of half that size
    goes alone, without a copy. Cancelling ends the generation.
    """
    if not isinstance(group, Group):
        raise TypeError(f"pgcomm.gradient_sync needs a group from pgcomm.join, not {type(group)}")
    with checking_arguments(group):
        parameters = _inspect(params)
        if bucket_bytes is not None and integer(bucket_bytes, "bucket_bytes") < 1:
            raise ValueError(f"bucket_bytes must be at least 1, not {bucket_bytes}")
    return Collective(_set_up(group, parameters, bucket_bytes))


def _inspect(params: Parameters) -> list[_Parameter]:
    parameters = []
    gpus: dict[int, int] = {}
    for name, array in memory.inspect_all(params, "params").items():
        if array.element.kind not in "fc":
            raise TypeError(f"{name!r} has dtype {array.element.name}, which has no average: leave it out")
        device = (
            "cpu" if array.device == "cpu" else f"GPU #{gpus.setdefault(array.data.device.id, len(gpus))}"
        )
        parameters.append(_Parameter(name, array.data.shape, memory.order_of(array), array.new((0,)), device))
    return parameters


async def _set_up(group: Group, parameters: list[_Parameter], bucket_bytes: int | None) -> GradientSync:
    with all_or_none(group, "gradient_sync"):
        token = await _agree(group, [{"bucket_bytes": str(bucket_bytes)}, *map(_Parameter.facts, parameters)])
        # In an order of their own, host buckets may fall between the caller's collectives in any way.
        lane = await group.subgroup(range(group.size), name="gradient sync")
        return GradientSync(lane, parameters, bucket_bytes, token)


async def _agree(group: Group, ours: list[dict[str, str]]) -> str:
    """Check that all ranks have the same facts, and return a random token that they share."""
    token, theirs = await group.broadcast_object((os.urandom(4).hex(), ours), label="gradient_sync")
    differing = (at for at, (a, b) in enumerate(itertools.zip_longest(ours, theirs)) if a != b)
    firsts = await group.all_gather_object(next(differing, None), label="gradient_sync")
    if (position := min((at for at in firsts if at is not None), default=None)) is not None:
        mine = ours[position] if position < len(ours) else {"name": "nothing: there are no more parameters"}
        await _raise_difference(group, position, await group.all_gather_object(mine, label="gradient_sync"))
    return str(token)


async def _raise_difference(group: Group, position: int, everyone: list[dict[str, str]]) -> None:
    first = everyone[0]
    field = next(field for field in first if any(facts[field] != first[field] for facts in everyone))
    subject = "gradient_sync"
    if field != "bucket_bytes":
        subject = f"parameter {f'#{position - 1}' if field == 'name' else first['name']} in {subject}"
    await scope_of(group).dispatcher.disagree(subject, field, everyone[group.rank].get(field, "None"))
