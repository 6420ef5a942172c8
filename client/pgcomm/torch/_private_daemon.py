"""A daemon for one process group. It exits by itself once the last rank has gone."""

import os
import secrets
import select
import subprocess
import sys
import tempfile
import threading

from pgcomm._errors import ServerError
from pgproto.address import Address, parse_address
from pgproto.text import printable

START_TIMEOUT = 60.0


def start(advertised: str | None) -> tuple[str, str | None]:
    """Its URL and token. With a host name or address to advertise, it listens on every interface."""
    command = [sys.executable, "-P", "-m", "pgserver", "--exit-when-unused"]
    if advertised is None:
        return str(_run([*command, "--listen", "127.0.0.1:0"])), None
    token = secrets.token_hex(16)
    with tempfile.NamedTemporaryFile("w", prefix="pgcomm-token-") as file:
        print(token, file=file, flush=True)
        everywhere = "[::]:0" if ":" in advertised else "0.0.0.0:0"
        port = _run([*command, "--listen", everywhere, "--token-file", file.name]).port
    return str(Address(advertised, port)), token


def _run(command: list[str]) -> Address:
    with tempfile.TemporaryFile() as log:
        daemon = subprocess.Popen(
            command,
            env={name: value for name, value in os.environ.items() if not name.startswith("PGSERVER_")},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=log,
            # It must outlive this rank, in order to tell the others what became of it.
            start_new_session=True,
        )
        assert daemon.stdout is not None
        with daemon.stdout:
            ready, _, _ = select.select([daemon.stdout], [], [], START_TIMEOUT)
            banner = daemon.stdout.readline().decode() if ready else ""
        if not banner:
            daemon.kill()
            daemon.wait()
            log.seek(0)
            last_words = log.read().decode(errors="replace").strip().rpartition("\n")[2]
            raise ServerError(f"the private daemon did not start: {printable(last_words) or 'it is silent'}")
    threading.Thread(target=daemon.wait, name="pgcomm daemon reaper", daemon=True).start()
    return parse_address(banner.split()[-1])
