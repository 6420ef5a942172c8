import contextlib
import re
import resource
import shutil
import socket
import ssl
import subprocess

import msgpack
import pytest
from prometheus_client.parser import text_string_to_metric_families

import pgcomm
from pgproto import messages as m
from pgproto.framing import PREAMBLE, encode
from tests.client.cli.commands import wait_until
from tests.server.web.browsing import ADMIN, TEAM, fetch, status
from tests.support.daemon import Daemon
from tests.support.scripted_ranks import ScriptedGroup


def exchange(daemon, data):
    with socket.create_connection((daemon.host, daemon.port), 60) as connection:
        connection.sendall(data)
        return connection.makefile("rb").read()


def scrape(daemon):
    families = text_string_to_metric_families(fetch(daemon, "/metrics").text)
    return {(each.name, *each.labels.values()): each.value for family in families for each in family.samples}


def test_health_needs_no_token(locked):
    response = fetch(locked, "/healthz")
    assert (response.status, response.text) == (200, "ok\n")


def test_head_has_no_body_and_old_clients_are_served(daemon):
    assert exchange(daemon, b"HEAD /healthz HTTP/1.0\r\n\r\n").endswith(b"\r\n\r\n")
    assert exchange(daemon, b"GET /healthz HTTP/1.0\n\n").endswith(b"\r\n\r\nok\n")


@pytest.mark.parametrize(
    ("request_line", "code"),
    [
        (b"GET /nothing HTTP/1.0", 404),
        (b"GET /../site.py HTTP/1.0", 404),
        (b"POST /status HTTP/1.0", 405),
        (b"GET /status?jobs=x HTTP/1.0", 400),
        (b"GET /status?job=x&ranks=one HTTP/1.0", 400),
        (b"GET /status?stacks=1 HTTP/1.0", 400),
        (b"GET /status?job=%ff HTTP/1.0", 400),
        (b"GET //[ HTTP/1.0", 400),
        (b"GET / HTTP/1.1", 400),
        (b"hello there", 400),
        (b"GET /" + b"a" * (32 * 1024 - 9), 431),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_request_is_told_why(daemon, request_line, code):
    ending = b"aaaa" if code == 431 else b"\r\n\r\n"
    head, _, body = exchange(daemon, request_line + ending).partition(b"\r\n\r\n")
    assert head.startswith(b"HTTP/1.1 %d " % code)
    assert len(body) > 10 and body.count(b"\n") == 1


def test_a_malformed_header_is_not_quoted(locked):
    response = exchange(locked, b"GET /status HTTP/1.0\r\nAuthorization : Bearer hunter2\r\n\r\n")
    assert response.startswith(b"HTTP/1.1 400 ") and b"hunter2" not in response


@pytest.mark.parametrize("path", ["/status", "/metrics"])
def test_data_needs_a_token(locked, path):
    for token in (None, "", "not-the-token"):
        response = fetch(locked, path, token)
        assert (response.status, response.headers["WWW-Authenticate"]) == (401, "Bearer")
    assert fetch(locked, path, TEAM).status == 200


def test_a_token_sees_its_own_jobs_only(locked):
    with ScriptedGroup(locked, "team-a", 1, token=TEAM), ScriptedGroup(locked, "secret", 1, token=ADMIN):
        assert {"team-a", "secret"} <= {job["name"] for job in status(locked, ADMIN)["jobs"]}
        seen = [job["name"] for job in status(locked, TEAM)["jobs"]]
        assert "team-a" in seen and "secret" not in seen
        assert fetch(locked, "/status?job=secret", TEAM).status == 403
        assert "secret" not in fetch(locked, "/metrics", TEAM).text


def test_a_foreign_host_name_is_refused_only_where_nothing_else_protects(daemon, locked):
    foreign = {"Host": "rebound.example:29600"}
    assert fetch(daemon, "/status", headers=foreign).status == 403
    assert fetch(daemon, "/healthz", headers=foreign).status == 200
    assert fetch(locked, "/status", ADMIN, headers=foreign).status == 200
    for host in ("localhost:1234", "LOCALHOST", "[::1]:80"):
        assert fetch(daemon, "/status", headers={"Host": host}).status == 200


@pytest.mark.skipif(not shutil.which("openssl"), reason="openssl is not installed")
def test_with_tls_only_health_is_served_in_the_clear(tmp_path):
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*request.split(), "-out", cert, "-keyout", key], check=True, capture_output=True)
    trust = ssl.create_default_context(cafile=cert)
    with Daemon("--tls-cert", str(cert), "--tls-key", str(key)) as daemon:
        for path in ("/", "/status", "/metrics"):
            assert fetch(daemon, path, tls=trust).status == 200
            assert "https://" in fetch(daemon, path).text and fetch(daemon, path).status == 403
        assert fetch(daemon, "/healthz").status == 200


def test_an_unfinished_request_is_cut_off():
    with Daemon("--handshake-timeout", "0.2") as daemon, contextlib.suppress(ConnectionResetError):
        assert exchange(daemon, b"GET / HTTP/1.1\r\nHost: local") == b""


async def test_metrics_count_what_happened_and_no_client_adds_a_series():
    with Daemon() as daemon:
        async with pgcomm.connect(daemon.url, job='a"b\n') as store:
            await store.multi_set({"k": b"v" * 1000, "l": b"w"})
            with ScriptedGroup(daemon, "stuck", 4) as stuck, ScriptedGroup(daemon, "failed", 2) as failed:
                stuck.hold_up([3])
                failed.fail(1, "raised")
                found = scrape(daemon)
                with ScriptedGroup(daemon, "another", 1, name="of its own"):
                    invented = msgpack.packb(["invented", 2, {}])
                    goodbye = encode(3, m.Goodbye())
                    hello = PREAMBLE + encode(1, m.Hello("another", bytes(16)))
                    exchange(daemon, hello + len(invented).to_bytes(4) + invented + goodbye)
                    assert not re.search("invented|another|of its own|stuck", fetch(daemon, "/metrics").text)
    expected = {
        ("pgserver_serving",): 1,
        ("pgserver_writes_refused",): 0,
        ("pgserver_jobs",): 3,
        ("pgserver_clients",): 7,
        ("pgserver_connections",): 8,
        ("pgserver_keys",): 2,
        ("pgserver_groups", "live"): 1,
        ("pgserver_groups", "regrouping"): 1,
        ("pgserver_ranks", "waiting"): 3,
        ("pgserver_ranks", "late"): 1,
        ("pgserver_ranks", "blamed"): 1,
        ("pgserver_generations_ended_total", "peer"): 1,
        ("pgserver_generations_ended_total", "mismatch"): 0,
        ("pgserver_requests_total", "join"): 6,
    }
    assert {name: found.get(name) for name in expected} == expected
    assert found["pgserver_longest_wait_seconds",] >= 41
    assert found["pgserver_stored_bytes",] >= 1001
    assert found["process_resident_memory_bytes",] > 0


def test_a_viewer_that_hangs_up_leaves_nothing():
    with Daemon() as daemon, ScriptedGroup(daemon, "j", 1) as group:
        group.ranks[0].frozen = True
        with socket.create_connection((daemon.host, daemon.port)) as viewer:
            viewer.sendall(b"GET /status?job=j HTTP/1.0\r\n\r\n")
            wait_until(lambda: group.ranks[0].inquiries, "the rank is asked")
        assert status(daemon, job="j")["jobs"][0]["clients"] == 1
        wait_until(lambda: scrape(daemon)["pgserver_connections",] == 2, "only the rank and we remain")


async def test_a_full_disk_shows_without_failing_the_health_check(tmp_path):
    with Daemon("--state", str(tmp_path / "state.db"), stderr=subprocess.DEVNULL) as daemon:
        async with pgcomm.connect(daemon.url, job="j") as store:
            resource.prlimit(daemon.process.pid, resource.RLIMIT_FSIZE, (1, resource.RLIM_INFINITY))
            with pytest.raises(pgcomm.ServerError):
                await store.set("k", bytes(100_000))
            health = fetch(daemon, "/healthz")
            assert (health.status, health.text) == (200, "ok, but writes are refused\n")
            assert scrape(daemon)["pgserver_writes_refused",] == 1
            assert status(daemon)["jobs"][0]["name"] == "j"
