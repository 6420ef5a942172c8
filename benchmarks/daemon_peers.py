"""The servers that daemon.py compares pgserver with. Each prints its address, as pgserver does."""

import asyncio
import socket
import struct
import sys
import threading

import msgpack
import uvloop


class BareBarrier(asyncio.Protocol):
    """The least that uvloop and msgpack can do for a barrier: no sessions, checks or resends."""

    waiting = []  # noqa: RUF012

    def connection_made(self, transport):
        self.transport, self.buffer = transport, b""

    def data_received(self, data):
        self.buffer += data
        while len(self.buffer) >= 4 and len(self.buffer) >= (end := 4 + int.from_bytes(self.buffer[:4])):
            (_, request, fields), self.buffer = msgpack.unpackb(self.buffer[4:end]), self.buffer[end:]
            self.waiting.append((self.transport, request))
            if len(self.waiting) == fields["size"]:
                for transport, request in self.waiting:
                    body = msgpack.packb(("ok", request, {}))
                    transport.write(struct.pack(">I", len(body)) + body)
                self.waiting.clear()


async def serve_bare(listener):
    await asyncio.get_running_loop().create_server(BareBarrier, sock=listener, backlog=socket.SOMAXCONN)
    print(f"pgcomm://127.0.0.1:{listener.getsockname()[1]}", flush=True)
    await asyncio.Event().wait()


def serve_torch(listener):
    from torch.distributed import TCPStore

    port = listener.getsockname()[1]
    store = TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())
    print(f"pgcomm://127.0.0.1:{store.port}", flush=True)
    threading.Event().wait()


if __name__ == "__main__":
    bound = socket.create_server(("127.0.0.1", 0))
    uvloop.run(serve_bare(bound)) if sys.argv[1] == "bare" else serve_torch(bound)
