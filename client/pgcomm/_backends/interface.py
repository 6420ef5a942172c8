"""A collective whose arguments have been checked, as a back end gets it."""

from typing import Any

from pgcomm._base.arrays import Array, Shape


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
