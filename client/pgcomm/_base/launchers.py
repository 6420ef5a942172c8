"""Who this process is, according to the variables that its launcher set."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class _Launcher:
    name: str
    rank: str
    sizes: tuple[str, ...]  # the first that is set counts
    local_rank: str | None
    launch_id: Callable[[], str | None] = lambda: None

    def place(self) -> dict[str, str]:
        """Its variables for the rank and the size, as far as they are set."""
        names = [self.rank, *filter(_get, self.sizes)][:2]
        return {name: os.environ[name] for name in names}


class _Ambiguous(ValueError):
    """Two launchers give different ranks, and nothing shows which of them started this process."""


def _get(variable: str) -> str | None:
    """An empty variable counts as unset: that is what `X=$TYPO` in a job script gives."""
    return os.environ.get(variable) or None


def _torchrun_id() -> str | None:
    rendezvous_id = _get("TORCHELASTIC_RUN_ID")
    return None if rendezvous_id == "none" else rendezvous_id


def _slurm_id() -> str | None:
    job, step = _get("SLURM_JOB_ID"), _get("SLURM_STEP_ID")
    return f"slurm-{job}.{step}" if job and step else None


_TORCHRUN = _Launcher("the launcher that set RANK", "RANK", ("WORLD_SIZE",), "LOCAL_RANK", _torchrun_id)
_OPEN_MPI = _Launcher(
    "Open MPI",
    "OMPI_COMM_WORLD_RANK",
    ("OMPI_COMM_WORLD_SIZE",),
    "OMPI_COMM_WORLD_LOCAL_RANK",
    lambda: _get("PMIX_NAMESPACE"),
)
_PMI = _Launcher("mpiexec", "PMI_RANK", ("PMI_SIZE",), "MPI_LOCALRANKID")
_SLURM = _Launcher(
    "srun", "SLURM_PROCID", ("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"), "SLURM_LOCALID", _slurm_id
)
# An indexed Job does not tell a pod how many there are, so its manifest sets WORLD_SIZE.
_KUBERNETES = _Launcher("a Kubernetes indexed Job", "JOB_COMPLETION_INDEX", ("WORLD_SIZE",), None)

# These can only be nested in this order, innermost first. Whatever sets RANK can be inside or around them.
_MPI_AND_SLURM = (_OPEN_MPI, _PMI, _SLURM)
_ALL = (_TORCHRUN, *_MPI_AND_SLURM, _KUBERNETES)


def _started_this_process(launcher: _Launcher) -> bool:
    if _get(launcher.rank) is None:
        return False
    if launcher is _SLURM:
        # A batch script has SLURM_PROCID=0 and the whole job's size, although it is no rank.
        return _get("SLURM_STEP_ID") is not None
    if launcher is _PMI:
        # `srun --mpi=pmi2` sets PMI's variables too; only a real mpiexec adds a local rank.
        same_as_slurm = _started_this_process(_SLURM) and _get("PMI_RANK") == _get("SLURM_PROCID")
        return not same_as_slurm or _get("MPI_LOCALRANKID") is not None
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
    if [*_TORCHRUN.place().values()] == [*rival.place().values()]:
        return _TORCHRUN
    ours, theirs = (" ".join(map("=".join, each.place().items())) for each in (_TORCHRUN, rival))
    raise _Ambiguous(
        f"this process has both {ours} and, from {rival.name}, {theirs}: "
        "unset the variables that are not meant for it, or pass rank= and size="
    )


def _inherited_environments() -> Iterator[dict[str, str]]:
    """What this process started with, then its parent, and so on for as long as they may be read."""
    process = "self"
    while True:
        try:
            entries = os.fsdecode(Path("/proc", process, "environ").read_bytes()).split("\0")
            process = Path("/proc", process, "stat").read_bytes().rpartition(b")")[2].split()[1].decode()
        except OSError:
            return
        yield dict(entry.partition("=")[::2] for entry in entries)


def _launch_id() -> str | None:
    try:
        launcher = _innermost()
    except _Ambiguous:  # no obstacle to a program that passes its own rank and size
        return None
    return launcher.launch_id() if launcher else None


def _number(variable: str) -> int:
    text = os.environ[variable].strip()
    if not (text.isascii() and text.isdigit()):
        raise ValueError(f"{variable} must be a whole number, 0 or more, but it is {text!r}")
    return int(text)


def _why_no_rank() -> str:
    if _get(_SLURM.rank):
        return (
            "SLURM_PROCID is set but SLURM_STEP_ID is not, so this is a batch script and not one of its "
            "tasks: start the program with srun, or pass rank= and size="
        )
    for launcher in _ALL:
        for variable in filter(_get, launcher.sizes):
            return f"{variable} is set but {launcher.rank} is not: set {launcher.rank}, or pass rank="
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
        size_variable = next(filter(_get, variables), None)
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
    name = _get("PGCOMM_JOB") or _launch_id()
    if name is None:
        reason = " (its launcher gave it no id)" if has_rank() else ""
        raise ValueError(f"this job has no name{reason}: set PGCOMM_JOB, or pass job=")
    return name


def run_id() -> str | None:
    """An id that every node of this launch has and no other launch does, where there is one."""
    if given := _get("PGCOMM_RUN_ID"):
        return given
    launch_id = _launch_id()
    if launch_id and launch_id == _slurm_id() and (requeues := _get("SLURM_RESTART_COUNT")):
        # A requeued job keeps its id. Unlike torchrun's count, this one is the same on all nodes.
        return f"{launch_id}.{requeues}"
    return launch_id


def local_rank() -> int:
    """This process's number among those of its host; 0 where the launcher gives none."""
    variable = (_innermost() or _TORCHRUN).local_rank
    return _number(variable) if variable and _get(variable) else 0


def has_rank() -> bool:
    """Whether a launcher started this process as one of its ranks."""
    return any(map(_started_this_process, _ALL))
