"""The daemon's flags, each of which can also be given as an environment variable."""

import argparse
import dataclasses
import math
import re
from collections.abc import Mapping, Sequence

import pgproto
from pgproto.address import Address, parse_address
from pgproto.limits import DEFAULT_HOST, DEFAULT_PORT
from pgserver.cli import backup, logs, machine
from pgserver.cli.services import SERVICES, STORAGES
from pgserver.core.limits import Limits

_UNITS = {"": 1, "k": 2**10, "m": 2**20, "g": 2**30, "t": 2**40}
_YES, _NO = ("1", "true", "yes", "on"), ("0", "false", "no", "off")
_LARGEST_VALUE = 2**29  # SQLite takes no record over 10**9 bytes


def parse_flags(argv: Sequence[str], environment: Mapping[str, str]) -> argparse.Namespace:
    """Exits with the usage on a mistake. The result has `limits` besides the flags."""
    parser = _parser()
    options = parser.parse_args([*_from_environment(parser, argv, environment), *argv])
    limits = Limits(**{limit.name: getattr(options, limit.name) for limit in dataclasses.fields(Limits)})
    if limits.max_value > _LARGEST_VALUE:
        parser.error("--max-value can be 512MiB at most")
    if limits.max_buffered < limits.max_frame:
        parser.error("--max-buffered must be at least --max-value and 1MiB more")
    if options.tls_key and not options.tls_cert:
        parser.error("--tls-key needs --tls-cert")
    options.limits = limits
    return options


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="pgserver",
        usage="%(prog)s [--listen HOST:PORT] [--state PATH | --etcd URL,...] [--token-file FILE] [...]",
        description="The daemon at which pgcomm ranks meet.",
        epilog="Each flag has a variable: --token-file is PGSERVER_TOKEN_FILE. The flag wins.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--version", action="version", version=f"pgserver {pgproto.__version__}")
    add(
        "--listen",
        metavar="HOST:PORT",
        type=_address,
        default=f"{DEFAULT_HOST}:{DEFAULT_PORT}",
        help="where to listen; port 0 picks a free one (default: %(default)s)",
    )
    for storage in STORAGES:
        storage.add_flags(parser)
    add("--token-file", metavar="FILE", help="admit only the tokens in this file; SIGHUP reads it again")
    add("--allow-anonymous", action="store_true", help="without --token-file, serve other users and hosts")
    add("--tls-cert", metavar="FILE", help="require TLS, with this PEM chain; SIGHUP reads it again")
    add("--tls-key", metavar="FILE", help="its private key, unless that is in the same file")
    add("--log-format", type=str.lower, choices=logs.FORMATTERS, default="text", help="(default: text)")
    add("--log-level", type=str.lower, choices=logs.LEVELS, default="info", help="(default: info)")
    backup.add_flags(parser)
    for service in SERVICES:
        service.add_flags(parser)
    group = parser.add_argument_group("limits")
    for limit in dataclasses.fields(Limits):
        unit = limit.metadata["unit"]
        default, shown = limit.default, _shown(limit.default, unit)
        if limit.name == "max_memory":
            default, shown = machine.memory() // 2, "half of the machine's or container's memory"
        group.add_argument(
            f"--{limit.name.replace('_', '-')}",
            metavar=unit,
            type={"BYTES": _size, "N": _count, "SECONDS": _seconds}[unit],
            default=default,
            help=f"{limit.metadata['meaning']} (default: {shown})",
        )
    return parser


def _from_environment(
    parser: argparse.ArgumentParser, argv: Sequence[str], environment: Mapping[str, str]
) -> list[str]:
    given = {argument.partition("=")[0] for argument in argv}
    arguments = []
    for action in parser._actions:
        flag = action.option_strings[-1]
        if flag in ("--help", "--version") or flag in given:
            continue
        variable = f"PGSERVER_{flag.lstrip('-').replace('-', '_').upper()}"
        if not (value := environment.get(variable, "").strip()):
            continue
        if action.nargs != 0:
            arguments.append(f"{flag}={value}")
        elif value.lower() in _YES:
            arguments.append(flag)
        elif value.lower() not in _NO:
            parser.error(f"{variable} must be true or false, not {value!r}")
    return arguments


def _address(text: str) -> Address:
    try:
        return parse_address(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _size(text: str) -> int:
    match = re.fullmatch(r"([1-9][0-9]{0,18}) ?(?:([kmgt])i?)?b?", text.strip().lower())
    if match is None:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 4096, 64MiB or 2GiB")
    return int(match[1]) * _UNITS[match[2] or ""]


def _count(text: str) -> int:
    if not re.fullmatch(r"[1-9][0-9]{0,18}", text.strip()):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number over 0")
    return int(text)


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not seconds > 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds over 0, or inf")
    return seconds


def _shown(default: object, unit: str) -> str:
    assert isinstance(default, int | float)
    if unit != "BYTES":
        return f"{default:.0f}"
    letter = max((each for each in _UNITS if default % _UNITS[each] == 0), key=_UNITS.__getitem__)
    return f"{default // _UNITS[letter]}{letter.upper()}iB"
