"""Runs the private daemon, whose signals are blocked, and lets through the one that it sends to itself.

`--exit-when-unused` ends the daemon with a SIGTERM of its own. This file is run by path, so that it does not
import torch. Its arguments are those of `python -m`.
"""

import os
import runpy
import signal
import sys

PAUSE = 0.1


def heed_only_its_own(*_: object) -> None:
    pending = signal.sigtimedwait([signal.SIGTERM], 0)
    if pending is not None and pending.si_pid == os.getpid():
        os._exit(0)  # it has neither clients nor stored state


if __name__ == "__main__":
    signal.signal(signal.SIGALRM, heed_only_its_own)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
    signal.setitimer(signal.ITIMER_REAL, PAUSE, PAUSE)
    runpy.run_module(sys.argv.pop(1), run_name="__main__")
