"""`pgcomm doctor` with no GPU. tests/gpu/test_doctor.py has the rest."""

import sys

import pytest

import pgcomm
from tests.client.cli.commands import PGCOMM, REPOSITORY, run

NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


def test_it_runs_beside_a_job_of_the_same_name(url, job):
    one_rank = {"RANK": "0", "WORLD_SIZE": "1"}
    with pgcomm.blocking.join(url, job=job, rank=0, size=1) as g:
        output = run(*PGCOMM, "doctor", "--url", url, "--job", job, env=NO_GPU | one_rank).stdout
        g.barrier()
    assert "all_reduce     correct" in output


def doctor_after(preparation, url):
    return f"""if True:
        import os, sys
        sys.path.append({str(REPOSITORY)!r})
        from pgcomm import _cli
        from tests.client import seccomp
        {preparation}
        print("status", _cli.main(["doctor", "--url", {url!r}]))
    """


@pytest.mark.parametrize(
    ("preparation", "verdicts"),
    [
        ("vars(os).pop('memfd_create', None)", ["Shared memory  available", "status 0"]),
        ("seccomp.refuse('memfd_create')", ["memfd_create fails", "PGCOMM_TRANSPORT=tcp", "status 1"]),
    ],
    ids=["a Python without memfd_create", "a kernel that refuses it"],
)
def test_it_says_whether_ranks_can_share_memory(url, preparation, verdicts):
    output = run(sys.executable, "-c", doctor_after(preparation, url), env=NO_GPU).stdout
    assert all(verdict in output for verdict in verdicts), output
