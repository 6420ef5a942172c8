"""`pgcomm jobs`: list the daemon's jobs, or delete some."""

import argparse
import json
from typing import Any

from pgcomm._base.settings import daemon_target, text
from pgcomm._cli.commands.readable import count, span, table
from pgcomm._cli.options import Subparsers, add_daemon_options
from pgcomm._control.ask import ask_daemon
from pgproto import messages as m
from pgproto.text import printable


def register(subparsers: Subparsers) -> None:
    parser = subparsers.add_parser("jobs", help="list or delete the daemon's jobs")
    actions = parser.add_subparsers(title="actions", metavar="ACTION", required=True)

    listing = actions.add_parser("list", help="list the jobs that the token is valid for")
    listing.add_argument("--json", action="store_true", help="print JSON")
    add_daemon_options(listing)
    listing.set_defaults(run=list_jobs)

    deleting = actions.add_parser("delete", help="delete jobs with their keys and groups; for admins")
    deleting.add_argument("names", nargs="+", metavar="NAME")
    deleting.add_argument("--force", action="store_true", help="also if clients are connected; they fail")
    add_daemon_options(deleting)
    deleting.set_defaults(run=delete_jobs)


async def list_jobs(args: argparse.Namespace) -> None:
    jobs = await ask_daemon(daemon_target(args.url, None), m.ListJobs(), args.timeout)
    if args.json:
        print(json.dumps(jobs))
    else:
        heading = ["JOB", "CLIENTS", "GROUPS", "KEYS", "BYTES", "EXPIRES IN"]
        print(*table([heading, *map(_row, jobs)]), sep="\n")


def _row(job: dict[str, Any]) -> list[str]:
    numbers = [str(job[name]) for name in ("clients", "groups", "keys", "bytes")]
    return [job["name"], *numbers, "-" if job["expires_in"] is None else span(job["expires_in"])]


async def delete_jobs(args: argparse.Namespace) -> None:
    target = daemon_target(args.url, None)
    names = dict.fromkeys(text(name, "a job's name") for name in args.names)
    clients = {job["name"]: job["clients"] for job in await ask_daemon(target, m.ListJobs(), args.timeout)}
    for name in names:
        if name not in clients:
            raise ValueError(f"the daemon has no job {name!r} that this token may see. Nothing was deleted")
        if clients[name] and not args.force:
            in_use = f"job {name!r} has {count(clients[name], 'client')} connected"
            raise ValueError(f"{in_use}: stop it first, or pass --force. Nothing was deleted")
    for name in names:
        await ask_daemon(target, m.DeleteJob(name), args.timeout)
        print(f"deleted job {printable(name)}")
