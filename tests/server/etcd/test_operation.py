"""What an operator does: flags, TLS and users, a full etcd, backups and moves."""

import asyncio
import contextlib
import os
import ssl
import subprocess
import sys

import pytest
import trustme
import yaml

import pgcomm
from pgserver.cli.flags import parse_flags
from pgserver.errors import StartError
from pgserver.persistence.etcd import settings
from tests.client.cli.commands import REPOSITORY
from tests.server.web.browsing import ADMIN, TOKEN_FILE
from tests.support.daemon import Daemon, Restartable, refusal_to_start
from tests.support.etcd import QUICK, Etcd, encode, needs_etcd


def pgserver(*flags):
    command = [sys.executable, "-m", "pgserver", *flags]
    return subprocess.run(command, capture_output=True, text=True, timeout=60)


def test_urls_and_passwords_as_people_write_them(tmp_path):
    (tmp_path / "password").write_bytes(b"\xef\xbb\xbfopen sesame\r\n")
    environment = {
        "PGSERVER_ETCD": " HTTP://Etcd-0:1/ , etcd-1,[::1],\r\n",
        "PGSERVER_ETCD_PREFIX": "/team",
        "PGSERVER_ETCD_USER": "me",
        "PGSERVER_ETCD_PASSWORD_FILE": str(tmp_path / "password"),
    }
    found = settings.from_options(parse_flags([], environment))
    assert found.urls == ["http://etcd-0:1", "http://etcd-1:2379", "http://[::1]:2379"]
    assert (found.prefix, found.password) == ("/team/", "open sesame") and "sesame" not in repr(found)


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("--etcd ,", "one or more URLs"),
        ("--etcd ftp://a", "not a URL"),
        ("--etcd http://a/v3", "not a URL"),
        ("--etcd http://a,https://b", "all with https://"),
        ("--etcd http://me:secret@a", "takes no password"),
        ("--etcd a --etcd-lease 2.5", "whole number"),
        ("--etcd a --etcd-user me", "both"),
        ("--etcd a --etcd-user me --etcd-password-file /dev/null", "is empty"),
        ("--etcd a --etcd-ca ca.pem", "need https://"),
        ("--etcd https://a --etcd-ca absent.pem", "No such file"),
        ("--etcd https://a --etcd-key key.pem", "needs --etcd-cert"),
    ],
)
def test_mistakes_in_the_flags(flags, complaint, capsys):
    with pytest.raises((SystemExit, StartError)) as raised:
        settings.from_options(parse_flags(flags.split(), {}))
    said = capsys.readouterr().err + str(raised.value)
    assert complaint in said and "secret" not in said


@needs_etcd
async def test_tls_client_certificates_and_a_user_confined_to_the_prefix(tmp_path):
    authority, context = trustme.CA(), ssl.create_default_context()
    certificate = authority.issue_cert("127.0.0.1")
    authority.configure_trust(context)
    certificate.configure_cert(context)
    authority.cert_pem.write_to_path(ca := tmp_path / "ca.pem")
    certificate.private_key_and_cert_chain_pem.write_to_path(pem := tmp_path / "cert.pem")
    (password := tmp_path / "password").write_text("pässword\n")
    tls = ["--cert-file", pem, "--key-file", pem, "--trusted-ca-file", ca, "--client-cert-auth"]
    with Etcd(tmp_path, 1, [*QUICK, *tls, "--bcrypt-cost", "4"], context) as etcd:
        etcd.confine("daemon", "/pgcomm/", "pässword")
        secure = ["--etcd", etcd.url, "--etcd-ca", ca, "--etcd-cert", pem]
        login = ["--etcd-user", "daemon", "--etcd-password-file", password]
        with Daemon(*secure, *login) as daemon:
            async with pgcomm.connect(daemon.url, job="job", timeout=60) as store:
                assert await store.add("n", 1) == 1
                etcd.token = etcd.call("auth/authenticate", name="root", password="pässword")["token"]
                etcd.call("auth/user/changepw", name="daemon", password="pässword")  # which ends its login
                assert await store.add("n", 1) == 2
        assert "permission denied" in refusal(*secure, *login, "--etcd-prefix", "/other/")
        assert "invalid user ID or password" in refusal(*secure, *login[:3], ca)
        assert "certificate is not accepted" in refusal("--etcd", etcd.url, "--export", tmp_path / "copy")


def refusal(*flags):
    outcome = pgserver("--listen", "127.0.0.1:0", *flags)
    assert (outcome.returncode, outcome.stderr.count("\n")) == (1, 1), outcome
    return outcome.stderr


@needs_etcd
async def test_a_full_etcd_refuses_writes_serves_reads_and_recovers(tmp_path):
    quota = ["--quota-backend-bytes", str(4 * 2**20)]
    with Etcd(tmp_path, 1, [*QUICK, *quota]) as etcd, Daemon("--etcd", etcd.url) as daemon:
        async with pgcomm.connect(daemon.url, job="job", timeout=60) as store:
            await store.set("k", b"kept")
            with pytest.raises(OSError):  # somebody else fills it
                while True:
                    etcd.call("kv/put", key=encode("theirs"), value=encode(os.urandom(2**18)))
            with pytest.raises(pgcomm.LimitError, match="etcd has reached its space quota"):
                await store.set("large", os.urandom(2**16))
            assert [await store.peek("k"), await store.peek("large")] == [b"kept", None]
            while not await is_taken(store.set("k", b"new")):
                make_room(etcd)
                await asyncio.sleep(0.2)
            assert await store.peek("k") == b"new"


async def is_taken(write):
    with contextlib.suppress(pgcomm.LimitError):
        await write
        return True
    return False


def make_room(etcd):
    """As etcd's manual says."""
    with contextlib.suppress(OSError):  # compacted already
        etcd.call("kv/compaction", revision=etcd.revision(), physical=True)
    etcd.call("maintenance/defragment")
    for alarm in etcd.call("maintenance/alarm").get("alarms", ()):
        etcd.call("maintenance/alarm", action="DEACTIVATE", **alarm)


async def test_a_client_rides_out_a_move_to_etcd_and_back(etcd, prefix, tmp_path):
    in_etcd = ("--etcd", etcd.url, "--etcd-prefix", prefix)
    first, copy, backup, last = (tmp_path / name for name in ("first", "copy", "backup", "last"))
    with Restartable("--state", first) as daemon:
        listen = f"{daemon.host}:{daemon.port}"
        async with pgcomm.connect(daemon.url, job="job", timeout=60) as store:
            await store.set("mine", b"", ephemeral=True)
            assert await store.add("n", 1) == 1
            assert pgserver("--state", first, "--export", copy).returncode == 0
            daemon.kill()
            assert pgserver(*in_etcd, "--import", copy).returncode == 0
            with Daemon(*in_etcd, listen=listen):
                assert await store.add("n", 1) == 2
                assert pgserver(*in_etcd, "--export", backup).returncode == 0
                assert "holds state already" in refusal(*in_etcd, "--import", copy)
            assert pgserver("--state", last, "--import", backup).returncode == 0
            with Daemon("--state", last, listen=listen):
                assert (await store.add("n", 1), await store.peek("mine")) == (3, b"")
                await store.close()
    assert backup.stat().st_mode & 0o777 == 0o600 and not list(tmp_path.glob(".*"))
    assert "it exists" in refusal(*in_etcd, "--export", first)
    assert "holds state already" in refusal("--state", first, "--import", backup)


def test_nothing_to_export_leaves_no_file(etcd, prefix, tmp_path):
    assert "holds no state" in refusal(
        "--etcd", etcd.url, "--etcd-prefix", prefix, "--export", tmp_path / "a"
    )
    assert "no such file" in refusal("--state", tmp_path / "a", "--import", tmp_path / "b").lower()
    assert not list(tmp_path.iterdir())
    assert "choose between" in refusal_to_start("--etcd", etcd.url, "--state", tmp_path / "a")


async def test_the_kubernetes_pods_start_with_their_settings_over_those_of_the_image(etcd, prefix, tmp_path):
    manifests = yaml.safe_load_all((REPOSITORY / "deploy/kubernetes-etcd/pgserver.yaml").read_text())
    (pods,) = (each["spec"]["template"]["spec"] for each in manifests if each["kind"] == "StatefulSet")
    given = {each["name"]: each["value"] for each in pods["containers"][0]["env"]}
    (tmp_path / "tokens").write_text(TOKEN_FILE)
    here = {"PGSERVER_ETCD": etcd.url, "PGSERVER_TOKEN_FILE": str(tmp_path / "tokens")}
    assert here.keys() < given.keys()
    image = {"PGSERVER_STATE": str(tmp_path / "state.db")}
    with Daemon("--etcd-prefix", prefix, env=os.environ | image | given | here) as daemon:
        async with pgcomm.connect(daemon.url, job="job", token=ADMIN, timeout=60):
            assert prefix + "head" in etcd.under(prefix)
