"""One request to the daemon, on a connection of its own."""

from typing import Any

from pgcomm._base.settings import Target
from pgcomm._control.session import Session
from pgcomm._runtime.background import Task
from pgcomm._runtime.work import Work
from pgproto import messages as m


def ask_daemon(target: Target, request: m.Message, timeout: float) -> Work[Any]:
    """The reply's value. `timeout` is for connecting, and again for the answer."""

    async def ask() -> Any:
        session = Session(target)
        try:
            await session.open(timeout)
            return (await session.call(request, m.Ok, timeout)).value
        finally:
            await session.close()

    return Task(ask())
