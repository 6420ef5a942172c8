"""What a back end provides, and the checked calls that it gets."""

import math
from collections.abc import Sequence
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

    __slots__ = ("given", "lead", "reduction", "result", "root", "shape", "source", "sources", "target")

    sources: list[Array]  # of all_to_all_v alone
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

    def messages(
        self, kind: str, transfers: Sequence[Transfer], tag: int, result: Any, options: Options, key: object
    ) -> Operation[Any]:
        """A `send`, a `recv` or an `exchange`. `result` is its value."""
