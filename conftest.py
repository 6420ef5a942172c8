"""Makes the processes that tests start heed signals, however the tests themselves were started.

A shell starts a background command with SIGINT and SIGQUIT ignored, and nohup adds SIGHUP. A child inherits
an ignored signal, but not a handler.
"""

import signal

signal.signal(signal.SIGINT, signal.default_int_handler)
for number in (signal.SIGQUIT, signal.SIGHUP):
    if signal.getsignal(number) is signal.SIG_IGN:
        signal.signal(number, lambda *_: None)
