"""Asks the daemon that the user has named, or else all of that user's on this host."""

import asyncio
import os
import re
import socket
import sys
from pathlib import Path
from typing import Any

from pgcomm._base.settings import Target, daemon_target
from pgcomm._control.ask import ask_daemon
from pgcomm.errors import Error, ServerError
from pgproto import messages as m
from pgproto.private import name_prefix, user_at
from pgproto.text import printable

Status = dict[str, Any]


async def statuses(url: str | None, query: m.Status, timeout: float) -> list[tuple[Target, Status]]:
    """It raises only if no daemon answers. Why others did not is printed."""
    usual = daemon_target(url, None)
    names = [] if url is not None or os.environ.get("PGCOMM_URL") else _private_daemons()

    async def ask(name: str | None) -> tuple[Target, Status] | Error | None:
        try:
            target = usual if name is None else await _visit(name, timeout)
            return None if target is None else (target, await ask_daemon(target, query, timeout))
        except Error as error:
            return error

    outcomes = await asyncio.gather(*map(ask, names))
    if not any(outcomes) or _is_listening(usual):
        outcomes.append(await ask(None))
    answers = [each for each in outcomes if isinstance(each, tuple)]
    errors = [each for each in outcomes if isinstance(each, Error)]
    for error in errors[0 if answers else 1 :]:
        print(f"pgcomm: {printable(str(error))}", file=sys.stderr)
    if not answers:
        raise errors[0]
    return answers


def _private_daemons() -> list[str]:
    try:
        sockets = Path("/proc/net/unix").read_text(errors="replace")
    except OSError:
        return []
    return sorted(set(re.findall(rf" @({name_prefix(os.geteuid())}[0-9a-f]+)$", sockets, re.MULTILINE)))


async def _visit(name: str, timeout: float) -> Target | None:
    """None if it has gone meanwhile, or is another user's."""
    loop = asyncio.get_running_loop()
    with socket.socket(socket.AF_UNIX) as sock:
        sock.setblocking(False)
        try:
            sock.connect(f"\0{name}")
            if user_at(sock) != os.geteuid():
                return None
            async with asyncio.timeout(max(timeout, 0.5)):
                url, _, token = (await loop.sock_recv(sock, 4096)).decode().partition("\n")
        except TimeoutError:
            raise ServerError("a private daemon does not answer: its job may be suspended") from None
        except OSError:
            return None
    return daemon_target(url, token) if url else None


def _is_listening(target: Target) -> bool:
    """A client would keep trying, in case the daemon is about to start."""
    try:
        socket.create_connection(target.addresses[0], timeout=1).close()
    except OSError:
        return False
    return True
