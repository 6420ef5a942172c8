"""The `pgserver` command."""

import argparse
import asyncio
import logging
import resource
import signal
import sys
from collections.abc import Sequence

import uvloop

import pgproto
from pgproto.address import Address, is_loopback, parse_address
from pgproto.limits import DEFAULT_HOST, DEFAULT_PORT
from pgserver.core.access import Access
from pgserver.core.limits import Limits
from pgserver.service import StartError
from pgserver.services import SERVICES
from pgserver.shell import Shell, bind
from pgserver.tokens import read_tokens


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="pgserver", description="The daemon at which pgcomm ranks meet.")
    parser.add_argument("--version", action="version", version=f"pgserver {pgproto.__version__}")
    parser.add_argument(
        "--listen",
        metavar="HOST:PORT",
        default=f"{DEFAULT_HOST}:{DEFAULT_PORT}",
        help="where to listen; port 0 picks a free one (default: %(default)s)",
    )
    parser.add_argument("--token-file", metavar="FILE", help="admit only the tokens in this file")
    parser.add_argument(
        "--allow-anonymous", action="store_true", help="listen beyond loopback without tokens"
    )
    for service in SERVICES:
        service.add_flags(parser)
    options = parser.parse_args(argv)
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    try:
        uvloop.run(_serve(options, parse_address(options.listen)))
    except (StartError, ValueError) as error:
        print(f"pgserver: {error}", file=sys.stderr)
        return 1
    return 0


async def _serve(options: argparse.Namespace, address: Address) -> None:
    loop = asyncio.get_running_loop()
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, stop.set)
    access = Access(read_tokens(options.token_file) if options.token_file else None)
    listener = bind(address)
    bound, port = listener.getsockname()[:2]
    shell = Shell(Address(address.host, port), not is_loopback(bound), Limits(), access)
    shell.services = [service(shell, options) for service in SERVICES]
    for service in shell.services:
        await service.start()
    await shell.listen(listener)
    print(f"pgserver listening on {shell.address}", flush=True)
    await stop.wait()
    shell.close()
    for service in shell.services:
        await service.stop()
