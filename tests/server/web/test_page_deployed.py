"""The page with real ranks: over TLS, across hosts, behind a proxy, through a takeover."""

import base64
import contextlib
import hashlib
import shlex
import subprocess

import pytest
import trustme
from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat
from playwright.sync_api import expect

from tests.client.cli.commands import PGCOMM, run, wait_until
from tests.server.etcd.takeovers import Daemons
from tests.server.web.browsing import ADMIN, TOKEN_FILE
from tests.server.web.chromium import CHROMIUM, open_page
from tests.support.daemon import Daemon
from tests.support.etcd import Etcd, needs_etcd, new_prefix
from tests.support.jobs import assert_aligned, launched
from tests.support.network import Network, needs_namespaces
from tests.support.nginx import needs_nginx, reverse_proxy


def expect_straggler(page, rank):
    expect(page.locator(".verdict")).to_contain_text("of their time")
    expect(page.locator(".row.straggler .who")).to_have_text([f"rank {rank}"])
    expect(page.locator(".row.straggler .track i").first).to_be_visible()


def trusting(certificate):
    """The flag with which Chromium accepts this one."""
    key = x509.load_pem_x509_certificate(certificate.cert_chain_pems[0].bytes()).public_key()
    digest = hashlib.sha256(key.public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo)).digest()
    return f"--ignore-certificate-errors-spki-list={base64.b64encode(digest).decode()}"


@needs_namespaces
def test_over_tls_with_ranks_on_hosts_whose_clocks_differ(tmp_path):
    if subprocess.run(["unshare", "--time", "true"]).returncode:
        pytest.skip("there are no time namespaces")
    with contextlib.ExitStack() as stack:
        network, authority = stack.enter_context(Network(3)), trustme.CA()
        certificate = authority.issue_cert("127.0.0.1", network.ipv4[0])
        authority.cert_pem.write_to_path(tmp_path / "ca.pem")
        certificate.private_key_and_cert_chain_pem.write_to_path(tmp_path / "both.pem")
        (tmp_path / "tokens").write_text(TOKEN_FILE)
        flags = "--tls-cert", tmp_path / "both.pem", "--token-file", tmp_path / "tokens"
        daemon = stack.enter_context(Daemon(*flags, listen="0.0.0.0:0", prefix=network.prefix(0)))
        url = f"pgcomms://{network.ipv4[0]}:{daemon.port}"
        env = {"PGCOMM_TLS_CA": str(tmp_path / "ca.pem"), "PGCOMM_TOKEN": ADMIN}
        for node in (1, 0):
            host = [*network.prefix(1 + node), "unshare", "--time", "--monotonic", 10_000 * (1 + node)]
            place = "--nodes", 2, "--node-rank", node
            job = launched(url, "train", 2, "--last", 2, flags=place, prefix=host, env=env, wait=not node)
            stack.enter_context(job)

        browser = tmp_path / "browser"
        browser.write_text(f'#!/bin/sh\nexec {shlex.join([*network.prefix(0), CHROMIUM or ""])} "$@"\n')
        browser.chmod(0o700)
        with open_page(trusting(certificate), program=browser) as page:
            page.goto(f"https://127.0.0.1:{daemon.port}/#job=train")
            page.get_by_label("asks for a token").fill(ADMIN)
            page.keyboard.press("Enter")
            expect_straggler(page, 2)

        path = tmp_path / "trace.json"
        trace = [
            *network.prefix(0),
            *PGCOMM,
            "trace",
            "--url",
            url,
            "--job=train",
            "--timeout=60",
            "-o",
            path,
        ]
        wait_until(lambda: "of 4 ranks" in run(*trace, env=env).stderr, "all ranks answer")
        assert_aligned(path)


@needs_etcd
@needs_nginx
def test_behind_a_proxy_through_a_takeover(page, tmp_path):
    with contextlib.ExitStack() as stack:
        etcd = stack.enter_context(Etcd(tmp_path, size=1))
        daemons = stack.enter_context(Daemons(etcd, new_prefix()))
        first = daemons.active()
        address = stack.enter_context(reverse_proxy(tmp_path, daemons))
        with launched(daemons.url, "train", 2, "--last", 1):
            page.goto(address)
            expect_straggler(page, 1)

            first.kill()
            daemons.active(but=first)
            with page.expect_response(lambda response: response.ok and "/status" in response.url):
                expect(page.locator("#pulse")).to_contain_text("live")
            page.get_by_role("link", name="train").click()
            expect_straggler(page, 1)
            expect(page.locator("#restarted")).to_be_hidden()
            page.reload()
            expect_straggler(page, 1)
        expect(page.locator(".job")).to_contain_text("stopped: its launcher")

        for daemon in daemons:
            daemon.kill()
        expect(page.locator("#pulse")).to_contain_text(
            "a proxy answered in the daemon's place (HTTP 502); as of"
        )
        assert all(each.startswith(address) for each in page.requested)
