"""`pgcomm run --trace`: the ranks record in a folder, from which the launcher writes the file at the end."""

import contextlib
import tempfile
from collections.abc import Iterable
from pathlib import Path

from pgcomm._cli import chrome_trace
from pgcomm._cli.launcher.first_cause import how_it_exited
from pgcomm._cli.launcher.process import Process
from pgcomm._runtime import trace_files


class Tracing(contextlib.ExitStack):
    def __init__(self, path: str) -> None:
        """Opens the file at once, so that a mistake in its name does not cost a run."""
        super().__init__()
        self._path = path
        self._file = self.enter_context(open(path, "w"))  # noqa: SIM115
        self._folder = self.enter_context(tempfile.TemporaryDirectory(prefix="pgcomm-trace-"))
        self.variables = {trace_files.FOLDER_VARIABLE: self._folder}

    def write(self, job: str, ranks: Iterable[Process]) -> str:
        """Returns a line for the user."""
        exits = {
            each.pid: (each.exit_time, how_it_exited(each)) for each in ranks if each.pid and each.failed
        }
        try:
            with self._file:
                timelines = list(trace_files.read_all(Path(self._folder)))
                operations = chrome_trace.write(self._file, job, timelines, exits)
        except OSError as error:
            return f"could not write the trace to {self._path}: {error.strerror}"
        earlier = sum(timeline.earlier for timeline in timelines)
        left_out = (
            f", without the {earlier:,} before a rank's last {trace_files.CAPACITY:,}" if earlier else ""
        )
        return f"wrote a trace of {operations:,} operations to {self._path}{left_out}"
