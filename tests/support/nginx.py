"""A real reverse proxy in front of some daemons."""

import contextlib
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.client.cli.commands import wait_until

UNPACKED = Path(sys.prefix) / "nginx/usr/sbin"  # by `make test`: installing the package would start a service
NGINX = shutil.which("nginx") or shutil.which("nginx", path=UNPACKED)

needs_nginx = pytest.mark.skipif(NGINX is None, reason="nginx is not installed")

_CONFIGURATION = """
daemon off; master_process off; pid nginx.pid; events {{}}
http {{
    access_log off;
    client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
    upstream pgserver {{ {servers} }}
    server {{
        listen 127.0.0.1:{port};
        location /pgcomm/ {{
            proxy_pass http://pgserver/;
            proxy_set_header Host $host;
            proxy_next_upstream error timeout http_503;
        }}
    }}
}}
"""


@contextlib.contextmanager
def reverse_proxy(folder, daemons):
    """Gives the address of the page."""
    servers = " ".join(f"server {daemon.host}:{daemon.port} max_fails=0;" for daemon in daemons)
    with socket.socket() as reservation:
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind(("127.0.0.1", 0))
        port = reservation.getsockname()[1]
        (folder / "nginx.conf").write_text(_CONFIGURATION.format(servers=servers, port=port))
        with subprocess.Popen([NGINX, "-p", folder, "-c", "nginx.conf", "-e", "stderr"]) as process:
            try:
                # It writes this file once it listens.
                wait_until(
                    lambda: process.poll() is not None or (folder / "nginx.pid").exists(), "nginx listens"
                )
                assert process.poll() is None
                yield f"http://127.0.0.1:{port}/pgcomm/"
            finally:
                process.kill()
