"""Named dimensions over a group's ranks. Pure arithmetic: nothing is listed or sent until it is asked for."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Generic, Protocol, TypeVar

import numpy as np

from pgcomm._base.settings import integer, text
from pgproto.text import printable

G = TypeVar("G")
G_co = TypeVar("G_co", covariant=True)

DRAWN = 16  # rows, and columns


class Ranks(Protocol[G_co]):
    """What a mesh needs of a group."""

    @property
    def rank(self) -> int: ...

    @property
    def size(self) -> int: ...

    def subgroup(self, ranks: Iterable[int]) -> G_co: ...


class Mesh(Generic[G]):
    """A grid of a group's ranks that holds this rank. `Group.mesh` makes the first. Printing it draws it.

    `mesh["tp"]` or `mesh["tp", "dp"]` is the part along those dimensions that holds this rank. An unknown
    name is a `KeyError`, and a shape that does not fit a `ValueError`.

    Every mesh is a row of ranks, cut into a shape with the last dimension fastest. Slicing picks a new
    row; flattening and unflattening cut the same row in another way. It agrees with NumPy's indexing,
    `transpose` and `reshape`.
    """

    def __init__(
        self, group: Ranks[G], sizes: Mapping[str, int], position: int, rank_at: Callable[[Any], Any]
    ) -> None:
        self._group = group
        self._sizes = dict(sizes)
        self._position = position  # of this rank, in the row
        self._rank_at = rank_at  # takes a position, or an array of them

    @property
    def names(self) -> tuple[str, ...]:
        """The names of the dimensions."""
        return tuple(self._sizes)

    @property
    def shape(self) -> tuple[int, ...]:
        """The size of each dimension."""
        return tuple(self._sizes.values())

    @property
    def size(self) -> int:
        """The number of ranks."""
        return math.prod(self.shape)

    @property
    def coordinate(self) -> tuple[int, ...]:
        """This rank's place along each dimension."""
        return tuple(_digits(self._position, self.shape))

    @property
    def ranks(self) -> list[int]:
        """Ranks of the group that the mesh was made from, with the last dimension fastest."""
        return self._rank_at(np.arange(self.size)).tolist()  # type: ignore[no-any-return]

    def __getitem__(self, names: str | tuple[str, ...]) -> "Mesh[G]":
        """The part that holds this rank and extends along `names`, in that order."""
        chosen = names if isinstance(names, tuple) else (names,)
        axes = [self._axis(name) for name in chosen]
        if not axes or len(set(axes)) < len(axes):
            raise ValueError(f"a slice needs one or more dimensions, each once, not {chosen}, of\n{self}")
        shape, here = [self.shape[axis] for axis in axes], self.coordinate

        def rank_at(position: Any) -> Any:
            moved = dict(zip(axes, _digits(position, shape), strict=True))
            return self._rank_at(_number([moved.get(axis, at) for axis, at in enumerate(here)], self.shape))

        position = _number([here[axis] for axis in axes], shape)
        return Mesh(self._group, dict(zip(chosen, shape, strict=True)), position, rank_at)

    def flatten(self, name: str | None = None) -> "Mesh[G]":
        """The same ranks along one dimension, by default named after the present ones, as in `dp_cp`."""
        return self._cut({"_".join(self.names) if name is None else text(name, "name"): self.size})

    def unflatten(self, dimension: str | None = None, /, **sizes: int) -> "Mesh[G]":
        """Split a dimension, which need not be named if it is the only one. One size may be -1."""
        if dimension is None and len(self.names) > 1:
            raise ValueError(
                f"name the dimension to split, as in unflatten({self.names[0]!r}, ...), of\n{self}"
            )
        axis = 0 if dimension is None else self._axis(dimension)
        before, after = list(self._sizes.items())[:axis], list(self._sizes.items())[axis + 1 :]
        if taken := [name for name, _ in before + after if name in sizes]:
            raise ValueError(f"there is a dimension {taken[0]!r} already in\n{self}")
        return self._cut(dict(before) | self._fit(sizes, self.shape[axis]) | dict(after))

    def group(self) -> G:
        """The group of these ranks, in their order. Only they call it, and asking again gives the same."""
        return self._group.subgroup(self.ranks)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Mesh):
            return NotImplemented
        alike = (self._group, self.names, self.shape) == (other._group, other.names, other.shape)
        return alike and self.ranks == other.ranks

    def __hash__(self) -> int:
        return hash((self.names, self.shape))

    def __repr__(self) -> str:
        return f"<pgcomm mesh {_listed(self._sizes)}: rank {self._group.rank} at {self.coordinate}>"

    def __str__(self) -> str:
        *outer, width = self.shape
        own_row, own_column = divmod(self._position, width)
        columns = _sample(width, own_column)
        table = [["", *("..." if at is None else f"{self.names[-1]}={at}" for at in columns)]]
        for row in _sample(self.size // width, own_row):
            if row is None:
                table.append(["..."] + [""] * len(columns))
                continue
            heading = _listed(dict(zip(self.names[:-1], _digits(row, outer), strict=True)))
            table.append(
                [heading, *("..." if at is None else self._cell(row * width + at) for at in columns)]
            )
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = ["  ".join(map(str.rjust, cells, widths)).rstrip() for cells in table]
        return "\n".join(map(printable, [f"mesh {_listed(self._sizes)}", *lines]))

    def _cell(self, position: int) -> str:
        rank = self._rank_at(position)
        return f"[{rank}]" if position == self._position else f"{rank} "

    def _cut(self, sizes: Mapping[str, int]) -> "Mesh[G]":
        return Mesh(self._group, sizes, self._position, self._rank_at)

    def _axis(self, name: object) -> int:
        if not isinstance(name, str):
            raise TypeError(f"dimensions go by name, not by {type(name).__name__}, in\n{self}")
        if name not in self._sizes:
            raise _UnknownDimension(f"there is no dimension {name!r} in\n{self}")
        return self.names.index(name)

    def _fit(self, given: Mapping[str, int], count: int) -> dict[str, int]:
        sizes = {name: integer(size, f"the size of {name!r}") for name, size in given.items()}
        if not sizes or min(sizes.values()) < -1 or 0 in sizes.values() or [*sizes.values()].count(-1) > 1:
            raise ValueError(
                f"sizes must be 1 or more, with one -1 at most, not ({_listed(sizes)}), for\n{self}"
            )
        known = abs(math.prod(sizes.values()))
        fitted = {name: count // known if size == -1 else size for name, size in sizes.items()}
        if math.prod(fitted.values()) != count:
            raise ValueError(f"the shape ({_listed(sizes)}) does not fit {count} ranks of\n{self}")
        return fitted


class _UnknownDimension(KeyError, ValueError):
    """A look-up that failed, and a bad argument."""

    def __str__(self) -> str:
        return str(self.args[0])  # KeyError's own would quote the drawing on to one line


def mesh_over(group: Ranks[G], sizes: Mapping[str, int]) -> Mesh[G]:
    return Mesh(group, {"rank": group.size}, group.rank, lambda position: position).unflatten(**sizes)


def _digits(number: Any, shape: Sequence[int]) -> list[Any]:
    return [number // math.prod(shape[axis + 1 :]) % size for axis, size in enumerate(shape)]


def _number(digits: Sequence[Any], shape: Sequence[int]) -> Any:
    return sum(digit * math.prod(shape[axis + 1 :]) for axis, digit in enumerate(digits))


def _listed(sizes: Mapping[str, int]) -> str:
    return printable(" ".join(f"{name}={size}" for name, size in sizes.items()))


def _sample(count: int, own: int) -> list[int | None]:
    """Which rows or columns to draw. None stands for some that are left out."""
    if count <= DRAWN:
        return list(range(count))
    drawn = sorted({0, 1, own, count - 1})
    return [each for at in drawn for each in ([at] if at == 0 or at - 1 in drawn else [None, at])]
