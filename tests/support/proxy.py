"""A loopback proxy that can cut its connections or go silent."""

import contextlib
import socket
import threading


class Proxy:
    def __init__(self, host, port):
        self._target = (host, port)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"pgcomm://127.0.0.1:{self._listener.getsockname()[1]}"
        self.drop_requests = self.drop_replies = self.refuse = False
        self.dropped = threading.Event()
        self.beginning = bytearray()  # of all that has passed
        self._sockets = []
        self._threads = []
        self._spawn(self._accept)

    def cut(self):
        """Close the present connections. New ones pass everything again."""
        for sock in list(self._sockets):
            with contextlib.suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)
        self.drop_requests = self.drop_replies = False

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._threads[0].join()
        self.cut()
        for thread in self._threads:
            thread.join()
        for sock in (self._listener, *self._sockets):
            sock.close()

    def _spawn(self, target, *arguments):
        self._threads.append(threading.Thread(target=target, args=arguments, daemon=True))
        self._threads[-1].start()

    def _accept(self):
        while True:
            try:
                client = self._listener.accept()[0]
            except OSError:
                return
            try:
                if self.refuse:
                    raise ConnectionRefusedError
                server = socket.create_connection(self._target)
            except OSError:
                client.close()
                continue
            self._sockets += [client, server]
            self._spawn(self._pump, client, server, "drop_requests")
            self._spawn(self._pump, server, client, "drop_replies")

    def _pump(self, source, sink, dropping):
        with contextlib.suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(2**16):
                if getattr(self, dropping):
                    self.dropped.set()
                else:
                    self.beginning += data[: 4096 - len(self.beginning)]
                    sink.sendall(data)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)
