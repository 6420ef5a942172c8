"""Checks the arguments of each collective, once for all back ends."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from pgcomm._backends.gpu import library
from pgcomm._backends.interface import Call, Transfer
from pgcomm._base.arrays import Array, Element, Shape, element_of, on_host
from pgcomm._base.overlap import any_overlap, coincide, overlap, overlaps_itself
from pgcomm._base.settings import integer, text

# The kinds of element that each reduction takes.
_REDUCIBLE = {"sum": "iufc", "avg": "fc", "prod": "biufc", "min": "biuf", "max": "biuf"}
_INSTEAD = {
    "b": "use 'max' for any and 'min' for all",
    "c": "complex numbers have no order",
    "V": "convert it first",
}


class Place(NamedTuple):
    rank: int
    size: int


# Each collective has one, named after it. It takes x, out, op and root, and ignores those that it has not.
Check = Callable[[Place, Any, Any, Any, Any], Call]


def readable(value: Any) -> Array:
    if type(value) is np.ndarray:
        return Array(value, element_of(value.dtype), value)
    return on_host(value) or _gpu_importer()(value)


@functools.cache
def _gpu_importer() -> Callable[[Any], Array]:
    try:
        library.load_cupy()
    except library.Unusable as error:
        raise TypeError(f"this array is not in host memory. {error}") from error
    from pgcomm._backends.gpu.arrays import on_gpu

    return on_gpu


def writable(value: Any, name: str) -> Array:
    array = readable(value)
    extent = array.extent()
    flags = extent.flags
    if not flags.writeable:
        raise ValueError(f"{name} is read-only, but the result is written to it: pass a writable copy")
    if not flags.c_contiguous and overlaps_itself(extent):
        raise ValueError(f"{name} overlaps itself (was it broadcast or expanded?): pass a copy")
    return array


def rank_in(place: Place, value: Any, name: str) -> int:
    rank = value if type(value) is int else integer(value, name)
    if not 0 <= rank < place.size:
        raise ValueError(f"{name} is {rank}, but this group has ranks 0 to {place.size - 1}")
    return rank


def all_reduce(place: Place, x: Any, out: Any, op: Any, root: Any) -> Call:
    if out is None or out is x:
        source = target = writable(x, "x")
    else:
        source = readable(x)
        target = _output(out, source, source.data.shape)
        if coincide(source.extent(), target.extent()):
            source = target
        else:
            _refuse_overlap(source, target)
    return Call(source, source.data.shape, source, target, None, _reduction(op, source.element))


def reduce(place: Place, x: Any, out: Any, op: Any, root: Any) -> Call:
    root = rank_in(place, root, "root")
    array = writable(x, "x") if root == place.rank else readable(x)
    call = Call(
        array,
        array.data.shape,
        array,
        array if root == place.rank else None,
        root,
        _reduction(op, array.element),
    )
    call.result = x
    return call


def broadcast(place: Place, x: Any, out: Any, op: Any, root: Any) -> Call:
    root = rank_in(place, root, "root")
    if root != place.rank:
        array = writable(x, "x")
        return Call(array, array.data.shape, None, array, root)
    array = readable(x)
    call = Call(array, array.data.shape, array, None, root)
    call.result = x
    return call


def all_gather(place: Place, x: Any, out: Any, op: Any, root: Any) -> Call:
    source = readable(x)
    shape = source.data.shape
    if out is None:
        target = source.new((place.size, *shape))
    else:
        target = _output(out, source, *_whole_shapes(place, shape))
        _refuse_overlap_but_own_block(place, source, target)
    return Call(source, shape, source, target)


def gather(place: Place, x: Any, out: Any, op: Any, root: Any) -> Call:
    root = rank_in(place, root, "root")
    source = readable(x)
    shape = source.data.shape
    target = _separate_output(out, source, (place.size, *shape)) if root == place.rank else None
    return Call(source, shape, source, target, root)


def scatter(place: Place, x: Any, out: Any, op: Any, root: Any) -> Call:
    root = rank_in(place, root, "root")
    if root != place.rank:
        if out is None:
            raise ValueError("scatter needs out= on every rank but the root")
        target = writable(out, "out")
        return Call(target, target.data.shape, None, target, root)
    source = readable(x)
    shape = _block_shape(place, source)
    return Call(source, shape, source, _separate_output(out, source, shape), root)


def reduce_scatter(place: Place, x: Any, out: Any, op: Any, root: Any) -> Call:
    source = readable(x)
    reduction = _reduction(op, source.element)
    if out is None:
        target = source.new(_block_shape(place, source))
    else:
        whole = source.data.shape
        stacked = [whole[1:]] if whole[:1] == (place.size,) else []
        flat = [(whole[0] // place.size, *whole[1:])] if whole and whole[0] % place.size == 0 else []
        target = _output(out, source, *(stacked + flat or [_block_shape(place, source)]))
        _refuse_overlap_but_own_block(place, target, source)
    return Call(source, (place.size, *target.data.shape), source, target, None, reduction)


def all_to_all(place: Place, x: Any, out: Any, op: Any, root: Any) -> Call:
    source = readable(x)
    shape = (place.size, *_block_shape(place, source))
    return Call(source, shape, source, _separate_output(out, source, shape))


def all_gather_v(place: Place, x: Any, out: Any, op: Any, root: Any) -> Call:
    source = readable(x)
    return Call(source, _ragged_shape(source), source, None)


def all_to_all_v(place: Place, xs: Any, out: Any, op: Any, root: Any) -> Call:
    sources = [readable(x) for x in xs]
    if len(sources) != place.size:
        raise ValueError(f"xs needs one array for each of the {place.size} ranks, not {len(sources)}")
    lead = sources[0]
    for index, source in enumerate(sources):
        _require_alike(source, f"xs[{index}]", lead, "xs[0]")
        if _ragged_shape(source) != _ragged_shape(lead):
            shapes = f"xs[0] has shape {lead.data.shape} and xs[{index}] {source.data.shape}"
            raise ValueError(f"{shapes}: only the first dimension may differ")
    call = Call(lead, _ragged_shape(lead), None, None)
    call.sources, call.targets = sources, [] if out is None else _ragged_outputs(place, out, sources)
    return call


def _ragged_outputs(place: Place, out: Any, sources: list[Array]) -> list[Array]:
    targets = [writable(each, "an array of out") for each in out]
    if len(targets) != place.size:
        raise ValueError(f"out needs one array for each of the {place.size} ranks, not {len(targets)}")
    for index, target in enumerate(targets):
        _require_alike(target, f"out[{index}]", sources[0], "xs[0]")
        shapes = f"out[{index}] has shape {target.data.shape} and xs[{index}] {sources[index].data.shape}"
        if _ragged_shape(target) != _ragged_shape(sources[0]):
            raise ValueError(f"{shapes}: only the first dimension may differ")
        if index == place.rank and len(target.data) != len(sources[index].data):
            raise ValueError(f"{shapes}, but this rank sends that to itself")
    if any_overlap((each.extent() for each in targets), (each.extent() for each in sources)):
        raise ValueError("an array of out overlaps another, or one of xs: give it its own memory")
    return targets


def broadcast_many(place: Place, xs: Any, root: int) -> list[Array]:
    if not isinstance(xs, (list, tuple)):
        raise TypeError(f"xs must be a list of arrays, not {type(xs).__name__}")
    arrays = [readable(x) for x in xs] if root == place.rank else [writable(x, "an array of xs") for x in xs]
    if len({array.device for array in arrays}) > 1:
        raise TypeError(
            "xs has arrays on the host and on a GPU: make a call for each, or use broadcast_state"
        )
    if root != place.rank and any_overlap([array.extent() for array in arrays]):
        raise ValueError("two arrays of xs overlap: give each its own memory")
    return arrays


def outgoing(place: Place, x: Any, dst: Any) -> Transfer:
    return Transfer(True, readable(x), rank_in(place, dst, "dst"))


def incoming(place: Place, y: Any, src: Any) -> Transfer:
    return Transfer(False, writable(y, "the receiving array"), rank_in(place, src, "src"))


def exchange(place: Place, send: Any, recv: Any) -> list[Transfer]:
    sends = [outgoing(place, *pair) for pair in _pairs(send, "send")]
    receives = [incoming(place, *pair) for pair in _pairs(recv, "recv")]
    if any_overlap((each.array.extent() for each in receives), (each.array.extent() for each in sends)):
        raise ValueError("an array that receives overlaps another of this exchange: give it its own memory")
    return sends + receives


def _pairs(pairs: Any, name: str) -> list[tuple[Any, Any]]:
    listed = list(pairs)
    for pair in listed:
        if not isinstance(pair, (tuple, list)) or len(pair) != 2:
            raise TypeError(f"{name} must be a list of (array, rank) pairs")
    return listed


def _reduction(op: Any, element: Element) -> str:
    kinds = _REDUCIBLE.get(op) if isinstance(op, str) else None
    if kinds is None:
        raise ValueError(f"op must be one of {', '.join(map(repr, _REDUCIBLE))}, not {op!r}")
    if element.kind not in kinds:
        advice = _INSTEAD.get(element.kind, "use 'sum' and divide, or convert to floats")
        raise TypeError(f"cannot take the {op!r} of {element.name} arrays: {advice}")
    return text(op, "op")


def _block_shape(place: Place, whole: Array) -> Shape:
    shape: Shape = whole.data.shape
    if shape[:1] != (place.size,):
        raise ValueError(
            f"x has shape {shape}, but its first dimension must be the group's size, {place.size}"
        )
    return shape[1:]


def _whole_shapes(place: Place, block: Shape) -> list[Shape]:
    return [(place.size, *block), *([(place.size * block[0], *block[1:])] if block else [])]


def _ragged_shape(array: Array) -> tuple[int | str, ...]:
    if not array.data.ndim:
        raise ValueError("a 0-d array has no first dimension to vary: reshape it to (1,)")
    return ("*", *array.data.shape[1:])


def _output(out: Any, source: Array, *shapes: Shape) -> Array:
    target = writable(out, "out")
    _require_alike(target, "out", source, "x")
    if target.data.shape not in shapes:
        raise ValueError(f"out has shape {target.data.shape}, but must have {' or '.join(map(str, shapes))}")
    return target


def _separate_output(out: Any, source: Array, shape: Shape) -> Array:
    if out is None:
        return source.new(shape)
    target = _output(out, source, shape)
    _refuse_overlap(source, target)
    return target


def _require_alike(array: Array, name: str, model: Array, model_name: str) -> None:
    if array.element.name != model.element.name:
        raise TypeError(f"{name} has dtype {array.element.name}, but {model_name} has {model.element.name}")
    if array.device != model.device:
        raise ValueError(
            f"{name} is on {array.device}, but {model_name} is on {model.device}: move one of them"
        )


def _refuse_overlap(source: Array, target: Array) -> None:
    if overlap(source.extent(), target.extent()):
        raise ValueError("out overlaps x: give it its own memory")


def _refuse_overlap_but_own_block(place: Place, block: Array, whole: Array) -> None:
    part, extent = block.extent(), whole.extent()
    if overlap(part, extent):
        stacked = extent.ndim > part.ndim
        own = extent[place.rank, ...] if stacked else extent[place.rank * len(part) :][: len(part)]
        if not coincide(part, own):
            raise ValueError("out overlaps x, and the smaller is not exactly this rank's slice of the larger")
