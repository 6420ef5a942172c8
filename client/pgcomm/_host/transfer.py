"""The one way in which a collective moves data: to one peer and from one peer, together."""

import numpy as np

from pgcomm._arrays import HostArray
from pgcomm._host.reductions import Fold
from pgcomm._links.link import BYTE, CHUNK
from pgcomm._links.wire import Wire
from pgcomm._steps import Steps

NOTHING = np.empty(0, BYTE)
_WORTH_A_PAUSE = 16 * 1024


def transfer(
    wire: Wire,
    to: int | None,
    data: HostArray,
    origin: int | None,
    out: HostArray,
    fold: Fold | None = None,
    ours: HostArray = NOTHING,
    ours_first: bool = True,
) -> Steps[None]:
    """Send `data` and receive into `out`; a peer that is None leaves that half out.

    With `fold`, `out` gets `ours` combined with what arrives, straight from the link, and may be `data`
    itself. An empty array is still a message, so that the stamps are compared.
    """
    links, stamp = wire.links, wire.stamp
    outgoing = None if to is None else links.get(to) or (yield from wire.opened(to))
    incoming = None if origin is None else links.get(origin) or (yield from wire.opened(origin))
    stuck = (outgoing, incoming)
    step = CHUNK // (out if to is None else data).itemsize
    sent = received = 0
    while True:
        before = sent + received
        if outgoing is not None and outgoing.put(
            stamp, data if data.size <= step else data[sent : sent + step]
        ):
            sent += step
            if sent >= data.size:
                outgoing = None
        if incoming is not None:
            whole = out.size <= step
            piece = out if whole else out[received : received + step]
            if fold is None:
                arrived = incoming.take_into(stamp, piece)
            else:
                theirs = incoming.take(stamp, out.dtype)
                arrived = False
                if theirs is not None and (outgoing is None or received < sent):  # never over unsent data
                    mine = ours if whole else ours[received : received + step]
                    if ours_first:
                        fold(mine, theirs, piece)
                    else:
                        fold(theirs, mine, piece)
                    incoming.release()
                    arrived = True
            if arrived:
                received += step
                if received >= out.size:
                    incoming = None
        large = data.nbytes + out.nbytes > _WORTH_A_PAUSE
        if outgoing is None and incoming is None:
            if large:
                yield
            return
        yield None if large and sent + received > before else stuck


def send(wire: Wire, to: int, data: HostArray) -> Steps[None]:
    return transfer(wire, to, data, None, NOTHING)


def receive(
    wire: Wire, origin: int, out: HostArray, fold: Fold | None = None, ours: HostArray = NOTHING
) -> Steps[None]:
    return transfer(wire, None, NOTHING, origin, out, fold, ours)
