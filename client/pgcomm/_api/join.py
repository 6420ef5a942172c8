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

    It waits until the group has formed, and also for a daemon that has not started yet. Cancelling
    withdraws the arrival.

    Args:
        url: The daemon's address, as `pgcomm://host:port`, `tcp://host:port`, `host:port` or `host`, with
            IPv6 in brackets. `pgcomms://` means TLS, and standbys follow after commas. The default is
            `PGCOMM_URL`, or else `127.0.0.1:29600`.
        job: The job's name. Jobs share nothing. The default is `PGCOMM_JOB`, or else the launcher's.
        name: The group's name. Groups with different names fail independently.
        rank: This process's rank in a fixed group. The default is the launcher's.
        size: The number of ranks in a fixed group. The default is the launcher's.
        min_size: With `max_size`, it makes the group elastic, and the daemon assigns the ranks.
        max_size: An elastic group first forms as soon as it has this many members.
        run_id: Processes with different ids never share a generation. The default is the launch's.
        token: For a daemon that has tokens. The default is `PGCOMM_TOKEN`.
        timeout: The seconds that each operation may take by default. `math.inf` waits for ever.
        join_timeout: The seconds that the join, and each regroup, may take.
        liveness: The seconds of silence after which this rank counts as dead.
        settle: An elastic group with `min_size` members first forms this long after the last arrival.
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
