"""Asks a daemon over HTTP, with the standard library's client."""

import contextlib
import http.client
import json
import urllib.parse

ADMIN, TEAM = "admin-token", "team-tökén"
TOKEN_FILE = f"{ADMIN} admin\n{TEAM} job team-*\n"


def fetch(daemon, path, token=None, headers=None, tls=None):
    headers = dict(headers or {})
    if token is not None:
        headers["Authorization"] = f"Bearer {token}".encode()
    if tls is None:
        connection = http.client.HTTPConnection(daemon.host, daemon.port, timeout=60)
    else:
        connection = http.client.HTTPSConnection(daemon.host, daemon.port, timeout=60, context=tls)
    with contextlib.closing(connection):
        connection.request("GET", path, headers=headers)
        response = connection.getresponse()
        response.text = response.read().decode()
        return response


def status(daemon, token=None, **parameters):
    response = fetch(daemon, f"/status?{urllib.parse.urlencode(parameters)}", token)
    assert (response.status, response.headers["Content-Type"]) == (200, "application/json"), response.text
    return json.loads(response.text, parse_constant=_not_json)


def _not_json(constant):
    raise AssertionError(f"{constant} is not JSON")
