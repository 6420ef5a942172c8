"""Two launches that have one name never share a group, under the real launchers."""

import contextlib
import os
import shutil
import socket
import sys

import pytest

from tests.client.cli.commands import Command, run, write_script
from tests.client.cli.test_real_launchers import MPIEXEC, TORCHRUN
from tests.support.network import needs_namespaces

# Rank 0 of launch 1 and rank 1 of launch 10 come first, and would make a whole group.
PROGRAM = """
    import os, sys, time, numpy, pgcomm.blocking

    launch = int(sys.argv[1])
    rank = int(os.environ.get("RANK") or os.environ["PMI_RANK"])
    while rank == (launch == 1) and not os.path.exists("outcome"):
        time.sleep(0.02)
    try:
        # Whichever of the two is refused stays away, so the other launch can finish.
        if not os.path.exists(f"refused-{launch}"):
            with pgcomm.blocking.join() as g:
                os.write(1, f"launch {launch} has {g.all_reduce(numpy.array(launch))}\\n".encode())
    except pgcomm.JoinError as error:
        assert "run id" in str(error)
        open(f"refused-{launch}", "w").close()
    open("outcome", "w").close()
"""

SHOW_ID = "import os; from pgcomm._base import launchers; os.write(1, f'{launchers.run_id()}\\n'.encode())"

# Stands in for ssh. Open MPI and MPICH then start their helpers as they would on another host.
REMOTE_SHELL = """#!/bin/sh
while [ "${1#-}" != "$1" ]; do shift; done
host=$1
shift
exec unshare --uts sh -c "hostname $host; $*"
"""
# Each container gives mpirun the same host name and pid.
CONTAINER = ["unshare", "--net", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc", "sh", "-ec"]
SET_UP = """
    hostname first
    ip link set lo up
    ip link add near type veth peer name far
    ip address add 10.9.0.1/24 dev near
    ip link set near up
    ip link set far up
    "$@"
"""
OPEN_MPI = os.environ.get("OPEN_MPI_MPIRUN") or shutil.which("mpirun.openmpi")


def under_torchrun(stack):
    reserved = stack.enter_context(socket.socket())
    reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reserved.bind(("127.0.0.1", 0))
    master = ["--master-addr", "127.0.0.1", "--master-port", reserved.getsockname()[1]]
    return [*TORCHRUN, "--nproc-per-node", 2, "--rdzv-id", 456, *master], {"RES_OPTIONS": "attempts:0"}


def under_mpich(stack):
    return [*MPIEXEC, "-n", 2, sys.executable], {"PGCOMM_JOB": "train-7"}


@pytest.mark.parametrize("launcher", [under_torchrun, under_mpich])
def test_a_late_rank_is_not_replaced_by_one_of_another_launch(launcher, url, tmp_path):
    script = write_script(tmp_path, PROGRAM)
    with contextlib.ExitStack() as stack:
        launches = []
        for number in (1, 10):
            command, env = launcher(stack)
            launch = Command(*command, script, number, env=env | {"PGCOMM_URL": url}, cwd=tmp_path)
            launches.append(stack.enter_context(launch))
        results = [launch.finish() for launch in launches]
    assert [result.returncode for result in results] == [0, 0], results
    outputs = [result.stdout for result in results]
    assert outputs in (["launch 1 has 2\n" * 2, ""], ["", "launch 10 has 20\n" * 2])


@pytest.fixture
def remote_shell(tmp_path):
    path = write_script(tmp_path, REMOTE_SHELL, "remote-shell")
    path.chmod(0o755)
    return path


def assert_an_id_for_each_launch(*launcher):
    command = [*CONTAINER, SET_UP, "sh", *launcher, "-n", 2, sys.executable, "-c", SHOW_ID]
    first, second = (run(*command).stdout.split() for _ in range(2))
    assert first == [first[0]] * 2 and second == [second[0]] * 2
    assert first != second


@needs_namespaces
def test_mpich_on_two_hosts(remote_shell):
    hosts = ["-launcher", "ssh", "-launcher-exec", remote_shell, "-hosts", "10.9.0.1,10.9.0.2"]
    assert_an_id_for_each_launch(MPIEXEC[0], "-iface", "near", *hosts)


@needs_namespaces
@pytest.mark.skipif(OPEN_MPI is None, reason="needs Debian's openmpi-bin, or OPEN_MPI_MPIRUN")
@pytest.mark.parametrize("hosts", ["first:2", "first,second", "second,third"])
def test_open_mpi_in_containers_that_are_alike(remote_shell, hosts):
    options = ["--allow-run-as-root", "--bind-to", "none", "--mca", "plm_rsh_agent", remote_shell]
    assert_an_id_for_each_launch(OPEN_MPI, *options, "--host", hosts)
