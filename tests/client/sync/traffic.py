"""What the kernel has counted on this process's open TCP connections."""

import asyncio
import contextlib
import os
import socket
import struct

OVER_TCP = {"PGCOMM_TRANSPORT": "tcp"}


def tcp_bytes():
    """Sent and received."""
    sent = received = 0
    for number in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            if os.readlink(f"/proc/self/fd/{number}").startswith("socket:"):
                with socket.socket(fileno=os.dup(number)) as sock:
                    info = sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 136)
                acknowledged, arrived = struct.unpack_from("QQ", info, 120)
                sent, received = sent + acknowledged, received + arrived
    return sent, received


@contextlib.contextmanager
def counting():
    """Gives a list that is filled at the end, with the bytes sent and received meanwhile."""
    counts, before = [], tcp_bytes()
    yield counts
    counts += [now - then for now, then in zip(tcp_bytes(), before, strict=True)]


async def exchange(publisher, updates, state, into=None, strict=True, **options):
    """A push and its reception in one process. Gives the report, and the arrays or the error."""

    async def receive():
        return await (await anext(updates)).receive(into, strict=strict)

    receiving = asyncio.create_task(receive())
    report = await publisher.push(state, **options)
    return report, (await asyncio.gather(receiving, return_exceptions=True))[0]
