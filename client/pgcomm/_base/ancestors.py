"""What /proc shows of the processes that started this one."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_LISTENING = "0A"
_ANY_ADDRESS = "00000000"


class Ancestor(NamedTuple):
    pid: int
    command: list[str]
    environment: dict[str, str]  # as it was when the process started

    def argument_after(self, word: str) -> str | None:
        return self.command[self.command.index(word) + 1] if word in self.command[:-1] else None

    def public_port(self) -> int | None:
        """A TCP port at which it listens on every IPv4 address."""
        with contextlib.suppress(OSError), open(f"/proc/{self.pid}/net/tcp") as table:
            files = {
                os.path.realpath(link).rpartition("/")[2] for link in Path(f"/proc/{self.pid}/fd").iterdir()
            }
            next(table)
            for line in table:
                _, local, _, state, _, _, _, _, _, inode, *_ = line.split()
                if state != _LISTENING:  # the listeners come first, and the rest can be very long
                    break
                address, _, port = local.partition(":")
                if address == _ANY_ADDRESS and f"socket:[{inode}]" in files:
                    return int(port, 16)
        return None


def lineage() -> Iterator[Ancestor]:
    """This process, then its parent, and so on for as long as they may be read."""
    process = Path("/proc/self")
    while True:
        try:
            command, variables = (_words(process / name) for name in ("cmdline", "environ"))
            stat = (process / "stat").read_bytes()
        except OSError:
            return
        yield Ancestor(int(stat.split()[0]), command, dict(each.partition("=")[::2] for each in variables))
        process = Path("/proc", stat.rpartition(b")")[2].split()[1].decode())


def _words(path: Path) -> list[str]:
    return os.fsdecode(path.read_bytes()).split("\0")
