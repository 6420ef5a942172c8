"""Setting a communicator up: its ranks are checked, and its id relayed, through the generation's store."""

import hashlib
import math
import os
import socket
from collections.abc import Sequence
from typing import NamedTuple

import msgpack

from pgcomm._backends.gpu import driver
from pgcomm._backends.gpu.communicators import Route
from pgcomm._backends.gpu.library import load_nccl, nccl_version_text
from pgcomm._backends.gpu.owner import Owner
from pgcomm._base.log import log
from pgcomm._control.store import Store
from pgcomm._runtime.work import unlogged
from pgproto.text import name_ranks, printable


class Unfit(Exception):
    """NCCL would refuse these ranks. The message names them, and the remedy."""


class Seat(NamedTuple):
    """Where one rank would sit in a communicator."""

    rank: int  # in the joined group
    host: str
    nccl_host: str  # NCCL lets two ranks use one GPU if it takes them to be on different hosts
    may_share: bool
    device: int
    bus: str
    uuid: str
    name: str
    nccl: int

    def __str__(self) -> str:
        return f"rank {self.rank} (GPU {self.device} of {printable(self.host)})"


def _seat(rank: int, device: int) -> Seat:
    host = socket.gethostname()
    return Seat(
        rank,
        host,
        os.environ.get("NCCL_HOSTID", host),
        os.environ.get("NCCL_MULTI_RANK_GPU_ENABLE", "0") != "0",
        device,
        driver.device_bus(device),
        driver.device_uuid(device),
        driver.device_name(device),
        load_nccl().get_version(),
    )


def objection(seats: Sequence[Seat]) -> str | None:
    """NCCL would say the same, but without names, and on some ranks only."""
    first = seats[0]
    taken: dict[tuple[str, str], Seat] = {}
    for seat in seats:
        if seat.nccl != first.nccl:
            one, another = nccl_version_text(first.nccl), nccl_version_text(seat.nccl)
            return f"{first} has NCCL {one} and {seat} has {another}: install the same version everywhere"
        other = taken.setdefault((seat.nccl_host, seat.bus), seat)
        if other is not seat and not (seat.may_share and other.may_share):
            what = "the same GPU" if seat.uuid == other.uuid else "MIG slices of the same GPU"
            return (
                f"{other} and {seat} use {what}, which NCCL refuses: give each rank its own, "
                "such as GPU number LOCAL_RANK"
            )
    return None


async def set_up(
    store: Store, owner: Owner, user: str, ranks: Sequence[int], devices: Sequence[int], index: int
) -> Route:
    """All of `ranks` call this once for each user and these devices.

    The first reads every seat, and the others only its answer. The id comes last, when everybody is there
    and fit: one that is never used leaks a thread and a socket.
    """
    key = hashlib.blake2b(repr((user, list(ranks), list(devices))).encode(), digest_size=16).hexdigest()
    seat = await owner.call(lambda: _seat(ranks[index], devices[index]))
    await unlogged(store.set(f"{key}/{index}", msgpack.packb(seat), timeout=math.inf))
    if index == 0:
        posted = await unlogged(store.multi_get([f"{key}/{each}" for each in range(len(ranks))], math.inf))
        refusal = objection([Seat(*msgpack.unpackb(each)) for each in posted])
        made = None if refusal else await owner.call(load_nccl().get_unique_id)
        await unlogged(store.set(key, msgpack.packb([refusal, made]), timeout=math.inf))
    refusal, unique_id = msgpack.unpackb(await unlogged(store.get(key, math.inf)))
    if refusal:
        raise Unfit(refusal)
    log.info(
        "making an NCCL communicator for %s: rank=%d, nccl=%s, device=%d, gpu=%s, uuid=%s",
        name_ranks(ranks),
        seat.rank,
        nccl_version_text(seat.nccl),
        seat.device,
        seat.name,
        seat.uuid,
    )
    return Route(len(ranks), index, unique_id)
