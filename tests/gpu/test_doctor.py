"""`pgcomm doctor`, and the benchmark beside raw NCCL, as a user runs them."""

import contextlib
import io
import shutil
import socket
import sys
from unittest import mock

import pytest

from pgcomm import _cli
from pgcomm._cli.bench.workloads import OPERATIONS
from tests.client.cli.commands import PGCOMM, REPOSITORY, run
from tests.gpu import standin


@pytest.fixture
def two_gpus(standin_rig):
    return standin.command_environment(standin_rig.environment) | {
        "STANDIN_DEVICES": "2",
        "STANDIN_DRIVER_VERSION": "13000",
    }


@pytest.fixture
def closed_port():
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield held.getsockname()[1]


def doctor(*arguments, patches=None, modules=None):
    """In a rank process, to spare starting one."""
    from pgcomm._backends.gpu import library

    library.load_nccl.cache_clear()
    with contextlib.ExitStack() as stack:
        stack.enter_context(
            mock.patch("pgcomm._cli.commands.diagnosis._DAEMON_TIMEOUT", 10 if "--url" in arguments else 0)
        )
        for name, value in (patches or {}).items():
            stack.enter_context(mock.patch(name, value))
        sys.modules.update(modules or {})
        output = stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
        return _cli.main(["doctor", *arguments]), output.getvalue()


def test_no_gpu_no_cupy_and_no_daemon_are_reported_and_are_no_failure(spawn, closed_port):
    process = spawn(env={"CUDA_VISIBLE_DEVICES": ""})
    patches = {"pgcomm._base.settings.DEFAULT_PORT": closed_port}
    status, output = process.call(doctor, patches=patches, modules={"cupy": None})
    assert status == 0 and "PROBLEM" not in output
    for text in (
        "no GPU",
        "need CuPy",
        "with its extra [cuda1",
        "Address        127.0.0.1",
        "none answers at",
    ):
        assert text in output


def test_a_daemon_that_was_named_and_does_not_answer_is_a_problem(spawn, closed_port):
    process = spawn(env={"CUDA_VISIBLE_DEVICES": "", "PGCOMM_URL": f"127.0.0.1:{closed_port}"})
    status, output = process.call(doctor, modules={"cupy": None})
    assert status == 1 and "PROBLEM: cannot reach the daemon" in output


def install_metadata(folder, *names):
    for name in names:
        (folder / f"{name}-1.dist-info").mkdir()
        (folder / f"{name}-1.dist-info" / "METADATA").write_text(f"Name: {name}\nVersion: 1\n")


def with_a_bad_installation(url, folder):
    install_metadata(folder, "nvidia_nccl_cu12", "nvidia_nccl_cu13")
    shutil.copy(standin._nccl._name, folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        patch.setenv("STANDIN_DRIVER_VERSION", "11080")
        patch.setenv("LD_LIBRARY_PATH", str(folder))
        return doctor("--url", url, patches={"cupy.cuda.nvrtc.getVersion": mock.Mock(side_effect=OSError)})


def test_each_fault_of_an_installation_has_a_remedy(standin_rig, tmp_path):
    status, output = standin_rig.ranks(1)[0].call(with_a_bad_installation, standin_rig.url, tmp_path)
    lines = output.splitlines()
    assert status == 1
    for fault, remedy in [
        ("PROBLEM: cupy-cuda12x is for CUDA 12, but the driver supports only CUDA 11", "upgrade the driver"),
        (
            "PROBLEM: two copies overwrite each other's files",
            "pip uninstall nvidia-nccl-cu12 nvidia-nccl-cu13",
        ),
        (f"another copy is at {tmp_path}/libnccl.so.2", "keep one copy"),
        ("NVRTC          PROBLEM: not found", "with its extra [cuda1"),
    ]:
        (index,) = [index for index, line in enumerate(lines) if fault in line]
        assert remedy in lines[index + 1]


@pytest.mark.parametrize(
    "launcher", [[], ["run", "-n", "2", "-m", "pgcomm"]], ids=["alone", "under a launcher"]
)
def test_every_operation_is_tried_across_the_gpus(two_gpus, url, launcher):
    output = run(*PGCOMM, *launcher, "doctor", env=two_gpus | {"PGCOMM_URL": url}).stdout
    for text in (
        "GPU 1          Stand-in GPU",
        "2.30.7 from",
        "answers at",
        "on GPU arrays. Ranks: 2, hosts: 1",
    ):
        assert output.count(text) == 1
    assert output.count(" correct\n") == len(OPERATIONS) + 1


def test_the_benchmark_beside_raw_nccl_checks_its_results(two_gpus):
    arguments = ["--op=all", "--sizes=4K", "--seconds=0", "--batch-seconds=0.001"]
    output = run(sys.executable, REPOSITORY / "benchmarks/gpu.py", *arguments, env=two_gpus).stdout
    assert "pgcomm / NCCL" in output and output.count("| 4 KiB |") == 4
