"""Room on the state's disk that is kept back, since SQLite has to write even in order to delete."""

import math
import os
import shutil
import tempfile
from pathlib import Path
from typing import IO

LARGEST = 32 * 2**20


class Reserve:
    """A file without a name, so that nothing is left of it however the daemon ends."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._file: IO[bytes] | None = None

    @property
    def size(self) -> int:
        return min(LARGEST, shutil.disk_usage(self._folder).total // 4 or LARGEST)

    def room(self) -> float:
        """The bytes that are free besides the reserve, which is made first if it can be. May be negative."""
        try:
            total, _, free = shutil.disk_usage(self._folder)
        except OSError:
            return math.inf  # the next write says what is wrong
        if not total:  # a file system that does not count
            return math.inf
        if self._file is None:
            if free < 1.25 * self.size or not self._make():
                return free - 1.25 * self.size
            free -= self.size
        return free - self.size // 4  # the log needs the rest

    def release(self) -> bool:
        """Returns whether that has freed anything."""
        file, self._file = self._file, None
        if file is not None:
            file.close()
        return file is not None

    def _make(self) -> bool:
        try:
            self._file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
            os.posix_fallocate(self._file.fileno(), 0, self.size)
        except OSError:
            self.release()
        return self._file is not None
