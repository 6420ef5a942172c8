"""One script, which passes nothing to `join`, under each launcher."""

import contextlib
import os
import shutil
import sys
from pathlib import Path

import pytest

from tests.client.cli.commands import PGCOMM, Command, run, write_script

PROGRAM = """
    import asyncio, os, numpy, pgcomm

    async def main():
        async with pgcomm.join() as g:
            total = await g.all_reduce(numpy.array(10**g.rank))
            os.write(1, f"rank {g.rank} of {g.size} has {total}\\n".encode())

    asyncio.run(main())
"""

TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
MPIEXEC = [Path(sys.executable).with_name("mpiexec").resolve(), "-iface", "lo"]
SLURM = Path(__file__).with_name("one_node_slurm.sh")

needs_slurm = pytest.mark.skipif(
    os.geteuid() != 0 or not all(map(shutil.which, ["slurmctld", "slurmd", "srun", "munged"])),
    reason="needs root and Debian's slurm-wlm",
)


@pytest.fixture
def script(tmp_path):
    return write_script(tmp_path, PROGRAM)


def assert_one_group(output, size):
    reports = sorted(line[line.index("rank ") :] for line in output.splitlines())
    assert reports == [f"rank {rank} of {size} has {'1' * size}" for rank in range(size)]


def run_together(*commands):
    with contextlib.ExitStack() as stack:
        started = [stack.enter_context(Command(*arguments, env=env)) for arguments, env in commands]
        results = [command.finish() for command in started]
    assert not any(result.returncode for result in results), results
    return "".join(result.stdout for result in results)


def test_pgcomm_run(script):
    assert_one_group(run(*PGCOMM, "run", "-n", 3, script).stdout, 3)


def test_pgcomm_run_on_two_nodes(script, url, job):
    launcher = [*PGCOMM, "run", "-n", 2, "--url", url, "--job", job, "--nodes", 2]
    assert_one_group(run_together(*(([*launcher, "--node-rank", node, script], {}) for node in (0, 1))), 4)


def test_torchrun_names_the_job_itself(script, url):
    env = {"PGCOMM_URL": url, "RES_OPTIONS": "attempts:0"}  # or torch asks a name server about loopback
    assert_one_group(run(*TORCHRUN, "--nproc-per-node", 2, script, env=env).stdout, 2)


def test_mpiexec_needs_a_job_name(script, url, job):
    command = [*MPIEXEC, "-n", 3, sys.executable, script]
    assert_one_group(run(*command, env={"PGCOMM_URL": url, "PGCOMM_JOB": job}).stdout, 3)
    assert "set PGCOMM_JOB" in run(*MPIEXEC, "-n", 1, sys.executable, script, status=1).stderr


def test_mpiexec_inside_and_around_a_launcher_that_sets_rank(script, url, job):
    env = {"PGCOMM_URL": url, "PGCOMM_JOB": job}
    outer = {"RANK": "0", "WORLD_SIZE": "1"}
    assert_one_group(run(*MPIEXEC, "-n", 2, sys.executable, script, env=env | outer).stdout, 2)
    assert_one_group(run(*MPIEXEC, "-n", 1, *PGCOMM, "run", "-n", 2, script, env=env).stdout, 2)


def test_the_variables_of_open_mpi(script, url, job):
    shared = {"PGCOMM_URL": url, "PMIX_NAMESPACE": f"prterun-{job}@1", "OMPI_COMM_WORLD_SIZE": "2"}
    ranks = [([sys.executable, script], shared | {"OMPI_COMM_WORLD_RANK": rank}) for rank in "01"]
    assert_one_group(run_together(*ranks), 2)


def test_the_variables_of_a_kubernetes_indexed_job(script, url, job):
    manifest = {"PGCOMM_URL": url, "PGCOMM_JOB": job, "WORLD_SIZE": "2"}
    pods = [([sys.executable, script], manifest | {"JOB_COMPLETION_INDEX": index}) for index in "01"]
    assert_one_group(run_together(*pods), 2)


@needs_slurm
def test_srun_alone_with_pmi_and_around_pgcomm_run(script, url, tmp_path):
    steps = """
        set -e
        srun -n 3 "$0" "$1" > plain
        srun -n 2 --mpi=pmi2 "$0" "$1" > pmi
        srun -n 2 "$0" -m pgcomm run -n 2 --nodes 2 "$1" > nested
    """
    run(SLURM, "sh", "-c", steps, sys.executable, script, env={"PGCOMM_URL": url}, cwd=tmp_path)
    for name, size in [("plain", 3), ("pmi", 2), ("nested", 4)]:
        assert_one_group((tmp_path / name).read_text(), size)
