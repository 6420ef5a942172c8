"""Catches two tasks whose collectives of one shape meet each other's, because their order differs by rank.

The core compares the functions of the calling tasks. That they differ is no fault by itself, since ranks may
run different programs. It is one if each of two ranks also has a task that runs the other's function.
"""

import asyncio
import os
import socket
from collections.abc import Callable
from typing import Any

from pgcomm._base.signature import describe_site
from pgcomm._runtime.operation import Operation, function_of
from pgcomm._runtime.steps import Disagreement, Steps

_FIELD = "calling task"


def compare_tasks(operation: Operation[Any], all_gather: Callable[[Any], Steps[list[Any]]]) -> Steps[None]:
    """All ranks do this in the same operation, and come to the same conclusion."""
    lane, task, origins = operation.lane, operation.task, operation.doubtful_origins
    loop = task and [socket.gethostname(), os.getpid(), id(task.get_loop())]
    callers = yield from all_gather(task and [function_of(task), describe_site(*operation.site), loop])
    others = asyncio.all_tasks(task.get_loop()) if task else set()
    if sum(each is not None and each[2] == loop for each in callers) > 1:
        # Ranks that share a loop cannot tell their tasks from each other's, until those call.
        others = {each.task for each in lane.driver.core.pending() if each.lane is lane and each.task}
    running = set(map(function_of, others))
    first_rank = {each[0]: rank for rank, each in reversed(list(enumerate(callers))) if each}
    rivals = yield from all_gather(sorted(running.intersection(first_rank)))
    claims = {(each[0], rival): rank for rank, each in enumerate(callers) for rival in rivals[rank]}
    for (ours, theirs), rank in claims.items():
        if ours != theirs and (peer := claims.get((theirs, ours))) is not None:
            sides = [
                (operation.signature.fields | {_FIELD: f"{callers[each][0]}()"}, callers[each][1])
                for each in (rank, peer)
            ]
            if lane.rank == rank:
                raise Disagreement(lane.ranks[peer], *sides)
            while True:  # until that rank has brought the verdict
                yield ()
    lane.trust(origins)
