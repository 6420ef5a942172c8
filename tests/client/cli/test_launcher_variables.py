import os
import socket

import pytest

from pgcomm._base import launch_ids, launchers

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
SALLOC_SHELL = BATCH_SCRIPT | {"SLURM_STEP_ID": "4294967290", "SLURM_STEP_NUM_TASKS": "1"}
CRAY_PMI = {"PMI_RANK": "6", "PMI_SIZE": "8", "PMI_LOCAL_RANK": "2"}
PALS = CRAY_PMI | {"PALS_RANKID": "6", "PALS_LOCAL_RANKID": "2", "PALS_APID": "5e1f"}
PALS_WITH_PMIX = {name: value for name, value in PALS.items() if name not in CRAY_PMI}
MASTER = {"MASTER_ADDR": "first", "MASTER_PORT": "29500"}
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
        (TORCHRUN | MASTER, 5, 16, 1, "abc@first:29500"),
        (SALLOC_SHELL | MPICH | {"PMI_RANK": "0"}, 0, 8, 3, None),
        (CRAY_PMI, 6, 8, 2, None),
        (PALS, 6, 8, 2, "pals-5e1f"),
        (PALS_WITH_PMIX | TORCHRUN, 5, 16, 1, "abc"),
        (SRUN | PALS | {"PALS_APID": "91.7", "PMI_RANK": "2", "PALS_RANKID": "2"}, 2, 4, 1, "slurm-91.7"),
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


@pytest.mark.parametrize(
    ("launcher", "copied", "local_rank", "run_id"),
    [
        (SRUN, {"RANK": "2", "WORLD_SIZE": "4"}, 1, "slurm-91.7"),
        (PALS_WITH_PMIX, {"RANK": "6", "WORLD_SIZE": "8"}, 2, "pals-5e1f"),
    ],
)
def test_a_script_that_copies_the_rank_loses_nothing_else(use, launcher, copied, local_rank, run_id):
    use(launcher | copied, {})
    assert (launchers.local_rank(), launchers.run_id()) == (local_rank, run_id)


OPEN_MPI_4 = OPEN_MPI | {"PMIX_NAMESPACE": "1828454401"}
OPEN_MPI_ON_ONE_HOST = OPEN_MPI | {"OMPI_COMM_WORLD_LOCAL_SIZE": "12"}


@pytest.mark.parametrize(
    ("variables", "name", "ours", "theirs"),
    [
        (TORCHRUN | MASTER, "MASTER_PORT", "29500", "29501"),
        (TORCHRUN | MASTER, "MASTER_ADDR", "first", "third"),
        (TORCHRUN | MASTER | {"TORCHELASTIC_RUN_ID": "none"}, "MASTER_PORT", "29500", "29501"),
        (OPEN_MPI_4, "OMPI_MCA_orte_hnp_uri", "1.0;tcp://10.0.0.1:40411", "1.0;tcp://10.0.0.1:33245"),
        (OPEN_MPI_4, "OMPI_MCA_orte_precondition_transports", "6cf8-a24a", "0bda-8deb"),
        (OPEN_MPI_ON_ONE_HOST, "PMIX_SERVER_URI2", "a;tcp4://127.0.0.1:56379", "a;tcp4://127.0.0.1:48203"),
        (SRUN, "SLURM_CLUSTER_NAME", "north", "south"),
        (SRUN, "SLURM_SUBMIT_HOST", "login.north", "login.south"),
        (PALS, "PALS_APID", "5e1f", "77aa"),
        (POD, "HOSTNAME", "train-a-1", "train-b-1"),
    ],
)
def test_launches_with_one_name_have_different_run_ids(use, variables, name, ours, theirs):
    run_ids = set()
    for value in (ours, theirs):
        use(variables | {"PGCOMM_JOB": "train", name: value})
        run_ids.add(launchers.run_id())
    assert len(run_ids - {None}) == 2


def test_a_master_on_loopback_is_this_host(use):
    for spelling in ("localhost", "127.0.0.1", "[::1]", "0.0.0.0", socket.gethostname().upper()):
        use(TORCHRUN | MASTER | {"MASTER_ADDR": spelling})
        assert launchers.run_id() == f"abc@{socket.gethostname().lower()}:29500"
        assert launchers.job_name(None) == "abc"


def test_the_pods_of_a_job_share_a_run_id(use, tmp_path, monkeypatch):
    monkeypatch.setattr(launch_ids, "_POD_NAMESPACE", tmp_path / "namespace")
    (tmp_path / "namespace").write_text("team")
    for index in ("0", "11"):
        use({"JOB_COMPLETION_INDEX": index, "HOSTNAME": f"train-2-{index}"})
        assert launchers.run_id() == "train-2@team"
    use(POD | {"HOSTNAME": "node-7"})
    assert launchers.run_id() is None


def test_an_elastic_group_keeps_to_its_launch_unless_the_user_named_the_job(use):
    use(TORCHRUN | MASTER)
    assert (launchers.elastic_run_id(None), launchers.elastic_run_id("pool")) == ("abc@first:29500", None)
    use(TORCHRUN | MASTER | {"PGCOMM_JOB": "pool"})
    assert launchers.elastic_run_id(None) is None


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
        (SALLOC_SHELL, "start the program with srun"),
        (BATCH_SCRIPT | {"SLURM_STEP_ID": "4294967291"}, "start the program with srun"),
        (BATCH_SCRIPT | {"SLURM_STEP_ID": "-6"}, "start the program with srun"),
        (PALS_WITH_PMIX, "PALS_RANKID is set but PMI_SIZE is not"),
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
