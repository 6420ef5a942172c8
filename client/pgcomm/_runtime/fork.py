"""Keeps a forked child away from its parent's groups.

A child that held the parent's sockets open would hide the parent's death, and one that used them
would corrupt its streams.
"""

import os
import socket
import weakref
from typing import Protocol

MESSAGE = "this object was made before the process forked: connect or join anew in the child"


class ForkAware(Protocol):
    def forked(self) -> None: ...


_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()
_objects: weakref.WeakSet[ForkAware] = weakref.WeakSet()


def close_in_child(sock: socket.socket) -> socket.socket:
    _sockets.add(sock)
    return sock


def tell_in_child(thing: ForkAware) -> None:
    _objects.add(thing)


def _disown() -> None:
    # The numbers stay taken, so that whoever closes them later cannot hit an unrelated file.
    null = os.open(os.devnull, os.O_RDWR)
    for sock in _sockets:
        if sock.fileno() >= 0:
            os.dup2(null, sock.fileno(), inheritable=False)
    os.close(null)
    _sockets.clear()
    for thing in list(_objects):
        thing.forked()
    _objects.clear()


os.register_at_fork(after_in_child=_disown)
