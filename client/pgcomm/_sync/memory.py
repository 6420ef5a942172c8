"""Views, copies and new arrays, alike for every library and device."""

import contextlib
import ctypes
import importlib
import math
import sys
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from pgcomm._api import arguments
from pgcomm._base.arrays import Array, Shape, dtype_named, fields_beside_gaps, is_tensor, of_numpy
from pgcomm._base.settings import text
from pgcomm._native import core
from pgcomm._sync import layout
from pgcomm._sync.layout import Index, Order
from pgcomm._sync.procedure import pause, turn_is_over

_BYTE = np.dtype(np.uint8)
# Between turns of the caller's loop:
COPY_AT_ONCE = 4 * 2**20  # on the host
SHUFFLE_AT_ONCE = 256 * 1024  # the same where the elements move one by one
UPLOAD_AT_ONCE = 8 * 2**20


class View(NamedTuple):
    """Some memory, as a NumPy or CuPy array. `owner` knows the device and the stream."""

    data: Any
    owner: Array

    @classmethod
    def of(cls, array: Array, order: Order | None = None) -> "View":
        return cls(array.data if order is None else array.data.transpose(order), array)

    @classmethod
    def scratch(cls, nbytes: int, beside: Array | None, zeroed: bool = True) -> "View":
        """New bytes on the device of `beside`; None means the host. Zeros keep old memory out of any gaps."""
        if beside is None or beside.device == "cpu":
            return cls.of(of_numpy((np.zeros if zeroed else np.empty)(nbytes, np.uint8)))
        array = beside.new((math.ceil(nbytes / beside.data.itemsize),))
        made = cls(array.data.view(np.uint8)[:nbytes], array)
        if zeroed:
            clear(made)
        return made

    @property
    def stream(self) -> Any:
        return getattr(self.owner, "stream", None)

    def part(self, index: Index) -> "View":
        return View(self.data[(*index, ...)], self.owner) if index else self

    def transposed(self, order: Order | None) -> "View":
        return self if order is None else View(self.data.transpose(order), self.owner)

    def is_plain(self) -> bool:
        """Whether the bytes of each element lie as they travel."""
        dtype = self.data.dtype
        return (dtype.isnative or self.owner.in_native_order) and not (
            dtype.names and fields_beside_gaps(dtype)
        )

    def lies_in_rows(self) -> bool:
        data = self.data
        return bool(data.flags.c_contiguous or data.strides[-1] == data.itemsize)

    def as_bytes(self) -> "View | None":
        """The same memory as flat bytes, if its elements lie there in order, as they travel."""
        if not self.data.flags.c_contiguous or not self.is_plain():
            return None
        return View(self.data.ravel().view(_BYTE), self.owner)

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
    for target, source in copies:
        if target.data.nbytes <= SHUFFLE_AT_ONCE:
            copy(target, source)
            if turn_is_over():
                await pause()
            continue
        if target.owner.device == "cpu":
            at_once = COPY_AT_ONCE if target.lies_in_rows() and source.lies_in_rows() else SHUFFLE_AT_ONCE
        else:
            at_once = UPLOAD_AT_ONCE if source.owner.device == "cpu" else sys.maxsize
        for index, _ in layout.pieces(target.data.shape, target.data.itemsize, at_once):
            copy(target.part(index), source.part(index))
            await pause()


async def copy_bytes(target: int, source: int, nbytes: int) -> None:
    """Between addresses on the host, in turns."""
    for done in range(0, nbytes, COPY_AT_ONCE):
        ctypes.memmove(target + done, source + done, min(COPY_AT_ONCE, nbytes - done))
        if turn_is_over():
            await pause()


def converted(array: Array, order: Order, index: Index, dtype: str) -> View:
    """A part of an array, with its axes in `order`, as a new array of another floating-point type."""
    with following(array):
        if is_tensor(array.original):
            part = permuted(array, order).detach()[index]
            return View.of(arguments.readable(part.to(getattr(sys.modules["torch"], dtype))))
        with np.errstate(over="ignore"):
            made = array.data.transpose(order)[(*index, ...)].astype(dtype_named(dtype))
        return View.of(arguments.readable(made))


async def checksum(view: View, seed: int) -> int:
    """Of its elements in row-major order, wherever they lie. It waits for a GPU."""
    for index, nbytes in layout.pieces(view.data.shape, view.data.itemsize, COPY_AT_ONCE):
        part = view.part(index)
        if part.owner.device != "cpu" or not (part.is_plain() and part.lies_in_rows()):
            packed = View.scratch(nbytes, part.owner)
            await copy_in_turns([(packed.slot(0, part), part)])
            part = packed
        data = part.data if part.owner.device == "cpu" else _gpu().download(part.data, part.stream)
        seed = core.checksum((data,), seed)
        await pause()
    return seed


def place_of(array: Array | None) -> Hashable:
    """Memory may pass from one array to another of the same place, without waiting for a GPU."""
    return None if array is None or array.device == "cpu" else _gpu().place_of(array)


def following(array: Array | None) -> contextlib.AbstractContextManager[object]:
    """On any thread: make the device and the stream of a GPU array current, for its library."""
    return contextlib.nullcontext() if array is None or array.device == "cpu" else _gpu().following(array)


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


def pairs_of(arrays: Any, argument: str) -> Iterable[tuple[Any, Any]]:
    """Of a mapping as it is now, or of an iterable."""
    if isinstance(arrays, Mapping):
        return zip(list(arrays), list(arrays.values()), strict=True)
    if not isinstance(arrays, Iterable):
        raise TypeError(f"{argument} must map names to arrays, not be {type(arrays).__name__}")
    return (pair(item, argument) for item in arrays)


def inspect_all(arrays: Any, argument: str, writable: bool = False) -> dict[str, Array]:
    """A mapping of names to arrays, or an iterable of such pairs."""
    inspected: dict[str, Array] = {}
    for name, value in pairs_of(arrays, argument):
        array = inspect(name, value, writable)
        if inspected.setdefault(name, array) is not array:
            raise ValueError(f"{argument} has the name {name!r} twice")
    return inspected
