"""Nested state, such as an optimizer's, as named arrays and an outline of all the rest."""

import importlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from pgcomm._api import arguments
from pgcomm._base.arrays import Array, is_tensor
from pgcomm._runtime import objects

Path = tuple[Any, ...]

_NOT_ARRAYS = (Mapping, list, tuple, set, frozenset, str, int, float, complex, type(None))


class Outline(NamedTuple):
    skeleton: Any  # with None in the place of each array
    libraries: dict[Path, bool]  # whether the array there is a torch tensor

    @classmethod
    def decoded(cls, encoded: bytes) -> "Outline":
        skeleton, libraries = objects.decode(encoded)
        return cls(objects.decode(skeleton), libraries)

    def encoded(self) -> bytes:
        return objects.encode((objects.encode(self.skeleton), self.libraries))  # so errors have its paths

    def vacant_in(self, own: Any) -> Iterator[tuple[str, bool]]:
        """The arrays that belong where `own` has nothing yet, as a new optimizer has no moments."""
        for path, tensor in self.libraries.items():
            if _is_vacant(own, path):
                yield name_of(path), tensor

    def filled(self, arrays: Mapping[str, Any]) -> dict[str, Any]:
        return _rebuilt(  # type: ignore[no-any-return]
            self.skeleton, (), lambda path, value: arrays[name_of(path)] if path in self.libraries else value
        )


def is_nested(state: object) -> bool:
    """Whether it is more than a mapping of names to arrays."""
    return isinstance(state, Mapping) and any(
        isinstance(value, _NOT_ARRAYS) and not isinstance(value, np.generic) for value in state.values()
    )


def flatten(state: Mapping[Any, Any]) -> tuple[list[tuple[str, Any]], Outline]:
    arrays: dict[Path, Any] = {}

    def take_out(path: Path, value: Any) -> Any:
        if not hasattr(value, "__dlpack__") and not hasattr(value, "__cuda_array_interface__"):
            return value
        arrays[path] = value
        return None

    skeleton = _rebuilt(state, (), take_out)
    named = [(name_of(path), array) for path, array in arrays.items()]
    return named, Outline(skeleton, {path: is_tensor(array) for path, array in arrays.items()})


def name_of(path: Path) -> str:
    return f"{path[0]}{objects.indexing(path[1:])}"


def model_for(tensor: bool, device: str, own: Iterable[Array]) -> Array | None:
    """What a new array should be like, if the root's is on `device`. None means NumPy."""
    if device != "cpu" and (on_gpu := next((array for array in own if array.device != "cpu"), None)):
        return on_gpu
    return arguments.readable(importlib.import_module("torch").empty(0, device=device)) if tensor else None


def _rebuilt(value: Any, path: Path, leaf: Callable[[Path, Any], Any]) -> Any:
    if not isinstance(value, Mapping | list | tuple):
        return leaf(path, value)
    if len(path) >= objects.DEEPEST:
        raise TypeError(f"state is nested over {objects.DEEPEST} deep, or in itself, under {path[0]!r}")
    if isinstance(value, Mapping):
        return {key: _rebuilt(item, (*path, key), leaf) for key, item in value.items()}
    items = [_rebuilt(item, (*path, index), leaf) for index, item in enumerate(value)]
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
