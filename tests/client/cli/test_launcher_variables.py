import os

import pytest

from pgcomm._base import launchers

TORCHRUN = {"RANK": "5", "WORLD_SIZE": "16", "LOCAL_RANK": "1", "TORCHELASTIC_RUN_ID": "abc"}
OPEN_MPI = {
    "OMPI_COMM_WORLD_RANK": "4",
    "OMPI_COMM_WORLD_SIZE": "12",
    "OMPI_COMM_WORLD_LOCAL_RANK": "2",
    "PMIX_NAMESPACE": "prterun-a-77@1",
}
MPICH = {"PMI_RANK": "3", "PMI_SIZE": "8", "MPI_LOCALRANKID": "3"}
BATCH_SCRIPT = {"SLURM_PROCID": "0", "SLURM_NTASKS": "6", "SLURM_LOCALID": "0", "SLURM_JOB_ID": "91"}
SRUN = BATCH_SCRIPT | {
    "SLURM_PROCID": "2",
    "SLURM_LOCALID": "1",
    "SLURM_STEP_ID": "7",
    "SLURM_STEP_NUM_TASKS": "4",
}
POD = {"JOB_COMPLETION_INDEX": "1", "WORLD_SIZE": "2"}


@pytest.fixture
def use(monkeypatch):
    def use(variables, *ancestors):
        """By default the parent is a launcher that adds RANK."""
        parent = {name: value for name, value in variables.items() if name not in TORCHRUN}
        monkeypatch.setattr(os, "environ", dict(variables))
        monkeypatch.setattr(launchers, "_inherited_environments", lambda: ancestors or [variables, parent])

    return use


@pytest.mark.parametrize(
    ("variables", "rank", "size", "local_rank", "run_id"),
    [
        (POD, 1, 2, 0, None),
        (POD | SRUN, 2, 4, 1, "slurm-91.7"),
        (POD | SRUN | MPICH, 3, 8, 3, None),
        (POD | SRUN | MPICH | OPEN_MPI, 4, 12, 2, "prterun-a-77@1"),
        (POD | SRUN | MPICH | OPEN_MPI | TORCHRUN, 5, 16, 1, "abc"),
        (POD | BATCH_SCRIPT, 1, 2, 0, None),
        (SRUN | {"PMI_RANK": "2", "PMI_SIZE": "4"}, 2, 4, 1, "slurm-91.7"),
        (SRUN | MPICH | {"PMI_RANK": "2"}, 2, 8, 3, None),
        (SRUN | {"SLURM_RESTART_COUNT": "2", "RANK": ""}, 2, 4, 1, "slurm-91.7.2"),
        (SRUN | TORCHRUN | {"TORCHELASTIC_RUN_ID": "none"}, 5, 16, 1, None),
        (TORCHRUN | {"TORCHELASTIC_RESTART_COUNT": "3"}, 5, 16, 1, "abc"),
        (TORCHRUN | {"PGCOMM_RUN_ID": "mine"}, 5, 16, 1, "mine"),
    ],
)
def test_everything_comes_from_the_innermost_launcher(use, variables, rank, size, local_rank, run_id):
    use(variables)
    assert launchers.rank_and_size(None, None) == (rank, size)
    assert launchers.local_rank() == local_rank
    assert launchers.run_id() == run_id


@pytest.mark.parametrize(("inner", "place"), [(MPICH, (3, 8)), (OPEN_MPI, (4, 12)), (SRUN, (2, 4))])
def test_a_launcher_wins_over_a_rank_that_was_set_around_it(use, inner, place):
    use(TORCHRUN | inner, TORCHRUN | inner, TORCHRUN, {})
    assert launchers.rank_and_size(None, None) == place
    assert launchers.run_id() != "abc"


def test_a_program_that_hides_a_slurm_variable_keeps_torchruns_rank(use):
    use(SRUN | TORCHRUN | {"SLURM_NTASKS": ""}, SRUN | TORCHRUN, SRUN)
    assert launchers.rank_and_size(None, None) == (5, 16)


def test_two_ranks_of_unknown_origin_are_refused_unless_they_agree(use):
    use(SRUN | TORCHRUN | {"PGCOMM_JOB": "j"}, {})
    for question in (lambda: launchers.rank_and_size(None, None), launchers.local_rank):
        with pytest.raises(ValueError, match="RANK=5 WORLD_SIZE=16 and, from srun, SLURM_PROCID=2 SLURM_"):
            question()
    assert launchers.rank_and_size(0, 1) == (0, 1)
    assert (launchers.job_name(None), launchers.run_id()) == ("j", None)
    use(SRUN | {"RANK": "2", "WORLD_SIZE": "4"}, {})
    assert launchers.rank_and_size(None, None) == (2, 4)


def test_arguments_win_and_only_the_rest_is_read(use):
    use({"RANK": "junk", "WORLD_SIZE": "4"})
    assert launchers.rank_and_size(0, 2) == (0, 2)
    assert launchers.rank_and_size(3, None) == (3, 4)
    use({"JOB_COMPLETION_INDEX": "2"})
    assert launchers.rank_and_size(None, 3) == (2, 3)


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({}, "pgcomm run -n N"),
        ({"RANK": "0"}, "RANK is set but WORLD_SIZE is not"),
        (SRUN | {"RANK": "0"}, "RANK is set but WORLD_SIZE is not"),
        ({"WORLD_SIZE": "2"}, "WORLD_SIZE is set but RANK is not"),
        ({"PMI_SIZE": "2"}, "PMI_SIZE is set but PMI_RANK is not"),
        ({"JOB_COMPLETION_INDEX": "0"}, "JOB_COMPLETION_INDEX is set but WORLD_SIZE is not"),
        (BATCH_SCRIPT, "start the program with srun"),
        ({"RANK": "-1", "WORLD_SIZE": "2"}, "RANK must be a whole number"),
        ({"RANK": "0", "WORLD_SIZE": "two"}, "WORLD_SIZE must be a whole number.*'two'"),
        ({"RANK": "2", "WORLD_SIZE": "2"}, "RANK=2 must be less than WORLD_SIZE=2"),
    ],
)
def test_a_half_set_environment_names_what_is_missing(use, variables, message):
    use(variables)
    with pytest.raises(ValueError, match=message):
        launchers.rank_and_size(None, None)


def test_job_name_is_the_argument_then_the_variable_then_the_launchers_id(use):
    use(SRUN | {"PGCOMM_JOB": "variable"})
    assert launchers.job_name("argument") == "argument"
    assert launchers.job_name(None) == "variable"
    use(SRUN)
    assert launchers.job_name(None) == "slurm-91.7"


@pytest.mark.parametrize(
    "variables", [{}, POD, MPICH, SRUN | MPICH, SRUN | TORCHRUN | {"TORCHELASTIC_RUN_ID": "none"}]
)
def test_no_job_name_is_made_up_or_borrowed_from_an_outer_launcher(use, variables):
    use(variables)
    with pytest.raises(ValueError, match="set PGCOMM_JOB"):
        launchers.job_name(None)
