"""Who this process is, according to the variables that its launcher set."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from pgcomm._base import launch_ids
from pgcomm._base.ancestors import lineage
from pgcomm._base.launch_ids import LaunchId, variable

_LAST_SLURM_STEP = 0xFFFFFFF0  # higher numbers stand for a batch script, salloc's shell and the like


@dataclass(frozen=True)
class _Launcher:
    name: str
    rank: str
    sizes: tuple[str, ...]  # the first that is set counts
    local_ranks: tuple[str, ...]  # likewise
    launch_id: Callable[[], LaunchId]

    def place(self) -> dict[str, str]:
        """Its variables for the rank and the size, as far as they are set."""
        names = [self.rank, *filter(variable, self.sizes)][:2]
        return {name: os.environ[name] for name in names}

    def agrees_with(self, other: "_Launcher") -> bool:
        pairs = zip(self.place().values(), other.place().values(), strict=False)
        return all(ours == theirs for ours, theirs in pairs)


class _Ambiguous(ValueError):
    """Two launchers give different ranks, and nothing shows which of them started this process."""


_TORCHRUN = _Launcher(
    "the launcher that set RANK", "RANK", ("WORLD_SIZE",), ("LOCAL_RANK",), launch_ids.torchrun
)
_OPEN_MPI = _Launcher(
    "Open MPI",
    "OMPI_COMM_WORLD_RANK",
    ("OMPI_COMM_WORLD_SIZE",),
    ("OMPI_COMM_WORLD_LOCAL_RANK",),
    launch_ids.open_mpi,
)
_PMI = _Launcher(
    "mpiexec", "PMI_RANK", ("PMI_SIZE",), ("MPI_LOCALRANKID", "PMI_LOCAL_RANK"), launch_ids.hydra
)
_PALS = _Launcher(
    "Cray PALS", "PALS_RANKID", ("PMI_SIZE",), ("PALS_LOCAL_RANKID", "PMI_LOCAL_RANK"), launch_ids.pals
)
_SLURM = _Launcher(
    "srun", "SLURM_PROCID", ("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"), ("SLURM_LOCALID",), launch_ids.slurm
)
# An indexed Job does not tell a pod how many there are, so its manifest sets WORLD_SIZE.
_KUBERNETES = _Launcher(
    "a Kubernetes indexed Job", "JOB_COMPLETION_INDEX", ("WORLD_SIZE",), (), launch_ids.kubernetes
)

# These can only be nested in this order, innermost first. Whatever sets RANK can be inside or around them.
_MPI_AND_SLURM = (_OPEN_MPI, _PMI, _PALS, _SLURM)
_ALL = (_TORCHRUN, *_MPI_AND_SLURM, _KUBERNETES)


def _started_this_process(launcher: _Launcher) -> bool:
    if variable(launcher.rank) is None:
        return False
    if launcher is _SLURM:
        # A batch script has SLURM_PROCID=0 and the whole job's size, although it is no rank.
        step = variable("SLURM_STEP_ID") or ""
        return step.isdecimal() and int(step) <= _LAST_SLURM_STEP
    if launcher is _PALS:
        # `srun --mpi=cray_shasta` sets PALS's variables too.
        return variable("PALS_APID") != f"{variable('SLURM_JOB_ID')}.{variable('SLURM_STEP_ID')}"
    if launcher is _PMI:
        # PALS and `srun --mpi=pmi2` set PMI's variables too; only MPICH's mpiexec adds this local rank.
        outer_ranks = [variable(each.rank) for each in (_PALS, _SLURM) if _started_this_process(each)]
        return variable("PMI_RANK") not in outer_ranks or variable("MPI_LOCALRANKID") is not None
    return True


def _innermost() -> _Launcher | None:
    rival = next(filter(_started_this_process, _MPI_AND_SLURM), None)
    if rival is None or not _started_this_process(_TORCHRUN):
        return next(filter(_started_this_process, _ALL), None)
    for environment in _inherited_environments():
        # The outer launcher's variables were there before the inner one added its own.
        added = [each for each in (_TORCHRUN, rival) if not each.place().items() <= environment.items()]
        if len(added) == 1:
            return added[0]
    if _TORCHRUN.agrees_with(rival):
        return _TORCHRUN
    ours, theirs = (" ".join(map("=".join, each.place().items())) for each in (_TORCHRUN, rival))
    raise _Ambiguous(
        f"this process has both {ours} and, from {rival.name}, {theirs}: "
        "unset the variables that are not meant for it, or pass rank= and size="
    )


def _inherited_environments() -> Iterator[dict[str, str]]:
    return (process.environment for process in lineage())


def _sources() -> list[_Launcher]:
    """The innermost launcher and, if a script has only copied another's rank to RANK, that other."""
    innermost = _innermost()
    if innermost is not _TORCHRUN:
        return [innermost] if innermost else []
    outer = next(filter(_started_this_process, _ALL[1:]), None)
    return [innermost, outer] if outer and outer.agrees_with(innermost) else [innermost]


def _launch_id() -> LaunchId:
    try:
        ids = [launcher.launch_id() for launcher in _sources()]
    except _Ambiguous:  # no obstacle to a program that passes its own rank and size
        return LaunchId()
    return next((each._replace(name=ids[0].name) for each in ids if each.run_id), LaunchId())


def _number(name: str) -> int:
    text = os.environ[name].strip()
    if not (text.isascii() and text.isdigit()):
        raise ValueError(f"{name} must be a whole number, 0 or more, but it is {text!r}")
    return int(text)


def _why_no_rank() -> str:
    if variable(_SLURM.rank):
        return (
            "SLURM_PROCID is set but SLURM_STEP_ID names no step, so this is a batch script or salloc's "
            "shell and not one of the job's tasks: start the program with srun, or pass rank= and size="
        )
    for launcher in _ALL:
        for name in filter(variable, launcher.sizes):
            return f"{name} is set but {launcher.rank} is not: set {launcher.rank}, or pass rank="
    return (
        "this process has no rank: start it with `pgcomm run -n N`, torchrun, mpiexec or srun, "
        "set RANK and WORLD_SIZE, or pass rank= and size="
    )


def rank_and_size(rank: int | None, size: int | None) -> tuple[int, int]:
    """Fill in whichever is None. Both come from the same launcher, the innermost."""
    if rank is not None and size is not None:
        return rank, size
    launcher = _innermost()
    rank_source, size_source = "rank", "size"
    if rank is None:
        if launcher is None:
            raise ValueError(_why_no_rank())
        rank_source = launcher.rank
        rank = _number(rank_source)
    if size is None:
        variables = (launcher or _TORCHRUN).sizes
        size_variable = next(filter(variable, variables), None)
        if size_variable is None:
            known = f"{launcher.rank} is set" if launcher else "rank= is given"
            raise ValueError(f"{known} but {variables[0]} is not: set {variables[0]}, or pass size=")
        size_source = size_variable
        size = _number(size_source)
    if rank >= size:
        raise ValueError(f"{rank_source}={rank} must be less than {size_source}={size}")
    return rank, size


def job_name(job: str | None) -> str:
    """The argument, else PGCOMM_JOB, else the launcher's id. No default: two jobs would share it."""
    if job is not None:
        return job
    name = variable("PGCOMM_JOB") or _launch_id().name
    if name is None:
        reason = " (its launcher gave it none)" if has_rank() else ""
        raise ValueError(f"this job has no name{reason}: set PGCOMM_JOB, or pass job=")
    return name


def run_id() -> str | None:
    """An id that every node of this launch has and no other launch does, where there is one."""
    return variable("PGCOMM_RUN_ID") or _launch_id().run_id


def elastic_run_id(job: str | None) -> str | None:
    """Several launches may feed an elastic group, but only in a job that the user has named for it."""
    return None if job is not None or variable("PGCOMM_JOB") else run_id()


def local_rank() -> int:
    """This process's number among those of its host; 0 where the launcher gives none."""
    names = (name for launcher in _sources() or [_TORCHRUN] for name in launcher.local_ranks)
    return next(map(_number, filter(variable, names)), 0)


def has_rank() -> bool:
    """Whether a launcher started this process as one of its ranks."""
    return any(map(_started_this_process, _ALL))
