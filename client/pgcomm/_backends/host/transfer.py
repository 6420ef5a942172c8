"""The two ways in which a collective moves data: as it is, or combined on arrival.

Each sends to one peer and receives from one peer, together; a peer that is None leaves that half out.
An empty array is still a message, so that the stamps are compared.
"""

import numpy as np

from pgcomm._backends.host.reductions import Fold
from pgcomm._base.arrays import HostArray
from pgcomm._runtime.steps import Steps
from pgcomm._transport.link import BYTE, CHUNK
from pgcomm._transport.wire import Wire

NOTHING = np.empty(0, BYTE)
_WORTH_A_PAUSE = 16 * 1024


def move(wire: Wire, to: int | None, data: HostArray, origin: int | None, out: HostArray) -> Steps[None]:
    links, stamp = wire.links, wire.stamp
    outgoing = None if to is None else links.get(to) or (yield from wire.opened(to))
    incoming = None if origin is None else links.get(origin) or (yield from wire.opened(origin))
    stuck = (outgoing, incoming)
    if data.dtype is not BYTE or out.dtype is not BYTE:
        data, out = data.view(BYTE), out.view(BYTE)
    large = data.size + out.size > _WORTH_A_PAUSE
    patient = True
    while True:
        state: object = stuck
        if outgoing is not None and (sent := outgoing.pour(stamp, data)) is not None:
            if sent == data.size:
                outgoing = None
            else:
                data, state = data[sent:], None
        if incoming is not None:
            received = incoming.fill(stamp, out)
            if received is None and patient and state is stuck and (patient := incoming.linger()):
                received = incoming.fill(stamp, out)
            if received == out.size:
                incoming = state = None
            elif received is not None:
                out, state = out[received:], None
        if outgoing is None and incoming is None:
            if large:
                yield
            return
        yield state


def send(wire: Wire, to: int, data: HostArray) -> Steps[None]:
    return move(wire, to, data, None, NOTHING)


def receive(wire: Wire, origin: int, out: HostArray) -> Steps[None]:
    return move(wire, None, NOTHING, origin, out)


def combine(
    wire: Wire,
    to: int | None,
    data: HostArray,
    origin: int | None,
    ours: HostArray,
    out: HostArray,
    fold: Fold,
    ours_first: bool = True,
) -> Steps[None]:
    """`out` gets `ours` folded with what arrives, straight from the link. It may be `data` itself."""
    links, stamp = wire.links, wire.stamp
    outgoing = None if to is None else links.get(to) or (yield from wire.opened(to))
    incoming = None if origin is None else links.get(origin) or (yield from wire.opened(origin))
    stuck = (outgoing, incoming)
    dtype = data.dtype
    step = CHUNK // dtype.itemsize
    to_send, to_receive = data.size, out.size
    sent = received = 0
    patient = True
    while True:
        state: object = stuck
        if outgoing is not None and outgoing.put(
            stamp, data if to_send <= step else data[sent : sent + step]
        ):
            sent += step
            if sent >= to_send:
                outgoing = None
            else:
                state = None
        if incoming is not None:
            theirs = incoming.take(stamp, dtype)
            if theirs is None and patient and state is stuck and (patient := incoming.linger()):
                theirs = incoming.take(stamp, dtype)
            if theirs is not None and (outgoing is None or received < sent):  # never over unsent data
                mine, piece = ours, out
                if to_receive > step:
                    mine, piece = ours[received : received + step], out[received : received + step]
                if ours_first:
                    fold(mine, theirs, piece)
                else:
                    fold(theirs, mine, piece)
                incoming.release()
                received += step
                state = None
                if received >= to_receive:
                    incoming = None
        if outgoing is None and incoming is None:
            if to_send + to_receive > _WORTH_A_PAUSE // 4:
                yield
            return
        yield state


def swap(wire: Wire, peer: int, ours: HostArray, out: HostArray, fold: Fold, ours_first: bool) -> Steps[None]:
    """`combine` of `ours` with one peer both ways, in a third of the instructions, for up to one chunk."""
    link, stamp = wire.links.get(peer) or (yield from wire.opened(peer)), wire.stamp
    stuck = (link,)
    while not link.put(stamp, ours):
        link.take(stamp, ours.dtype)  # the peer may be waiting for room too
        yield stuck
    if (theirs := link.take(stamp, ours.dtype)) is None:
        link.linger()
        while (theirs := link.take(stamp, ours.dtype)) is None:
            yield stuck
    if ours_first:
        fold(ours, theirs, out)
    else:
        fold(theirs, ours, out)
    link.release()


def contribute(wire: Wire, to: int, data: HostArray, fold: Fold) -> Steps[None]:
    """Send to a peer that will `absorb`."""
    return combine(wire, to, data, None, NOTHING, NOTHING, fold)


def absorb(wire: Wire, origin: int, ours: HostArray, out: HostArray, fold: Fold) -> Steps[None]:
    return combine(wire, None, ours, origin, ours, out, fold)
