"""Joining a group."""

import asyncio

from pgcomm._api.group import Group
from pgcomm._api.scope import Scope
from pgcomm._base import launchers, settings
from pgcomm._base.settings import integer, seconds, short_name, text
from pgcomm._membership.membership import Membership, Terms
from pgcomm._runtime.background import Opening
from pgcomm._transport.listener import transport_setting


def join(
    url: str | None = None,
    *,
    job: str | None = None,
    name: str = "world",
    rank: int | None = None,
    size: int | None = None,
    min_size: int | None = None,
    max_size: int | None = None,
    run_id: str | None = None,
    token: str | None = None,
    timeout: float = settings.TIMEOUT,
    join_timeout: float = settings.JOIN_TIMEOUT,
    liveness: float = settings.LIVENESS,
    settle: float = 1.0,
) -> Opening[Group]:
    """Join a group: `await join(...)`, or `async with join(...) as g`, which closes the latest generation.

    A fixed group has `rank` and `size`, by default the launcher's. With `min_size` and `max_size` it is
    elastic: the daemon assigns the ranks, and it first forms at `max_size`, or `settle` seconds after the
    last arrival. Processes with different `run_id` never share a generation. `timeout` is each operation's
    default, and a rank that is silent for `liveness` seconds is dead. Cancelling withdraws the arrival.
    """
    if min_size is None and max_size is None:
        rank, size = launchers.rank_and_size(rank, size)
        rank, least = integer(rank, "rank"), integer(size, "size")
        most, run_id = least, launchers.run_id() if run_id is None else run_id
        if not 0 <= rank < least:
            raise ValueError(f"rank is {rank} and size is {size}: it needs 0 <= rank < size")
    elif rank is not None or size is not None or min_size is None or max_size is None:
        raise ValueError("pass either rank and size, or for an elastic group both min_size and max_size")
    else:
        least, most = integer(min_size, "min_size"), integer(max_size, "max_size")
        run_id = launchers.elastic_run_id(job) if run_id is None else run_id
        if not 1 <= least <= most:
            raise ValueError(
                f"min_size is {least} and max_size is {most}: it needs 1 <= min_size <= max_size"
            )
    target = settings.target(url, job, token, liveness)
    terms = Terms(
        short_name(name, "name"),
        rank,
        least,
        most,
        None if run_id is None else text(run_id, "run_id"),
        seconds(settle, "settle"),
        seconds(timeout, "timeout"),
        seconds(join_timeout, "join_timeout"),
    )
    return join_on(target, terms)


def join_on(target: settings.Target, terms: Terms) -> Opening[Group]:
    transport_setting()
    caller_loop = asyncio._get_running_loop()

    async def enter() -> Group:
        membership = Membership(target, terms, caller_loop)
        return Group(Scope(membership, await membership.join()))

    return Opening(enter())
