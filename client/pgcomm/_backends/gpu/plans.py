"""The NCCL calls that make up each operation.

A plan stages its arrays and returns the calls, which are then made in one NCCL group. So no thread is inside
a communicator while it allocates or launches a copy, either of which may wait for a stuck kernel.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, cast

from pgcomm._backends.gpu.arrays import GpuArray
from pgcomm._backends.gpu.reductions import BYTE, nccl_reduction
from pgcomm._backends.gpu.staging import Staging, needs_staging
from pgcomm._backends.interface import Call, Transfer

NcclCall = tuple[str, tuple[int, ...]]  # a method of CuPy's communicator, and its arguments before the stream
Plan = Callable[[Staging], list[NcclCall]]
# From the addresses of a source and a target. NCCL ignores the one that a rank has no use for, but may check
# the pointer, so that is then the same as the other.
Pattern = Callable[[int, int], list[NcclCall]]

_REDUCING = {"all_reduce": "allReduce", "reduce": "reduce", "reduce_scatter": "reduceScatter"}


def arrays_of(call: Call) -> list[GpuArray]:
    given = (call.source,) if call.source is call.target else (call.source, call.target)
    return [cast(GpuArray, array) for array in given if array is not None]


def pattern_of(kind: str, call: Call, rank: int, size: int) -> Pattern:
    """For all but the `_v` kinds. It does not keep the arrays. Raises TypeError if NCCL cannot do it."""
    how = None if call.reduction is None else nccl_reduction(call.lead.element.name, call.reduction)
    smaller = min((array.data for array in arrays_of(call)), key=lambda data: data.size)
    root, block = call.root or 0, smaller.nbytes // size if kind == "all_to_all" else smaller.nbytes

    def single(method: str, *rest: int) -> Pattern:
        return lambda source, target: [(method, (source, target, *rest))]

    def blocks(start: int, wanted: bool = True) -> list[tuple[int, int, int]]:
        return [(start + peer * block, block, peer) for peer in range(size) if wanted]

    if not block:
        return lambda source, target: []
    if how is not None:
        rooted = (root,) if kind == "reduce" else ()
        return single(_REDUCING[kind], smaller.size * how.parts, how.type, how.operator, *rooted)
    patterns: dict[str, Pattern] = {
        "broadcast": single("broadcast", block, BYTE, root),
        "all_gather": single("allGather", block, BYTE),
        "gather": lambda source, target: _transfers([(source, block, root)], blocks(target, rank == root)),
        "scatter": lambda source, target: _transfers(blocks(source, rank == root), [(target, block, root)]),
        "all_to_all": lambda source, target: _transfers(blocks(source), blocks(target)),
    }
    return patterns[kind]


def collectives(calls: Sequence[Call], patterns: Sequence[Pattern], device: int) -> Plan | list[NcclCall]:
    """For a communicator on `device`."""

    def fill(read: Callable[[Any], int], write: Callable[[Any], int]) -> list[NcclCall]:
        made = []
        for call, pattern in zip(calls, patterns, strict=True):
            source = 0 if call.source is None else read(call.source)
            target = source if call.target is None else write(call.target)
            made += pattern(source or target, target)
        return made

    if any(needs_staging(array, device) for call in calls for array in arrays_of(call)):
        return lambda staging: fill(staging.read, staging.write)
    return fill(_address, _address)


def all_gather_v(source: GpuArray, rank: int, rows: list[int], results: list[Any]) -> Plan:
    """Appends to `results` what it allocates."""

    def plan(staging: Staging) -> list[NcclCall]:
        origin = staging.read(source)
        calls: list[NcclCall] = []
        for root, target in enumerate(staging.allocate(source, rows)):
            results.append(target.original)
            address, nbytes = staging.write(target), target.data.nbytes
            if nbytes:
                calls.append(
                    ("broadcast", (origin if root == rank else address, address, nbytes, BYTE, root))
                )
        return calls

    return plan


def all_to_all_v(sources: list[GpuArray], outs: list[GpuArray], rows: list[int], results: list[Any]) -> Plan:
    """Appends to `results` the `outs`, or without those what it allocates."""

    def plan(staging: Staging) -> list[NcclCall]:
        targets = outs or staging.allocate(sources[0], rows)
        results.extend(target.original for target in targets)
        sides = ((True, sources), (False, targets))
        return messages(
            [Transfer(sending, array, peer) for sending, side in sides for peer, array in enumerate(side)]
        )(staging)

    return plan


def messages(transfers: Sequence[Transfer]) -> Plan:
    """Their peers are ranks of the communicator."""

    def plan(staging: Staging) -> list[NcclCall]:
        ends = [(sending, cast(GpuArray, array), peer) for sending, array, peer in transfers]
        return _transfers(
            [(staging.read(array), array.data.nbytes, peer) for sending, array, peer in ends if sending],
            [(staging.write(array), array.data.nbytes, peer) for sending, array, peer in ends if not sending],
        )

    return plan


def copy_out(source: GpuArray, address: int) -> Plan:
    """Without NCCL, to any memory."""

    def plan(staging: Staging) -> list[NcclCall]:
        staging.copy(address, staging.read(source), source.data.nbytes)
        return []

    return plan


def copy_in(target: GpuArray, address: int) -> Plan:
    def plan(staging: Staging) -> list[NcclCall]:
        staging.copy(staging.write(target), address, target.data.nbytes)
        return []

    return plan


def set_aside(source: GpuArray, held: list[Any]) -> Plan:
    """A send to this rank itself: appends a copy to `held`, so that the send need not wait for its recv."""

    def plan(staging: Staging) -> list[NcclCall]:
        held.append(staging.room_for(source))
        return copy_out(source, held[0].ptr)(staging)

    return plan


def _address(array: GpuArray) -> int:
    return int(array.data.data.ptr)


def _transfers(
    sends: Iterable[tuple[int, int, int]], receives: Iterable[tuple[int, int, int]]
) -> list[NcclCall]:
    """Each is an address, a size in bytes and a peer."""
    return [
        (method, (address, nbytes, BYTE, peer))
        for method, side in (("send", sends), ("recv", receives))
        for address, nbytes, peer in side
        if nbytes
    ]
