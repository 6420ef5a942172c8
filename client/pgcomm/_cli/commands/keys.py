"""`pgcomm keys`: read and change a job's store."""

import argparse
import json
import os
import sys
from collections.abc import Callable, Coroutine
from typing import Any

from pgcomm._cli.options import Subparsers, add_daemon_options, seconds
from pgcomm._control.store import Store, connect
from pgproto.text import printable

_Action = Callable[[Store, argparse.Namespace], Coroutine[Any, Any, None]]


def register(subparsers: Subparsers) -> None:
    parser = subparsers.add_parser("keys", help="list, read, set or delete a job's keys")
    actions = parser.add_subparsers(title="actions", metavar="ACTION", required=True)

    def add_action(name: str, action: _Action, summary: str) -> argparse.ArgumentParser:
        command = actions.add_parser(name, help=summary, description=summary)
        command.add_argument("--job", metavar="NAME", help="the job (default: PGCOMM_JOB)")
        add_daemon_options(command)
        command.set_defaults(run=run, action=action)
        return command

    listing = add_action("list", _list, "list keys in order")
    listing.add_argument("prefix", nargs="?", default="", help="only the keys that start with this")
    listing.add_argument("--json", action="store_true", help="print JSON, which keeps any name exact")
    add_action("get", _get, "print a value: its exact bytes, unless to a terminal").add_argument("key")
    setting = add_action("set", _set, "set a key")
    setting.add_argument("key")
    setting.add_argument("value", help="the value, or - to take it from standard input")
    setting.add_argument("--ttl", type=seconds, metavar="SECONDS", help="let the key expire after this long")
    add_action("delete", _delete, "delete a key").add_argument("key")


async def run(args: argparse.Namespace) -> None:
    async with connect(args.url, job=args.job, timeout=args.timeout) as store:
        await args.action(store, args)


async def _list(store: Store, args: argparse.Namespace) -> None:
    keys = await store.keys(args.prefix)
    for line in [json.dumps(keys)] if args.json else map(printable, keys):
        print(line)


async def _get(store: Store, args: argparse.Namespace) -> None:
    value = await store.peek(args.key)
    if value is None:
        raise _absent(args.key)
    if sys.stdout.isatty():
        for line in value.decode(errors="backslashreplace").removesuffix("\n").split("\n"):
            print(printable(line, len(line)))
    else:
        sys.stdout.buffer.write(value)


async def _set(store: Store, args: argparse.Namespace) -> None:
    value = sys.stdin.buffer.read() if args.value == "-" else os.fsencode(args.value)
    await store.set(args.key, value, args.ttl)


async def _delete(store: Store, args: argparse.Namespace) -> None:
    if not await store.delete(args.key):
        raise _absent(args.key)


def _absent(key: str) -> ValueError:
    return ValueError(f"this job has no key {key!r}")
