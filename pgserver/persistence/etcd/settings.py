"""Which etcd to use, and how to be let in."""

import argparse
import importlib.util
import re
import ssl
from dataclasses import dataclass, field
from pathlib import Path

from pgproto.address import parse_address
from pgserver.certificates import load_certificate
from pgserver.errors import StartError

ETCD_PORT = 2379


@dataclass(frozen=True, slots=True)
class Settings:
    urls: list[str]
    prefix: str
    lease: int
    compact: bool = False
    tls: ssl.SSLContext | None = None
    user: str | None = None
    password: str = field(default="", repr=False)

    def key(self, name: str) -> bytes:
        return f"{self.prefix}{name}".encode(errors="surrogateescape")


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("standby daemons").add_argument
    add("--etcd", metavar="URL,...", type=_urls, help="keep all state in this etcd, and stand by for others")
    add("--etcd-prefix", metavar="TEXT", default="/pgcomm/", help="of its keys (default: %(default)s)")
    add(
        "--etcd-lease",
        metavar="SECONDS",
        type=_lease,
        default=3,
        help="how long the active daemon may be silent before another takes over (default: %(default)s)",
    )
    add("--etcd-ca", metavar="FILE", help="trust these PEM certificates, in place of the system's")
    add("--etcd-cert", metavar="FILE", help="show etcd this PEM chain")
    add("--etcd-key", metavar="FILE", help="its private key, unless that is in the same file")
    add("--etcd-user", metavar="NAME", help="log in to etcd as this user")
    add("--etcd-password-file", metavar="FILE", help="with the password in this file")
    add("--etcd-compaction", action="store_true", help="compact etcd's history, that of others' keys too")
    add("--etcd-no-compaction", action="store_true", help="leave the compacting to others, as by default")


def from_options(options: argparse.Namespace) -> Settings:
    """Raises StartError."""
    if importlib.util.find_spec("aiohttp") is None:
        raise StartError("--etcd needs aiohttp: install pgcomm with the extra `etcd`")
    if bool(options.etcd_user) != bool(options.etcd_password_file):
        raise StartError("give both --etcd-user and --etcd-password-file, or neither")
    return Settings(
        options.etcd,
        options.etcd_prefix.removesuffix("/") + "/",
        options.etcd_lease,
        options.etcd_compaction and not options.etcd_no_compaction,
        _tls_context(options),
        options.etcd_user,
        _read_password(options.etcd_password_file) if options.etcd_user else "",
    )


def _urls(text: str) -> list[str]:
    urls = [_url(part) for part in text.replace(",", " ").split()]
    if len({url.partition(":")[0] for url in urls}) != 1:
        raise argparse.ArgumentTypeError("give one or more URLs, all with http:// or all with https://")
    return urls


def _url(text: str) -> str:
    if "@" in text:  # the message must not quote it
        raise argparse.ArgumentTypeError("a URL takes no password: use --etcd-user and --etcd-password-file")
    scheme, _, where = text.lstrip("\ufeff").lower().removesuffix("/").rpartition("://")
    mistake = argparse.ArgumentTypeError(f"{text!r} is not a URL such as http://etcd-0:{ETCD_PORT}")
    if scheme not in ("", "http", "https"):
        raise mistake
    try:
        address = parse_address(where if re.search(r":\d+$", where) else f"{where}:{ETCD_PORT}")
    except ValueError:
        raise mistake from None
    return f"{scheme or 'http'}://{address.host_and_port}"


def _lease(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,4}", text.strip()) or int(text) < 2:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of seconds from 2 to 9999")
    return int(text)


def _tls_context(options: argparse.Namespace) -> ssl.SSLContext | None:
    if options.etcd_key and not options.etcd_cert:
        raise StartError("--etcd-key needs --etcd-cert")
    if not options.etcd[0].startswith("https:"):
        if options.etcd_ca or options.etcd_cert:
            raise StartError("--etcd-ca and --etcd-cert need https:// in --etcd")
        return None
    try:
        context = ssl.create_default_context(cafile=options.etcd_ca)
    except OSError as error:
        cause = "it holds no certificate in PEM form" if isinstance(error, ssl.SSLError) else error.strerror
        raise StartError(f"cannot use --etcd-ca {options.etcd_ca}: {cause}") from None
    if options.etcd_cert:
        load_certificate(context, options.etcd_cert, options.etcd_key)
    return context


def _read_password(path: str) -> str:
    try:
        password = Path(path).read_text("utf-8-sig").strip("\r\n")
    except OSError as error:
        raise StartError(f"cannot read the password file {path}: {error.strerror}") from None
    except UnicodeError:
        raise StartError(f"the password file {path} is not UTF-8 text") from None
    if not password:
        raise StartError(f"the password file {path} is empty")
    return password
