"""Python runs this at start-up when its folder is on PYTHONPATH."""

import sys

from tests.gpu import standin

if "pgserver" not in sys.orig_argv:
    standin.install()
