"""Real jobs, as `pgcomm status` and `pgcomm trace` see them."""

import itertools
import json
import os
import re
import signal
import socket
import subprocess
import sys

import pytest

from pgproto.private import name_prefix
from tests.client.cli.commands import PGCOMM, Command, run, wait_until, write_script
from tests.server.web.browsing import fetch, status
from tests.support.daemon import Daemon
from tests.support.jobs import STEPS, assert_aligned, launched, operations_in
from tests.support.network import Network, needs_namespaces


def described(daemon, job):
    return status(daemon, job=job)["jobs"][0]


def test_the_slow_rank_is_named_and_not_the_one_that_waits_for_it(job, tmp_path):
    with Daemon() as daemon, launched(daemon.url, job, 4, "--last", 3, "--pair") as launcher:
        named = []

        def has_verdict():
            named.extend(described(daemon, job)["groups"][0]["stragglers"])
            return named

        wait_until(has_verdict, "there is a verdict")
        assert [each["rank"] for each in named] == [3]
        wait_until(lambda: "\npgserver_stragglers 1.0" in fetch(daemon, "/metrics").text, "it is counted")
        assert 0 < float(re.search(r"\npgserver_waiting_ratio (.*)", fetch(daemon, "/metrics").text)[1]) < 1

        path, said = tmp_path / "trace.json", []
        trace = [*PGCOMM, "trace", "--url", daemon.url, "--job", job, "-o", path, "--timeout", 60]
        wait_until(lambda: said.append(run(*trace).stderr) or "of 4 ranks" in said[-1], "all ranks answer")
        operations = operations_in(path)
        assert_aligned(path)
        assert {each["args"]["bytes"] for each in operations[3] if each["cat"] == "done"} == {16, 32}
        assert all(each["args"]["site"].startswith(f"{STEPS}:") for each in operations[0])
        assert "no such rank that runs" in run(*trace, "--ranks", 9, status=1).stderr

        launcher.send_signal(signal.SIGTERM)
        launcher.finish()
        wait_until(lambda: described(daemon, job)["endings"], "it has ended")
        assert [each["rank"] for each in described(daemon, job)["endings"][0]["stragglers"]] == [3]
        assert "pgcomm run --trace" in run(*trace, status=1).stderr


def test_a_job_that_is_held_up_and_then_stopped(daemon, job):
    with launched(daemon.url, job, 3, "--hang", "1=3") as launcher:
        held_up = re.compile(r"ranks 0,2 have waited .* in all_reduce #3; rank 1")
        wait_until(lambda: held_up.match(described(daemon, job)["groups"][0]["verdict"]), "they wait")
        launcher.send_signal(signal.SIGTERM)
        assert launcher.finish().returncode == 128 + signal.SIGTERM
    wait_until(lambda: described(daemon, job)["endings"], "it has ended")
    shown = run(*PGCOMM, "status", "--url", daemon.url, "--job", job, "--timeout", 60).stdout
    assert f"stopped: its launcher on {socket.gethostname()} got SIGTERM" in shown
    assert re.search(r"ranks 0,2 had waited \S+ s in all_reduce #3 for rank 1 \(", shown)


def test_a_signal_that_reaches_a_rank_before_its_launcher_blames_nobody(daemon, job):
    with launched(daemon.url, job, 2) as launcher:
        first = described(daemon, job)["groups"][0]["ranks"][0]["pid"]
        launcher.send_signal(signal.SIGSTOP)
        launcher.send_signal(signal.SIGTERM)
        os.kill(first, signal.SIGTERM)
        try:
            wait_until(lambda: described(daemon, job)["endings"], "its peer has missed it")
        finally:
            launcher.send_signal(signal.SIGCONT)
        launcher.finish()
    wait_until(lambda: described(daemon, job)["endings"][0]["cause"] == "stopped", "the launcher is heard")


def test_a_stop_blames_none_of_the_children_that_a_rank_has_started(daemon, job, tmp_path):
    script = write_script(
        tmp_path,
        """
        import multiprocessing, signal, time, numpy as np, pgcomm

        def work(rank):
            with pgcomm.blocking.join(rank=rank, size=2) as g:
                g.barrier()
                print("under way", flush=True)
                g.recv(np.ones(1), 0) if rank else time.sleep(600)

        if __name__ == "__main__":
            spawn = multiprocessing.get_context("spawn")
            children = [spawn.Process(target=work, args=[rank]) for rank in range(2)]
            signal.signal(signal.SIGTERM, lambda *_: children[0].terminate())  # and the other sees it go
            for child in children:
                child.start()
            children[1].join()
        """,
    )
    with Command(*PGCOMM, "run", "-n", 1, "--url", daemon.url, "--job", job, script) as launcher:
        launcher.read_until("under way")
        launcher.send_signal(signal.SIGTERM)
        launcher.finish()
    wait_until(lambda: described(daemon, job)["endings"], "it has ended")
    assert described(daemon, job)["endings"][0]["cause"] == "stopped"


def test_a_whole_run_is_traced_though_a_rank_is_killed(tmp_path):
    path, temporary = tmp_path / "trace.json", tmp_path / "temporary"
    temporary.mkdir()
    command = [*PGCOMM, "run", "-n", 3, "--trace", path, STEPS, "--die", "1=5"]
    result = run(*command, status=128 + signal.SIGKILL, env={"TMPDIR": str(temporary)})
    assert f"operations to {path}" in result.stderr and not list(temporary.iterdir())
    operations = operations_in(path)
    assert [(each["args"]["seq"], each["cat"]) for each in operations[1]] == [
        (seq, "done") for seq in range(5)
    ]
    assert sorted(operations) == [0, 1, 2]
    assert_aligned(path)
    assert "was killed by SIGKILL" in [each["name"] for each in json.loads(path.read_text())["traceEvents"]]


def test_a_whole_run_is_longer_than_the_ring_and_has_messages_and_overlaps(tmp_path):
    script = write_script(
        tmp_path,
        """
        import asyncio, numpy as np, pgcomm

        async def main():
            async with pgcomm.join() as g:
                for _ in range(1000):
                    await asyncio.gather(*[g.all_reduce(np.ones(1)) for _ in range(5)])
                await (g.recv(np.ones(3), 0, tag=9) if g.rank else g.send(np.ones(3), 1, tag=9))
                raise SystemExit(3 * g.rank)

        asyncio.run(main())
        """,
    )
    path = tmp_path / "trace.json"
    run(*PGCOMM, "run", "-n", 2, "--trace", path, script, status=3)
    *collectives, message = operations_in(path)[1]
    assert [each["args"]["seq"] for each in collectives] == list(range(5000))
    assert (message["name"], message["args"]["tag"], message["args"]["peer"]) == ("recv", "9", "0")
    by_thread = sorted(collectives, key=lambda each: (each["tid"], each["ts"]))
    for one, other in itertools.pairwise(by_thread):
        assert one["tid"] != other["tid"] or one["ts"] + one["dur"] <= other["ts"]


def test_a_trace_file_that_cannot_be_written_is_refused_before_the_run(tmp_path):
    result = run(*PGCOMM, "run", "-n", 1, "--trace", tmp_path / "absent/trace.json", STEPS, status=1)
    assert "No such file or directory" in result.stderr and result.stdout == ""


def test_a_look_at_a_private_daemon_before_its_first_rank_has_come_does_not_end_it():
    with Daemon("--exit-when-unused") as daemon:
        run(*PGCOMM, "status", "--url", daemon.url, "--timeout", 60)
        with pytest.raises(subprocess.TimeoutExpired):
            daemon.process.wait(1)


@pytest.fixture
def alone():
    """A host on which there are no daemons but the test's."""
    with Network(1) as network:
        yield network.prefix(0)


@needs_namespaces
def test_status_and_trace_find_private_daemons_without_an_address(alone, tmp_path):
    def shown(*flags, **options):
        return run(*alone, *PGCOMM, "status", "--timeout", 10, *flags, **options).stdout

    (tmp_path / "tokens").write_text("a-token-of-its-job")
    flags = "--private", "--token-file", tmp_path / "tokens"  # as torch's rank 0 starts it for several hosts
    with (
        launched(None, "first", 2, prefix=alone),
        Daemon(*flags, listen="0.0.0.0:0", prefix=alone) as locked,
        launched(
            f"127.0.0.1:{locked.port}", "second", 1, prefix=alone, env={"PGCOMM_TOKEN": "a-token-of-its-job"}
        ),
        Daemon(listen="127.0.0.1:29600", prefix=alone),
        launched("127.0.0.1:29600", "usual", 1, prefix=alone),
    ):
        jobs = {job["name"]: job.get("daemon") for job in json.loads(shown("--json"))["jobs"]}
        assert jobs == {"first": jobs["first"], "second": f"pgcomm://127.0.0.1:{locked.port}", "usual": None}
        assert f"private daemon {jobs['first']}, page http://127.0.0.1:" in shown("--job", "first")
        assert "first" not in shown(env={"PGCOMM_URL": "127.0.0.1:29600"})
        run(*alone, *PGCOMM, "trace", "--job", "first", "-o", tmp_path / "trace.json", "--timeout", 60)
        assert operations_in(tmp_path / "trace.json")
    assert "cannot reach the daemon" in run(*alone, *PGCOMM, "status", "--timeout", 0, status=1).stderr


ANOTHER_USER = """
import os, re, socket, sys
(name,) = set(re.findall("@(pgserver-private.*)", open("/proc/net/unix").read()))
os.setuid(65534)
with socket.socket(socket.AF_UNIX) as visitor:
    visitor.connect("\\0" + name)
    print("it said", visitor.recv(100), flush=True)
with socket.create_server("\\0" + sys.argv[1] + "abc", family=socket.AF_UNIX) as listener:
    print("listening", flush=True)
    with listener.accept()[0] as visitor:
        visitor.send(b"127.0.0.1:1")
"""


@needs_namespaces
def test_private_daemons_are_between_processes_of_one_user(alone):
    other = [*alone, sys.executable, "-c", ANOTHER_USER, name_prefix(os.geteuid())]
    with Daemon("--private", prefix=alone), Command(*other) as stranger:
        assert stranger.read_until("listening")[0] == "it said b''\n"
        result = run(*alone, *PGCOMM, "status", "--timeout", 60)
        stranger.finish()
    assert (result.stdout, result.stderr) == ("no jobs\n", "")
