"""What `pgcomm doctor` finds on one host. It creates no CUDA context."""

import contextlib
import importlib.metadata
import os
import platform
import re
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from pgcomm._backends.gpu import driver, library
from pgcomm._base.settings import Target, advertised_address
from pgcomm._control.ask import ask_daemon
from pgcomm._native import core
from pgcomm._runtime import sockets
from pgcomm._transport.listener import transport_setting
from pgcomm.errors import Error
from pgproto import __version__
from pgproto import messages as m

_NO_DEVICE = 100  # CUDA_ERROR_NO_DEVICE
_LEAST_DEV_SHM = 512 << 20  # a container gets 64 MiB unless it asks for more
_DAEMON_TIMEOUT = 1.0


class Finding(NamedTuple):
    subject: str
    text: str
    remedy: str = ""
    is_problem: bool = False


def examine(target: Target, daemon_is_needed: bool) -> tuple[list[Finding], int]:
    """The findings, and the number of GPUs. Without a GPU, what only a GPU would need is no problem."""
    hardware, gpus, cuda = _hardware()
    software = [each._replace(is_problem=each.is_problem and gpus > 0) for each in _gpu_software(cuda)]
    python = f"{platform.python_version()} on {platform.machine()}, pgcomm {__version__}"
    network = [_address(target), _daemon(target, daemon_is_needed)]
    return [Finding("Python", python), *hardware, *software, _shared_memory(gpus), *network], gpus


def _problem(subject: str, text: str, remedy: str) -> Finding:
    return Finding(subject, text, remedy, is_problem=True)


def _hardware() -> tuple[list[Finding], int, int | None]:
    """Also the number of GPUs, and the newest major version of CUDA that the driver supports."""
    no_gpu = Finding("GPUs", "no GPU: host arrays work, GPU arrays do not")
    try:
        version = driver.version()
    except driver.DriverError:
        return [Finding("Driver", "no NVIDIA driver"), no_gpu], 0, None
    major = version // 1000
    findings = [Finding("Driver", f"supports CUDA {major}.{version % 1000 // 10}")]
    try:
        count = driver.device_count()
        for device in range(count):
            findings.append(
                Finding(f"GPU {device}", f"{driver.device_name(device)}, {driver.device_uuid(device)}")
            )
    except driver.DriverError as error:
        if error.status != _NO_DEVICE:
            remedy = "see that nvidia-smi works; after a driver upgrade, reboot"
            return [*findings, _problem("GPUs", str(error), remedy)], 0, major
        count = 0
    if not count:
        hidden = "CUDA_VISIBLE_DEVICES" in os.environ
        findings.append(no_gpu._replace(remedy="CUDA_VISIBLE_DEVICES may be hiding them" if hidden else ""))
    return findings, count, major


def _wheels(pattern: str) -> dict[str, int]:
    """Installed distributions whose name fits, with the major version of CUDA that the name gives."""
    names = (each.metadata["Name"] or "" for each in importlib.metadata.distributions())
    matches = (re.fullmatch(pattern, name.lower().replace("_", "-")) for name in names)
    return {match[0]: int(match[1]) for match in matches if match}


def _wheel_problems(subject: str, wheels: dict[str, int], cuda: int | None) -> Iterator[Finding]:
    names = " ".join(sorted(wheels))
    if len(wheels) > 1:
        text = f"two copies overwrite each other's files: {names}"
        yield _problem(subject, text, f"pip uninstall {names}, and then {library.install_advice()}")
    elif cuda is not None and (needed := max(wheels.values(), default=0)) > cuda:
        text = f"{names} is for CUDA {needed}, but the driver supports only CUDA {cuda}"
        other = f"pip uninstall {names} and install pgcomm[cuda12], or " if cuda >= 12 else ""
        yield _problem(subject, text, f"{other}upgrade the driver")


def _gpu_software(cuda: int | None) -> Iterator[Finding]:
    yield from _wheel_problems("CuPy", _wheels(r"cupy-cuda(\d+)x"), cuda)
    try:
        cupy = library.load_cupy()
    except library.Unusable as error:
        yield _problem("CuPy", error.trouble, error.remedy)
        yield Finding("NCCL", "not looked for: CuPy loads it")
        return
    yield Finding("CuPy", cupy.__version__)
    yield from _wheel_problems("NCCL", _wheels(r"nvidia-nccl-cu(\d+)"), cuda)
    try:
        version = library.nccl_version_text(library.load_nccl().get_version())
    except library.Unusable as error:
        yield _problem("NCCL", error.trouble, error.remedy)
    else:
        yield from _nccl_copies(version)
    try:
        major, minor = cupy.cuda.nvrtc.getVersion()
    except Exception:  # each CuPy has another exception for a library that it cannot load
        yield _problem(
            "NVRTC", "not found: CuPy cannot run kernels, nor pack strided arrays", library.install_advice()
        )
    else:
        yield Finding("NVRTC", f"{major}.{minor}")


def _nccl_copies(version: str) -> Iterator[Finding]:
    loaded = set(re.findall(r"/.*/libnccl\.so\S*$", Path("/proc/self/maps").read_text(), re.MULTILINE))
    if len(loaded) > 1:
        text = f"two copies are loaded: {', '.join(sorted(loaded))}"
        yield _problem("NCCL", text, "take one of them out of LD_PRELOAD")
        return
    yield Finding("NCCL", f"{version} from {', '.join(loaded)}")
    if others := sorted(_nccl_on_the_library_path() - loaded):
        yield Finding(
            "NCCL",
            f"another copy is at {', '.join(others)}",
            "a library that loads it before CuPy does changes the version for both: keep one copy",
        )


def _nccl_on_the_library_path() -> set[str]:
    folders = filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(":"))
    paths = [os.path.join(folder, "libnccl.so.2") for folder in folders]
    with contextlib.suppress(OSError):
        cache = subprocess.run(["/sbin/ldconfig", "-p"], capture_output=True, text=True).stdout
        paths += re.findall(r"=> (\S*/libnccl\.so\.2)$", cache, re.MULTILINE)
    return {os.path.realpath(path) for path in paths if os.path.exists(path)}


def _shared_memory(gpus: int) -> Finding:
    subject = "Shared memory"
    if transport_setting() == "tcp":
        state = "turned off by PGCOMM_TRANSPORT"
    else:
        state = "available"
        try:
            os.close(core.new_segment())
        except OSError as error:
            return _problem(subject, f"memfd_create fails: {error.strerror}", "set PGCOMM_TRANSPORT=tcp")
    free = shutil.disk_usage("/dev/shm").free if os.path.isdir("/dev/shm") else 0
    text = f"{state}; /dev/shm, which only NCCL uses, has {free >> 20} MiB free"
    short = gpus > 1 and free < _LEAST_DEV_SHM
    return Finding(subject, text, "NCCL may run out: give the container --shm-size=1g" if short else "")


def _address(target: Target) -> Finding:
    if advertised := advertised_address():
        return Finding("Address", f"{advertised}, from PGCOMM_ADVERTISE")
    daemon = target.addresses[0]
    try:
        ends = sockets.own_ends(daemon.host, daemon.port)
    except OSError as error:
        return Finding("Address", f"unknown, with no route to {daemon}: {sockets.describe(error)}")
    if not ends:
        return Finding("Address", f"unknown, with no route to {daemon}")
    return Finding("Address", f"{ends[0]}, this host's end of the route to the daemon")


def _daemon(target: Target, is_needed: bool) -> Finding:
    where = ",".join(map(str, target.addresses))
    try:
        ask_daemon(target, m.Heartbeat(), _DAEMON_TIMEOUT).wait()
    except Error as error:
        if is_needed:
            return _problem("Daemon", str(error), "check --url or PGCOMM_URL, PGCOMM_TOKEN, and the firewall")
        return Finding(
            "Daemon", f"none answers at {where}", "start pgserver, or let `pgcomm run` start its own"
        )
    return Finding("Daemon", f"answers at {where}")
