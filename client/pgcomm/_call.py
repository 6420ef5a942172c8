"""A collective whose arguments have been checked, as a back end gets it."""

from typing import Any, Protocol

from pgcomm._arrays import Array, Shape
from pgcomm._steps import Steps


class Call:
    """`source` is read and `target` is written. Either is None on a rank that has no use for it.

    Their elements, in row-major order, are `size` equal blocks on the side that has one for each rank.
    They are one object when the call is in place. They overlap only then, or when the smaller one is
    exactly this rank's block of the larger.
    """

    __slots__ = ("lead", "reduction", "result", "root", "shape", "source", "sources", "target")

    sources: list[Array]  # of all_to_all_v alone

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


class Backend(Protocol):
    """Moves the arrays of one lane that live on one kind of device."""

    def collective(self, kind: str, call: Call, stream: Any) -> Steps[Any]:
        """Called on the caller's thread, where it may refuse with TypeError or ValueError.

        The body runs when it is the lane's turn. It returns `call.result`, or for the `_v` kinds the list
        that it allocated, and only once it knows that every rank has the same signature.
        """
