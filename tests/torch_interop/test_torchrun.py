"""The real torchrun: unmodified against the daemon's TCPStore, and with `--rdzv-backend=pgcomm`."""

import concurrent.futures
import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from torch.distributed.elastic import rendezvous

from tests.support.daemon import Daemon
from tests.torch_interop.test_tcpstore import daemon_with_ports

WORKER = Path(__file__).with_name("worker.py")
STOCK = {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}


@pytest.fixture
def torchrun(tmp_path):
    launchers = []

    def start(*arguments, env=None):
        with open(tmp_path / f"errors-{len(launchers)}", "w") as errors:
            launcher = subprocess.Popen(
                [sys.executable, "-m", "torch.distributed.run", "--local-addr=127.0.0.1", *arguments],
                env=os.environ | (env or {}),
                stdout=subprocess.PIPE,
                stderr=errors,
                text=True,
            )
        launcher.errors = Path(errors.name)
        launchers.append(launcher)
        return launcher

    yield start
    for launcher in launchers:
        kill(launcher)
        launcher.stdout.close()


def kill(launcher):
    if launcher.poll() is None:
        for process in [psutil.Process(launcher.pid), *psutil.Process(launcher.pid).children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        launcher.wait()


def lines(launcher):
    output = launcher.stdout.read()
    assert launcher.wait() == 0, launcher.errors.read_text()
    return sorted(output.splitlines())


def test_two_stock_jobs_share_a_daemon_and_one_restarts_its_workers(torchrun, tmp_path):
    with daemon_with_ports(tmp_path, 2) as (_, ports):
        restarting, plain = (
            torchrun(
                *(
                    "--nproc-per-node=2",
                    "--max-restarts=1",
                    "--master-addr=127.0.0.1",
                    f"--master-port={port}",
                ),
                *(WORKER, "gloo", plan),
                env=STOCK | {"TORCHELASTIC_USE_AGENT_STORE": "True", "MASTER_PORT": str(port)},
            )
            for port, plan in zip(ports, ["crash", "finish"], strict=True)
        )
        assert lines(plain) == [f"rank {rank} of 2, attempt 0, pgcomm False" for rank in (0, 1)]
        assert lines(restarting) == [f"rank {rank} of 2, attempt 1, pgcomm False" for rank in (0, 1)]


def test_a_stock_c10d_rendezvous_can_use_its_id_again(torchrun, daemon):
    arguments = [
        "--rdzv-backend=c10d",
        f"--rdzv-endpoint=127.0.0.1:{daemon.port}",
        "--rdzv-conf=is_host=false",
    ]
    for _ in range(2):
        launcher = torchrun(*arguments, "--rdzv-id=again", "--no-python", "printenv", "WORLD_SIZE", env=STOCK)
        assert lines(launcher) == ["1"]


def test_two_nodes_restart_after_a_crash_on_the_pgcomm_back_end(torchrun, url, job):
    arguments = ["--rdzv-backend=pgcomm", f"--rdzv-endpoint={url}", f"--rdzv-id={job}", "--max-restarts=1"]
    nodes = [torchrun(*arguments, "--nnodes=2", WORKER, "pgcomm", "crash") for _ in range(2)]
    finished = sorted(line.split(",")[0] for node in nodes for line in lines(node))
    assert finished == ["rank 0 of 2", "rank 1 of 2"]


def test_an_elastic_job_grows_and_shrinks_without_using_up_restarts(torchrun, url, job):
    def node():
        return torchrun(
            *("--rdzv-backend=pgcomm", f"--rdzv-endpoint={url}", f"--rdzv-id={job}", "--nnodes=1:2"),
            *("--rdzv-conf=last_call_timeout=0", "--no-python"),
            *("sh", "-c", 'echo "$RANK of $WORLD_SIZE"; exec sleep 100'),
        )

    first = node()
    assert first.stdout.readline() == "0 of 1\n"
    second = node()
    assert (first.stdout.readline(), second.stdout.readline()) == ("0 of 2\n", "1 of 2\n")
    kill(first)
    assert second.stdout.readline() == "0 of 1\n"
    workers = psutil.Process(second.pid).children()
    second.send_signal(signal.SIGTERM)
    second.wait()
    for worker in workers:  # torchrun forgets one that it had only just started
        with contextlib.suppress(psutil.NoSuchProcess):
            worker.kill()
    assert second.stdout.read() == ""


@pytest.fixture
def handler(url, job, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    with contextlib.ExitStack() as stack:

        def make(least, most, run_id=job, url=url, **config):
            parameters = rendezvous.RendezvousParameters("pgcomm", url, run_id, least, most, **config)
            made = rendezvous.registry.get_rendezvous_handler(parameters)
            stack.callback(made.shutdown)
            return made

        yield make


def test_a_spare_node_disturbs_nobody_and_leaves_when_the_job_ends(handler):
    member, spare = handler(1, 1), handler(1, 1)
    assert member.next_rendezvous().world_size == 1
    with concurrent.futures.ThreadPoolExecutor() as pool:
        waiting = pool.submit(spare.next_rendezvous)
        while member._count("torchrun/knocks") < 1:
            time.sleep(0.05)
        assert [member.num_nodes_waiting() for _ in range(3)] == [0, 0, 0]
        member.shutdown()
        assert isinstance(waiting.exception(), rendezvous.RendezvousGracefulExitError)
    spare.shutdown()
    assert handler(1, 1).next_rendezvous().world_size == 1


def test_launchers_outlast_a_restart_of_the_daemon_or_else_meet_afresh(handler, tmp_path):
    with Daemon("--state", tmp_path / "state") as first:
        launcher = handler(1, 2, url=first.url, last_call_timeout=0)
        store = launcher.next_rendezvous().store
        store.set("key", "value")
    assert launcher.num_nodes_waiting() == 0
    with Daemon("--state", tmp_path / "state", listen=first.url):
        assert store.get("key") == b"value"
        assert launcher.num_nodes_waiting() == 0
    with Daemon(listen=first.url):
        while not launcher.num_nodes_waiting():
            time.sleep(0.05)
        assert not launcher.next_rendezvous().store.check(["key"])
        assert launcher.shutdown()


def test_too_few_nodes_and_bad_settings_get_clear_errors(handler):
    with pytest.raises(rendezvous.RendezvousTimeoutError, match="1 of 2 or more have arrived"):
        handler(2, 3, join_timeout="1").next_rendezvous()
    with pytest.raises(ValueError, match="--rdzv-id"):
        handler(1, 1, run_id="none")
    with pytest.raises(ValueError, match="join_timeout must be a number of seconds"):
        handler(1, 1, join_timeout="soon")
