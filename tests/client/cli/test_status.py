import json
import os
import pty
import re
import signal
import socket

import numpy as np
import pytest

from tests.client.cli.commands import PGCOMM, Command, run, wait_until
from tests.support.daemon import Daemon
from tests.support.ranks import hear, say
from tests.support.scripted_ranks import ScriptedGroup

ESCAPE = "\x1b]0;owned\x07"


def status(url, *flags, **options):
    return run(*PGCOMM, "status", "--url", url, "--timeout", 60, *flags, **options)


def settled(url, *flags):
    """A busy machine can make any rank miss the half second that it has to answer."""
    shown = []
    wait_until(lambda: shown.append(status(url, *flags).stdout) or "silent" not in shown[-1], "ranks answer")
    return shown[-1]


def load_batch():
    say()
    hear()


async def train(g):
    for step in range(119):
        if (step, g.rank) == (118, 3):
            load_batch()
        await g.all_reduce(np.ones(4))


def test_a_real_job_that_straggles_freezes_and_dies(ranks, url, job):
    def shown(*flags):
        return status(url, "--job", job, *flags).stdout

    processes = ranks(4)
    processes.start(train, job=job)
    straggler = processes[3]
    who = f"rank 3 ({socket.gethostname()}, pid {straggler.pid})"
    straggler.hear()
    verdict = (
        rf"ranks 0-2 have waited \S+ s in all_reduce #118; {re.escape(who)} last finished all_reduce #117"
    )
    wait_until(lambda: re.search(verdict, shown()), "the others wait")
    stacks = settled(url, "--job", job, "--stacks").partition(f"stacks of {who}:")[2]
    assert "in load_batch" in stacks.partition("stacks of")[0]

    straggler.signal(signal.SIGSTOP)
    wait_until(lambda: f"{who} does not answer" in shown(), "it is seen to be frozen")
    straggler.kill()
    assert [process.error().ranks for process in processes[:3]] == [[3]] * 3
    assert re.search(rf"0 clients.*\n.*4 ranks: ended .* ago\n +{re.escape(who)} died", shown())


def test_a_thousand_ranks_fit_a_screen():
    with Daemon() as daemon:
        assert status(daemon.url).stdout == "no jobs\n"
        with ScriptedGroup(daemon, "big", 1000) as ranks:
            ranks.hold_up([777])
            overview = settled(daemon.url)
            chosen = settled(daemon.url, "--job", "big", "--ranks", "900-909, 777", "--stacks")
    assert re.sub(r"\d+ s\b", "T", re.sub(" +", " ", overview)).splitlines() == [
        "job big: 1,000 clients, 0 keys",
        " group world, generation 0, 1,000 ranks: live",
        " ranks 0-776,778-999 have waited T in all_reduce #118; "
        "rank 777 (node97, pid 1777) last finished all_reduce #117 at train.py:31",
        " RANKS STATE OPERATION AGE CALLED AT PROCESS",
        " 777 late after all_reduce #117 T train.py:31 node97, pid 1777",
        " 0-776,778-999 waiting in all_reduce #118 T train.py:31",
    ]
    assert "    ranks 900-909: waiting\n" in chosen
    assert re.search(r"stacks of rank 777 \(node97, pid 1777\):\n.*\n.*in load_batch", chosen)
    assert re.search(r"stacks of ranks 900-909:\n.*\n.*in all_reduce", chosen)
    assert "described 11 of 1,000 ranks" in chosen and len(chosen.splitlines()) < 30


def test_foreign_text_cannot_drive_the_terminal(daemon, job):
    name = job + ESCAPE
    with ScriptedGroup(daemon, name, 2, name=ESCAPE, host=lambda rank: ESCAPE) as ranks:
        ranks.hold_up([1], site=ESCAPE, label=ESCAPE, shape=ESCAPE)
        shown = status(daemon.url, "--job", name).stdout
        ranks.fail(1, f"raised {ESCAPE}")
    shown += status(daemon.url, "--job", name).stdout
    assert shown.replace("\n", "").isprintable()
    assert r"raised \x1b]0;owned\x07" in shown


@pytest.mark.parametrize(
    ("flags", "code", "complaint"),
    [
        (["--job", "no such"], 1, "the daemon has no job 'no such'"),
        (["--stacks"], 1, "--stacks needs --job"),
        (["--job", "j", "--ranks", "one"], 2, "expected ranks such as 0-2,7"),
    ],
)
def test_mistakes_are_named(url, flags, code, complaint):
    assert complaint in status(url, *flags, status=code).stderr


def test_watch_outlasts_a_restart_of_the_daemon():
    with Daemon() as first:
        flags = ["--url", first.url, "--watch", 0.05, "--json", "--timeout", 0.5]
        with Command(*PGCOMM, "status", *flags) as watch:
            watch.read_until('"jobs": []')
            first.kill()
            assert "daemon at" in json.loads(watch.read_until('"error"')[-1])["error"]
            with Daemon(listen=first.url) as second, ScriptedGroup(second, "later", 1):
                assert json.loads(watch.read_until("later")[-1])["jobs"][0]["name"] == "later"
            watch.send_signal(signal.SIGINT)
            assert watch.finish().stderr == ""


def test_watch_on_a_terminal_redraws_and_keeps_the_top_in_view(daemon, job):
    screen, terminal = pty.openpty()
    flags = ["--url", daemon.url, "--job", job, "--watch", 0.05, "--timeout", 60]
    size = {"LINES": "8", "COLUMNS": "200"}
    with ScriptedGroup(daemon, job, 2) as ranks, open(screen, "rb", buffering=0) as reader:
        ranks.hold_up([1])
        with Command(*PGCOMM, "status", *flags, stdout=terminal, env=size) as watch:
            os.close(terminal)
            shown = b""
            while shown.count(b"\x1b[2J") < 2:
                shown += reader.read(4096)
            watch.kill()
            watch.wait()
    lines = shown.split(b"\x1b[H\x1b[2J")[1].decode().splitlines()
    assert len(lines) == 7 and lines[1].startswith(f"job {job}:") and lines[-1].endswith("more lines")


def test_no_daemon_is_an_error_that_says_where_it_looked():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        result = run(*PGCOMM, "status", "--url", address, "--timeout", 0, status=1)
    assert f"cannot reach the daemon at pgcomm://{address}" in result.stderr
