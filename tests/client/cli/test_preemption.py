"""A job that is warned by a signal finishes its checkpoint."""

import contextlib
import re
import signal
import sys
from pathlib import Path

import psutil
import pytest

from tests.client.cli.commands import PGCOMM, REPOSITORY, Command, run, write_script
from tests.client.cli.test_real_launchers import SLURM, needs_slurm

MANUAL = (REPOSITORY / "docs/launching.md").read_text()
(RECIPE,) = re.findall(r"```python\n(.*?)```", MANUAL.partition("## Preemption")[2], re.DOTALL)

# Saving takes long enough for a daemon that heeds the signal to be gone, and for a second signal to arrive.
PROGRAM = f"""
import pathlib, time

def train_one_step():
    pathlib.Path(f"training-{{g.rank}}").touch()
    print("training")
    time.sleep(0.05)

def save_checkpoint(rank):
    time.sleep(0.5)

{RECIPE}
pathlib.Path(f"saved-{{g.rank}}").write_text(" ".join(signal.Signals(each).name for each in warnings))
"""


def saved(folder):
    return [path.read_text() for path in sorted(folder.glob("saved-*"))]


@pytest.mark.parametrize(
    ("number", "order", "status"),
    [(signal.SIGTERM, list, 143), (signal.SIGTERM, reversed, 143), (signal.SIGUSR1, list, 0)],
)
def test_every_process_is_warned_and_each_rank_hears_of_it_once(tmp_path, number, order, status):
    with Command(*PGCOMM, "run", "-n", 2, write_script(tmp_path, PROGRAM), cwd=tmp_path) as launcher:
        launcher.read_until("[0] training")
        launcher.read_until("[1] training")
        top = psutil.Process(launcher.pid)
        for process in order([top, *top.children(recursive=True)]):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)
        result = launcher.finish()
    assert (result.returncode, saved(tmp_path)) == (status, [number.name] * 2), result.stderr


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1])
def test_a_warning_to_the_launcher_leaves_a_rank_its_children(url, tmp_path, number):
    script = """
        import signal, subprocess, sys
        worker = subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
        signal.pthread_sigmask(signal.SIG_BLOCK, [int(sys.argv[1])])
        print("ready")
        signal.sigwait([int(sys.argv[1])])
        worker.stdin.write(b"the last batch\\n")
        print("saved", worker.stdout.readline().decode(), end="")
    """
    command = [*PGCOMM, "run", "--url", url, "-n", 1, write_script(tmp_path, script), int(number)]
    with Command(*command) as launcher:
        launcher.read_until("ready")
        launcher.send_signal(number)
        assert launcher.finish().stdout == "[0] saved the last batch\n"


def test_after_sigterm_a_checkpoint_may_outlast_the_usual_grace(url, tmp_path):
    impatient = """if True:
        import sys
        from pgcomm._cli import main
        from pgcomm._cli.launcher import supervisor
        supervisor.GRACE = 0.2
        sys.exit(main())
    """
    command = [sys.executable, "-c", impatient, "run", "--url", url, "-n", 1, write_script(tmp_path, PROGRAM)]
    with Command(*command, cwd=tmp_path) as launcher:
        launcher.read_until("training")
        launcher.terminate()
        assert "waiting up to 300 s for rank 0 to stop" in launcher.finish().stderr
    assert saved(tmp_path) == ["SIGTERM"]


@needs_slurm
@pytest.mark.parametrize("clue", ["--requeue", "--block-signal"])
def test_the_batch_scripts_of_the_manual_under_slurm(url, tmp_path, clue):
    (batch,) = (each for each in re.findall(r"```sh\n(#!.*?)```", MANUAL, re.DOTALL) if clue in each)
    on_one_node = re.sub(r"--nodes 2 --ntasks-per-node \d", "--ntasks 2", batch)
    on_one_node = on_one_node.replace("-n 8", "-n 1").replace("0.0.0.0", "127.0.0.1")
    write_script(tmp_path, on_one_node, "batch")
    write_script(tmp_path, PROGRAM, "train.py")
    steps = f"""
        set -e
        PATH={Path(sys.executable).parent}:$PATH
        job=$(sbatch --parsable batch)
        until [ -e training-0 ] && [ -e training-1 ]; do sleep 0.05; done
        scancel "$job"
        while [ -n "$(squeue --noheader)" ]; do sleep 0.1; done
    """
    run(SLURM, "sh", "-c", steps, env={"PGCOMM_URL": url}, cwd=tmp_path)
    assert saved(tmp_path) == ["SIGTERM"] * 2, (tmp_path / "slurm-1.out").read_text()[-2000:]
