"""A real `pgserver` process for a test."""

import select
import socket
import subprocess
import sys

from pgproto.address import parse_address


class Daemon:
    def __init__(self, *flags, listen="127.0.0.1:0", prefix=(), **popen):
        command = [*prefix, sys.executable, "-m", "pgserver", "--listen", listen, *flags]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **popen)
        try:
            assert select.select([self.process.stdout], [], [], 60)[0], "the daemon did not start"
            self.banner = self.process.stdout.readline()
            self.url = self.banner.removeprefix("pgserver listening on ").strip()
            self.host, self.port = parse_address(self.url)
        except BaseException:
            self.kill()
            raise

    def kill(self):
        self.process.kill()
        self.process.wait()
        self.process.stdout.close()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.kill()


class Restartable:
    """A daemon whose port stays reserved while it is down."""

    def __init__(self, *flags, **options):
        self._reservation = socket.socket()
        self._reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._reservation.bind(("127.0.0.1", 0))
        self.host, self.port = self._reservation.getsockname()
        self._flags, self._options = flags, options
        self.start()

    def start(self):
        self.daemon = Daemon(*self._flags, listen=f"{self.host}:{self.port}", **self._options)
        self.url, self.process = self.daemon.url, self.daemon.process

    def kill(self):
        self.daemon.kill()

    def restart(self):
        self.kill()
        self.start()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.kill()
        self._reservation.close()


def refusal_to_start(*flags, prefix=()):
    """The one line with which the daemon fails."""
    command = [*prefix, sys.executable, "-m", "pgserver", "--listen", "127.0.0.1:0", *flags]
    outcome = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (outcome.returncode, outcome.stdout, outcome.stderr.count("\n")) == (1, "", 1), outcome
    return outcome.stderr
