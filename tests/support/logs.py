"""The `pgcomm` logger's lines, in a process where pytest's own capture is not at hand."""

import contextlib
import logging
import queue


class _Lines(logging.Handler):
    def __init__(self):
        super().__init__()
        self.lines = queue.Queue()

    def emit(self, record):
        self.lines.put(record.getMessage())


@contextlib.contextmanager
def captured():
    handler = _Lines()
    logging.getLogger("pgcomm").addHandler(handler)
    try:
        yield handler.lines
    finally:
        logging.getLogger("pgcomm").removeHandler(handler)
