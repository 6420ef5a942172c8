"""The `pgserver` command."""

import argparse
import asyncio
import contextlib
import gc
import logging
import os
import resource
import signal
import sys
from collections.abc import Sequence

import uvloop

from pgproto.address import Address, TlsAddress, is_loopback
from pgproto.text import printable
from pgserver.cli import backup, logs
from pgserver.cli.collector import Collector
from pgserver.cli.flags import parse_flags
from pgserver.cli.services import SERVICES, STORAGES
from pgserver.cli.tokens import read_tokens
from pgserver.core.access import Access
from pgserver.errors import StartError
from pgserver.net import tls
from pgserver.net.listener import bind
from pgserver.persistence.storage import Storage
from pgserver.server import Server

log = logging.getLogger("pgserver")


def main(argv: Sequence[str] | None = None) -> int:
    options = parse_flags(sys.argv[1:] if argv is None else argv, os.environ)
    logs.set_up(options.log_format, options.log_level)
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    gc.freeze()
    sys.setswitchinterval(0.0002)  # storage's thread needs the GIL for a moment, several times a commit
    try:
        uvloop.run(backup.run(options, _storage(options)) if backup.wanted(options) else _serve(options))
    except StartError as error:
        if options.log_format == "text":
            print(f"pgserver: {printable(str(error))}", file=sys.stderr)
        else:
            log.error("%s", error)
        return 1
    return 0


async def _serve(options: argparse.Namespace) -> None:
    loop, serving = asyncio.get_running_loop(), asyncio.current_task()
    assert serving is not None

    def stop() -> None:
        if not serving.cancelling():
            serving.cancel()

    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, stop)
    with contextlib.suppress(asyncio.CancelledError):
        async with contextlib.AsyncExitStack() as clean_up:
            await _run(options, clean_up)
    if serving.cancelling():
        log.info("stopped")


async def _run(options: argparse.Namespace, clean_up: contextlib.AsyncExitStack) -> None:
    loop = asyncio.get_running_loop()
    tokens = read_tokens(options.token_file) if options.token_file else None
    access = Access(tokens, owner=None if tokens or options.allow_anonymous else os.geteuid())
    context = tls.load_context(options.tls_cert, options.tls_key) if options.tls_cert else None
    if options.listen.tls and context is None:
        raise StartError(f"to listen on {options.listen}, give --tls-cert")
    listener = bind(options.listen)
    bound, port = listener.getsockname()[:2]
    if access.owner is not None and not is_loopback(bound):
        raise StartError(
            f"anybody who can reach {options.listen} could read and change every job: "
            "give --token-file, or --allow-anonymous if the network is trusted"
        )
    if (storage := _storage(options)) is not None:
        clean_up.push_async_callback(storage.close)
    address = (Address if context is None else TlsAddress)(options.listen.host, port)
    server = Server(address, not is_loopback(bound), options.limits, access, storage)
    server.tls = context
    loop.add_signal_handler(signal.SIGHUP, _reload, server, options)

    committing: asyncio.Future[None] = loop.create_future()
    if server.committer is not None and storage is not None:
        committing = loop.create_task(server.committer.run())
        clean_up.push_async_callback(_cancel, committing)
        if not storage.shared:  # a standby listens while it waits
            loading = loop.create_task(server.committer.loaded.wait())
            await asyncio.wait([committing, loading], return_when=asyncio.FIRST_COMPLETED)
        if committing.done():
            committing.result()
    for service in [kind(server, options) for kind in SERVICES]:
        await service.start()
        clean_up.push_async_callback(service.stop)
    clean_up.callback(server.close)
    collector = Collector(lambda: server.daemon.context.memory.count())
    clean_up.push_async_callback(_cancel, loop.create_task(collector.run()))
    await server.listen(listener)
    if storage is None:
        log.info("there is no --state: this daemon keeps nothing, and a restart ends its jobs")
    print(f"pgserver listening on {server.address}", flush=True)
    await committing


def _storage(options: argparse.Namespace) -> Storage | None:
    chosen = [storage for kind in STORAGES if (storage := kind.from_options(options)) is not None]
    if len(chosen) > 1:
        raise StartError(f"choose between {chosen[0]} and {chosen[1]}")
    return chosen[0] if chosen else None


async def _cancel(task: asyncio.Future[None]) -> None:
    task.cancel()
    await asyncio.wait([task])


def _reload(server: Server, options: argparse.Namespace) -> None:
    try:
        tokens = read_tokens(options.token_file) if options.token_file else None
        context = tls.load_context(options.tls_cert, options.tls_key) if options.tls_cert else None
    except StartError as error:
        log.error("%s. Nothing was reloaded", error)
        return
    server.access.tokens, server.tls = tokens, context
    server.daemon.review_rights()
    server.flush()
    log.info("reloaded %d tokens%s", len(tokens or ()), "" if context is None else " and the TLS certificate")
