"""Real etcd members on loopback."""

import base64
import contextlib
import itertools
import json
import os
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import pytest

UNPACKED = Path(sys.prefix) / "etcd/usr/bin"  # by `make test`: installing the package would start a service
ETCD = os.environ.get("TEST_ETCD") or shutil.which("etcd") or shutil.which("etcd", path=UNPACKED)
QUICK = ("--heartbeat-interval", "50", "--election-timeout", "500")

needs_etcd = pytest.mark.skipif(ETCD is None, reason="etcd is not installed")

_ENVIRONMENT = {"ETCD_UNSUPPORTED_ARCH": "arm64"}  # 3.4 wants it on Arm, and ignores it elsewhere
_prefixes = itertools.count()


def new_prefix():
    return f"/test-{next(_prefixes)}/"


def encode(data):
    return base64.b64encode(data.encode() if isinstance(data, str) else data).decode()


class Etcd:
    """With `tls`, the context with which to reach them, they take HTTPS: put the certificate in `flags`."""

    def __init__(self, folder, size=3, flags=QUICK, tls=None):
        self._folder, self._flags = Path(folder), flags
        self._stack = contextlib.ExitStack()
        self._http = urllib.request.build_opener(
            urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=tls)
        )
        self.ports = [self._reserve_port() for _ in range(size)]
        self.urls = [f"{'https' if tls else 'http'}://127.0.0.1:{port}" for port in self.ports]
        self.url = ",".join(self.urls)
        self._peers = [f"http://127.0.0.1:{self._reserve_port()}" for _ in range(size)]
        self.processes = [None] * size
        self.token = None

    def __enter__(self):
        try:
            self.start(*range(len(self.urls)))
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception):
        self.kill(*range(len(self.urls)))
        self._stack.close()

    def start(self, *members):
        """Returns when each of them has found a quorum."""
        cluster = ",".join(f"m{member}={peer}" for member, peer in enumerate(self._peers))
        for member in members:
            url, peer = self.urls[member], self._peers[member]
            command = [ETCD, "--name", f"m{member}", "--data-dir", self._folder / f"m{member}", *self._flags]
            command += ["--listen-client-urls", url, "--advertise-client-urls", url]
            command += ["--listen-peer-urls", peer, "--initial-advertise-peer-urls", peer]
            with open(self._folder / f"m{member}.log", "ab") as log:
                self.processes[member] = subprocess.Popen(
                    [*command, "--initial-cluster", cluster], stdout=log, stderr=log, env=_ENVIRONMENT
                )
        deadline = time.monotonic() + 60
        for member in members:
            while not self._is_healthy(member):
                alive = self.processes[member].poll() is None and time.monotonic() < deadline
                assert alive, (self._folder / f"m{member}.log").read_text()[-2000:]
                time.sleep(0.02)

    def kill(self, *members):
        for process in filter(None, (self.processes[member] for member in members)):
            process.kill()
            process.wait()

    def call(self, method, member=0, **request):
        headers = {"Authorization": self.token} if self.token else {}
        post = urllib.request.Request(
            f"{self.urls[member]}/v3/{method}", json.dumps(request).encode(), headers
        )
        with self._http.open(post, timeout=30) as response:
            return json.load(response)

    def confine(self, user, prefix, password):
        """Turn on users: root, and one who may only read and write the prefix."""
        for name in ("root", user):
            self.call("auth/user/add", name=name, password=password)
            self.call("auth/role/add", name=name)
            self.call("auth/user/grant", user=name, role=name)
        keys = {"permType": "READWRITE", "key": encode(prefix), "range_end": encode(prefix[:-1] + "0")}
        self.call("auth/role/grant", name=user, perm=keys)
        self.call("auth/enable")

    def under(self, prefix):
        """The values of the keys that begin with it."""
        found = self.call("kv/range", key=encode(prefix), range_end=encode(prefix + "~"))
        return {
            base64.b64decode(each["key"]).decode(): base64.b64decode(each.get("value", ""))
            for each in found.get("kvs", ())
        }

    def revision(self):
        return int(self.call("kv/range", key=encode("any"))["header"]["revision"])

    def leader(self):
        """The member that leads etcd itself."""
        while True:
            for member in range(len(self.urls)):
                status = self.call("maintenance/status", member)
                if status.get("leader") == status["header"]["member_id"]:
                    return member

    def _is_healthy(self, member):
        with contextlib.suppress(OSError), self._http.open(f"{self.urls[member]}/health", timeout=5):
            return True
        return False

    def _reserve_port(self):
        reservation = self._stack.enter_context(socket.socket())
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind(("127.0.0.1", 0))
        return reservation.getsockname()[1]
