"""A daemon for one process group. It exits by itself once the last rank has gone."""

import secrets
import selectors
import subprocess
import tempfile
import threading

from pgcomm._base.errors import ServerError
from pgcomm._control import own_daemon
from pgproto.address import Address
from pgproto.text import printable


def start(advertised: str | None) -> tuple[str, str | None]:
    """Its URL and token. With a host name or address to advertise, it listens on every interface."""
    command = [*own_daemon.COMMAND, "--exit-when-unused"]
    if advertised is None:
        return str(_run([*command, *own_daemon.ON_LOOPBACK])), None
    token = secrets.token_hex(16)
    with tempfile.NamedTemporaryFile("w", prefix="pgcomm-token-") as file:
        print(token, file=file, flush=True)
        everywhere = "[::]:0" if ":" in advertised else "0.0.0.0:0"
        port = _run([*command, "--listen", everywhere, "--token-file", file.name]).port
    return str(Address(advertised, port)), token


def _run(command: list[str]) -> Address:
    with tempfile.TemporaryFile() as log:
        with own_daemon.shielded():
            daemon = subprocess.Popen(
                command,
                env=own_daemon.environment(),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=log,
                # It must outlive this rank, in order to tell the others what became of it.
                start_new_session=True,
            )
        assert daemon.stdout is not None
        with daemon.stdout, selectors.PollSelector() as selector:
            selector.register(daemon.stdout, selectors.EVENT_READ)
            ready = selector.select(own_daemon.START_TIMEOUT)
            address = own_daemon.address_in(daemon.stdout.readline()) if ready else None
        if address is None:
            daemon.kill()
            daemon.wait()
            log.seek(0)
            last_words = log.read().decode(errors="replace").strip().rpartition("\n")[2]
            raise ServerError(f"the private daemon did not start: {printable(last_words) or 'it is silent'}")
    threading.Thread(target=daemon.wait, name="pgcomm daemon reaper", daemon=True).start()
    return address
