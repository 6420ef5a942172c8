"""Asks the daemon what its jobs are doing."""

from typing import Any

from pgcomm._background import Task
from pgcomm._session import Session
from pgcomm._settings import Target
from pgcomm._work import Work
from pgproto import messages as m


def fetch_status(target: Target, job: str | None, timeout: float, stacks: bool = False) -> Work[Any]:
    """The status of one job, or of all. `timeout` is for connecting, and again for the answer."""

    async def ask() -> Any:
        session = Session(target)
        try:
            await session.open(timeout)
            return (await session.call(m.Status(job, stacks), m.Ok, timeout)).value
        finally:
            await session.close()

    return Task(ask())
