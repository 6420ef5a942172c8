"""Feeds arbitrary bytes to the daemon's HTTP side, from the first byte to the response.

    pip install atheris
    python -m tests.server.web.fuzz_http -max_total_time=60

test_http_fuzz.py runs the same check on seeded inputs.
"""

import asyncio
import http.client
import io
import sys
import tempfile
import types
from pathlib import Path

TOKEN = "fuzzing-token"
_SIGNED = b"Authorization: Bearer " + TOKEN.encode() + b"\r\n\r\n"
SEEDS = [
    b"GET /healthz HTTP/1.0\r\n\r\n",
    b"HEAD /page.js HTTP/1.1\r\nHost: [::1]:29600\r\n\r\n",
    b"GET /metrics HTTP/1.1\r\nHost: localhost\r\n" + _SIGNED,
    b"GET http://h/status?job=a%20b&ranks=0-2,7&stacks=1 HTTP/1.1\r\nHost: h\r\n" + _SIGNED,
    b"POST / HTTP/1.1\r\nHost: h\r\nTransfer-Encoding: chunked\r\nExpect: 100-continue\r\n\r\n1\r\na\r\n",
    b"CONNECT h:1 HTTP/1.1\r\nHost: h\r\nUpgrade: h2c\r\nContent-Length: 3\r\n\r\nabc",
]


class Recorder:
    """Stands in for a connection."""

    secure = False

    def __init__(self):
        self.written, self.closed = b"", False

    def write(self, *pieces, durable=True):
        assert not self.closed
        self.written += b"".join(pieces)

    def from_stranger(self):
        return False

    def established(self):
        pass

    def close(self):
        self.closed = True


class Subject:
    """A real site on a real core. Make it on a running loop."""

    def __init__(self):
        # Imported here, where atheris can instrument them.
        from pgproto.address import Address
        from pgserver.cli.tokens import parse_tokens
        from pgserver.core.access import Access
        from pgserver.core.limits import Limits
        from pgserver.protocols.http.site import Site
        from pgserver.server import Server

        self.server = Server(Address("127.0.0.1", 1), False, Limits(), Access(parse_tokens(TOKEN)))
        self._site = Site(self.server)

    async def check(self, data):
        """Returns the status code, or None if the request is unfinished."""
        code = await self._serve([data])
        step = 1 + len(data) // 7
        assert await self._serve([data[at : at + step] for at in range(0, len(data), step)]) == code
        assert not self.server.daemon.sessions
        return code

    async def _serve(self, pieces):
        connection = Recorder()
        conversation = self._site.accept(connection)
        for piece in pieces:
            conversation.received(piece)
            conversation.received(b"")
            self.server.flush()
            while self.server.turns.lines:  # work that overran its turn goes on from the loop
                await asyncio.sleep(0)
            assert conversation.buffered <= 32 * 1024
        conversation.closed()
        assert connection.closed == bool(connection.written)
        if not connection.written:
            return None
        stream = io.BytesIO(connection.written)
        response = http.client.HTTPResponse(types.SimpleNamespace(makefile=lambda _: stream))
        response.begin()
        body = stream.read()
        assert len(body) in (0, int(response.headers["Content-Length"]))
        assert "default-src 'none'" in response.headers["Content-Security-Policy"]
        if body.startswith((b"{", b"# HELP")):
            assert TOKEN.encode() in b"".join(pieces)
        assert TOKEN.encode() not in connection.written
        return response.status


def main():
    import atheris

    async def make():
        with atheris.instrument_imports(include=["pgserver", "pgproto", "h11"]):
            return Subject()

    loop = asyncio.new_event_loop()
    subject = loop.run_until_complete(make())
    with tempfile.TemporaryDirectory() as corpus:
        for number, seed in enumerate(SEEDS):
            Path(corpus, str(number)).write_bytes(seed)
        atheris.Setup([*sys.argv, corpus], lambda data: loop.run_until_complete(subject.check(data)))
        atheris.Fuzz()


if __name__ == "__main__":
    main()
