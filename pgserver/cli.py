"""The `pgserver` command."""

import argparse
import asyncio
import logging
import os
import resource
import signal
import socket
import sys
from collections.abc import Sequence

import uvloop

import pgproto
from pgproto.address import Address, is_loopback, parse_address
from pgproto.limits import DEFAULT_HOST, DEFAULT_PORT
from pgserver.shell import Connection, Shell


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="pgserver", description="The daemon at which pgcomm ranks meet.")
    parser.add_argument("--version", action="version", version=f"pgserver {pgproto.__version__}")
    parser.add_argument(
        "--listen",
        metavar="HOST:PORT",
        default=f"{DEFAULT_HOST}:{DEFAULT_PORT}",
        help="where to listen; port 0 picks a free one (default: %(default)s)",
    )
    options = parser.parse_args(argv)
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    try:
        address = parse_address(options.listen)
        listener = _bind(address)
    except ValueError as error:
        print(f"pgserver: {error}", file=sys.stderr)
        return 2
    except OSError as error:
        print(f"pgserver: cannot listen on {address}: {error.strerror}; change --listen", file=sys.stderr)
        return 1
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    uvloop.run(_serve(listener, address.host))
    return 0


def _bind(address: Address) -> socket.socket:
    family, _, _, _, where = socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)[0]
    try:
        return socket.create_server(where, family=family, dualstack_ipv6=where[0] == "::")
    except OSError as error:
        raise OSError(error.errno, os.strerror(error.errno or 0)) from None


async def _serve(listener: socket.socket, host: str) -> None:
    loop = asyncio.get_running_loop()
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, stop.set)
    bound, port = listener.getsockname()[:2]
    shell = Shell(public=not is_loopback(bound))
    server = await loop.create_server(lambda: Connection(shell), sock=listener, backlog=socket.SOMAXCONN)
    print(f"pgserver listening on {Address(host, port)}", flush=True)
    await stop.wait()
    server.close()
    shell.close()
