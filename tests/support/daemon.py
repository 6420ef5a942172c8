"""A real `pgserver` process for a test."""

import select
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
