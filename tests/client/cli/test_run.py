"""`pgcomm run` as a supervisor of processes. These programs join no group, so they start fast."""

import json
import os
import re
import signal
import subprocess

import psutil
import pytest

from tests.client.cli.commands import DEADLINE, PGCOMM, Command, run, wait_until, write_script

RUN = [*PGCOMM, "run"]

SHOW_SETUP = """
    import json, os, sys
    print(json.dumps({"argv": sys.argv[1:], **os.environ}))
"""

# Each rank has a child, and a grandchild that has left its session and ignores SIGTERM.
FAMILY = """
    import os, signal, subprocess, time
    subprocess.Popen(["sleep", "600"])
    if os.fork() == 0:
        os.setsid()
        if os.fork() == 0:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            print("ready")
            time.sleep(600)
        os._exit(0)
    time.sleep(600)
"""


def setups(result):
    return [json.loads(line.partition("] ")[2]) for line in sorted(result.stdout.splitlines())]


def test_each_rank_gets_its_variables_and_the_programs_arguments(tmp_path):
    arguments = ["-n", "9", "--no", "--", "-m", "two words", "--version"]
    site = {"PGSERVER_TOKEN_FILE": "/not/for/the/private/daemon"}
    ranks = setups(run(*RUN, "-n", 3, write_script(tmp_path, SHOW_SETUP), *arguments, env=site))
    assert [(r["RANK"], r["LOCAL_RANK"]) for r in ranks] == [("0", "0"), ("1", "1"), ("2", "2")]
    for setup in ranks:
        assert setup["argv"] == arguments
        assert setup["WORLD_SIZE"] == setup["LOCAL_WORLD_SIZE"] == "3"
        assert setup["OMP_NUM_THREADS"] == str(max(1, len(os.sched_getaffinity(0)) // 3))
        assert re.fullmatch(r"pgcomm://127\.0\.0\.1:\d+", setup["PGCOMM_URL"])
    assert len({(r["PGCOMM_JOB"], r["PGCOMM_RUN_ID"]) for r in ranks}) == 1


def test_a_module_runs_and_two_launches_share_no_name(url, tmp_path):
    write_script(tmp_path, SHOW_SETUP, "show.py")
    (first,) = setups(run(*RUN, "--url", url, "-n", 1, "-m", "show", "-h", cwd=tmp_path))
    second, _ = setups(
        run(*RUN, "--url", url, "-n", 2, "-m", "show", cwd=tmp_path, env={"OMP_NUM_THREADS": "7"})
    )
    assert first["argv"] == ["-h"]
    assert first["PGCOMM_JOB"] != second["PGCOMM_JOB"]
    assert first["PGCOMM_RUN_ID"] != second["PGCOMM_RUN_ID"]
    assert "OMP_NUM_THREADS" not in first
    assert second["OMP_NUM_THREADS"] == "7"


def test_under_srun_the_node_rank_and_the_ids_are_slurms(url, tmp_path):
    srun = {"SLURM_PROCID": "2", "SLURM_JOB_ID": "91", "SLURM_STEP_ID": "0", "SLURM_NTASKS": "3"}
    ranks = setups(
        run(*RUN, "--url", url, "-n", 2, "--nodes", 3, write_script(tmp_path, SHOW_SETUP), env=srun)
    )
    assert [(r["RANK"], r["LOCAL_RANK"], r["WORLD_SIZE"]) for r in ranks] == [
        ("4", "0", "6"),
        ("5", "1", "6"),
    ]
    assert ranks[0]["PGCOMM_JOB"] == ranks[0]["PGCOMM_RUN_ID"] == "slurm-91.0"


def test_all_output_arrives_with_its_prefix_on_its_own_stream(url, tmp_path):
    script = """
        import os
        rank = os.environ["RANK"].encode()
        for number in range(3000):
            os.write(1, b"%s %d %s\\n" % (rank, number, b"x" * 100))
        os.write(2, b"10%\\r20%\\r\\xff no newline")
    """
    result = run(*RUN, "--url", url, "-n", 2, write_script(tmp_path, script), text=False)
    lines = result.stdout.decode().splitlines()
    assert len(lines) == 6000
    for rank in range(2):
        own = [line for line in lines if line.startswith(f"[{rank}] ")]
        assert own == [f"[{rank}] {rank} {number} {'x' * 100}" for number in range(3000)]
        for text in (b"10%", b"20%", b"\xff no newline"):
            assert b"[%d] %s" % (rank, text) in result.stderr.splitlines()


def test_rank_0_shows_a_prompt_and_reads_standard_input(url, tmp_path):
    script = """
        import os, sys
        if os.environ["RANK"] == "0":
            print("hello", input("name? "))
        else:
            assert sys.stdin.read() == ""
    """
    with Command(
        *RUN, "--url", url, "-n", 2, write_script(tmp_path, script), stdin=subprocess.PIPE
    ) as launcher:
        assert launcher.stdout.read(10) == "[0] name? "
        result = launcher.finish("Ada\n")
    assert (result.returncode, result.stdout) == (0, "hello Ada\n")


def test_a_failure_stops_the_rest_even_if_they_ignore_sigterm(tmp_path):
    script = """
        import os, signal, sys, time
        if os.environ["RANK"] == "0":
            input()
            print("out of paper", file=sys.stderr)
            sys.exit(3)
        signal.signal(signal.SIGTERM, lambda *_: print("will not stop", file=sys.stderr))
        print("ready")
        time.sleep(600)
    """
    arguments = ["-n", 2, "--grace", 0.3, write_script(tmp_path, script)]
    with Command(*RUN, *arguments, stdin=subprocess.PIPE) as launcher:
        launcher.read_until("ready")
        result = launcher.finish("\n")
    assert result.returncode == 3
    assert "rank 1 is still running after 0.3 s; killing it" in result.stderr
    assert re.search(
        r"first cause: rank 0 \(pid \d+\) exited with status 3:\n    out of paper\n$", result.stderr
    )


def test_failed_ranks_start_again_under_the_same_run_id_while_the_others_keep_running(tmp_path):
    script = """
        import os, signal, time
        print("started", os.environ["PGCOMM_RUN_ID"], os.environ["PGCOMM_RESTART_COUNT"])
        if os.environ["RANK"] == "0":
            open("rank-0-started", "w").close()
            time.sleep(600)
        while not os.path.exists("rank-0-started"):
            time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGKILL)
    """
    result = run(*RUN, "-n", 2, "--max-restarts", 2, write_script(tmp_path, script), cwd=tmp_path, status=137)
    starts = sorted(line.split() for line in result.stdout.splitlines())
    assert [(rank, count) for rank, _, _, count in starts] == [("[0]", "0"), *(("[1]", n) for n in "012")]
    assert len({run_id for _, _, run_id, _ in starts}) == 1
    assert "was killed by SIGKILL; restart 2 of 2" in result.stderr
    assert re.search(r"first cause: rank 1 \(pid \d+\) was killed by SIGKILL\n$", result.stderr)


@pytest.mark.parametrize("stopping", [signal.SIGINT, signal.SIGTERM])
def test_signals_are_passed_on_once(url, tmp_path, stopping):
    script = """
        import signal
        numbers = {signal.SIGINT, signal.SIGTERM, signal.SIGUSR1}
        signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
        print("ready")
        while (number := signal.sigwait(numbers)) == signal.SIGUSR1:
            print("got SIGUSR1")
        print("got", number.name, "and", signal.sigtimedwait(numbers, 0.1))
    """
    with Command(
        *RUN, "--url", url, "-n", 2, write_script(tmp_path, script), start_new_session=True
    ) as launcher:
        launcher.read_until("ready", times=2)
        launcher.send_signal(signal.SIGUSR1)
        launcher.read_until("got SIGUSR1", times=2)
        os.killpg(launcher.pid, stopping)  # as a terminal does
        result = launcher.finish()
    assert sorted(result.stdout.splitlines()) == [f"[{rank}] got {stopping.name} and None" for rank in (0, 1)]
    assert result.returncode == 128 + stopping
    assert result.stderr.endswith(f"stopped by {stopping.name}\n")


def test_ctrl_z_suspends_the_ranks_and_ctrl_c_again_kills_them(url, tmp_path):
    script = """
        import os, signal, time
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        print(os.getpid(), "ready")
        time.sleep(600)
    """
    with Command(*RUN, "--url", url, "-n", 1, "--grace", 600, write_script(tmp_path, script)) as launcher:
        rank = psutil.Process(int(launcher.read_until("ready")[0].split()[1]))
        launcher.send_signal(signal.SIGTSTP)
        both = [rank, psutil.Process(launcher.pid)]
        wait_until(lambda: all(p.status() == psutil.STATUS_STOPPED for p in both), "both are suspended")
        launcher.send_signal(signal.SIGCONT)
        wait_until(lambda: rank.status() != psutil.STATUS_STOPPED, "the rank runs again")
        wait_until(lambda: launcher.send_signal(signal.SIGINT) or not rank.is_running(), "the rank is gone")
        launcher.finish()


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_no_descendant_outlives_the_launcher(tmp_path, number):
    with Command(*RUN, "-n", 2, write_script(tmp_path, FAMILY), start_new_session=True) as launcher:
        launcher.read_until("ready", times=2)
        assert len(launcher.processes()) >= 2 + 2 * 3
        os.killpg(launcher.pid, number)
        launcher.wait(DEADLINE)
        if number == signal.SIGKILL:
            wait_until(lambda: not launcher.processes(), "all are gone")


def test_what_a_finished_rank_left_running_is_ended(url, tmp_path):
    script = "import subprocess; subprocess.Popen(['sleep', '600'], start_new_session=True)"
    run(*RUN, "--url", url, "-n", 1, write_script(tmp_path, script))


def test_the_death_of_the_private_daemon_ends_the_job(tmp_path):
    with Command(
        *RUN, "-n", 1, write_script(tmp_path, "print('ready'); input()"), stdin=subprocess.PIPE
    ) as launcher:
        launcher.read_until("ready")
        (daemon,) = (process for process in launcher.processes() if "pgserver" in process.cmdline())
        daemon.kill()
        assert launcher.wait(DEADLINE) == 137
        assert f"first cause: the daemon (pid {daemon.pid}) was killed by SIGKILL" in launcher.stderr.read()


def test_a_closed_pipe_ends_the_job_quietly(url, tmp_path):
    with Command(*RUN, "--url", url, "-n", 2, write_script(tmp_path, "while True: print('y')")) as launcher:
        launcher.read_until("y")
        launcher.stdout.close()
        assert launcher.wait(DEADLINE) == 128 + signal.SIGPIPE
        assert "Traceback" not in launcher.stderr.read()


def test_a_reader_that_stalls_does_not_keep_a_signal_from_working(url, tmp_path):
    with Command(
        *RUN, "--url", url, "-n", 1, write_script(tmp_path, "while True: print('y' * 10**6)")
    ) as launcher:
        launcher.stdout.read(1)
        launcher.terminate()
        assert launcher.wait(DEADLINE) == 128 + signal.SIGTERM
