"""Several hosts on this machine with a slow network between them, for kernels with or without netem.

Each host is a network namespace whose only way out is a TUN device. One process carries the IP packets
between those devices as a switch would: a packet queues for the sender's port, travels for `delay`
seconds, and queues for the receiver's port. TCP's own windows and acknowledgements see all of that.
"""

import contextlib
import ctypes
import fcntl
import heapq
import itertools
import multiprocessing
import os
import select
import shutil
import socket
import struct
import subprocess
import time
import uuid
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import NamedTuple

MTU = 16_000  # large packets keep the switch's own work small
_TUNSETIFF, _IFF_TUN, _IFF_NO_PI = 0x400454CA, 0x0001, 0x1000


class Host(NamedTuple):
    namespace: str
    address: str

    @property
    def prefix(self) -> list[str]:
        """Goes before a command, to run it there."""
        return ["ip", "netns", "exec", self.namespace]


def available() -> bool:
    tools = all(shutil.which(tool) for tool in ("ip", "unshare")) and os.path.exists("/dev/net/tun")
    return tools and os.geteuid() == 0 and subprocess.run(["unshare", "--net", "true"]).returncode == 0


@contextlib.contextmanager
def delayed_network(count: int, delay: float, rate: float) -> Iterator[list[Host]]:
    """`delay` is in seconds one way, and `rate` in bytes a second for each port and direction."""
    name = f"pgcomm-{uuid.uuid4().hex[:8]}"
    hosts = [Host(f"{name}-{index}", f"10.78.0.{index + 1}") for index in range(count)]
    with contextlib.ExitStack() as stack:
        for host in hosts:
            subprocess.run(["ip", "netns", "add", host.namespace], check=True)
            stack.callback(subprocess.run, ["ip", "netns", "delete", host.namespace])
        context = multiprocessing.get_context("spawn")
        ours, theirs = context.Pipe()
        stack.enter_context(ours)
        with theirs:
            switch = context.Process(target=_run_switch, args=(hosts, delay, rate, theirs))
            switch.start()
        stack.callback(switch.join)
        stack.callback(switch.kill)
        assert ours.poll(60), "the switch did not start"
        ours.recv()
        yield hosts


def _plug_in(host: Host) -> int:
    """Move this process into the host's namespace, and make its device there."""
    with open(f"/run/netns/{host.namespace}") as file:
        if ctypes.CDLL(None, use_errno=True).setns(file.fileno(), 0):
            raise OSError(ctypes.get_errno(), f"cannot enter {host.namespace}")
    device = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    fcntl.ioctl(device, _TUNSETIFF, struct.pack("16sH22x", b"eth0", _IFF_TUN | _IFF_NO_PI))
    commands = f"""
        address add {host.address}/24 dev eth0
        link set eth0 mtu {MTU} txqueuelen 10000 up
        link set lo up
    """
    subprocess.run(["ip", "-netns", host.namespace, "-batch", "-"], input=commands, text=True, check=True)
    return device


def _run_switch(hosts: list[Host], delay: float, rate: float, owner: Connection) -> None:
    ports = {socket.inet_aton(host.address): _plug_in(host) for host in hosts}
    watched = [*ports.values(), owner.fileno()]
    sent_until, received_until = dict.fromkeys(watched, 0.0), dict.fromkeys(watched, 0.0)
    # When it is due, a tie-breaker, whether it has been through the receiver's queue, that port, the packet.
    flying: list[tuple[float, int, bool, int, bytes]] = []
    order = itertools.count()
    owner.send(None)
    while True:
        patience = max(flying[0][0] - time.monotonic(), 0) if flying else None
        readable = select.select(watched, [], [], patience)[0]
        if owner.fileno() in readable:  # it has gone
            return
        now = time.monotonic()
        for source in readable:
            packet = os.read(source, MTU)
            if packet[0] >> 4 == 4 and (port := ports.get(packet[16:20])) is not None:
                start = max(now, sent_until[source])
                sent_until[source] = start + len(packet) / rate
                heapq.heappush(flying, (start + delay, next(order), False, port, packet))
        while flying and flying[0][0] <= now:
            due, number, queued, port, packet = heapq.heappop(flying)
            if queued:
                os.write(port, packet)
            else:
                received_until[port] = max(due, received_until[port]) + len(packet) / rate
                heapq.heappush(flying, (received_until[port], number, True, port, packet))
