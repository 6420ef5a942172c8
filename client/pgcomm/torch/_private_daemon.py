"""A daemon for one process group. It exits by itself once the last rank has gone."""

import secrets
import tempfile
import threading

from pgcomm._control import own_daemon
from pgproto.address import Address


def start(advertised: str | None) -> tuple[str, str | None]:
    """Its URL and token. With a host name or address to advertise, it listens on every interface."""
    if advertised is None:
        return str(_start()), None
    token = secrets.token_hex(16)
    with tempfile.NamedTemporaryFile("w", prefix="pgcomm-token-") as file:
        print(token, file=file, flush=True)
        everywhere = "[::]:0" if ":" in advertised else "0.0.0.0:0"
        port = _start("--listen", everywhere, "--token-file", file.name).port
    return str(Address(advertised, port)), token


def _start(*flags: str) -> Address:
    daemon, address = own_daemon.start("--exit-when-unused", *flags)
    threading.Thread(target=daemon.wait, name="pgcomm daemon reaper", daemon=True).start()
    return address
