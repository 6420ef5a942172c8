"""The NCCL calls that make up each operation.

A plan stages its arrays and returns the calls, which the owner then makes in one NCCL group. So no thread is
inside a communicator while it allocates or launches a copy, either of which may wait for a stuck kernel.
"""

from collections.abc import Callable, Iterable
from typing import Any, cast

import cupy

from pgcomm._backends.gpu.arrays import GpuArray
from pgcomm._backends.gpu.reductions import BYTE, nccl_reduction
from pgcomm._backends.gpu.staging import Staging
from pgcomm._backends.interface import Call

NcclCall = tuple[str, tuple[int, ...]]  # a method of CuPy's communicator, and its arguments before the stream
Plan = Callable[[Staging], list[NcclCall]]


def collective(kind: str, call: Call, rank: int, size: int) -> Plan:
    """For all but the `_v` kinds. Raises TypeError if NCCL cannot do it."""
    source, target = cast(GpuArray | None, call.source), cast(GpuArray | None, call.target)
    how = None if call.reduction is None else nccl_reduction(call.lead.element.name, call.reduction)
    root = call.root or 0

    def plan(staging: Staging) -> list[NcclCall]:
        if not call.lead.data.size:
            return []
        # NCCL ignores the buffer that a rank has no use for, but may check the pointer.
        read = None if source is None else staging.read(source)
        written = None if target is None else staging.write(target)
        origin, destination = cast(int, read or written), cast(int, written or read)
        smaller = min(
            (array.data for array in (source, target) if array is not None), key=lambda data: data.size
        )
        if how is not None:
            method = {"all_reduce": "allReduce", "reduce": "reduce", "reduce_scatter": "reduceScatter"}[kind]
            reduction = (origin, destination, smaller.size * how.parts, how.type, how.operator)
            return [(method, (*reduction, root) if kind == "reduce" else reduction)]
        block = smaller.nbytes // size if kind == "all_to_all" else smaller.nbytes

        def blocks(start: int) -> list[tuple[int, int, int]]:
            return [(start + peer * block, block, peer) for peer in range(size)]

        match kind:
            case "broadcast":
                return [("broadcast", (origin, destination, block, BYTE, root))]
            case "all_gather":
                return [("allGather", (origin, destination, block, BYTE))]
            case "gather":
                return _transfers([(origin, block, root)], blocks(destination) if rank == root else [])
            case "scatter":
                return _transfers(blocks(origin) if rank == root else [], [(destination, block, root)])
            case "all_to_all":
                return _transfers(blocks(origin), blocks(destination))
        raise AssertionError(kind)

    return plan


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


def all_to_all_v(sources: list[GpuArray], rows: list[int], results: list[Any]) -> Plan:
    """Appends to `results` what it allocates."""

    def plan(staging: Staging) -> list[NcclCall]:
        targets = staging.allocate(sources[0], rows)
        results.extend(target.original for target in targets)
        return _transfers(
            [(staging.read(array), array.data.nbytes, peer) for peer, array in enumerate(sources)],
            [(staging.write(array), array.data.nbytes, peer) for peer, array in enumerate(targets)],
        )

    return plan


def send(source: GpuArray, peer: int) -> Plan:
    return lambda staging: _transfers([(staging.read(source), source.data.nbytes, peer)], [])


def receive(target: GpuArray, peer: int) -> Plan:
    return lambda staging: _transfers([], [(staging.write(target), target.data.nbytes, peer)])


def set_aside(source: GpuArray, held: list[Any]) -> Plan:
    """A send to this rank itself: appends a copy to `held`, so that the send need not wait for its recv."""

    def plan(staging: Staging) -> list[NcclCall]:
        held.append(cupy.cuda.alloc(source.data.nbytes))
        _copy(held[0].ptr, staging.read(source), source.data.nbytes, staging)
        return []

    return plan


def take_up(target: GpuArray, held: list[Any]) -> Plan:
    """The recv that matches `set_aside`."""

    def plan(staging: Staging) -> list[NcclCall]:
        _copy(staging.write(target), held[0].ptr, target.data.nbytes, staging)
        return []

    return plan


def _copy(target: int, source: int, nbytes: int, staging: Staging) -> None:
    if nbytes:
        cupy.cuda.runtime.memcpyAsync(target, source, nbytes, cupy.cuda.runtime.memcpyDefault, staging.stream)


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
