"""Tokens and TLS, with a real daemon and the real client."""

import os
import signal
import subprocess

import pytest
import trustme

import pgcomm
from pgserver.cli.tokens import read_tokens
from pgserver.core.access import ADMIN, Rights, fingerprint
from pgserver.errors import StartError
from pgserver.net.tls import load_context
from tests.support.daemon import Daemon, Restartable, refusal_to_start
from tests.support.proxy import Proxy

CLEAN = "Admin-Secret admin\nTeam-Secret job One team-*\n"


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode(),
        CLEAN.strip().encode(),
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        "# tokens\n\n  Admin-Secret  admin \n\tTeam-Secret\u00a0JOBS One, team-*  # the team\n".encode(),
        b"Admin-Secret ADMIN\nTeam-Secret Job One,team-*",
    ],
)
def test_a_token_file_as_people_write_it(tmp_path, content):
    (tmp_path / "tokens").write_bytes(content)
    expected = {fingerprint("Admin-Secret"): ADMIN, fingerprint("Team-Secret"): Rights(("One", "team-*"))}
    assert read_tokens(tmp_path / "tokens") == expected


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (b"# nothing\n", "holds no token"),
        (b"secret\n", "line 1 is shorter"),
        (b"\nadmin Long-Secret\n", "line 2 is not understood"),
        (b"Long-Secret job\n", "not understood"),
        (b"Long-Secret admin one\n", "not understood"),
        (b"Long-Secret admin\nLong-Secret job one\n", "earlier line"),
        *(
            (b"%s\nLong-Secret admin\n" % title, "line 1 has no role")
            for title in (b"Production", b"[tokens]")
        ),
        (b"Long-Secret job one\n\nOther-Secret\n", "line 3 has no role"),
        (b"Training job tokens\nLong-Secret admin\n", "line 1 reads like a title"),
        (b"PRODUCTION ADMIN\nLong-Secret admin\n", "line 1 reads like a title"),
        *(
            (b"%s\n# Long-Secret\n" % title, "line 1 reads like")
            for title in (b"Production", b"[tokens]", b"=" * 9)
        ),
        (b"Long-Secret\xff", "not UTF-8"),
    ],
)
def test_a_bad_token_file_is_explained_without_quoting_it(tmp_path, content, complaint):
    (tmp_path / "tokens").write_bytes(content)
    with pytest.raises(StartError, match=complaint) as caught:
        read_tokens(tmp_path / "tokens")
    assert "Secret" not in str(caught.value)


def test_listening_beyond_loopback_needs_tokens_or_a_flag():
    apart = ["unshare", "--map-root-user", "--net"]
    if subprocess.run(["sh", "-c", " ".join([*apart, "true"])], capture_output=True).returncode:
        pytest.skip("it needs a network namespace")
    assert "--allow-anonymous" in refusal_to_start("--listen", "0.0.0.0:0", prefix=apart)
    with Daemon("--allow-anonymous", listen="0.0.0.0:0", prefix=apart) as daemon:
        assert daemon.host == "0.0.0.0"


def reload(daemon, expected):
    daemon.process.send_signal(signal.SIGHUP)
    logs = ""
    while expected not in logs:
        logs += (line := daemon.process.stderr.readline())
        assert line
    return logs


async def test_tokens_admit_and_sighup_revokes(tmp_path, monkeypatch):
    (tokens := tmp_path / "tokens").write_text(CLEAN)
    with Daemon("--token-file", tokens, "--log-level", "debug", stderr=subprocess.PIPE) as daemon:
        for token, job, complaint in [
            (None, "One", "PGCOMM_TOKEN"),
            ("Wrong-Secret", "One", "does not know"),
            ("Team-Secret", "Two", "not valid for job 'Two'"),
        ]:
            with pytest.raises(pgcomm.AuthError, match=complaint):
                await pgcomm.connect(daemon.url, job=job, token=token)
        monkeypatch.setenv("PGCOMM_TOKEN", "\ufeffTeam-Secret\r\n")
        async with (
            pgcomm.connect(daemon.url, job="One") as team,
            pgcomm.connect(daemon.url, job="One", token="Admin-Secret") as admin,
        ):
            tokens.write_text("Short")
            logs = reload(daemon, "Nothing was reloaded")
            await team.set("k", b"v")
            tokens.write_text("Admin-Secret")
            logs += reload(daemon, "reloaded 1 token")
            with pytest.raises(pgcomm.AuthError):
                await team.get("k")
            assert await admin.get("k") == b"v"
        daemon.process.terminate()
        assert "Secret" not in logs + daemon.process.stderr.read()
        daemon.process.stderr.close()


@pytest.fixture
def authority(tmp_path, monkeypatch):
    made = trustme.CA()
    made.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("PGCOMM_TLS_CA", str(tmp_path / "ca.pem"))
    return made


async def test_tls_carries_large_values_and_a_restart(tmp_path, authority):
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "both.pem")
    value = os.urandom(5 * 2**20)
    with Restartable("--tls-cert", tmp_path / "both.pem", "--state", tmp_path / "state") as daemon:
        assert daemon.url.startswith("pgcomms://")
        async with pgcomm.connect(daemon.url, job="job", timeout=60) as store:
            await store.set("k", value)
            daemon.restart()
            assert await store.get("k") == value


async def test_each_mistake_with_tls_is_named_at_once(tmp_path, authority, monkeypatch, url):
    async def complaint(address):
        with pytest.raises(pgcomm.ServerError) as caught:
            await pgcomm.connect(address, job="job", timeout=600)
        return str(caught.value)

    def issue(name):
        authority.issue_cert(name).private_key_and_cert_chain_pem.write_to_path(tmp_path / "both.pem")

    issue("elsewhere.example")
    with Daemon("--tls-cert", tmp_path / "both.pem", stderr=subprocess.PIPE) as daemon, daemon.process.stderr:
        assert "mismatch" in await complaint(daemon.url)
        issue("127.0.0.1")
        reload(daemon, "and the TLS certificate")
        await (await pgcomm.connect(daemon.url, job="job")).close()
        assert "takes only TLS" in await complaint(daemon.url.replace("pgcomms", "pgcomm"))
        assert "--tls-cert" in await complaint(url.replace("pgcomm", "pgcomms"))
        trustme.CA().cert_pem.write_to_path(tmp_path / "ca.pem")
        assert "certificate is not accepted" in await complaint(daemon.url)
        monkeypatch.setenv("PGCOMM_TLS_CA", str(tmp_path / "absent"))
        assert "No such file" in await complaint(daemon.url)


async def test_a_client_that_forgets_the_scheme_keeps_its_token_off_the_wire(tmp_path, authority):
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "both.pem")
    with (
        Daemon("--tls-cert", tmp_path / "both.pem") as daemon,
        Proxy(daemon.host, daemon.port) as proxy,
        pytest.raises(pgcomm.AuthError, match="takes only TLS"),
    ):
        await pgcomm.connect(proxy.url.removeprefix("pgcomm://"), job="job", token="Team-Secret")
    assert b"takes only TLS" in proxy.beginning and b"Team-Secret" not in proxy.beginning


def test_a_certificate_that_cannot_be_used_is_explained(tmp_path, authority):
    authority.issue_cert("a.example").private_key_pem.write_to_path(tmp_path / "key.pem")
    for certificate, key, complaint in [
        ("ca.pem", "key.pem", "do not match"),
        ("key.pem", "key.pem", "PEM form"),
        ("absent", "key.pem", "No such file"),
    ]:
        with pytest.raises(StartError, match=complaint):
            load_context(tmp_path / certificate, tmp_path / key)
