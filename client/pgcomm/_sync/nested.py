"""Nested state, such as an optimizer's, as named arrays and an outline of all the rest."""

import importlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from pgcomm._api import arguments
from pgcomm._base.arrays import Array, is_tensor
from pgcomm._runtime import objects
from pgcomm._sync.procedure import Turns

Path = tuple[Any, ...]

_NOT_ARRAYS = (Mapping, list, tuple, set, frozenset, str, int, float, complex, type(None))
_PLAIN, _ARRAY, _TENSOR = range(3)


class Outline(NamedTuple):
    """As it travels."""

    skeleton: bytes  # an encoded object, with None in the place of each array
    kinds: bytes  # one for each of its leaves

    async def vacant_in(self, own: Any) -> list[tuple[str, bool]]:
        """The arrays that belong where `own` has nothing yet, as a new optimizer has no moments.

        Each comes with whether it is a torch tensor.
        """
        vacant = []

        def note(path: Path, kind: int) -> None:
            if _is_vacant(own, path):
                vacant.append((name_of(path), kind == _TENSOR))

        await self._with_arrays(note)
        return vacant

    async def filled(self, arrays: Mapping[str, Any]) -> dict[str, Any]:
        return await self._with_arrays(lambda path, _: arrays[name_of(path)])

    async def _with_arrays(self, array_at: Callable[[Path, int], Any]) -> dict[str, Any]:
        kinds = iter(self.kinds)

        def leaf(path: Path, value: Any) -> Any:
            return value if (kind := next(kinds)) == _PLAIN else array_at(path, kind)

        return await _rebuilt(objects.decode(self.skeleton), (), leaf, Turns())  # type: ignore[no-any-return]


def is_nested(state: object) -> bool:
    """Whether it is more than a mapping of names to arrays."""
    return isinstance(state, Mapping) and any(
        issubclass(kind, _NOT_ARRAYS) and not issubclass(kind, np.generic)
        for kind in set(map(type, state.values()))
    )


async def flatten(state: Mapping[Any, Any]) -> tuple[list[tuple[str, Any]], Outline]:
    named, kinds = [], bytearray()

    def take_out(path: Path, value: Any) -> Any:
        if not hasattr(value, "__dlpack__") and not hasattr(value, "__cuda_array_interface__"):
            kinds.append(_PLAIN)
            return value
        named.append((name_of(path), value))
        kinds.append(_TENSOR if is_tensor(value) else _ARRAY)
        return None

    skeleton = await _rebuilt(state, (), take_out, Turns())
    return named, Outline(objects.encode(skeleton), bytes(kinds))


def name_of(path: Path) -> str:
    return f"{path[0]}{objects.indexing(path[1:])}"


def model_for(tensor: bool, device: str, on_gpu: Array | None) -> Array | None:
    """What a new array should be like, if the root's is on `device`. None means NumPy."""
    if device != "cpu" and on_gpu is not None:
        return on_gpu
    return arguments.readable(importlib.import_module("torch").empty(0, device=device)) if tensor else None


async def _rebuilt(value: Any, path: Path, leaf: Callable[[Path, Any], Any], turns: Turns) -> Any:
    if turns.over():
        await turns.next()
    if not isinstance(value, Mapping | list | tuple):
        return leaf(path, value)
    if len(path) >= objects.DEEPEST:
        raise TypeError(f"state is nested over {objects.DEEPEST} deep, or in itself, under {path[0]!r}")
    if isinstance(value, Mapping):
        return {key: await _rebuilt(item, (*path, key), leaf, turns) for key, item in value.items()}
    items = [await _rebuilt(item, (*path, index), leaf, turns) for index, item in enumerate(value)]
    return items if isinstance(value, list) else tuple(items)


def _is_vacant(own: Any, path: Path) -> bool:
    for key in path:
        if own is None or (isinstance(own, Mapping | list | tuple) and not own):
            return True
        try:
            own = own[key]
        except (LookupError, TypeError):
            return False
    return own is None
