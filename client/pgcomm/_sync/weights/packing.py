"""The buffers in which a bucket travels. Both ends derive the same ones from the sizes of its pieces."""

from collections.abc import Container, Sequence
from typing import NamedTuple

from pgcomm._sync import memory
from pgcomm._sync.memory import View
from pgcomm._sync.weights.blocks import aligned

SMALL = 64 * 1024  # on the host, copying such a piece costs less than a message of its own


class Packing(NamedTuple):
    buffers: list[View]  # flat bytes; on a GPU there is one
    places: list[View]  # of the pieces: each is the piece's own view, or lies in a buffer that is ours
    views: Sequence[View]

    async def pack(self) -> None:
        await memory.copy_in_turns((a, b) for a, b in zip(self.places, self.views, strict=True) if a is not b)

    async def unpack(self) -> None:
        await memory.copy_in_turns((b, a) for a, b in zip(self.places, self.views, strict=True) if a is not b)


def lay_out(device: str, views: Sequence[View], staged: Container[int] = ()) -> Packing:
    """The pieces at the positions `staged` do not travel from where they lie, even if they could."""
    buffers, places, together = [], list(views), []
    for at, view in enumerate(views):
        if len(views) > 1 and (device != "cpu" or view.data.nbytes < SMALL):
            together.append(at)
        elif view.owner.device == device and at not in staged and (own := view.as_bytes()):
            buffers.append(own)
        else:
            beside = None if device == "cpu" else view.owner
            buffers.append(View.scratch(view.data.nbytes, beside, zeroed=not view.is_plain()))
            places[at] = buffers[-1].slot(0, view)
    if together:
        nbytes, offset = sum([aligned(views[at].data.nbytes) for at in together]), 0
        buffers.append(View.scratch(nbytes, None if device == "cpu" else views[0].owner))
        for at in together:
            places[at] = buffers[-1].slot(offset, views[at])
            offset += aligned(views[at].data.nbytes)
    return Packing(buffers, places, views)
