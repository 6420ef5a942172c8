"""Keeps sessions alive while the background thread cannot run, as when a C call holds the GIL.

One native thread serves all the sessions of the process. It is silent for as long as Python runs.
"""

import asyncio
import weakref
from typing import NamedTuple

from pgcomm._base.log import log
from pgcomm._native import core
from pgcomm._runtime import sockets
from pgcomm._runtime.background import Background
from pgproto.pulse import LONGEST_PERIOD, MAGIC


class _Entry(NamedTuple):
    daemon: tuple[str, str]  # its numeric host and port
    key: bytes
    liveness: float


class Pulse:
    """It lives on the background thread."""

    def __init__(self, background: Background) -> None:
        self._loop = background.loop
        self._entries: dict[object, _Entry] = {}
        self._native: core.Pulse | None = None
        self._timer: asyncio.TimerHandle | None = None

    def add(self, session: object, daemon: tuple[str, str], key: bytes, liveness: float) -> None:
        """Replaces what `session` had."""
        if self._entries.get(session) != (entry := _Entry(daemon, key, liveness)):
            self._entries[session] = entry
            self._restart()

    def remove(self, session: object) -> None:
        if self._entries.pop(session, None):
            self._restart()

    def _restart(self) -> None:
        old, timer = self._native, self._timer
        try:
            self._start()  # first, since the GIL may be taken for long at any moment
        except OSError as error:
            cause = sockets.describe(error)
            log.warning("cannot start a thread (%s), so a call that holds the GIL may pass for death", cause)
            return
        if old is not None and timer is not None:
            timer.cancel()
            old.close()

    def _start(self) -> None:
        if not self._entries:
            self._native = self._timer = None
            return
        keys: dict[tuple[str, str], list[bytes]] = {}
        for entry in self._entries.values():
            keys.setdefault(entry.daemon, []).append(entry.key)
        period = min(LONGEST_PERIOD, *(entry.liveness / 8 for entry in self._entries.values()))
        self._native = core.Pulse(period, tuple((*daemon, MAGIC + b"".join(keys[daemon])) for daemon in keys))
        self._beat(self._native, period / 2)

    def _beat(self, native: core.Pulse, pause: float) -> None:
        native.beat()
        self._timer = self._loop.call_later(pause, self._beat, native, pause)


_pulses: weakref.WeakKeyDictionary[Background, Pulse] = weakref.WeakKeyDictionary()


def pulse_of(background: Background) -> Pulse:
    """A forked child has a background thread of its own, and so a pulse of its own."""
    return _pulses.setdefault(background, Pulse(background))
