"""`pgcomm run`: start a program once for each rank."""

import argparse
import os
import secrets
import sys
from pathlib import Path

from pgcomm._base import launchers
from pgcomm._cli.launcher.supervisor import GRACE, GRACE_AFTER_SIGTERM, Launch, supervise, unique_job_name
from pgcomm._cli.options import Subparsers, at_least, seconds


def register(subparsers: Subparsers) -> None:
    parser = subparsers.add_parser(
        "run",
        help="start a program once for each rank",
        description="Start a program once for each rank. When one fails, stop the rest and show why.",
        usage="%(prog)s -n N [options] (script.py | -m module) [args]",
        allow_abbrev=False,  # or the program's own options could be taken for ours
    )
    add = parser.add_argument
    add("-n", dest="ranks", type=at_least(1), required=True, metavar="N", help="ranks to start on this host")
    add("-m", dest="is_module", action="store_true", help="run a module, as `python -m` does")
    add("--url", help="the daemon's address (default: PGCOMM_URL, else start a private daemon)")
    add("--job", metavar="NAME", help="the job's name (default: PGCOMM_JOB, else a new name)")
    add("--nodes", type=at_least(1), default=1, metavar="N", help="hosts that each run this command")
    add(
        "--node-rank",
        type=at_least(0),
        metavar="I",
        help="this host's number, from 0 (default: its rank under srun, mpiexec or Kubernetes)",
    )
    add(
        "--max-restarts",
        type=at_least(0),
        default=0,
        metavar="N",
        help="start each failed rank again up to N times, while the others keep running",
    )
    add(
        "--grace",
        type=seconds,
        metavar="SECONDS",
        help="how long a rank gets to stop before it is killed "
        f"(default: {GRACE:g}, or {GRACE_AFTER_SIGTERM:g} when this command gets SIGTERM)",
    )
    add("--trace", metavar="FILE", help="write a timeline of this host's ranks, for ui.perfetto.dev")
    add("program", nargs=argparse.REMAINDER, help="the script or module, and its arguments")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    program = args.program[1:] if args.program[:1] == ["--"] else args.program
    if not program:
        raise ValueError("nothing to run: name a script, or a module after -m")
    if not args.is_module and not os.path.exists(program[0]):
        raise ValueError(f"there is no script {program[0]!r} (for a module, use -m)")
    url = args.url or os.environ.get("PGCOMM_URL") or None
    job = args.job or os.environ.get("PGCOMM_JOB")

    if args.nodes == 1:
        job = job or unique_job_name(program[0] if args.is_module else Path(program[0]).stem)
        run_id: str | None = os.environ.get("PGCOMM_RUN_ID") or secrets.token_hex(8)
    else:
        # Nothing made up here would be the same on the other hosts.
        if url is None:
            raise ValueError("--nodes needs a daemon that all hosts reach: start pgserver and pass --url")
        try:
            job = launchers.job_name(job or None)
        except ValueError:
            raise ValueError("--nodes needs the same job name on all hosts: pass --job") from None
        run_id = launchers.run_id()

    first_rank = _node_rank(args.node_rank, args.nodes) * args.ranks
    launch = Launch(
        command=[sys.executable, "-u", "-m" if args.is_module else "--", *program],
        job=job,
        ranks=range(first_rank, first_rank + args.ranks),
        size=args.nodes * args.ranks,
        url=url,
        variables={"PGCOMM_RUN_ID": run_id} if run_id else {},
        max_restarts=args.max_restarts,
        grace=args.grace,
        trace=args.trace,
    )
    return supervise(launch, "pgcomm run")


def _node_rank(given: int | None, nodes: int) -> int:
    if given is not None:
        if given >= nodes:
            raise ValueError(f"--node-rank {given} must be less than --nodes {nodes}")
        return given
    if nodes == 1:
        return 0
    try:
        return launchers.rank_and_size(None, nodes)[0]
    except ValueError:
        raise ValueError(f"--nodes {nodes} needs --node-rank, from 0 to {nodes - 1}") from None
