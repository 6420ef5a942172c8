"""`pgcomm doctor` with no GPU. tests/gpu/test_doctor.py has the rest."""

import sys

import pytest

import pgcomm
from tests.client.cli.commands import PGCOMM, run

NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


def test_it_runs_beside_a_job_of_the_same_name(url, job):
    one_rank = {"RANK": "0", "WORLD_SIZE": "1"}
    with pgcomm.blocking.join(url, job=job, rank=0, size=1) as g:
        output = run(*PGCOMM, "doctor", "--url", url, "--job", job, env=NO_GPU | one_rank).stdout
        g.barrier()
    assert "all_reduce     correct" in output


@pytest.mark.parametrize(("usable", "verdict"), [(True, "available"), (False, "not available")])
def test_it_says_whether_ranks_share_memory_in_a_python_without_memfd_create(url, usable, verdict):
    program = f"""if True:
        import os
        vars(os).pop("memfd_create", None)
        from pgcomm import _cli
        from pgcomm._transport import shm
        shm.AVAILABLE = {usable}
        raise SystemExit(_cli.main(["doctor", "--url", {url!r}]))
    """
    assert f"Shared memory  {verdict}" in run(sys.executable, "-c", program, env=NO_GPU).stdout
