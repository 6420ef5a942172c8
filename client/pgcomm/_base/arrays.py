"""Arrays of any library, seen in one way."""

import contextlib
import ctypes
import functools
import importlib
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

Shape = tuple[int, ...]
HostArray = NDArray[Any]

_DLPACK_CPU = 1


class _DLPack(Protocol):
    def __dlpack_device__(self) -> Any: ...


class _CudaArray(Protocol):
    @property
    def __cuda_array_interface__(self) -> Any: ...


class _Buffer(Protocol):
    def __buffer__(self, flags: int, /) -> memoryview: ...


ArrayLike: TypeAlias = _DLPack | _CudaArray | _Buffer | np.generic


@dataclass(frozen=True, slots=True, eq=False)
class Element:
    """A type of element, under the name that all libraries give it."""

    name: str
    kind: str  # NumPy's b, i, u, f or c; V for a type that only moves, as bytes
    storage: np.dtype[Any]  # what NumPy holds it as


BFLOAT16 = Element("bfloat16", "f", np.dtype(np.uint16))


@functools.lru_cache(256)
def element_of(dtype: np.dtype[Any]) -> Element:
    if dtype.hasobject or not dtype.itemsize:
        raise TypeError(f"arrays of dtype {dtype} cannot travel: use numbers, or the object collectives")
    if dtype.name == BFLOAT16.name:
        return BFLOAT16
    if dtype.kind in "biufc" and issubclass(dtype.type, np.number | np.bool_):
        return Element(dtype.name, dtype.kind, np.dtype(dtype.type))
    return Element(str(dtype), "V", np.dtype((np.void, dtype.itemsize)))


@functools.lru_cache(256)
def _element_of_torch(dtype: Any) -> Element:
    name, itemsize = str(dtype).removeprefix("torch."), dtype.itemsize
    if name == BFLOAT16.name:
        return BFLOAT16
    if name in np.sctypeDict and name in (np.dtype(name).name, "bool") and np.dtype(name).isbuiltin == 1:
        return element_of(np.dtype(name))
    return Element(name, "V", np.dtype((np.void, itemsize)))


def dtype_named(name: str) -> np.dtype[Any]:
    """For a name that a peer has sent."""
    if name.startswith(("bfloat", "float8_", "float6_", "float4_", "int2", "int4", "uint2", "uint4")):
        with contextlib.suppress(ImportError):
            importlib.import_module("ml_dtypes")  # teaches NumPy these names
    with contextlib.suppress(TypeError, ValueError, SyntaxError):
        if not (dtype := np.dtype(name)).hasobject:
            return dtype
    raise TypeError(f"NumPy knows no dtype {name}: install ml_dtypes, or use torch tensors")


class Array:
    """A caller's array. `data` is a view of its memory, and `original` is what the caller gets back."""

    __slots__ = ("data", "element", "original")
    device = "cpu"

    def __init__(self, data: Any, element: Element, original: Any) -> None:
        self.data = data
        self.element = element
        self.original = original

    def new(self, shape: Shape) -> "Array":
        """An uninitialised array of the same library, device and dtype."""
        data = np.empty(shape, self.data.dtype if self.in_native_order else self.element.storage)
        return Array(data, self.element, data)

    def allocator(self, shape: Shape) -> Callable[[], Any]:
        """Makes what `new(shape)` stands for, as often as it is called. It does not keep this array."""
        return functools.partial(np.empty, shape, self.data.dtype)

    @property
    def converts(self) -> bool:
        """Whether `original` is not yet what the caller should get."""
        return False

    def convert(self, made: Any) -> Any:
        """The caller's form of an `original` that was made for this library, once it has been written."""
        return made

    @property
    def in_native_order(self) -> bool:
        """Whether the bytes of each element lie as they travel."""
        return self.data.dtype.isnative or self.element.kind == "V"

    def extent(self) -> HostArray:
        """A NumPy array over the same addresses, for comparing them. It may not be read."""
        return self.data  # type: ignore[no-any-return]


class _Tensor(Array):
    __slots__ = ()

    def new(self, shape: Shape) -> Array:
        return of_tensor(self.allocator(shape)())

    def allocator(self, shape: Shape) -> Callable[[], Any]:
        return functools.partial(sys.modules["torch"].empty, shape, dtype=self.original.dtype, device="cpu")


class _OfNamespace(Array):
    """Of a library that follows the array API standard, such as JAX. It may not let us write to its own."""

    __slots__ = ("_like",)

    def __init__(self, data: Any, element: Element, original: Any, like: Any) -> None:
        super().__init__(data, element, original)
        self._like = like

    @property
    def converts(self) -> bool:
        return self.original is not self._like

    def new(self, shape: Shape) -> Array:
        data = super().new(shape).data
        return _OfNamespace(data, self.element, data, self._like)

    def convert(self, made: Any) -> Any:
        return self._like.__array_namespace__().asarray(made, device=self._like.device)


class _Memory(ctypes.c_char * sys.maxsize):  # type: ignore[misc]
    """All addresses as one buffer. An array over some of them keeps it alive, and so their `owner`."""

    __slots__ = ("owner",)


_word_at = ctypes.c_size_t.from_address


def address_of(array: HostArray) -> int:
    """`array.ctypes.data`, six times as fast: in NumPy's ABI that pointer follows the object's header."""
    return _word_at(id(array) + object.__basicsize__).value


def view_at(
    address: int, shape: Shape, strides: Shape | None, dtype: np.dtype[Any], owner: object
) -> HostArray:
    if 0 in shape:
        return np.empty(shape, dtype)
    memory = _Memory.from_address(1)  # to NumPy, 0 would mean no memory
    memory.owner = owner
    return np.ndarray(shape, dtype, memory, address - 1, strides)


def is_tensor(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def of_numpy(data: HostArray) -> Array:
    return Array(data, element_of(data.dtype), data)


def on_host(value: Any) -> Array | None:
    """`value` as an array in host memory, or None if it is an array somewhere else."""
    if is_tensor(value):
        return of_tensor(value) if value.is_cpu else None
    if isinstance(value, (np.ndarray, np.generic)):
        if isinstance(value, np.ma.MaskedArray):
            raise TypeError("a masked array would lose its mask: pass its .data or .filled()")
        data = np.asarray(value)
        if isinstance(value, np.generic):
            data.flags.writeable = False  # a copy: a result written to it would be lost
    elif hasattr(value, "__cuda_array_interface__"):
        return None
    elif hasattr(value, "__dlpack_device__"):
        if value.__dlpack_device__()[0] != _DLPACK_CPU:
            return None
        try:
            data = np.from_dlpack(value)
        except (BufferError, RuntimeError):  # NumPy reads neither bfloat16 nor fp8 from DLPack
            if not hasattr(value, "__array__"):
                raise
            data = np.asarray(value).view()
            data.flags.writeable = False  # it may be a copy
        if hasattr(value, "__array_namespace__"):
            return _OfNamespace(data, element_of(data.dtype), value, value)
    else:
        try:
            data = np.asarray(memoryview(value))
        except TypeError:
            raise TypeError(
                f"expected a NumPy, CuPy or torch array, not {type(value).__name__}: "
                "wrap it in numpy.array, or use the object collectives"
            ) from None
    return Array(data, element_of(data.dtype), value)


_kinds: dict[object, object] = {}


def describe(value: Any) -> tuple[int, int, object, Shape, object] | None:
    """For the core, which reads only NumPy's arrays itself. None unless it is contiguous.

    Its address, its bytes, a lasting object that stands for all else that checking it depends on, its
    shape, and what keeps its memory.
    """
    try:
        kind: object
        torch = sys.modules.get("torch")
        if torch and (type(value) is torch.Tensor or type(value) is torch.nn.Parameter):
            dtype, storage = value.dtype, value.untyped_storage()
            if not value.is_contiguous() or value.is_neg() or (dtype.is_complex and value.is_conj()):
                return None
            kind = dtype
            if not value.is_cpu:
                kind = (dtype, value.device)
                kind = _kinds.setdefault(kind, kind)
            described = value.data_ptr(), value.nbytes, kind, value.shape, storage
            return described if not described[1] or storage.data_ptr() else None
        if type(value) is getattr(sys.modules.get("cupy"), "ndarray", None):
            if not value.flags.c_contiguous:
                return None
            memory = value.data
            kind = (value.dtype, memory.device_id)
            return memory.ptr, value.nbytes, _kinds.setdefault(kind, kind), value.shape, value
        if (array := on_host(value)) is None or not (data := array.data).flags.c_contiguous:
            return None
        kind = (type(value), data.dtype, array.element.name, data.flags.writeable)
        return address_of(data), data.nbytes, _kinds.setdefault(kind, kind), data.shape, data
    except (TypeError, ValueError, RuntimeError, BufferError):  # the full checks will say what is wrong
        return None


def tensor_layout(tensor: Any) -> tuple[Element, int, Shape | None]:
    """Its element, its address, and its strides in bytes unless it is contiguous. On any device."""
    torch = sys.modules["torch"]
    if tensor.layout is not torch.strided or tensor.is_quantized or tensor.is_nested:
        raise TypeError("only dense tensors can travel: call to_dense() or dequantize() first")
    if tensor.is_conj() or tensor.is_neg():
        raise ValueError("this tensor is a lazy view: call resolve_conj() and resolve_neg() first")
    element = _element_of_torch(tensor.dtype)
    itemsize = element.storage.itemsize
    address = tensor.data_ptr()
    if address == tensor.storage_offset() * itemsize and tensor.numel():
        raise TypeError(f"this {type(tensor).__name__} has no memory of its own: pass the local tensor")
    strides = None if tensor.is_contiguous() else tuple(stride * itemsize for stride in tensor.stride())
    return element, address, strides


def of_tensor(tensor: Any) -> Array:
    element, address, strides = tensor_layout(tensor)
    # Not tensor.numpy(): that refuses bfloat16, and forbids resizing the storage ever after.
    data = view_at(address, tensor.shape, strides, element.storage, tensor.untyped_storage())
    return _Tensor(data, element, tensor)


@functools.lru_cache(256)
def fields_beside_gaps(dtype: np.dtype[Any]) -> list[tuple[np.dtype[Any], int]]:
    """The runs of bytes that belong to fields, with their offsets. Empty if that is all of them."""
    used = _used_bytes(dtype)
    edges = np.flatnonzero(np.diff(used, prepend=False, append=False)).reshape(-1, 2).tolist()
    return [] if used.all() else [(np.dtype((np.void, end - start)), start) for start, end in edges]


def _used_bytes(dtype: np.dtype[Any]) -> HostArray:
    if dtype.subdtype is not None:
        return np.resize(_used_bytes(dtype.base), dtype.itemsize)
    used = np.full(dtype.itemsize, dtype.fields is None)
    for field, offset, *_ in (dtype.fields or {}).values():
        used[offset : offset + field.itemsize] |= _used_bytes(field)
    return used
