"""What each launcher calls a launch, and what tells that launch from every other.

People copy names from each other, and numbers repeat between containers and clusters. So a run id takes in
something that two running launches cannot both have, usually the port at which their launcher listens. It
must be the same on every host of a launch.
"""

import contextlib
import hashlib
import os
import re
import socket
from pathlib import Path
from typing import NamedTuple

from pgcomm._base.ancestors import lineage
from pgproto.address import is_loopback

_POD_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")


class LaunchId(NamedTuple):
    name: str | None = None  # the job's, unless the user gives one
    run_id: str | None = None


def variable(name: str) -> str | None:
    """An empty variable counts as unset: that is what `X=$TYPO` in a job script gives."""
    return os.environ.get(name) or None


def torchrun() -> LaunchId:
    """The workers of a round share the address of its store. They never need to meet another round's."""
    name = variable("TORCHELASTIC_RUN_ID")
    name = None if name == "none" else name
    host, port = variable("MASTER_ADDR"), variable("MASTER_PORT")
    return LaunchId(name, _at(name, _place(host, port) if host and port else None))


def open_mpi() -> LaunchId:
    """The namespace is only mpirun's host name and pid. Nobody chose it, so the name is made unique too."""
    name = variable("PMIX_NAMESPACE")
    if name and (mark := _mark_of_mpirun(name)):
        name += "-" + hashlib.sha256(os.fsencode(mark)).hexdigest()[:12]
    return LaunchId(name, name)


def hydra() -> LaunchId:
    """MPICH sets no variable for the launch, but tells its proxy on each host where mpiexec listens."""
    for process in lineage():
        if Path(process.command[0]).name == "hydra_pmi_proxy":
            host, _, port = (process.argument_after("--control-port") or "").rpartition(":")
            return LaunchId(None, _at("mpiexec", _place(host, port)) if host else None)
    return LaunchId()


def pals() -> LaunchId:
    application = variable("PALS_APID")
    return LaunchId(f"pals-{application}", f"pals-{application}") if application else LaunchId()


def slurm() -> LaunchId:
    job, step = variable("SLURM_JOB_ID"), variable("SLURM_STEP_ID")
    if not (job and step):
        return LaunchId()
    name = f"slurm-{job}.{step}"
    # A requeued job keeps its id. Unlike torchrun's count, this one is the same on all nodes.
    requeues = variable("SLURM_RESTART_COUNT")
    origin = "/".join(filter(None, map(variable, ("SLURM_CLUSTER_NAME", "SLURM_SUBMIT_HOST"))))
    return LaunchId(name, _at(f"{name}.{requeues}" if requeues else name, origin))


def kubernetes() -> LaunchId:
    """A pod of an indexed Job has the host name JOB-INDEX, unless it is on its node's network."""
    job, _, index = (variable("HOSTNAME") or "").rpartition("-")
    if not job or index != variable("JOB_COMPLETION_INDEX"):
        return LaunchId()
    namespace = None
    with contextlib.suppress(OSError):  # a pod need not mount it
        namespace = _POD_NAMESPACE.read_text().strip()
    return LaunchId(None, _at(job, namespace))


def _mark_of_mpirun(namespace: str) -> str | None:
    if namespace.isdecimal():  # up to Open MPI 4, which hands out mpirun's address and a random key
        marks = map(variable, ("OMPI_MCA_orte_hnp_uri", "OMPI_MCA_orte_precondition_transports"))
        return " ".join(filter(None, marks))
    if variable("OMPI_COMM_WORLD_LOCAL_SIZE") == variable("OMPI_COMM_WORLD_SIZE"):
        return variable("PMIX_SERVER_URI2")  # there is one such server on each host
    # No variable is left, but mpirun's port is: its helper on each other host is told of it.
    ancestors = list(lineage())
    for process in ancestors:
        if port := re.search(r"tcp://[^:]*:(\d+)", process.argument_after("prte_hnp_uri") or ""):
            return port[1]
    for process in ancestors:
        if f"-{process.pid}@" in namespace and (own_port := process.public_port()):
            return str(own_port)
    return None


def _place(host: str, port: str) -> str:
    """A loopback address is another place on each host."""
    host = host.strip("[] ").lower()
    here = host in ("localhost", "0.0.0.0", "::") or is_loopback(host)
    return f"{socket.gethostname().lower() if here else host}:{port.strip()}"


def _at(name: str | None, place: str | None) -> str | None:
    return "@".join(filter(None, (name, place))) or None
