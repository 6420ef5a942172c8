"""The options of every command that asks a running daemon."""

import argparse

from pgcomm._cli._options import seconds


def add_daemon_options(parser: argparse.ArgumentParser) -> None:
    """There is none for the token, which would show in the process list."""
    parser.add_argument("--url", help="the daemon's address (default: PGCOMM_URL, else this host's)")
    parser.add_argument(
        "--timeout",
        type=seconds,
        default=3.0,
        metavar="SECONDS",
        help="how long to wait for the daemon (default: %(default)g)",
    )
    parser.epilog = "If the daemon asks for a token, set PGCOMM_TOKEN."
