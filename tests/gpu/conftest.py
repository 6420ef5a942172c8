"""Rank processes with GPUs: stand-ins, or in tests marked `gpu` real ones.

In a rehearsal of scripts/gpu-check.sh, every process installs the stand-ins, and those pass for real.
"""

import contextlib
import functools
import os
import subprocess
import sys

import psutil
import pytest

from tests.gpu import machine, standin
from tests.support.ranks import Process, Ranks

REHEARSAL = "STANDIN_DIR" in os.environ


@functools.cache
def real_gpus():
    """Asked in another process, so that this one never starts the driver."""
    code = "from pgcomm._backends.gpu import driver; print(driver.device_count())"
    return int(subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout or 0)


@pytest.fixture(scope="session")
def standin_environment(tmp_path_factory):
    directory = tmp_path_factory.mktemp("standin")
    standin.build(directory)
    return standin.environment(directory)


class Rig:
    """Keeps its processes from test to test, because importing CuPy takes a second. Process n has GPU n + 1,
    so that a context on GPU 0 is always a mistake."""

    def __init__(self, url, environment):
        self.url, self.environment = url, environment
        self.real = "STANDIN_DIR" not in environment
        self._kept = {}
        self._all_kept = contextlib.ExitStack()
        self._fresh = contextlib.ExitStack()

    def ranks(self, size):
        """Those that an earlier test killed are replaced."""
        missing = [index for index in range(size) if not self._is_alive(index)]
        self._kept.update(zip(missing, self._start(missing, {}, self._all_kept.enter_context), strict=True))
        return Ranks(self.url, [self._kept[index] for index in range(size)])

    def _is_alive(self, index):
        return index in self._kept and psutil.pid_exists(self._kept[index].pid)

    def fresh(self, indices, env=None):
        """Processes for this test alone, to be killed or spoiled."""
        return self._start(indices, env or {}, self._fresh.enter_context)

    def _start(self, indices, env, keep):
        processes = [keep(Process(env=self.environment | self._sharing(index) | env)) for index in indices]
        for index, process in zip(indices, processes, strict=True):
            process.start(machine.prepare, (index + 1) % (real_gpus() if self.real else standin.DEVICES))
        for process in processes:
            process.result()
        return processes

    def _sharing(self, index):
        """With too few GPUs, each rank claims to be a host of its own, and NCCL then lets them share."""
        if not self.real or real_gpus() >= machine.MOST_RANKS:
            return {}
        return {"NCCL_HOSTID": f"pgcomm-test-{index}", "NCCL_SOCKET_IFNAME": "lo"}

    def tidy(self, everything):
        self._fresh.close()
        if everything:
            self._kept.clear()
            self._all_kept.close()
        for index in filter(self._is_alive, self._kept):
            _skip_unread_results(self._kept[index])
            if self._kept[index].call(machine.has_abandoned_threads):
                self._kept[index].kill()


def _skip_unread_results(process):
    process.start(str, "caught up")
    for _ in range(5):
        with contextlib.suppress(Exception):
            if process.result() == "caught up":
                return
    raise AssertionError(f"process {process.pid} does not answer")


@pytest.fixture(scope="session")
def rigs():
    made = {}
    yield made
    for rig in made.values():
        rig.tidy(everything=True)


def _rig(request, rigs, kind):
    if kind == "real" and not real_gpus():
        pytest.skip("there is no GPU")
    if kind not in rigs:
        environment = {} if kind == "real" else request.getfixturevalue("standin_environment")
        rigs[kind] = Rig(request.getfixturevalue("daemon").url, environment)
    rig, failures = rigs[kind], request.session.testsfailed
    yield rig
    # A failed test may have left the kept processes in any state.
    rig.tidy(everything=request.session.testsfailed > failures)
    if REHEARSAL or not rig.real:
        assert standin.take_violations(rig.environment.get("STANDIN_DIR")) == []


@pytest.fixture(params=["standin", pytest.param("real", marks=pytest.mark.gpu)])
def rig(request, rigs):
    """For a test that holds on any GPU."""
    yield from _rig(request, rigs, request.param)


@pytest.fixture
def standin_rig(request, rigs):
    """For a test that steers or inspects the stand-ins."""
    yield from _rig(request, rigs, "standin")


@pytest.fixture
def real_rig(request, rigs):
    """For a test, marked `gpu`, that only hardware can run."""
    yield from _rig(request, rigs, "real")
