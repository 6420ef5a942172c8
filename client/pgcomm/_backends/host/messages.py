"""Sends and receives, in the form that the core matches."""

import functools
import math
import weakref
from collections.abc import Iterable
from typing import Any

import msgpack

from pgcomm._backends.host.staging import Copies, stage
from pgcomm._backends.interface import Transfer
from pgcomm._base.arrays import Array
from pgcomm._base.signature import Signature, Site, describe_site, signature_of
from pgcomm._runtime.operation import Lane, Operation

Part = tuple[bool, int, int, int, bytes, Any, Copies]

_LONGEST_SITE = 1000


def part_for(
    transfer: Transfer, tag: int, label: str | None, site: Site, payload: Array | None = None
) -> Part:
    """`payload` travels in the place of the array, if there is one."""
    sending, array, peer = transfer
    fit = signature_of(None, label, array.device, array.element, array.data.shape)
    return part_of(sending, peer, tag, fit, site, payload or array)


def part_of(sending: bool, peer: int, tag: int, fit: Signature, site: Site, array: Array) -> Part:
    """The two ends must have the same `fit`."""
    memory, packing, unpacking = stage(array)
    return sending, peer, tag, fit.digest, _description(fit, site), memory, packing if sending else unpacking


def start_quietly(parent: Operation[Any], lane: Lane, parts: Iterable[Part]) -> Operation[None]:
    """Messages that are a step of `parent`, which answers for them."""
    piece: Operation[None] = Operation(lane, parent.signature, 0)
    piece.parent = weakref.ref(parent)
    piece.load_messages(tuple(parts))
    piece.submit(math.inf, False, False, True, False)
    return piece


@functools.lru_cache(1024)
def _description(fit: Signature, site: Site) -> bytes:
    """What the receiver needs in order to say who passed what."""
    return msgpack.packb([fit.fields, describe_site(*site)[-_LONGEST_SITE:]])  # type: ignore[no-any-return]
