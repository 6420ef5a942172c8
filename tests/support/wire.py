"""A client that sends the daemon exactly the bytes that a test asks for."""

import contextlib
import os
import socket

from pgproto import messages as m
from pgproto.framing import NO_LIMIT, PREAMBLE, Decoder, encode


class Wire:
    def __init__(self, daemon, job=None, **hello):
        """With a `job`, it says hello, and `greeting` is the answer."""
        self.socket = socket.create_connection((daemon.host, daemon.port), timeout=60)
        self._decoder = Decoder(NO_LIMIT)
        self._issued = 1
        if job is not None:
            self.socket.sendall(PREAMBLE + encode(1, m.Hello(job, os.urandom(16), **hello)))
            self.greeting = self.read()

    def send(self, *messages):
        frames = [encode(self._issued + number, message) for number, message in enumerate(messages, 1)]
        self._issued += len(frames)
        self.socket.sendall(b"".join(frames))

    def read(self):
        """The next message, or None if the daemon has hung up."""
        with contextlib.suppress(ConnectionError):
            while (frame := self._decoder.next_frame()) is None:
                if not (data := self.socket.recv(2**20)):
                    return None
                self._decoder.feed(data)
            return frame.message

    def ask(self, message):
        self.send(message)
        return self.read()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.socket.close()
