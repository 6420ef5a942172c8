"""What a back end provides, and the checked calls that it gets."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from pgcomm._base.arrays import Array, Shape
from pgcomm._base.signature import Signature, signature_of
from pgcomm._runtime.operation import Operation


class Call:
    """`source` is read and `target` is written. Either is None on a rank that has no use for it.

    Their elements, in row-major order, are `size` equal blocks on the side that has one for each rank.
    They are one object when the call is in place. They overlap only then, or when the smaller one is
    exactly this rank's block of the larger.
    """

    __slots__ = (
        "given",
        "lead",
        "reduction",
        "result",
        "root",
        "shape",
        "source",
        "sources",
        "target",
        "targets",
    )

    sources: list[Array]  # these two of all_to_all_v alone
    targets: list[Array]  # empty unless the caller gave them
    given: tuple[Any, Any, Any]  # the caller's x, out and op

    def __init__(
        self,
        lead: Array,
        shape: Shape | tuple[int | str, ...],
        source: Array | None,
        target: Array | None,
        root: int | None = None,
        reduction: str | None = None,
    ) -> None:
        self.lead = lead  # has the call's device and dtype
        self.shape = shape  # what all ranks must agree on
        self.source = source
        self.target = target
        self.root = root
        self.reduction = reduction
        self.result: Any = None if target is None else target.original

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.lead.element.storage.itemsize  # type: ignore[return-value]

    def signature(self, kind: str, label: str | None) -> Signature:
        return signature_of(
            kind, label, self.lead.device, self.lead.element, self.shape, self.root, self.reduction
        )


def roles_in(call: Call) -> tuple[int, int, int, Callable[[], Any] | None]:
    """For a plan. The source, the target and the result are each x (0), out (1) or nothing (2).

    The last makes `out`, if the caller gives none.
    """
    x, out, _ = call.given
    originals = (call.source and call.source.original, call.target and call.target.original, call.result)
    source, target, result = (2 if each is None else int(each is not x) for each in originals)
    allocates = target == 1 and out is None and call.target
    return source, target, result, call.lead.allocator(allocates.data.shape) if allocates else None


class Transfer(NamedTuple):
    """One send or one receive."""

    sending: bool
    array: Array
    peer: int


class Options(NamedTuple):
    """What every operation takes, checked."""

    label: str | None
    timeout: float
    stream: Any


class Backend(Protocol):
    """Starts operations on one lane. What it cannot do is a TypeError or ValueError, and starts nothing."""

    def collective(self, kind: str, call: Call, options: Options, key: object) -> Operation[Any]:
        """Under a `key` that is not None, it may leave the core a plan for calls like this one."""

    def broadcast_many(self, arrays: list[Array], root: int, options: Options) -> Operation[Any]: ...

    def messages(
        self, kind: str, transfers: Sequence[Transfer], tag: int, result: Any, options: Options, key: object
    ) -> Operation[Any]:
        """A `send`, a `recv` or an `exchange`. `result` is its value."""
