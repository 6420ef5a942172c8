"""`pgcomm doctor` with no GPU. tests/gpu/test_doctor.py has the rest."""

import pgcomm
from tests.client.cli.commands import PGCOMM, run

NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


def test_it_runs_beside_a_job_of_the_same_name(url, job):
    one_rank = {"RANK": "0", "WORLD_SIZE": "1"}
    with pgcomm.blocking.join(url, job=job, rank=0, size=1) as g:
        output = run(*PGCOMM, "doctor", "--url", url, "--job", job, env=NO_GPU | one_rank).stdout
        g.barrier()
    assert "all_reduce     correct" in output
