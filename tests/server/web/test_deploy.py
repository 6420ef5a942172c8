"""The files in deploy/, as far as they can be checked without systemd as init, Docker or a cluster."""

import contextlib
import json
import os
import re
import shutil
import socket
import ssl
import subprocess
import sys

import pytest
import yaml
from kubernetes_validate import validate

import pgcomm
from tests.client.cli.commands import REPOSITORY, Command, run, write_script
from tests.server.web.browsing import ADMIN, TOKEN_FILE, fetch
from tests.support.daemon import Daemon

DEPLOY = REPOSITORY / "deploy"
OLDEST_KUBERNETES = "1.27"


def manifests():
    paths = [path for path in DEPLOY.glob("kubernetes*/*.yaml") if path.name != "kustomization.yaml"]
    return [manifest for path in paths for manifest in yaml.safe_load_all(path.read_text())]


def container(name, kind):
    documents = yaml.safe_load_all((DEPLOY / "kubernetes" / name).read_text())
    (manifest,) = (document for document in documents if document["kind"] == kind)
    return manifest, manifest["spec"]["template"]["spec"]["containers"][0]


def settings_of(file):
    if file.endswith(".yaml"):
        return {each["name"]: each["value"] for each in container(file, "StatefulSet")[1]["env"]}
    return dict(re.findall(r"^(?:ENV |Environment=)(PGSERVER_\w+)=(\S+)$", (DEPLOY / file).read_text(), re.M))


@pytest.mark.parametrize("file", ["pgserver.service", "Dockerfile", "pgserver.yaml"])
def test_the_daemon_starts_with_these_settings(file, tmp_path):
    (tmp_path / "tokens").write_text(TOKEN_FILE)
    settings = {
        name: re.sub("^/(etc|var/lib)/pgserver", str(tmp_path), value)
        for name, value in settings_of(file).items()
    }
    assert settings["PGSERVER_LISTEN"] == "0.0.0.0:29600"  # the test's own flag overrides it
    with Daemon(env=os.environ | settings) as daemon:
        assert fetch(daemon, "/healthz").status == 200
        assert fetch(daemon, "/status").status == (200 if file == "Dockerfile" else 401)
    assert (tmp_path / "state.db").exists()


def test_the_manifests_fit_the_kubernetes_schemas():
    assert {"Service", "StatefulSet", "Job"} <= {manifest["kind"] for manifest in manifests()}
    for manifest in manifests():
        validate(manifest, OLDEST_KUBERNETES, strict=True)


def test_the_job_runs_with_what_kubernetes_would_give_its_pods(locked):
    job, rank = container("job.yaml", "Job")
    given = {"PGCOMM_JOB": job["metadata"]["name"], "PGCOMM_RUN_ID": "uid", "PGCOMM_TOKEN": ADMIN}
    env = {each["name"]: each.get("value") or given[each["name"]] for each in rank["env"]}
    with contextlib.ExitStack() as stack:
        pods = [
            stack.enter_context(
                Command(
                    sys.executable,
                    *rank["command"][1:],
                    env=env | {"PGCOMM_URL": locked.url, "JOB_COMPLETION_INDEX": str(index)},
                )
            )
            for index in range(job["spec"]["completions"])
        ]
        printed = [pod.finish().stdout for pod in pods]
    assert printed == [f"rank {index} of 4: the ranks sum to 6\n" for index in range(4)]


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="systemd is not installed")
def test_systemd_accepts_the_unit(tmp_path):
    unit = (DEPLOY / "pgserver.service").read_text()
    present = re.sub(r"(?m)^(Exec\w+)=\S+", rf"\1={sys.executable}", unit)
    (tmp_path / "pgserver.service").write_text(present)
    check = ["systemd-analyze", "verify", "--man=no", tmp_path / "pgserver.service"]
    result = subprocess.run(check, capture_output=True, text=True)
    assert result.returncode == 0 and "pgserver" not in result.stderr, result.stderr


def test_the_health_check_of_the_image(daemon):
    (command,) = re.findall(r"(?m)^HEALTHCHECK CMD (.*)$", (DEPLOY / "Dockerfile").read_text())
    arguments = json.loads(command.replace("29600", str(daemon.port)))[1:]
    subprocess.run([sys.executable, *arguments], check=True)


def recipe(clue):
    blocks = re.findall(r"```sh\n(.*?)```", (REPOSITORY / "docs/operations.md").read_text(), re.DOTALL)
    (found,) = (block for block in blocks if clue in block)
    return found


@pytest.mark.parametrize("umask", ["022", "077"])
def test_the_systemd_recipe_in_one_shell_leaves_what_the_service_can_read(tmp_path, umask):
    for folder in ("bin", "home", "clone/deploy", "etc/systemd/system"):
        (tmp_path / folder).mkdir(parents=True)
    shutil.copy(DEPLOY / "pgserver.service", tmp_path / "clone/deploy")
    venv = 'mkdir -p "$3/bin" && ln -s "$(command -v touch)" "$3/bin/pip"'
    for name, script in {"python3": venv, "useradd": "", "systemctl": ""}.items():
        write_script(tmp_path / "bin", f"#!/bin/sh\n{script}", name).chmod(0o755)
    typed = recipe("openssl rand") + recipe("systemctl enable")
    typed = re.sub(" /(opt|etc)/", rf" {tmp_path}/\1/", typed).replace("-g pgserver", f"-g {os.getgid()}")
    env = {"HOME": str(tmp_path / "home"), "PATH": f"{tmp_path}/bin:{os.environ['PATH']}"}
    typed = f"umask {umask}\n" + typed.replace("pip install .", "pip .")
    run("sh", "-ec", typed, env=env, cwd=tmp_path / "clone")

    wanted = {"opt/pgcomm": 0o755, "etc/pgserver": 0o755, "etc/pgserver/tokens": 0o640}
    wanted["home/pgserver-tokens"] = 0o600
    assert {name: (tmp_path / name).stat().st_mode & 0o777 for name in wanted} == wanted
    assert os.listdir(tmp_path / "clone") == ["deploy"]


async def test_the_tls_recipe_passes_strict_checks_and_serves_a_standby(tmp_path, monkeypatch):
    run("sh", "-ec", recipe("openssl req"), env={"HOME": str(tmp_path)})
    made = tmp_path / "pgserver-tls"
    strict = ssl.create_default_context(cafile=made / "ca.pem")
    strict.verify_flags |= ssl.VERIFY_X509_STRICT  # as from Python 3.13
    monkeypatch.setenv("PGCOMM_TLS_CA", str(made / "ca.pem"))
    with Daemon("--tls-cert", made / "daemon.pem", "--tls-key", made / "daemon.key") as daemon:
        with socket.create_connection((daemon.host, daemon.port)) as plain:
            strict.wrap_socket(plain, server_hostname="head").close()
        with socket.socket() as down:
            down.bind(("127.0.0.1", 0))
            both = f"pgcomms://127.0.0.1:{down.getsockname()[1]},127.0.0.1:{daemon.port}"
            async with pgcomm.connect(both, job="job", timeout=30) as store:
                assert await store.add("n", 1) == 1
