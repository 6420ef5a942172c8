"""Ranks that speak the real protocol to a real daemon, and report whatever a test tells them to."""

import dataclasses
import functools
import os
import resource
import selectors
import socket
import threading

from pgproto import messages as m
from pgproto.framing import NO_LIMIT, PREAMBLE, Decoder, encode

DEADLINE = 60


class ScriptedRank:
    def __init__(self, group, rank):
        self.rank = rank
        self.endpoint = m.Endpoint(group.host(rank), 1000 + rank, os.urandom(16), "127.0.0.1", 1)
        self.history, self.waiting = [], []
        self.frozen = False
        self.waits, self.timeline = list, lambda most: None
        self.inquiries = 0
        self.generation = None
        self.socket = socket.create_connection(group.address, DEADLINE)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.replies = {}
        self.decoder = Decoder(NO_LIMIT)

    def report(self, inquiry=0, stacks=None, **more):
        return encode(0, m.Report(self.generation, self.waiting, self.history, [], inquiry, stacks, **more))


class ScriptedGroup:
    """Use it in a `with`. When a method returns, the daemon has acted on it."""

    def __init__(self, daemon, job, size, *, name="world", token=None, absent=(), host=None):
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
        self.address = (daemon.host, daemon.port)
        self.host = host or (lambda rank: f"node{rank // 8}")
        self.everyone = f"0-{size - 1}"
        self.ranks = {}
        self._last_id = 2
        self._selector = selectors.DefaultSelector()
        self._changed = threading.Condition()
        self._stopping = False
        for number in sorted(set(range(size)) - set(absent)):
            rank = self.ranks[number] = ScriptedRank(self, number)
            hello = encode(1, m.Hello(job, os.urandom(16), 600, token))
            rank.socket.sendall(PREAMBLE + hello + encode(2, m.Join(name, rank.endpoint, size, size, number)))
            self._selector.register(rank.socket, selectors.EVENT_READ, rank)
        self._thread = threading.Thread(target=self._listen, daemon=True)
        self._thread.start()
        if absent:
            self._call(self.ranks.values(), m.Heartbeat())
        else:
            for rank, formed in zip(self.ranks.values(), self._replies(self.ranks.values(), 2), strict=True):
                rank.generation = formed.generation

    def step(self, seq, age=0.0, operation="all_reduce", site="train.py:31", **arguments):
        signature = {"operation": operation, "shape": "(1024,)", "dtype": "float32", **arguments}
        return m.Step("", seq, signature, site, age, self.everyone)

    def do(self, ranks, finished=(), waiting=()):
        """Like real ranks, only those that wait speak without being asked."""
        chosen = [self.ranks[rank] for rank in ranks]
        for rank in chosen:
            rank.history, rank.waiting = list(finished), list(waiting)
        self._call(chosen, m.Heartbeat(), report=bool(waiting))

    def hold_up(self, stragglers, age=41.0, depth=3, **details):
        """The others wait in #118."""
        past = [self.step(117 - back, age + 0.3 * back, **details) for back in reversed(range(depth))]
        self.do(stragglers, past)
        self.do(sorted(set(self.ranks) - set(stragglers)), past, [self.step(118, age, **details)])

    def follow(self, simulation, role=lambda rank: rank):
        """Each answers as the simulated rank `role(rank)`, and says once how it does."""
        for number, rank in self.ranks.items():
            rank.waits = functools.partial(self._waits, simulation, role(number))
            rank.timeline = functools.partial(simulation.timeline, role(number))
        self._call(self.ranks.values(), lambda rank: simulation.pace(role(rank.rank), rank.generation))

    def _waits(self, simulation, role):
        return [
            each if each.lane else dataclasses.replace(each, ranks=self.everyone)
            for each in simulation.waits(role)
        ]

    def fail(self, rank, text):
        self._call([self.ranks[rank]], m.Fault(self.ranks[rank].generation, "peer", text))

    def kill(self, rank):
        """Close its connection. The others find it gone when the daemon has them look."""
        victim = self.ranks.pop(rank)
        self._drop(victim)
        self._wait(lambda: any(isinstance(each.replies.get(0), m.Ended) for each in self.ranks.values()))

    def leave(self):
        self._call(self.ranks.values(), m.Goodbye())
        while self.ranks:
            self._drop(self.ranks.popitem()[1])

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        try:
            self.leave()
        finally:
            self._stopping = True
            self._thread.join()
            self._selector.close()

    def _call(self, ranks, message, report=False):
        self._last_id += 1
        for rank in ranks:
            with self._changed:
                if rank.socket.fileno() >= 0:
                    frame = encode(self._last_id, message(rank) if callable(message) else message)
                    rank.socket.sendall((rank.report() if report else b"") + frame)
        return self._replies(ranks, self._last_id)

    def _replies(self, ranks, request_id):
        for rank in ranks:
            self._wait(lambda rank=rank: request_id in rank.replies or rank.socket.fileno() < 0)
        return [rank.replies.get(request_id) for rank in ranks]

    def _wait(self, condition):
        with self._changed:
            assert self._changed.wait_for(condition, DEADLINE), "the daemon did not answer"

    def _drop(self, rank):
        with self._changed:
            if rank.socket.fileno() >= 0:
                self._selector.unregister(rank.socket)
                rank.socket.close()

    def _listen(self):
        while not self._stopping:
            ready = self._selector.select(0.02)
            with self._changed:
                for key, _ in ready:
                    try:
                        self._read(key.data)
                    except OSError:
                        self._drop(key.data)
                self._changed.notify_all()

    def _read(self, rank):
        if not (data := rank.socket.recv(65536)):
            raise ConnectionError
        rank.decoder.feed(data)
        while frame := rank.decoder.next_frame():
            match frame.message:
                case m.Inquire(inquiry, stacks, waits, most):
                    rank.inquiries += 1
                    where = "all_reduce" if rank.waiting else "load_batch"
                    stack = f'Thread MainThread\n  File "train.py", line 7, in {where}\n'
                    if not rank.frozen:
                        more = {
                            "waits": rank.waits() if waits else [],
                            "timeline": rank.timeline(most) if most else None,
                        }
                        rank.socket.sendall(rank.report(inquiry, stack if stacks else None, **more))
                case m.Probe(endpoint):
                    if endpoint.pid - 1000 not in self.ranks:
                        rank.socket.sendall(encode(0, m.Gone(endpoint.listener)))
                case message:
                    rank.replies[frame.id] = message
