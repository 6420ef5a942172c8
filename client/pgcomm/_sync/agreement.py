"""Turns a difference between ranks into one `MismatchError` on all of them."""

import contextlib
import hashlib
from collections.abc import Sequence
from typing import NoReturn

from pgcomm._api.group import Group
from pgcomm._base.errors import GroupError, MismatchError
from pgcomm._sync.procedure import label
from pgproto.text import name_ranks, printable

SHOWN = 8


async def raise_mismatch(group: Group, headline: str, field: str, values: Sequence[str]) -> NoReturn:
    """All ranks call it alike, with each rank's value in words. It ends the generation."""
    parties: dict[str, list[int]] = {}
    for rank, value in enumerate(values):
        parties.setdefault(value, []).append(rank)
    ordered = sorted(parties.items(), key=lambda party: -len(party[1]))
    lines = [f"  {name_ranks(ranks)}: {printable(value)}" for value, ranks in ordered[:SHOWN]]
    tie = len(ordered[0][1]) == len(ordered[1][1])
    at_fault = [rank for _, ranks in ordered[0 if tie else 1 :] for rank in ranks]

    # Barriers with different labels are a mismatch to the daemon too, and the label says why in its status.
    ours = values[group.rank]
    digest = hashlib.blake2b(ours.encode(), digest_size=4).hexdigest()
    with contextlib.suppress(GroupError):
        await group.barrier(label=label(f"[{digest}] {headline}: {ours}"))

    joined = group.ranks
    raise MismatchError(
        "\n".join([f"{printable(headline)}:", *lines]),
        [joined[rank] for rank in at_fault],
        field=field,
        values={joined[rank]: value for rank, value in enumerate(values)},
    )
