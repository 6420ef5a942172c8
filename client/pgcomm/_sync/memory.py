"""Views, copies and new arrays, alike for every library and device."""

import importlib
import math
import sys
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from pgcomm._api import arguments
from pgcomm._base.arrays import Array, Shape, dtype_named, fields_beside_gaps, is_tensor
from pgcomm._base.settings import text
from pgcomm._sync import layout
from pgcomm._sync.layout import Index, Order
from pgcomm._sync.procedure import pause

_BYTE = np.dtype(np.uint8)
COPY_AT_ONCE = 256 * 1024  # on the host, between turns of the caller's loop
UPLOAD_AT_ONCE = 8 * 2**20


class View(NamedTuple):
    """Some memory, as a NumPy or CuPy array. `owner` knows the device and the stream."""

    data: Any
    owner: Array

    @classmethod
    def of(cls, array: Array, order: Order | None = None) -> "View":
        return cls(array.data if order is None else array.data.transpose(order), array)

    @classmethod
    def scratch(cls, nbytes: int, beside: Array | None) -> "View":
        """New bytes on the device of `beside`; None means the host."""
        if beside is None or beside.device == "cpu":
            return cls.of(arguments.readable(np.zeros(nbytes, np.uint8)))  # a structure's gaps stay so
        array = beside.new((math.ceil(nbytes / beside.data.itemsize),))
        return cls(array.data.view(np.uint8)[:nbytes], array)

    @property
    def stream(self) -> Any:
        return getattr(self.owner, "stream", None)

    def part(self, index: Index) -> "View":
        return View(self.data[(*index, ...)], self.owner) if index else self

    def as_bytes(self) -> "View | None":
        """The same memory as flat bytes, if its elements lie there in order, as they travel."""
        data = self.data
        if not data.flags.c_contiguous or not (data.dtype.isnative or self.owner.in_native_order):
            return None
        if data.dtype.names and fields_beside_gaps(data.dtype):
            return None
        return View(data.ravel().view(_BYTE), self.owner)

    def slot(self, offset: int, like: "View") -> "View":
        """These bytes, from `offset`, with the shape and dtype of `like`."""
        run = self.data[offset : offset + like.data.nbytes]
        return View(run.view(like.travelling_dtype()).reshape(like.data.shape), self.owner)

    def travelling_dtype(self) -> Any:
        dtype = self.data.dtype
        return dtype if dtype.isnative or self.owner.in_native_order else dtype.newbyteorder("=")


def copy(target: View, source: View) -> None:
    """Between views of one shape and element. On a GPU it is queued on the target's stream."""
    data = source.data
    if data.dtype != target.data.dtype and data.dtype.isnative and target.data.dtype.isnative:
        data = data.view(target.data.dtype)  # libraries hold bfloat16 in different ways
    if target.owner.device == "cpu" and data.dtype.names and (runs := fields_beside_gaps(data.dtype)):
        for run in runs:
            target.data.getfield(*run)[...] = data.getfield(*run)
    elif target.owner.device == "cpu":
        target.data[...] = data
    elif data.size:
        across = source.owner.device != "cpu" and data.device.id != target.data.device.id
        if across:
            _gpu().follow(target.owner, source.owner)
        _gpu().copy(target.data, data, target.stream)
        if across:  # the source's GPU must not reuse that memory sooner
            _gpu().follow(source.owner, target.owner)


async def copy_in_turns(copies: Iterable[tuple[View, View]]) -> None:
    """Copy each `(target, source)`, without keeping the caller's loop from its other work."""
    due = 0
    for target, source in copies:
        uploads = source.owner.device == "cpu"
        at_once = COPY_AT_ONCE if target.owner.device == "cpu" else UPLOAD_AT_ONCE if uploads else sys.maxsize
        for index, nbytes in layout.pieces(target.data.shape, target.data.itemsize, at_once):
            copy(target.part(index), source.part(index))
            due += max(nbytes, COPY_AT_ONCE // 64)  # even the smallest copy takes some time
            if due >= COPY_AT_ONCE // 2:
                due = 0
                await pause()


def clear(target: View) -> None:
    """For a contiguous view."""
    if target.owner.device == "cpu":
        target.data[...] = 0
    elif target.data.size:
        _gpu().clear(target.data, target.stream)


def _gpu() -> Any:
    return importlib.import_module("pgcomm._sync.gpu_memory")


def order_of(array: Array) -> Order:
    return layout.order_of(array.data.shape, array.data.strides)


def permuted(array: Array, order: Order) -> Any:
    """With its axes in `order`, as an array that a group takes with the right dtype and stream."""
    if order == tuple(range(len(order))):
        return array.original
    return (
        array.original.detach().permute(order) if is_tensor(array.original) else array.data.transpose(order)
    )


def new(like: Array | None, dtype: str, shape: Shape, order: Order) -> Array:
    """An uninitialised array in the library and on the device of `like`; None means NumPy."""
    stored = tuple(shape[axis] for axis in order)
    if like is not None and is_tensor(like.original):
        torch = sys.modules["torch"]
        if not isinstance(theirs := getattr(torch, dtype, None), torch.dtype):
            raise TypeError(f"torch has no dtype {dtype}")
        made = torch.empty(stored, dtype=theirs, device=like.original.device)
    elif like is None or like.device == "cpu":
        made = np.empty(stored, dtype_named(dtype))
    else:
        made = _gpu().empty(stored, dtype_named(dtype), like.data.device.id)
    array = arguments.readable(made)
    reordered = permuted(array, layout.inverse(order))
    return array if reordered is made else arguments.readable(reordered)


def inspect(name: Any, value: Any, writable: bool = False) -> Array:
    """One named array, with its name in any complaint."""
    text(name, "the name of an array")
    try:
        return arguments.writable(value, "it") if writable else arguments.readable(value)
    except (TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"{name!r}: {error}") from None


def pair(item: Any, argument: str) -> tuple[Any, Any]:
    if not isinstance(item, tuple | list) or len(item) != 2:
        raise TypeError(f"{argument} must give (name, array) pairs, not {type(item).__name__}")
    return item[0], item[1]


def inspect_all(arrays: Any, argument: str, writable: bool = False) -> dict[str, Array]:
    """A mapping of names to arrays, or an iterable of such pairs."""
    if not isinstance(arrays, Iterable):
        raise TypeError(f"{argument} must map names to arrays, not be {type(arrays).__name__}")
    inspected: dict[str, Array] = {}
    pairs = arrays.items() if isinstance(arrays, Mapping) else (pair(item, argument) for item in arrays)
    for name, value in pairs:
        array = inspect(name, value, writable)
        if inspected.setdefault(name, array) is not array:
            raise ValueError(f"{argument} has the name {name!r} twice")
    return inspected
