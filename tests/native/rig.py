"""Ranks in one thread, on a clock that only the test moves. Nothing happens but in a call or in `turn`."""

import array
import contextlib
import os
import select
import socket
from types import SimpleNamespace

import pgcomm
from pgcomm._backends.host.schedule import Schedule
from pgcomm._base.signature import signature_of
from pgcomm._native import core
from pgcomm._runtime.engine import Engine
from pgcomm._runtime.operation import Lane, Operation
from pgcomm._runtime.steps import Disagreement, LinkFailure

TURN = 2**-9  # more than the core leaves work to a caller, or keeps an event to itself
TIMEOUT = 64


class Supervisor:
    """Notes what it is told, and decides nothing."""

    def __init__(self):
        self.troubles, self.reasons, self.waits, self.wanted = [], [], [], []

    def explain(self, operation, *trouble):
        kind, peer, error, *_ = trouble
        return {1: Disagreement(peer), 2: LinkFailure(peer, str(error)), 3: TimeoutError()}[kind]

    def trouble(self, operation, cause):
        self.troubles.append((operation, type(cause)))

    def gave_up(self, operation, reason):
        self.reasons.append(reason)
        return pgcomm.PeerError(reason, [])

    def waiting(self, operations):
        self.waits.append(operations)

    def open_link(self, lane, messages, peer):
        self.wanted.append((lane, messages, peer))


class Rank:
    def __init__(self, clock, number, size):
        self.supervisor = Supervisor()
        loop = SimpleNamespace(add_reader=lambda *_: None, remove_reader=lambda *_: None)
        background = SimpleNamespace(loop=loop, inherited=False)
        self.engine = Engine(background, self.supervisor, core.Engine(clock))
        self.lanes = [Lane(self.engine, id, "", range(size), number, TIMEOUT) for id in range(2)]
        self.sockets = contextlib.ExitStack()

    def operation(self, name="all_reduce", lane=0):
        return Operation(self.lanes[lane], signature_of(name), signature_of(name).digest)

    def collective(self, strands, *buffers, timeout=TIMEOUT, **which):
        """One round. Its result is the last buffer."""
        operation = self.operation(**which)
        operation.load(compiled(strands, len(buffers)), buffers, (), ())
        return operation.start(timeout, buffers[-1], ordered=True)

    def send(self, data, peer, **options):
        return self._message(True, data, peer, **options)

    def recv(self, out, peer, **options):
        return self._message(False, out, peer, **options)

    def _message(self, sending, data, peer, tag=0, timeout=TIMEOUT):
        operation = self.operation("send" if sending else "recv")
        operation.tag = tag
        operation.load_messages(((sending, peer, tag, 0, b"", data, ()),))
        return operation.start(timeout, data, ordered=False)

    def turn(self):
        """The engine's thread has a turn, and then the background thread if it was woken."""
        self.engine.core.serve()
        if select.select([self.engine.core], [], [], 0)[0]:
            self.engine.attend()

    def close(self):
        self.engine.fail(pgcomm.Error("the test is over"))
        for operation in self.engine.core.pending():
            operation.spoil(self.engine.failure, None)
        self.engine.core.events()
        if self.engine.unseen is not None:
            self.engine.unseen.error = None
        self.engine.core.stop()
        self.sockets.close()


class Rig(list):
    def __init__(self, size):
        self.clock = array.array("d", [1.0])
        super().__init__(Rank(self.clock, number, size) for number in range(size))

    def connect(self, tcp=False):
        for second in range(len(self)):
            for first in range(second):
                for lane, messages in ((0, False), (0, True), (1, False)):
                    self._link(first, second, lane, messages, tcp)
        return self

    def _link(self, first, second, lane, messages, tcp):
        """The core takes any stream for TCP, and a Unix socket delivers at once."""
        segment = -1 if tcp else core.new_segment()
        for own, peer, end in zip((first, second), (second, first), socket.socketpair(), strict=True):
            self[own].sockets.enter_context(end)
            self[own].lanes[lane].attach(messages, peer, end.fileno(), segment, own > peer)
        if not tcp:
            os.close(segment)

    def pass_time(self, seconds):
        self.clock[0] += seconds
        for rank in self:
            rank.turn()

    def run(self, *ranks, until=None):
        """Turns of these ranks, or of all: until `until` is done, or enough for anything that can move."""
        for _ in range(32 if until is None else 1000):
            if until is not None and until.done():
                return
            self.clock[0] += TURN
            for rank in ranks or self:
                rank.turn()
        assert until is None, f"{until} does not end"

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for rank in self:
            rank.close()


def compiled(strands, buffers):
    schedule = Schedule()
    schedule.together(*strands)
    return schedule.compile(buffers)
